"""A job's first batches, ahead of the window that they are from.

Putting a window into fresh memory takes longer than decoding it from a local disk. So the first
window of all is read twice: for its first rows alone, and then for the rest.
"""

from collections.abc import Iterator
from dataclasses import replace

from feeds.planner.plan import Plan
from feeds.stages.cache import Cache
from feeds.tasks.pools import Pool
from feeds.tasks.work import Work

MIN_BYTES = 256 << 20  # of the window
MAX_BYTES = 4 << 30  # a larger one may not stay in the page cache
SHARE = 16  # the opening is this part of the window


def with_opening(windows: Iterator[list[Pool]], plan: Plan, work: Work) -> Iterator[list[Pool]]:
    """It goes by the plan alone, since ranks that read apart must agree on the rounds."""
    for pools in windows:
        is_first = pools[0].window.key[:2] == (0, 0)
        if is_first and len(pools) > 1 and all(p.rows for p in pools) and _pays(plan, work):
            yield [replace(pool, is_opening=True, opening=SHARE) for pool in pools]
            pools = [replace(pool, opening=SHARE) for pool in pools]
        yield pools


def _pays(plan: Plan, work: Work) -> bool:
    recipe = plan.recipe
    return (
        MIN_BYTES <= plan.window_bytes <= MAX_BYTES
        and work.rounds < SHARE
        and not (work.slice_stages or plan.layout.is_dry or recipe.parts or recipe.shares_cells)
        and recipe.listed.is_quick_to_read
        and work.pool_stages.shuffles_what_is_read
        and not any(stage.is_costly or isinstance(stage, Cache) for stage in recipe.stages)
    )
