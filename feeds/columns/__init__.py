"""Rows in memory, column by column. Lazy kinds of column stay narrow until they are expanded."""
