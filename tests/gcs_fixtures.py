"""The `gcs` fixture: one GCS emulator over HTTP for the whole session.

    def test_something(gcs, tmp_path):
        url = gcs.upload(tmp_path)  # or f"{gcs.bucket()}/name" for a place to write to
        feeds.read_parquet(url, storage_options=gcs.options)
        feeds.read_tiledb(url, config=gcs.tiledb_config)
        subprocess.run([...], env=os.environ | gcs.env)
        with gcs.faults(fail_every=10):
            ...

tests/gcs_emulator.py has the rest, and starts the same server without pytest.
"""

import pytest


@pytest.fixture(scope="session")
def gcs():
    from tests.gcs_emulator import emulator

    with emulator() as running:
        yield running
