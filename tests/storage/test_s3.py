"""URLs that go through fsspec, against moto's S3 server on loopback."""

import gzip
import pickle
import secrets

import fsspec
import numpy as np
import pyarrow as pa
import pytest
from moto.server import ThreadedMotoServer

import feeds
from feeds import DataError, RecipeError
from feeds.cli.targets import open_target
from feeds.formats.text import blocks
from feeds.storage.stores import Stores
from tests.parquet_files import parquet_bytes, source_of, stored


@pytest.fixture(scope="module")
def options():
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield {
            **{"key": "test", "secret": "test", "client_kwargs": {"region_name": "eu-west-1"}},
            "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        }
    server.stop()


@pytest.fixture
def s3(options):
    return fsspec.filesystem("s3", use_listings_cache=False, **options)


@pytest.fixture
def bucket(s3):
    s3.mkdir(url := f"s3://b{secrets.token_hex(4)}")
    return url


def test_parquet_is_written_replaced_and_read(bucket, options):
    def write(rows, **more):
        feed = feeds.from_columns({"id": np.arange(rows)})
        feed.write_parquet(f"{bucket}/a b", storage_options=options, local=True, **more)

    write(5)
    with pytest.raises(RecipeError, match="already holds"):
        write(3)
    write(3, overwrite=True)
    assert stored(feeds.read_parquet(f"{bucket}/a*", storage_options=options)) == {"id": [0, 1, 2]}
    assert not Stores(options)[bucket].write(f"{bucket}/a b/_feeds.json", b"", replace=False)


def test_a_changed_object_is_an_error_unless_it_is_cached(s3, bucket, options, tmp_path):
    s3.pipe(url := f"{bucket}/day=1/a.parquet", parquet_bytes({"id": [1]}))
    plain, cached = (
        feeds.read_parquet(bucket, storage_options=options, cache=cache)
        for cache in (None, tmp_path)
    )
    assert stored(cached) == stored(pickle.loads(pickle.dumps(plain))) == {"id": [1], "day": [1]}
    s3.pipe(url, parquet_bytes({"id": [2]}))
    with pytest.raises(DataError, match="was replaced"):
        stored(plain)
    assert stored(cached)["id"] == [1]


def test_text_files_are_read_in_parts(s3, bucket, options, monkeypatch):
    monkeypatch.setattr(blocks, "CHUNK_BYTES", 16)
    text = b"id\n" + b"".join(b"%d\n" % n for n in range(20))
    s3.pipe({f"{bucket}/1.csv": text, f"{bucket}/2.csv.gz": gzip.compress(text)})
    feed = feeds.read_csv(bucket, storage_options=options)
    assert (stored(feed)["id"], len(source_of(feed).chunks())) == ([*range(20)] * 2, 5)


def test_tables_are_read_with_the_same_options(bucket, options):
    from deltalake import write_deltalake
    from pyiceberg.catalog.sql import SqlCatalog

    rows, endpoint = pa.table({"id": [1], "key": ["a b"]}), options["endpoint_url"]
    own = {"access_key_id": "test", "secret_access_key": "test", "region": "eu-west-1"}
    own["endpoint"] = endpoint
    settings = own | {"allow_http": "true"}
    write_deltalake(f"{bucket}/d", rows, partition_by="key", storage_options=settings)
    assert stored(feeds.read_delta(f"{bucket}/d", storage_options=options)) == rows.to_pydict()
    settings = {f"s3.{key.replace('_', '-')}": value for key, value in own.items()}
    settings["py-io-impl"] = "pyiceberg.io.fsspec.FsspecFileIO"
    catalog = SqlCatalog("own", uri="sqlite:///:memory:", warehouse=bucket, **settings)
    catalog.create_namespace("n")
    (table := catalog.create_table("n.t", rows.schema)).append(rows)
    feed = feeds.read_iceberg(table.metadata_location, storage_options=options)
    assert stored(feed) == rows.to_pydict()


def test_errors_say_what_is_wrong(bucket, options):
    with pytest.raises(DataError, match="There is no file or folder") as caught:
        feeds.read_parquet(f"{bucket}/none", storage_options=options)
    assert not caught.value.retryable
    with pytest.raises(RecipeError, match="knows no nothing:// URLs"):
        feeds.read_csv("nothing://a/b")


def test_any_file_system_of_fsspec_serves():
    fsspec.filesystem("memory").pipe("memory://text/a.jsonl", b'{"id": 1}')
    open_target("memory://text", []).write_parquet("memory://copy/a", local=True)
    assert stored(open_target("memory://copy/a", [])) == {"id": [1]}
