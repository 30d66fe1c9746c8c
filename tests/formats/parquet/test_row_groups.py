"""Row groups that are empty, tiny, huge, damaged or changed."""

import os
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feeds
from feeds import DataError, FeedWarning
from feeds.core.tally import Tally
from feeds.formats.parquet import reader, remarks
from feeds.formats.source import Span
from feeds.storage import remote_file
from tests.parquet_files import epoch, parquet_bytes, pieces, source_of, stored, write


def varint(number):
    """A positive integer as Thrift stores it."""
    rest, out = 2 * number, bytearray()
    while rest > 127:
        out.append(rest & 127 | 128)
        rest >>= 7
    return bytes([*out, rest])


def with_count(data, old, new, places):
    """The file with some of its footer's int64 fields that hold `old` changed."""
    length = int.from_bytes(data[-8:-4], "little")
    first, *rest = data[-8 - length : -8].split(b"\x16" + varint(old))
    counts = (new if place in places else old for place in range(len(rest)))
    footer = first + b"".join(b"\x16" + varint(n) + p for n, p in zip(counts, rest, strict=True))
    return data[: -8 - length] + footer + len(footer).to_bytes(4, "little") + b"PAR1"


FILE_ROWS, COLUMN_VALUES, GROUP_ROWS = range(3)  # in the order of a footer with one column chunk
SIX = parquet_bytes({"id": range(6)})


def test_empty_files_and_row_groups_and_a_wrong_total_lose_no_row(tmp_path):
    empty = pa.table({"id": pa.array([], pa.int64())})
    write(tmp_path / "a.parquet", empty)
    with pq.ParquetWriter(tmp_path / "b.parquet", empty.schema) as writer:
        for table in (empty, pa.table({"id": [-1]}), empty):
            writer.write_table(table)
    lying = write(tmp_path / "c.parquet", with_count(SIX, 6, 0, {FILE_ROWS}))
    assert pq.read_metadata(lying).num_rows == 0
    assert epoch(feeds.read_parquet(tmp_path))[0] == [-1, *range(6)]


def test_no_rows_at_all_count_as_zero_and_are_an_error_to_load(tmp_path):
    feed = feeds.read_parquet(write(tmp_path / "a.parquet", {"id": pa.array([], pa.int64())}))
    assert feed.count(local=True) == 0
    with pytest.raises(feeds.FeedError, match="no rows"):
        epoch(feed.repeat())


@pytest.mark.parametrize(
    ("rows", "places"), [(2**50, {GROUP_ROWS, COLUMN_VALUES}), (10**9, {GROUP_ROWS})]
)
def test_an_absurd_row_count_is_refused_at_opening(tmp_path, rows, places):
    write(tmp_path / "a.parquet", with_count(SIX, 6, rows, places))
    with pytest.raises(DataError, match=rf"a\.parquet.*claims {rows:,} rows"):
        feeds.read_parquet(tmp_path)


@pytest.mark.filterwarnings("ignore::feeds.FeedWarning")
@pytest.mark.parametrize("rows", [7, 2 * 10**9])
def test_a_row_group_with_fewer_rows_than_it_declares_is_an_error(tmp_path, rows):
    write(tmp_path / "a.parquet", with_count(SIX, 6, rows, {GROUP_ROWS, COLUMN_VALUES}))
    with pytest.raises(DataError, match=r"row group 0 of .*a\.parquet"):
        stored(feeds.read_parquet(tmp_path))


def test_a_footer_damaged_at_any_byte_gives_rows_or_an_error_and_never_a_crash(tmp_path):
    data = parquet_bytes({"id": [1, None], "word": ["a", "b"]}, store_schema=False)
    length, errors = int.from_bytes(data[-8:-4], "little"), []
    for place in range(len(data) - 8 - length, len(data) - 8):
        damaged = data[:place] + bytes([data[place] ^ 2]) + data[place + 1 :]
        try:
            feed = feeds.read_parquet(write(tmp_path / "a.parquet", damaged))
            source_of(feed).null_counts()
            stored(feed)
        except DataError as error:
            errors.append(str(error))
    assert all("a.parquet" in error for error in errors)
    assert any("histogram size mismatch" in error for error in errors)  # pyarrow aborts on these


def test_nesting_past_the_limit_is_refused(tmp_path):
    def nested(depth):
        return [nested(depth - 1)] if depth else 1

    assert feeds.read_parquet(write(tmp_path / "a.parquet", {"x": nested(31)})).schema["x"].shape
    with pytest.raises(DataError, match=r"b\.parquet.*(deep|depth)"):
        feeds.read_parquet(write(tmp_path / "b.parquet", {"x": nested(40)}))


@pytest.mark.parametrize("place", [4, 4000])
def test_a_damaged_page_names_the_file_even_when_bad_files_are_skipped(tmp_path, place):
    options = {"write_page_checksum": True, "compression": "none", "use_dictionary": False}
    data = bytearray(parquet_bytes({"id": range(1000)}, **options))
    data[place : place + 8] = b"\xff" * 8
    feed = feeds.read_parquet(write(tmp_path / "a.parquet", bytes(data)), on_bad_file="skip")
    with pytest.raises(DataError, match=r"row group 0 of .*a\.parquet"):
        epoch(feed)


