"""TileDB arrays: reading their rows and their windows, and writing a feed to one."""
