"""Parallel writers."""
