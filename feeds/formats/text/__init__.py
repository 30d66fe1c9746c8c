"""JSON lines and CSV, on pyarrow's parsers."""
