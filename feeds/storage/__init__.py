"""Files and their bytes, on a local disk or on GCS."""
