"""States of the first release give its rows, on each rank, for the rest of the run."""

import json
from functools import cache

import pytest

from tests.releases.recipes import RANKS, RECORD, digests_after, recipes

RECORDED = json.loads(RECORD.read_text())
made = cache(recipes)


@pytest.mark.parametrize("name", RECORDED)
def test_a_state_resumes_in_its_old_order(name):
    for saved in RECORDED[name]:
        found = [digests_after(made()[name], saved["state"], n, local=True) for n in RANKS]
        assert found == saved["digests"]


@pytest.mark.parametrize("name", ["random filter", "max_tokens", "mix of packed"])
def test_it_does_so_on_ray(ray_cluster, name):
    saved = RECORDED[name][1]
    assert digests_after(made()[name], saved["state"], 3, ranks_per_node=2) == saved["digests"][1]


@pytest.mark.parametrize("name", ["calls", "mix shuffled", "renamed, stacked, cast, filtered"])
def test_a_resumed_run_saves_states_that_keep_the_old_order(name):
    saved = RECORDED[name][1]
    with made()[name].loader(local=True) as loader:
        loader.load_state_dict(saved["state"])
        again = json.loads(json.dumps(loader.state_dict()))
    assert digests_after(made()[name], again, 1, local=True) == saved["digests"][0]
