"""What one pass over a feed finds out: vocabularies, scales and categories."""
