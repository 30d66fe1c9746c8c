"""Copying a checkpoint to a run's storage, so that a file that does not arrive is an error.

Ray Train uses `pyarrow.fs.copy_files`, which ignores an error on closing a file. That is when an
upload ends, so Ray would count a checkpoint that lacks a file, and delete the whole one before it.
"""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ray.train

from feeds.core.errors import StorageError

BLOCK = 16 << 20


def upload(checkpoint: Any, name: str) -> Any:
    """A `checkpoint_upload_fn` for `ray.train.report`."""
    storage = ray.train.get_context().get_storage()
    with tempfile.TemporaryDirectory() as empty:
        # Ray checks that this node sees the storage, and makes the folder.
        stored = storage.persist_current_checkpoint(
            ray.train.Checkpoint.from_directory(empty), name
        )

    def copy(file: Path) -> None:
        path = f"{stored.path}/{file.name}"
        try:
            with file.open("rb") as source, stored.filesystem.open_output_stream(path) as target:
                shutil.copyfileobj(source, target, BLOCK)
        except Exception as error:  # each file system has errors of its own
            raise StorageError(
                f"Cannot write {path}: {str(error).strip().rstrip('.')}. Earlier checkpoints are "
                "kept. Check the run's storage, and start the run again."
            ) from error

    with ThreadPoolExecutor() as threads:
        list(threads.map(copy, Path(checkpoint.path).iterdir()))
    return stored
