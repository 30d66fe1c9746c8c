"""read_jsonl and read_csv, on files as people save them."""

import csv
import datetime
import gzip
import io
import json

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feeds
from feeds import DataError, FeedWarning, RecipeError, StateError
from feeds.formats.text import blocks, survey
from feeds.formats.text.csv import Csv
from tests.parquet_files import epoch, source_of, stored, write

pytestmark = [
    pytest.mark.filterwarnings("error::feeds.FeedWarning"),
    pytest.mark.filterwarnings("ignore:A weak shuffle"),
]
ROWS = {"id": list(range(40)), "text": [f'é, "{n}"\n' + "x" * (n == 9) * 300 for n in range(40)]}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(blocks, "CHUNK_BYTES", 100)
    monkeypatch.setattr(blocks, "OVERHANG_BYTES", 8)


@pytest.fixture
def sampled(monkeypatch):
    monkeypatch.setattr(survey, "WHOLE_BYTES", 0)
    monkeypatch.setattr(survey, "SAMPLED_CHUNKS", 2)


def text_of(kind, columns=ROWS, end="\n"):
    rows = list(zip(*columns.values(), strict=True))
    if kind == "jsonl":
        dicts = (dict(zip(columns, row, strict=True)) for row in rows)
        return "".join(json.dumps(one, ensure_ascii=False) + end for one in dicts)
    csv.writer(out := io.StringIO(), lineterminator=end).writerows([list(columns), *rows])
    return out.getvalue()


def read(folder, name, text, **options):
    path = write(folder / name, text if isinstance(text, bytes) else text.encode())
    return (feeds.read_csv if ".csv" in name else feeds.read_jsonl)(path, **options)


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_files_as_people_save_them(tmp_path, kind):
    plain = text_of(kind)
    for name, text, options in [
        ("", plain, {}),
        ("", "\ufeff" + text_of(kind, end="\r\n"), {}),
        ("", "\n" + text_of(kind, end="\n\n") + "\n" * 300, {}),
        ("", plain[:-1], {}),
        (".gz", gzip.compress(plain[:99].encode()) + gzip.compress(plain[99:].encode()), {}),
        (".zst", pa.compress(plain.encode(), "zstd", asbytes=True), {}),
        ("", gzip.compress(plain.encode()), {"compression": "gzip"}),
        ("", plain.encode("utf-16"), {"encoding": "utf-16"}),
        ("", plain.encode("cp1252"), {"encoding": "cp1252"}),
    ]:
        feed = read(tmp_path, f"a.{kind}{name}", text, **options)
        assert stored(feed) == ROWS
        assert (len(source_of(feed).chunks()) > 3) == isinstance(text, str)


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
@pytest.mark.parametrize("is_sampled", [False, True])
def test_a_shuffled_epoch_resumes_on_a_copy_and_not_on_other_text(
    tmp_path, request, kind, is_sampled
):
    if is_sampled:
        request.getfixturevalue("sampled")

    def loader(name, text):
        feed = read(tmp_path, f"{name}.{kind}", text).shuffle(window=10)
        return feed.batch(8).loader(local=True)

    with loader("a", text_of(kind)) as first, loader("b", text_of(kind)) as second:
        batches = iter(first)
        ids = next(batches)["id"].tolist()
        second.load_state_dict(state := first.state_dict())
        rest = [n for batch in batches for n in batch["id"].tolist()]
        assert [n for batch in second for n in batch["id"].tolist()] == rest
    assert sorted(ids + rest) == ROWS["id"] != ids + rest
    with loader("c", text_of(kind).replace("é", "è")) as other, pytest.raises(StateError):
        other.load_state_dict(state)


def test_late_keys_and_late_types(tmp_path):
    first = '{"n": 1, "day": "2020-01-02", "s": {"a": []}}\n' * 20
    feed = read(tmp_path, "a.jsonl", first + '{"n": 1.5, "new": "x", "s": {"a": [2], "b": true}}')
    ends = {name: [values[0], values[-1]] for name, values in stored(feed).items()}
    assert ends == {
        **{"n": [1, 1.5], "day": ["2020-01-02", None], "new": [None, "x"]},
        **{"s.a": [[], [2]], "s.b": [None, True]},
    }
    assert stored(feeds.read_jsonl(tmp_path, columns="s.b")) == {"s.b": [None] * 20 + [True]}
    days = feeds.read_jsonl(tmp_path, types={"day": "date"}).schema["day"]
    assert days.logical == pa.date32()
    with pytest.warns(FeedWarning, match="'b' is read as text, although it holds mostly numbers"):
        feed = read(tmp_path, "a.csv", "a,b,c\n" + "1,007,\n" * 36 + "1.5,x,2020-01-02\n")
    assert {name: values[0] for name, values in stored(feed, ["a", "b"]).items()} == {
        "a": 1.0,
        "b": "007",
    }
    assert stored(feed)["c"][-1] == (datetime.date(2020, 1, 2) - datetime.date(1970, 1, 1)).days


def test_what_a_sample_missed_is_an_error_that_types_mends(tmp_path, sampled):
    same = '{"n": 1}\n' * 50
    for odd, name, kind in [('{"n": 1.5}', "n", "float64"), ('{"k": 1.5}', "k", "float64")]:
        with pytest.raises(DataError, match=r"a\.jsonl, line 51: .*types="):
            stored(read(tmp_path, "a.jsonl", f"{same}{odd}\n{same}"))
        assert stored(feeds.read_jsonl(tmp_path, types={name: kind}))[name][50] == 1.5


