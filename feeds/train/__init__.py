"""Ray Train checkpoints of anything with a `state_dict`. They hold no pickle."""

from typing import TYPE_CHECKING

from feeds.core.lazy import lazy_names

if TYPE_CHECKING:
    from feeds.train.reporting import checkpoint, load, restore

__all__ = ["checkpoint", "load", "restore"]

if not TYPE_CHECKING:
    __getattr__ = lazy_names(__name__, dict.fromkeys(__all__, "reporting"))
