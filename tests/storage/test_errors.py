"""What an error says about trying again, and the checks of plain arguments."""

import pickle

import numpy as np
import pytest

from feeds.core import errors
from feeds.core.errors import RecipeError, flag, whole_number
from feeds.storage.base import AccessError


@pytest.mark.parametrize(
    ("kind", "retryable"),
    [
        (errors.FeedError, True),
        (errors.StorageError, True),
        (errors.DataError, False),
        (errors.StateError, False),
        (RecipeError, False),
        (AccessError, False),
    ],
)
def test_retryable_survives_pickling_and_rewording(kind, retryable):
    error = pickle.loads(pickle.dumps(kind("It failed.")))
    assert error.retryable is type(error)(f"In map: {error}").retryable is retryable


def test_a_float_that_is_whole_is_a_whole_number():
    taken = [whole_number("n", n) for n in (50e9, np.float32(1e6), np.int8(3), 10**400)]
    assert taken == [50 * 10**9, 10**6, 3, 10**400]
    assert set(map(type, taken)) == {int}


@pytest.mark.parametrize("value", [1.5, 0.0, np.inf, np.nan, True, np.True_, "3", None, 2j])
def test_other_values_are_not(value):
    with pytest.raises(RecipeError, match="n must be a whole number of at least 1"):
        whole_number("n", value)


def test_flags_are_what_plainly_means_yes_or_no():
    assert all(flag("f", value) is True for value in (True, 1, np.True_, np.int64(1)))
    assert all(flag("f", value) is False for value in (False, 0, np.False_, None))


@pytest.mark.parametrize("value", ["false", "", b"0", np.str_("no"), 2, 0.5, [], np.ones(2)])
def test_text_and_the_like_are_no_flags(value):
    with pytest.raises(RecipeError, match="overwrite must be True or False"):
        flag("overwrite", value)
