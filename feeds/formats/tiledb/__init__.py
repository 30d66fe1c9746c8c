"""TileDB arrays as a source."""
