"""The calls that start a feed."""
