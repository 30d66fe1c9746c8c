"""Putting pieces back together as they come: in memory, or from many processes into TileDB."""
