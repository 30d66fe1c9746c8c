"""What Lightning, Accelerate and Hugging Face's Trainer do with a DataLoader without telling it.

They read ahead, skip batches and count epochs out of its sight, so it looks for them among its
callers when a loop starts. None of them is imported unless the program has done so.
"""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch

from feeds.core.errors import RecipeError

_LIGHTNING = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")
_ACCELERATE = "accelerate.data_loader"
_TRAINER = "transformers.trainer"
_RAY_TRAIN = "ray.train.torch.train_loop_utils"
_STATE_NAME = "feeds.dataloader"


@dataclass
class Caller:
    """What is known of the code that runs a loop. The defaults are a script's."""

    epoch: int | None = None  # by its own count
    is_mid_epoch: bool = False  # it has counted batches of this epoch, before a checkpoint
    leaves_rows: bool = False  # it resumed from the middle of an epoch, and starts the next
    reads_ahead: bool = False  # it holds one batch that it has yet to train on
    discards: int = 0  # the first batches, in the belief that the loop starts its epoch again
    replicas: int | None = None  # of the model, each of which needs rows of its own
    checkpoint: dict[str, Any] | None = None  # it saves this, and asks for no state

    @property
    def saved(self) -> Any:
        return self.checkpoint.get(_STATE_NAME) if self.checkpoint else None

    def save(self, state: dict[str, Any]) -> None:
        assert self.checkpoint is not None
        self.checkpoint[_STATE_NAME] = state


def find_caller(dataset: object) -> Caller:
    """Call it from the iterator of `dataset`."""
    caller = Caller()
    if state := _accelerator_state():
        twins = getattr(state.parallelism_config, "non_data_parallel_size", 1)
        caller.replicas = state.num_processes // twins if twins > 1 else None
    for skipping in _callers_in(_ACCELERATE):
        caller.discards = getattr(skipping, "skip_batches", caller.discards)
    caller.reads_ahead = any(hasattr(one, "next_batch") for one in _callers_in(_RAY_TRAIN))
    _ask_lightning(caller)
    if trainer := next(iter(_callers_in(_TRAINER)), None):
        _ask_trainer(caller, trainer, dataset)
    return caller


def accelerator_device() -> torch.device | None:
    return state.device if (state := _accelerator_state()) else None


class _EndMark:
    """Accelerate ends an accumulation of gradients on the batch for which this is set."""

    end_of_dataloader = False
    remainder = -1  # it has no copies of rows to remove


@contextlib.contextmanager
def end_mark() -> Iterator[_EndMark | None]:
    if not _accelerator_state():
        yield None
        return
    gradients = sys.modules["accelerate.state"].GradientState()
    gradients._add_dataloader(mark := _EndMark())
    try:
        yield mark
    finally:
        if gradients.initialized:  # a loop may outlast its Accelerator
            gradients._remove_dataloader(mark)


def refuse_second_sharding(ranks: int) -> None:
    """Call it from the iterator of a loader that has one of `ranks` shares."""
    if ranks == 1 or _ACCELERATE not in sys.modules:
        return
    sharders = ("IterableDatasetShard", "DataLoaderDispatcher")
    if any(
        type(one).__name__ in sharders and getattr(one, "state", one).num_processes > 1
        for one in _callers_in(_ACCELERATE)
    ):
        raise RecipeError(
            f"This loader has one of {ranks} shares of the rows, and Accelerate divides it again, "
            "so most rows would be left out. Give feed.dataloader() itself to accelerator.prepare, "
            "or return it from the Trainer's get_train_dataloader."
        )


def not_a_dataset() -> RecipeError:
    return RecipeError(
        "A loader gives whole batches in order, so it cannot be the dataset of a DataLoader. Use "
        "feed.dataloader() in that DataLoader's place. For Hugging Face's Trainer, return it from "
        "get_train_dataloader and get_eval_dataloader."
    )


def _ask_lightning(caller: Caller) -> None:
    for one in _callers_in(*_LIGHTNING):
        if getattr(one, "prefetch_batches", 0):
            caller.reads_ahead = one.length is None
        if trainer := getattr(one, "trainer", None):
            # On a resume it takes the first batch before it calls set_epoch.
            caller.epoch = trainer.fit_loop.epoch_progress.current.processed
            caller.is_mid_epoch = trainer.fit_loop.epoch_loop.batch_progress.current.ready > 0
            caller.leaves_rows = _has_unused_state(trainer)
            caller.replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas")
            return


def _has_unused_state(trainer: Any) -> bool:
    """Lightning loads no state for an epoch that it counts as finished, as after `max_steps`."""
    limit = trainer.limit_train_batches
    if isinstance(limit, int) or limit < 1 or trainer.evaluating or trainer.sanity_checking:
        return False
    unused = getattr(trainer.fit_loop, "_combined_loader_states_to_load", ())
    return any("recipe" in state and state["row"] for state in unused)


def _ask_trainer(caller: Caller, trainer: Any, dataset: object) -> None:
    if (twins := trainer.get_tp_size()) > 1 and caller.replicas is None:
        caller.replicas = trainer.args.world_size // twins
    if any(frame.f_code.co_name == "evaluation_loop" for frame in _frames_in(_TRAINER)):
        # It puts its own back after each evaluation.
        trainer.gather_function = partial(_gather_unequal, trainer.accelerator)
    elif getattr(trainer.callback_handler.train_dataloader, "dataset", None) is dataset:
        caller.epoch = int(trainer.state.epoch or 0)
        # Its own resume counts steps, which finds the place only if all epochs have a known length.
        caller.checkpoint = trainer.state.stateful_callbacks
        caller.is_mid_epoch = bool(caller.saved)


def _gather_unequal(accelerator: Any, tensors: Any) -> Any:
    """Accelerate's own needs as many rows on every rank, which an epoch's last step may lack."""

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        sizes = accelerator.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        filler = tensor.new_zeros(max(sizes) - len(tensor), *tensor.shape[1:])
        parts = accelerator.gather(torch.cat([tensor, filler])).split(max(sizes))
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    return sys.modules["accelerate.utils"].recursively_apply(gather, tensors)


def _accelerator_state() -> Any:
    module = sys.modules.get("accelerate.state")
    return module.AcceleratorState() if module and module.is_initialized() else None


def _callers_in(*modules: str) -> list[Any]:
    """The objects from those modules whose methods are running, the nearest first."""
    return [frame.f_locals["self"] for frame in _frames_in(*modules) if "self" in frame.f_locals]


def _frames_in(*modules: str) -> list[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return [frame for frame in frames if frame.f_globals.get("__name__", "").startswith(modules)]
