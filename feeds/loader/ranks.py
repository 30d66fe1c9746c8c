"""Which rank this process is, among which others, and the name under which they share a read."""

import itertools
import os
import sys
import uuid
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from feeds.core.errors import FeedWarning, RecipeError

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_calls: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


@dataclass(frozen=True, kw_only=True)
class Peers:
    """The ranks that divide a feed's rows, as one of them sees them."""

    rank: int = 0
    ranks: int = 1
    per_node: int = 1
    run: str = ""  # names this start of the processes
    world_rank: int = 0
    world_size: int = 1  # more than `ranks` where other groups divide the same rows
    group: str = ""  # its world ranks, if it is a torch.distributed group


def find_peers(group: Any) -> Peers:
    """Those of `group`, or else Ray Train's workers. It waits for no other rank."""
    if group is not None:
        return _peers_in(group)
    if not in_ray_train():
        return Peers()
    import ray.train

    context, runtime = ray.train.get_context(), ray.get_runtime_context()
    return Peers(
        rank=context.get_world_rank(),
        ranks=context.get_world_size(),
        per_node=context.get_local_world_size(),
        # Every start of the workers has its own placement group, and so its own dealers.
        run=f"{context.get_experiment_name()}-{runtime.get_placement_group_id()}",
        world_rank=context.get_world_rank(),
        world_size=context.get_world_size(),
    )


def agreed(topic: str, proposal: str) -> str:
    """The first proposal of any rank. Unlike a collective, this cannot hang, and needs no GPU."""
    store = default_group().get_group_store()
    return str(store.compare_set(f"feeds/{topic}", "", proposal).decode())


def next_call(kind: str) -> str:
    """Ranks make their loaders in the same order, so this tells which belong together."""
    return f"{kind}-{next(_calls[kind])}"


def default_group() -> Any:
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


def in_ray_train() -> bool:
    if (train := sys.modules.get("ray.train")) is None:
        return False
    try:
        train.get_context().get_world_rank()
    except (RuntimeError, DeprecationWarning):  # the second is raised in a Ray Tune trial
        return False
    return True


def check_group(group: Any, *, distributed: bool) -> None:
    if group is None:
        return
    if not distributed:
        raise RecipeError("group= divides the rows, and distributed=False does not. Give one.")
    if not isinstance(group, dist.ProcessGroup):  # new_group gives other ranks a number
        raise RecipeError(
            f"group must be a torch.distributed group that this rank is in, not {group!r:.80}. "
            'Of a device mesh, pass mesh.get_group("dp").'
        )


def warn_if_among_several(remedy: str) -> None:
    """For a process that is about to get every row."""
    launched = os.environ.get("WORLD_SIZE", "")
    ranks = dist.get_world_size() if default_group() else int(launched.isdecimal() and launched)
    if ranks > 1:
        warn(
            f"This process is one of {ranks}, and each will get every row. {remedy} If all should "
            "get the same rows, pass distributed=False."
        )


def warn_if_on_separate_rays(session: str) -> None:
    if agreed("ray", session) != session:
        warn(
            "The ranks are not on one Ray cluster, so each reads all of the data. Start one with "
            "`ray start --head` and set RAY_ADDRESS, or pass local=True to do without Ray."
        )


def refuse_dataloader_worker(rank: int, ranks: int) -> None:
    """But for one of `Feed.shards` in each worker, where every row does come once."""
    if (worker := get_worker_info()) is None:
        return
    if ranks == 1 or ranks % worker.num_workers or rank % worker.num_workers != worker.id:
        raise RecipeError(
            "A loader cannot run in a DataLoader's worker: each worker would give the same "
            "batches, and the state would not move. Use feed.dataloader(), which needs no workers."
        )


def warn(message: str) -> None:
    """At the user's own line, so that Python shows it once for each."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE + os.sep):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FeedWarning, stacklevel=level)


def _peers_in(group: Any) -> Peers:
    ranks, world = dist.get_world_size(group), dist.get_world_size()
    # Nodes may differ, and groups that get equal batches must cut them alike: one answer for all.
    on_node = int(agreed("ranks on a node", os.environ.get("LOCAL_WORLD_SIZE") or str(world)))
    return Peers(
        rank=dist.get_rank(group),
        ranks=ranks,
        per_node=min(max(on_node * ranks // world, 1), ranks),
        run=agreed("run", uuid.uuid4().hex),
        world_rank=dist.get_rank(),
        world_size=world,
        group=str(dist.get_process_group_ranks(group)),
    )
