"""A torch module that runs another one piece by piece."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from types import EllipsisType
from typing import Any, Literal

import torch

from feeds.core.errors import DataError, RecipeError, nearest_names, one_of, whole_number
from feeds.core.schema import column_names
from feeds.order.windows import Grid
from feeds.windows import arrays, outputs, sliding
from feeds.windows.canvas import BLENDS, Blend, Canvas, Pattern
from feeds.windows.outputs import Scale
from feeds.windows.sliding import SlidingWindow

Keys = str | Iterable[str] | None
Origin = tuple[int, ...]

TENSOR = "tensor"  # the key under which a plain module's input and output go


class Sliced(torch.nn.Module):
    """Runs `module`, from dict to dict, on each piece of the `slice` keys, repeating the others.

    The window includes the batch axis. The `unslice` keys of the output are stitched: by default
    those of `slice`, with None none. Any other output comes as a list with an entry for each call.
    `shape` is the stitched shape, where the input does not give it: without `slice` keys, `module`
    runs once and returns lists of pieces. Outside `mode`, `module` runs on the whole batch.
    `pieces_per_call` joins several pieces along the batch axis: faster, at a cost in memory.

    Without `slice`, `module` goes from one tensor to another. `scale` is an output's size over the
    input's. An output may have other whole axes than the input, such as one of classes.
    """

    _has_warned = False  # once, though inputs may come in many shapes

    def __init__(
        self,
        module: Callable[[Any], Any],
        window: SlidingWindow,
        *,
        slice: Keys | EllipsisType = ...,
        unslice: Keys | EllipsisType = ...,
        shape: Sequence[int] | None = None,
        blend: Blend = "avg",
        mode: Literal["train", "eval"] | None = None,
        pieces_per_call: int = 1,
        scale: Scale = 1,
    ) -> None:
        super().__init__()
        if not callable(module):
            raise RecipeError(f"Sliced takes a module or a function, not {module!r}.")
        one_of("Sliced's blend", blend, BLENDS)
        one_of("Sliced's mode", mode, (None, "train", "eval"))
        self.module = module
        self._window = sliding.require_window(window, "Sliced")
        self._is_plain = slice is ...
        if self._is_plain and unslice is not ...:
            raise RecipeError("Sliced: unslice= names keys of a dict, so it needs slice= too.")
        self._slice = (TENSOR,) if slice is ... else _keys(slice, "Sliced's slice")
        self._scales = outputs.scales_of(window, scale, "Sliced", first=1)
        self._unslice = self._slice if unslice is ... else _keys(unslice, "Sliced's unslice")
        self._shape = None if shape is None else sliding.grid_of(window, shape, "Sliced").shape
        self._blend, self._mode = blend, mode
        self._per_call = whole_number("Sliced's pieces_per_call", pieces_per_call)
        if not self._slice and not (self._unslice and self._shape):
            raise RecipeError("Sliced needs keys to slice, or else keys to unslice and a shape.")
        if self._per_call > 1 and 0 not in sliding.kept_axes(window):
            raise RecipeError(
                f"Sliced joins pieces along the batch axis, which {window} squeezes away. Leave "
                "out pieces_per_call, or give that axis the size -1."
            )

    def forward(self, batch: Any) -> Any:
        if not self._is_plain:
            return self._forward(batch)
        if not isinstance(batch, torch.Tensor):
            raise RecipeError(
                f"Sliced got a {type(batch).__name__}, not a tensor. For a module from dict to "
                "dict, name the keys to cut in slice=."
            )
        return self._forward({TENSOR: batch})[TENSOR]

    def extra_repr(self) -> str:
        keys = f", slice={self._slice}, unslice={self._unslice}"
        return f"{self._window}{'' if self._is_plain else keys}"

    def _forward(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if self._mode not in (None, "train" if self.training else "eval"):
            return self._call(batch, ())
        if self._slice:
            return self._piecewise(batch, self._grid(batch))
        output, pattern = self._call(batch, self._unslice), self._pattern(self._shape or ())
        for key in self._unslice:
            if len(pieces := list(output[key])) != pattern.grid.count:
                raise DataError(
                    f"Sliced: output {key!r} has {len(pieces)} pieces, but {self._window} cuts "
                    f"shape={self._shape} into {pattern.grid.count}. Return every piece."
                )
            stitch = _Blending(key, pattern)
            stitch.add(pieces, list(pattern.grid))
            output[key] = stitch.finish()
        return output

    def _pattern(self, shape: Sequence[int]) -> Pattern:
        pattern = sliding.pattern_of(self._window, shape, self._blend, "Sliced")
        pattern = outputs.scaled(pattern, self._scales, "Sliced")
        if self._unslice and not self._has_warned and pattern.uncovered_share():
            self._has_warned = True
            sliding.warn_of_gaps(self._window, pattern, "Sliced")
        return pattern

    def _piecewise(self, batch: Mapping[str, Any], grid: Grid) -> dict[str, Any]:
        pattern = self._pattern(self._shape or grid.shape)
        if pattern.grid.count != grid.count:
            raise DataError(
                f"Sliced: the input, {grid.shape}, has {grid.count} pieces, but "
                f"shape={self._shape} takes {pattern.grid.count}. Leave shape out."
            )
        stitches = {key: _Blending(key, pattern) for key in self._unslice}
        listed: dict[str, list[Any]] = {}
        repeated: set[str] = set()
        for origins, inputs in self._calls(batch, grid.shape[0], pattern.grid):
            for key, value in self._call(inputs, self._unslice).items():
                if key in stitches:
                    stitches[key].add(_parted(key, value, len(origins)), origins)
                elif key in inputs and key not in self._slice and value is inputs[key]:
                    repeated.add(key)
                else:
                    listed.setdefault(key, []).append(value)
        stitched = {key: stitch.finish() for key, stitch in stitches.items()}
        return {key: batch[key] for key in batch if key in repeated} | listed | stitched

    def _grid(self, batch: Mapping[str, Any]) -> Grid:
        _require(batch, self._slice, "the batch")
        grids: dict[str, Grid] = {}
        for key in self._slice:
            if not isinstance(batch[key], torch.Tensor):
                raise DataError(f"Sliced: {key!r} is a {type(batch[key]).__name__}, not a tensor.")
            grids[key] = sliding.grid_of(self._window, batch[key].shape, f"Sliced, key {key!r}")
        shapes = {key: grid.shape for key, grid in grids.items()}
        cut = [axis for axis, size in enumerate(self._window.size) if size > 0]
        if len({tuple(shape[axis] for axis in cut) for shape in shapes.values()}) > 1:
            raise DataError(
                "Sliced: keys that are cut together must be equally long on the axes that are "
                f"cut, but their shapes are {shapes}."
            )
        if not (grid := grids[self._slice[0]]).count:
            raise DataError(
                f'Sliced: {self._window} cuts no piece from {shapes}. Use edge="constant", '
                '"mirror" or "partial" for inputs that are smaller than the window.'
            )
        return grid

    def _calls(
        self, batch: Mapping[str, Any], rows: int, origins: Iterable[Origin]
    ) -> Iterator[tuple[list[Origin], dict[str, Any]]]:
        cuts = [sliding.pieces_of(self._window, batch[key], f"key {key!r}") for key in self._slice]
        pieces = zip(origins, zip(*cuts, strict=True), strict=True)
        for _, alike in groupby(pieces, key=lambda piece: piece[1][0].shape):
            while group := list(islice(alike, self._per_call)):
                inputs = {key: _repeated(value, rows, len(group)) for key, value in batch.items()
                          if key not in self._slice}  # fmt: skip
                for index, key in enumerate(self._slice):
                    inputs[key] = _joined([tensors[index] for _, tensors in group])
                yield [origin for origin, _ in group], {key: inputs[key] for key in batch}

    def _call(self, inputs: Mapping[str, Any], needed: Sequence[str]) -> dict[str, Any]:
        if self._is_plain:
            return {TENSOR: self.module(inputs[TENSOR])}
        output = self.module(dict(inputs))
        _require(output, needed, "the module's output")
        return dict(output)


class _Blending:
    """One output. Its first piece shows which axes it has."""

    def __init__(self, key: str, pattern: Pattern) -> None:
        self._key, self._pattern = key, pattern
        self._axes: list[int | None] = []
        self._canvas = Canvas(pattern)

    def add(self, pieces: Sequence[Any], origins: Sequence[Origin]) -> None:
        try:
            if pieces and not self._axes:
                shape = arrays.as_numbers(pieces[0], "a piece").shape
                self._axes = outputs.axes_for(self._pattern, shape)
                self._canvas = Canvas(outputs.arranged(self._pattern, self._axes))
            for piece, origin in zip(pieces, origins, strict=True):
                self._canvas.add(piece, [0 if at is None else origin[at] for at in self._axes])
        except DataError as error:
            raise DataError(f"Sliced, output {self._key!r}: {error}") from None

    def finish(self) -> Any:
        return self._canvas.finish()


def _keys(keys: Keys, what: str) -> tuple[str, ...]:
    return () if keys is None or keys in ([], ()) else column_names(keys, what)


def _require(values: object, keys: Sequence[str], what: str) -> None:
    if not isinstance(values, Mapping):
        raise RecipeError(f"Sliced: {what} must be a dict, not a {type(values).__name__}.")
    for key in keys:
        if key not in values:
            raise RecipeError(
                f"Sliced: {what} has no key {key!r}. {nearest_names(key, map(str, values))} Name "
                "the inputs to cut in slice=, and the outputs to stitch in unslice=."
            )


def _joined(pieces: list[torch.Tensor]) -> torch.Tensor:
    """A copy, because a module that works in place would spoil the pieces that overlap a view."""
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0].clone()


def _repeated(value: Any, rows: int, times: int) -> Any:
    """What has an entry for each row of the batch gets one for each row of the call."""
    if times > 1 and isinstance(value, torch.Tensor) and value.shape[:1] == (rows,):
        return torch.cat([value] * times)
    return value * times if times > 1 and isinstance(value, list) and len(value) == rows else value


def _parted(key: str, value: Any, count: int) -> Sequence[torch.Tensor]:
    """The output of a call, as the pieces that it was given."""
    if not isinstance(value, torch.Tensor):
        raise DataError(f"Sliced: output {key!r} is a {type(value).__name__}, not a tensor.")
    if count > 1 and (not value.ndim or len(value) % count):
        raise DataError(
            f"Sliced: output {key!r} has shape {tuple(value.shape)}, whose first axis cannot be "
            f"shared among the {count} pieces of the call."
        )
    return value.unflatten(0, (count, -1)).unbind() if count > 1 else [value]
