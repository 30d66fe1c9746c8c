"""The row-wise stages, as callables for anyone's own `Dataset.map_batches`."""

from typing import TYPE_CHECKING

from feeds.core.lazy import lazy_names

if TYPE_CHECKING:
    from feeds.stages.cast import Cast
    from feeds.stages.fill_null import FillNull
    from feeds.stages.normalize import Normalize
    from feeds.stages.pad import Pad
    from feeds.stages.select import Rename, Select
    from feeds.stages.shift import Shift
    from feeds.stages.slide import Slide
    from feeds.stages.stack import Stack
    from feeds.stages.tokenize import Tokenize
    from feeds.stages.unflatten import Unflatten

__all__ = [
    "Cast",
    "FillNull",
    "Normalize",
    "Pad",
    "Rename",
    "Select",
    "Shift",
    "Slide",
    "Stack",
    "Tokenize",
    "Unflatten",
]

_HOMES = {
    "Cast": "cast",
    "FillNull": "fill_null",
    "Normalize": "normalize",
    "Pad": "pad",
    "Rename": "select",
    "Select": "select",
    "Shift": "shift",
    "Slide": "slide",
    "Stack": "stack",
    "Tokenize": "tokenize",
    "Unflatten": "unflatten",
}

if not TYPE_CHECKING:
    __getattr__ = lazy_names(__name__, _HOMES)
