"""Nested Python values as JSON plus named tensors, and back.

What JSON holds as it is (None, booleans, integers, finite floats, strings, lists) stays as it is.
Any other value is an object with one key, its kind: `{"tuple": [0.9, 0.999]}`.
"""

import base64
import math
import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from feeds.core.errors import FeedWarning, RecipeError

MAX_DEPTH = 50

_COLLECTIONS: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float)}
_KINDS = {made: kind for kind, made in (_COLLECTIONS | _MAPPINGS).items()}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Flattener:
    """Gathers the tensors of the values that it is given, each named by its path."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._seen: dict[tuple[Any, ...], tuple[str, torch.Tensor]] = {}
        self._storages: set[int] = set()

    def flatten(self, value: Any, path: tuple[Any, ...]) -> Any:
        if len(path) > MAX_DEPTH:
            raise RecipeError(
                f"The state of {path[0]!r} holds itself, or is more than {MAX_DEPTH} levels deep."
            )
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is list:
            return self._each(value, path)
        if kind in _COLLECTIONS.values():
            return {_KINDS[kind]: self._each(value, path)}
        if kind in _MAPPINGS.values():
            items = {_KINDS[kind]: self._items(value, path)}
            if hasattr(value, "_metadata"):  # the versions of a model's layers
                return {"module": [items, self.flatten(value._metadata, (*path, "_metadata"))]}
            return items
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return {"default_dict": [value.default_factory.__name__, self._items(value, path)]}
        if kind is deque:
            return {"deque": [self._each(value, path), value.maxlen]}
        if kind in (torch.Tensor, torch.nn.Parameter) and not (value.is_quantized or value.is_meta):
            return self._tensor(value.detach().resolve_neg(), path)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcmMSU":
            if isinstance(value, np.ndarray) and kind not in (np.ndarray, np.memmap):
                _warn_of_change(path, kind.__name__, "a plain array, with no mask or unit")
            array = np.asarray(value)
            raw = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())
            about = [self._keep(raw, path), array.dtype.str, list(array.shape)]
            return {"array" if isinstance(value, np.ndarray) else "scalar": about}
        return _flat_leaf(value, path)

    def _each(self, values: Any, path: tuple[Any, ...]) -> list[Any]:
        return [self.flatten(value, (*path, index)) for index, value in enumerate(values)]

    def _items(self, mapping: Mapping[Any, Any], path: tuple[Any, ...]) -> list[list[Any]]:
        return [
            [self.flatten(key, (*path, "key")), self.flatten(value, (*path, key))]
            for key, value in mapping.items()
        ]

    def _tensor(self, tensor: torch.Tensor, path: tuple[Any, ...]) -> Any:
        if tensor.layout != torch.strided:
            if tensor.layout in (torch.sparse_bsr, torch.sparse_bsc):
                _warn_of_change(path, f"{tensor.layout} tensor", str(torch.sparse_coo))
            cells = (tensor if tensor.is_sparse else tensor.to_sparse()).coalesce()
            parts = self._each([cells.indices(), cells.values()], path)
            return {"sparse": [*parts, list(tensor.shape), str(tensor.layout)]}
        if tensor.is_complex():
            return {"complex_tensor": self._keep(torch.view_as_real(tensor.resolve_conj()), path)}
        return {"tensor": self._keep(tensor, path)}

    def _keep(self, tensor: torch.Tensor, path: tuple[Any, ...]) -> str:
        """The tensor's name. Tied weights are stored once."""
        view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if view not in self._seen:
            name = "/".join(map(str, path)).encode(errors="backslashreplace").decode()
            while name in self.tensors:
                name += "'"
            stored = tensor.cpu().contiguous()
            if stored.untyped_storage().data_ptr() in self._storages:
                stored = stored.clone()  # safetensors refuses two views of one storage
            self._storages.add(stored.untyped_storage().data_ptr())
            self.tensors[name] = stored
            self._seen[view] = name, tensor  # held, so that its address is not used again
        return self._seen[view][0]


def _flat_leaf(value: Any, path: tuple[Any, ...]) -> Any:
    kind = type(value)
    if kind in (bytes, bytearray):
        return {kind.__name__: base64.b64encode(value).decode()}
    if kind is complex:
        return {"complex": repr(value)}
    if kind is range:
        return {"range": [value.start, value.stop, value.step]}
    if kind in (torch.dtype, torch.device):
        return {kind.__name__: str(value)}
    remedy = "Have state_dict() return tensors, arrays, numbers, text and plain containers of them."
    if kind.__name__ in ("DTensor", "ShardedTensor"):
        remedy = "Save a sharded model with torch.distributed.checkpoint and ray.train.report."
    name = "quantized tensor" if getattr(value, "is_quantized", False) else kind.__name__
    if getattr(value, "is_meta", False):
        name, remedy = "tensor on the meta device", "Give the model its weights first."
    raise RecipeError(f"A checkpoint cannot hold {_where(path)}, which is a {name}. {remedy}")


def _warn_of_change(path: tuple[Any, ...], kind: str, loaded: str) -> None:
    warnings.warn(
        f"{_where(path)} is a {kind}, and a checkpoint gives it back as {loaded}. Have "
        "state_dict() return its parts as plain arrays or tensors.",
        FeedWarning,
        stacklevel=1,
    )


def _where(path: tuple[Any, ...]) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


def unflatten(tree: Any, tensor: Callable[[str], torch.Tensor]) -> Any:
    """The value that `Flattener.flatten` was given. Its tensors are on the CPU."""
    if isinstance(tree, list):
        return [unflatten(branch, tensor) for branch in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, flat),) = tree.items()
    body = unflatten(flat, tensor)
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](body)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(body))
    match kind, body:
        case "tensor", str():
            return tensor(body)
        case "complex_tensor", str():
            return torch.view_as_complex(tensor(body))
        case "sparse", [indices, values, shape, layout]:
            cells = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
            layouts = {str(one): one for one in (torch.sparse_csr, torch.sparse_csc)}
            return cells.to_sparse(layout=layouts[layout]) if layout in layouts else cells
        case (("array" | "scalar"), [name, str(dtype), shape]):
            array = np.frombuffer(tensor(name).numpy(), np.dtype(dtype)).reshape(shape)
            return array if kind == "array" else array[()]
        case "module", [state, metadata]:
            state._metadata = metadata
            return state
        case "default_dict", [factory, items]:
            return defaultdict(_FACTORIES[factory], items)
        case "deque", [values, most]:
            return deque(values, most)
        case "float", str():
            return float(body)
        case "complex", str():
            return complex(body)
        case "range", [start, stop, step]:
            return range(start, stop, step)
        case "bytes", str():
            return base64.b64decode(body)
        case "bytearray", str():
            return bytearray(base64.b64decode(body))
        case "dtype", str():
            return _DTYPES[body]
        case "device", str():
            return torch.device(body)
    raise ValueError(f"{kind!r} is no kind of value")
