"""What a stage changes or leaves out unasked is warned of, and the remedy ends the warning."""

import pytest

import feeds
from feeds import FeedWarning
from tests.reading import rows

pytestmark = pytest.mark.filterwarnings("error::feeds.core.errors.FeedWarning")


def of(values):
    return feeds.from_columns({"x": values})


@pytest.mark.parametrize(
    ("value", "dtype"), [(70_000, "float16"), (1e39, "float32"), (-1e39, "bfloat16")]
)
def test_a_cast_that_overflows(value, dtype):
    with pytest.warns(FeedWarning, match=f"column 'x'.* beyond the range of {dtype}"):
        found = feeds.stages.Cast({"x": dtype})({"x": [[value]]})["x"][0]
    assert abs(float(found[0])) == float("inf")
    assert feeds.stages.Cast({"x": dtype})({"x": [float("inf")]})["x"][0] == float("inf")


def test_a_fill_that_overflows():
    with pytest.warns(FeedWarning, match="float16, in which -1000000000.0 becomes infinity"):
        of([[1.0]]).cast({"x": "float16"}).pad("x", 2, value=-1e9)


@pytest.mark.parametrize(
    ("values", "use", "expected"),
    [
        ([[1], None], lambda feed: feed, [[1], []]),
        ([[[1], None]], lambda feed: feed, [[[1], []]]),
        ([[1, 2], None], lambda feed: feed.pad("x", 1, truncate="right"), [[1], [0]]),
        ([[1], None], lambda feed: feed.pack("x", 1), [[1]]),
        ([[1], None], lambda feed: feed.map(lambda columns: columns), [[1], []]),
    ],
)
def test_null_lists_that_are_taken_as_empty(values, use, expected):
    with pytest.warns(FeedWarning, match="column 'x' has null lists"):
        assert rows(use(of(values)), "x") == expected
    assert rows(use(of(values).fill_null({"x": 0})), "x") == expected


def test_null_text_that_is_tokenized():
    feed, vocab = of(["a", None]), feeds.Vocab(["a"])
    with pytest.warns(FeedWarning, match="column 'x' has null text"):
        assert rows(feed.tokenize("x", vocab), "x") == [[4], []]
    assert rows(feed.fill_null({"x": ""}).tokenize("x", vocab), "x") == [[4], []]


def test_rows_and_series_too_short_for_a_window():
    with pytest.warns(FeedWarning, match="rows of 'x' are too small for one piece"):
        assert rows(of([[1], [2, 3]]).slide("x", feeds.SlidingWindow((2,))), "x") == [[2, 3]]
    series = feeds.from_columns({"x": [1, 2, 3], "id": [0, 1, 1]})
    with pytest.warns(FeedWarning, match="1 of 2 series have fewer than the 2 rows"):
        assert rows(series.rolling("x", 2, by="id"), "x") == [[2, 3]]


@pytest.mark.parametrize(
    ("entry", "options"),
    [
        ("film\n", {}),
        ("film\r", {}),
        ("new york", {}),
        ("\ufefffilm", {}),
        ("cafe\u0301", {}),
        ("Film", {"lower": True}),
        ("É", {"lower": True, "tokens": "characters"}),
        ("ab", {"tokens": "characters"}),
        ("film\n", {"tokens": str.split}),
        ("Film", {"tokens": str.split, "lower": True}),
    ],
)
def test_vocabulary_entries_that_no_text_matches(entry, options):
    with pytest.warns(FeedWarning, match="No text can match") as caught:
        vocab = feeds.Vocab(["a", entry], **options)
    assert f"entries {entry!r}." in str(caught[0].message) or ascii(entry) in str(caught[0].message)
    assert vocab[entry] not in vocab.encode(entry)


def test_entries_that_can_match_need_no_warning():
    assert len(feeds.Vocab(["\n", " ", "é"], tokens="characters")) == 7
    assert len(feeds.Vocab(["new york", "<URL>", "\n"], tokens=str.split, lower=True)) == 7
    assert "\ufeffb" in of(["a \ufeffb"]).fit_vocab("x", local=True)
