"""Storage to chunks."""
