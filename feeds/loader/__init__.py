"""Slabs to torch batches."""
