"""Checkpoints to and from Ray Train."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray.train
from pyarrow.fs import FileType

from feeds.core.errors import RecipeError, StateError
from feeds.storage.places import full_path
from feeds.train import folder
from feeds.train.metrics import reportable
from feeds.train.upload import upload


def checkpoint(metrics: Mapping[str, Any] | None = None, **things: Any) -> None:
    """Reports `metrics` to Ray Train, with the state of `things` and each rank's random state.

    Every rank calls it after the same step. The metrics and the things are rank 0's.
    """
    folder.check_things(things, "state_dict")
    reported = reportable({} if metrics is None else metrics)
    rank, ranks = _seat("checkpoint")
    with tempfile.TemporaryDirectory(prefix="feeds-checkpoint-") as path:
        folder.save(Path(path), reported, things, rank=rank, ranks=ranks)
        written = ray.train.Checkpoint.from_directory(path)
        ray.train.report(reported, checkpoint=written, checkpoint_upload_fn=upload)


def restore(**things: Any) -> dict[str, Any] | None:
    """Loads the run's latest checkpoint into `things`, at any world size, and returns its metrics.

    Every rank calls it, and gets its random state back. Without a checkpoint it returns None.
    """
    folder.check_things(things, "load_state_dict")
    rank, _ = _seat("restore")
    latest = ray.train.get_checkpoint()
    return None if latest is None else _load(latest, things, rank)


def load(
    source: "ray.train.Checkpoint | str | os.PathLike[str]", /, **things: Any
) -> dict[str, Any]:
    """Loads a checkpoint, or its folder or URI, into `things`, and returns its metrics.

    It needs no cluster, and leaves the random state alone.
    """
    folder.check_things(things, "load_state_dict")
    if isinstance(source, str | os.PathLike) and not isinstance(source, ray.train.Checkpoint):
        source = ray.train.Checkpoint(full_path(source, "load()", any_scheme=True))
    if not isinstance(source, ray.train.Checkpoint):
        raise RecipeError(f"load() takes a ray.train.Checkpoint or its folder, not {source!r}.")
    filesystem: Any = source.filesystem
    if filesystem.get_file_info(source.path).type != FileType.Directory:
        raise StateError(f"There is no checkpoint folder {source.path}.")
    return _load(source, things, None)


def _load(source: Any, things: Mapping[str, Any], rank: int | None) -> dict[str, Any]:
    with source.as_directory() as path:
        return folder.load(Path(path), things, where=source.path, rank=rank)


def _seat(call: str) -> tuple[int, int]:
    try:
        context = ray.train.get_context()
        return context.get_world_rank(), context.get_world_size()
    except (RuntimeError, DeprecationWarning):  # the latter in a Ray Tune trial
        raise RecipeError(
            f"feeds.train.{call}() works inside a Ray Train worker's training function. "
            "Elsewhere, feeds.train.load() reads a checkpoint."
        ) from None
