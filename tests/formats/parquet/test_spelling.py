"""Filters as the text that states hold."""

import datetime
import decimal

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from feeds.formats.parquet.filters import as_expression
from feeds.formats.parquet.spelling import spelled, spelled_in_version_1

a, b = pc.field("a"), pc.field("s", "b")
NOON = datetime.datetime(2020, 1, 2, 12)
FILTERS = [
    ((a > 1) & ~(b != 2.0), "((a > 1) and invert((s.b != 2.0)))"),
    (a.isin([10, 9, None]) | b.is_null(), "(is_in(a, [9, 10, null]) or is_null(s.b))"),
    (a.is_null(nan_is_null=True), "is_null(a, nan_is_null=true)"),
    (a.isin(range(100)), "is_in(a, [100 values 51f2696d83d6])"),
    (pc.field("a b") == 'é"\n', r'(`a b` == "\u00e9\"\n")'),
    (a == b"\xff", '(a == {"bytes": "ff"})'),
    (a == decimal.Decimal("1.50"), '(a == {"Decimal": "1.50"})'),
    (a / 2 > pa.scalar(1, pa.int8()), "(divide_checked(a, 2) > int8(1))"),
    (a / 2.0 > 1e-7, "(divide_checked(a, 2.0) > 1e-07)"),
    (a.cast("int32") <= 3, "(cast(a, to_type=int32) <= 3)"),
    (a == NOON.date(), "(a == 2020-01-02)"),
    (a < NOON, "(a < 2020-01-02T12:00)"),
    (a < pa.scalar(NOON, pa.timestamp("ms", "Asia/Tokyo")), "(a < 2020-01-02T12:00Z)"),
    (a < datetime.timedelta(seconds=1), "(a < 1000000000ns)"),
    (pc.match_substring(a, "x"), 'match_substring(a, pattern="x")'),
]


@pytest.mark.parametrize(("expression", "text"), FILTERS, ids=range(len(FILTERS)))
def test_the_text_is_fixed(expression, text):
    assert spelled(expression) == text


def test_equal_filters_have_one_text_and_others_another():
    assert spelled(as_expression([("a", "in", {3, 1})])) == spelled(a.isin([1, 3, 1]))
    assert spelled(a < pa.scalar(NOON, pa.timestamp("ns"))) == spelled(a < NOON)
    assert spelled(a.isin([*range(50), *range(51, 1000)])) != spelled(a.isin(range(1000)))
    assert spelled(a.isin([1])) != spelled(a.isin(["1"]))


def test_a_thousand_conditions_are_no_trouble():
    assert spelled(as_expression([[("a", "=", n)] for n in range(1200)])).count(" or ") == 1199


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        (
            (a > 1.0) & b.is_null(),
            "((a > 1) and is_null(FieldRef.Nested(FieldRef.Name(s) FieldRef.Name(b)), "
            "{nan_is_null=false}))",
        ),
        (
            a.is_null() | ~a.isin([2, 1]),
            "(is_null(a, {nan_is_null=false}) or invert(is_in(a, ...))) with values fe71931a0c34",
        ),
        ((a == 'é"\n') | (a == b"\xff"), r'((a == "é\"\n") or (a == "FF"))'),
        (a < pa.scalar(NOON, pa.timestamp("ms", "Asia/Tokyo")), "(a < 2020-01-02 12:00:00.000Z)"),
        (a + 1e20 != pa.scalar(None, pa.int64()), "(add_checked(a, 1e+20) != null[int64])"),
        (pc.match_substring(a, "x"), 'match_substring(a, {pattern="x", ignore_case=false})'),
    ],
    ids=range(6),
)
def test_version_1_is_spelled_as_the_first_release_did(expression, text):
    assert spelled_in_version_1(expression) == text
