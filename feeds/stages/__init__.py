"""The row-wise stages, as callables for anyone's own `Dataset.map_batches`."""

from feeds.stages.cast import Cast
from feeds.stages.fill_null import FillNull
from feeds.stages.select import Rename, Select
from feeds.stages.stack import Stack

__all__ = ["Cast", "FillNull", "Rename", "Select", "Stack"]
