"""A checkpoint's folder: rank 0 writes the things, and every rank its own random state."""

import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from feeds.core.errors import FeedError, FeedWarning, RecipeError, StateError
from feeds.train import files, randomness

THINGS = "checkpoint"


def save(
    folder: Path, metrics: dict[str, Any], things: Mapping[str, Any], *, rank: int, ranks: int
) -> None:
    """Writes this rank's part."""
    if rank == 0:
        states = {name: _bare(thing).state_dict() for name, thing in things.items()}
        files.write(folder, THINGS, states, metrics=metrics, ranks=ranks)
    files.write(folder, f"random-{rank}", {"random": randomness.random_state()})


def load(
    folder: Path, things: Mapping[str, Any], *, where: str, rank: int | None = None
) -> dict[str, Any]:
    """Loads the things and returns the metrics. Given a rank, it sets the random state too."""
    states, about = files.read(folder, THINGS, things, where)
    metrics, ranks = about.get("metrics"), about.get("ranks")
    if not (isinstance(metrics, dict) and isinstance(ranks, int)):
        raise StateError(f"The checkpoint in {where} is damaged. Use an earlier one.")
    for name, thing in things.items():
        try:
            _bare(thing).load_state_dict(states[name])
        except (FeedError, LookupError, RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, FeedError) and error.retryable:
                raise
            raise StateError(
                f"{name!r} does not fit the checkpoint in {where}: {error}\n"
                "To start afresh, give the run another name."
            ) from None
        if rank is not None and isinstance(thing, torch.nn.Module):
            _warn_of_rounding(name, _bare(thing), states[name])
    if rank is not None:
        saved, _ = files.read(folder, f"random-{rank if rank < ranks else 0}", ["random"], where)
        if rank < ranks:
            randomness.set_random_state(saved["random"])
        else:
            randomness.seed_new_rank(saved["random"], rank)
    return metrics


def check_things(things: Mapping[str, Any], method: str) -> None:
    for name, thing in things.items():
        if not callable(getattr(thing, method, None)):
            raise RecipeError(
                f"{name!r} is a {type(thing).__name__}, which has no {method}(). Pass the model, "
                "optimizer or loader itself; plain numbers go in the metrics."
            )
        fsdp = sys.modules.get("torch.distributed.fsdp")
        parts = thing.modules() if isinstance(thing, torch.nn.Module) else ()
        if fsdp and any(isinstance(part, fsdp.FullyShardedDataParallel) for part in parts):
            raise RecipeError(
                f"{name!r} is sharded, and a checkpoint holds rank 0's state only. Save it with "
                "torch.distributed.checkpoint and ray.train.report."
            )


def _warn_of_rounding(name: str, model: torch.nn.Module, saved: Mapping[str, Any]) -> None:
    """load_state_dict casts in silence, and a resumed run would then not go on exactly."""
    for key, now in model.state_dict().items():
        then = saved.get(key)
        if not (isinstance(now, torch.Tensor) and isinstance(then, torch.Tensor)):
            continue
        if now.dtype != then.dtype and not torch.equal(then.to(now.dtype).to(then.dtype), then):
            warnings.warn(
                f"{name}[{key!r}] was saved as {then.dtype}, and is rounded to the model's "
                f"{now.dtype}. Build the model as it was saved, or give the run another name.",
                FeedWarning,
                stacklevel=1,
            )
            return


def _bare(thing: Any) -> Any:
    """Without the wrappers that would put "module." or "_orig_mod." before every key."""
    if isinstance(thing, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _bare(thing.module)
    if isinstance(thing, torch.nn.Module) and "_orig_mod" in thing._modules:
        return _bare(thing._orig_mod)
    return thing
