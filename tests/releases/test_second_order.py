"""States of version 2 give the rows that they gave when they were recorded."""

import json
from functools import cache

import pytest

from tests.releases.recipes import RANKS, digests_after, recipes
from tests.releases.record_states import STATES

RECORDED = json.loads(STATES.read_text())
made = cache(recipes)


@pytest.mark.parametrize("name", RECORDED)
def test_a_state_resumes_in_its_order(name):
    for saved in RECORDED[name]:
        assert (saved["state"]["version"], saved["state"]["order"]) == (2, 2)
        found = [digests_after(made()[name], saved["state"], n, local=True) for n in RANKS]
        assert found == saved["digests"]