def test_small_row_groups_stay_chunks_and_come_in_any_order(tmp_path):
    write(tmp_path / "a.parquet", {"id": range(50)}, row_group_size=10)
    write(tmp_path / "b.parquet", {"id": range(50, 60)})
    feed = feeds.read_parquet(tmp_path)
    assert source_of(feed).manifest.rows.tolist() == [10] * 6
    order = [3, 0, 1, 1, 5, 4]
    found = [(i, rows["id"].array().tolist()) for i, rows in pieces(feed, [*map(Span, order)])]
    assert found == [(i, list(range(10 * c, 10 * c + 10))) for i, c in enumerate(order)]


def test_a_reader_of_no_columns_counts_rows_and_reads_no_data(tmp_path):
    tally = Tally()
    feed = feeds.read_parquet(write(tmp_path / "a.parquet", {"id": range(25)}, row_group_size=10))
    assert [len(rows) for _, rows in pieces(feed, columns=[], tally=tally)] == [10, 10, 5]
    assert tally.bytes_read == 0


def test_a_reader_holds_only_its_own_files(tmp_path):
    def reader_bytes():
        return len(pickle.dumps(source_of(feeds.read_parquet(tmp_path)).reader([Span(0)], ["id"])))

    write(tmp_path / "0.parquet", SIX)
    alone = reader_bytes()
    for number in range(1, 200):
        write(tmp_path / f"{number}.parquet", SIX)
    assert reader_bytes() == alone


def test_a_limit_decodes_only_the_first_rows(tmp_path):
    feed = feeds.read_parquet(write(tmp_path / "a.parquet", {"id": range(5000)}))
    ((_, rows),) = pieces(feed, [Span(0, 3)])
    assert rows["id"].array().tolist() == [0, 1, 2]


def test_windows_cross_row_groups_and_files(tmp_path):
    write(tmp_path / "a.parquet", {"id": range(5)}, row_group_size=2)
    write(tmp_path / "b.parquet", {"id": range(5, 8)})
    windows, _ = epoch(feeds.read_parquet(tmp_path).rolling("id", 4))
    assert windows == [list(range(start, start + 4)) for start in range(5)]


@pytest.fixture
def huge(tmp_path, monkeypatch):
    """A row group of 16 MB, with the limits scaled down so that it counts as huge."""
    monkeypatch.setattr(reader, "STREAMED_BYTES", 2 << 20)
    monkeypatch.setattr(reader, "PIECE_BYTES", 256 << 10)
    monkeypatch.setattr(remote_file, "STREAM_BYTES", 512 << 10)
    columns = {"id": np.arange(10**6), "x": np.random.default_rng(0).random(10**6)}
    options = {"use_dictionary": False, "compression": "none", "data_page_size": 160_000}
    return write(tmp_path / "a.parquet", columns, **options)


def test_a_huge_row_group_is_decoded_in_bounded_pieces(huge):
    before, seen, tally = pa.total_allocated_bytes(), 0, Tally()
    for _, rows in pieces(feeds.read_parquet(huge), tally=tally):
        assert pa.total_allocated_bytes() - before < 4 << 20
        assert np.array_equal(rows["id"].array(), np.arange(seen, seen + len(rows)))
        seen += len(rows)
    assert seen == 10**6
    assert tally.bytes_read == pytest.approx(huge.stat().st_size, rel=0.01)


def test_a_huge_remote_row_group_is_fetched_as_it_is_read(huge, gcs):
    feed = feeds.read_parquet(gcs.upload(huge.parent), storage_options=gcs.options)
    gcs.traffic()
    stream = pieces(feed)
    found = [next(stream)[1]]
    early = gcs.traffic().data_bytes
    assert early < 2 << 20
    found += [rows for _, rows in stream]
    assert np.array_equal(np.concatenate([rows["id"].array() for rows in found]), np.arange(10**6))
    assert early + gcs.traffic().data_bytes <= huge.stat().st_size


def test_a_huge_row_group_warns_with_the_remedy(huge, monkeypatch):
    monkeypatch.setattr(remarks, "HUGE_CHUNK_BYTES", 8 << 20)
    with pytest.warns(
        FeedWarning, match=r"a\.parquet has a row group of about 15 MB.*write_parquet"
    ):
        feeds.read_parquet(huge)


def test_the_size_of_repeated_text_is_not_taken_from_its_dictionary(tmp_path):
    feed = feeds.read_parquet(write(tmp_path / "a.parquet", {"x": ["a" * 500, "b" * 500] * 500}))
    assert source_of(feed).manifest.nbytes[0] == pytest.approx(500_000, rel=0.1)


@pytest.mark.parametrize("read_before", [False, True])
@pytest.mark.parametrize("change", ["same size and footer", "longer", "deleted"])
def test_a_file_that_changed_after_opening_is_an_error(tmp_path, change, read_before):
    options = {"compression": "none", "use_dictionary": False}
    file = write(tmp_path / "a.parquet", {"id": [1, 2, 3]}, **options)
    os.utime(file, (1, 1))
    feed = feeds.read_parquet(tmp_path)
    if read_before:
        assert stored(feed) == {"id": [1, 2, 3]}
    write(file, {"id": [3, 2, 1, 0] if change == "longer" else [3, 2, 1]}, **options)
    if change == "deleted":
        file.unlink()
    with pytest.raises(DataError, match=r"a\.parquet was replaced, changed or deleted"):
        stored(feed)
