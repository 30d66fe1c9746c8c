"""Named values in a pair of files, NAME.json and NAME.safetensors."""

import errno
import json
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from feeds.core.errors import StateError, nearest_names
from feeds.core.versions import readable_version
from feeds.storage.disk_faults import disk_error
from feeds.train.tree import Flattener, unflatten

FORMAT = "feeds checkpoint"
VERSION = 1

_DAMAGE = (
    AttributeError,
    LookupError,
    OSError,
    OverflowError,
    RuntimeError,
    SafetensorError,
    TypeError,
    ValueError,
)


def write(folder: Path, name: str, values: Mapping[str, Any], **about: Any) -> None:
    """`about` is for what describes the values: their names cannot clash with it."""
    flattener = Flattener()
    flat = {key: flattener.flatten(value, (key,)) for key, value in values.items()}
    notes = {key: flattener.flatten(value, (key,)) for key, value in about.items()}
    tensors = folder / f"{name}.safetensors"
    try:
        save_file(flattener.tensors, tensors)
        head = {"format": FORMAT, "version": VERSION, "tensors_crc32": _crc32(tensors)}
        text = json.dumps({**head, "about": notes, "values": flat}, allow_nan=False)
        (folder / f"{name}.json").write_text(text + "\n", encoding="ascii")
    except (OSError, SafetensorError) as error:
        if fault := _disk_fault(error):
            raise disk_error("write", f"a checkpoint under {folder.parent}", fault) from None
        raise


def read(
    folder: Path, name: str, wanted: Iterable[str], where: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The wanted values, and what was written about them. Errors call the folder `where`."""
    index, tensors = folder / f"{name}.json", folder / f"{name}.safetensors"
    try:
        if not index.is_file():
            raise StateError(
                f"{where} has no {index.name}. Give a folder that feeds.train.checkpoint wrote."
            )
        saved = json.loads(index.read_bytes())
        _check_version(saved, where)
        if saved["tensors_crc32"] != _crc32(tensors):
            raise ValueError(f"{tensors.name} does not match its checksum")
        with safe_open(tensors, framework="pt") as opened:

            def restored(tree: Any) -> Any:
                # A copy, as the file is mapped and may be deleted.
                return unflatten(tree, lambda key: opened.get_tensor(key).clone())

            values = {key: restored(_named(saved["values"], key, where)) for key in wanted}
            return values, {key: restored(tree) for key, tree in saved["about"].items()}
    except _DAMAGE as error:
        if fault := _disk_fault(error):
            raise disk_error("read", f"the checkpoint in {where}", fault) from None
        raise StateError(
            f"The checkpoint in {where} is damaged ({error!r}). Use an earlier one."
        ) from None


def _disk_fault(error: Exception) -> OSError | None:
    """The system's error, if it says nothing against the files."""
    if code := re.search(r"\(os error (\d+)\)", str(error)):  # safetensors gives only this text
        error = OSError(int(code[1]), "")
    return error if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT) else None


def _check_version(saved: Any, where: str) -> None:
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise StateError(f"The checkpoint in {where} was not written by feeds.train.checkpoint.")
    readable_version(saved["version"], VERSION, f"The checkpoint in {where}", StateError)


def _named(values: Mapping[str, Any], key: str, where: str) -> Any:
    if key not in values:
        raise StateError(f"The checkpoint in {where} has no {key!r}. {nearest_names(key, values)}")
    return values[key]


def _crc32(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
    return crc
