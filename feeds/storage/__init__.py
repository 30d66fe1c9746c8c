"""Files and their bytes, on a local disk, on GCS, or wherever fsspec reaches."""
