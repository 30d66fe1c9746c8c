"""Delta Lake and Iceberg tables: their libraries name the live files, and ours reads them."""