def test_types_keep_ids_as_text_and_long_numbers_warn(tmp_path):
    text = "id,big\n007,18446744073709551615\n"
    with pytest.warns(FeedWarning, match="'big' is read as float64.*types="):
        read(tmp_path, "a.csv", text)
    feed = read(tmp_path, "a.csv", text, types={"id": str, "big": "uint64"})
    assert stored(feed) == {"id": ["007"], "big": [2**64 - 1]}
    with pytest.raises(RecipeError, match=r"types names 'ID'.*Did you mean 'id'"):
        read(tmp_path, "a.csv", "id\n1\n", types={"ID": str})


@pytest.mark.parametrize(
    ("text", "message", "options"),
    [
        (b"a;b\n1;2\n", "line 1: .*delimiter=", {"delimiter": ";"}),
        (b"Sales\na,b\n1,2\n", "line 2: .*skip_rows=", {"skip_rows": 1}),
        (b"Sales,\na,b\n1,2\n", "line 1: .*skip_rows=", {"skip_rows": 1}),
        ("a,b\n1,2\n".encode("utf-16"), "line 1: .*encoding=", {"encoding": "utf-16"}),
    ],
)
def test_another_form_names_its_option(tmp_path, text, message, options):
    with pytest.raises(DataError, match=message):
        read(tmp_path, "a.csv", text)
    assert stored(read(tmp_path, "a.csv", text, **options)) == {"a": [1], "b": [2]}


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        *(("a.jsonl", bad) for bad in (b'{"id": ', b"null", b" null", b"[1]", b'{"text": "\xe9"}')),
        *(("a.csv", bad) for bad in (b"1,2,3", b'1,"open', b"1,\xe9")),
        ("a.csv.gz", b"1"),
    ],
)
def test_a_bad_line_is_named(tmp_path, name, bad):
    good = text_of(name.split(".")[1], {"id": range(60), "text": "x" * 60}).encode().splitlines()
    text = b"\n".join([*good[:44], bad, *good[44:]])
    with pytest.raises(DataError, match=f"{name}, line 45: "):
        read(tmp_path, name, gzip.compress(text) if "gz" in name else text)


def test_a_folder_is_read_in_order_and_columns_match_by_name(tmp_path):
    for name, text in {
        "10.csv": b"b,id\nx,2",
        "2.csv": b"id\n1",
        "3.csv": b"",
        "a.md": b"-",
    }.items():
        write(tmp_path / name, text)
    assert stored(feeds.read_csv(tmp_path)) == {"id": [1, 2], "b": [None, "x"]}
    write(tmp_path / "4.tsv", b"id\n3")
    with pytest.warns(FeedWarning, match=r"Left out 1 file.*4\.tsv"):
        feed = feeds.read_csv(tmp_path)
    write(tmp_path / "2.csv", b"id\n55")
    with pytest.raises(DataError, match=r"2\.csv was replaced"):
        epoch(feed.select("id"))


def test_a_spreadsheets_empty_rows_are_warned_of(tmp_path):
    with pytest.warns(FeedWarning, match="separators alone"):
        assert stored(read(tmp_path, "a.csv", "a,b\r\n1,2\r\n,\r\n"))["a"] == [1, None]


@pytest.mark.parametrize(
    ("text", "message", "options", "value"),
    [
        (b"a\n02/01/1970\n", "timestamp_parsers", {"timestamp_parsers": ["%d/%m/%Y"]}, 86_400),
        (b'a\n"1,5"\n', "decimal_point", {"decimal_point": ","}, 1.5),
        (b"a\n$1.50\n", "mostly numbers", {"types": {"a": "string"}}, "$1.50"),
        (b"b, a\n1, 2\n", "column_names", {"column_names": ["b", "a"], "skip_rows": 1}, 2),
    ],
)
@pytest.mark.filterwarnings("error::feeds.FeedWarning")
def test_what_is_kept_as_typed_is_warned_of(tmp_path, text, message, options, value):
    with pytest.warns(FeedWarning, match=message):
        read(tmp_path, "a.csv", text)
    assert list(read(tmp_path, "a.csv", text, **options).peek()["a"]) == [value]


def test_a_cut_archive_is_an_error(tmp_path):
    with pytest.raises(DataError, match="cut short"):
        read(tmp_path, "a.jsonl.gz", gzip.compress(text_of("jsonl").encode())[:-20])


@settings(max_examples=150, derandomize=True)
@given(st.text('a,"\\\n', max_size=12), st.sampled_from([None, "\\"]))
def test_records_end_where_pyarrow_ends_them(text, escape):
    def records(data):
        found = []
        parsing = pa.csv.ParseOptions(
            escape_char=escape or False,
            newlines_in_values=True,
            invalid_row_handler=lambda row: found.append(row.text) or "skip",
        )
        reading = pa.csv.ReadOptions(column_names=list("abcdefghijklmnop"), use_threads=False)
        pa.csv.read_csv(pa.BufferReader(b"\n" + data), reading, parsing)
        return found

    dialect = Csv(
        **{"columns": None, "types": {}, "encoding": "utf-8", "compression": None},
        options={"escape_char": escape or False},
        records_span_lines=True,
    )
    data = text.encode()
    ends = [n + 1 for n, letter in enumerate(text) if letter == "\n"]
    whole = [end for end in ends if records(data[:end] + b"z\n")[-1:] == ["z"]]
    assert dialect.whole_records(data) == max(whole, default=0)
