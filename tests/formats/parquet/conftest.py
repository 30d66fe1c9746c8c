import pytest

import feeds
from tests.parquet_files import write


@pytest.fixture(params=["local", "gcs"])
def place(request, tmp_path):
    """place({name: id or bytes}) lays out files, and returns a function that opens some."""

    def lay_out(files):
        for name, content in files.items():
            write(tmp_path / name, {"id": [content]} if isinstance(content, int) else content)
        root, options = str(tmp_path), None
        if request.param == "gcs":
            gcs = request.getfixturevalue("gcs")
            root, options = gcs.upload(tmp_path), gcs.options

        def read(*names, **more):
            paths = [f"{root}/{name}" for name in names or [""]]
            return feeds.read_parquet(paths, storage_options=options, **more)

        return read

    return lay_out
