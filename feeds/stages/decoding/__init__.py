"""Encoded files as numbers."""
