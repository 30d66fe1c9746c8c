"""A loader as the torch DataLoader that other trainers expect."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import torch
from torch.utils.data import DataLoader, IterableDataset

from feeds.core.errors import RecipeError, flag, whole_number
from feeds.loader import frameworks, ranks
from feeds.loader.loader import Loader
from feeds.loader.making import loader_among, make_delivery, on_workers_device
from feeds.order.dealing import Seating
from feeds.recipe.recipe import Recipe
from feeds.runtime.options import Options

State = dict[str, Any]

# In a state that was taken after a pass's last batch, but before its loop ended.
_LOOP_IS_OPEN = "loop_is_open"


def make_dataloader(
    recipe: Recipe, *, distributed: bool = True, group: Any = None, **loader_options: Any
) -> "FeedDataLoader":
    ranks.check_group(group, distributed=(distributed := flag("distributed", distributed)))
    options = Options(**loader_options)
    make_delivery(recipe, options, Seating(1, 1))  # a bad recipe fails here, not in the trainer
    return FeedDataLoader(_Passes(recipe, options, group, distributed))


class FeedDataLoader(DataLoader[Any]):
    """This rank's batches. `Feed.dataloader` makes it.

    Each loop is a new pass over the feed, unless a state was just loaded.
    """

    dataset: "_Passes"
    _is_accelerate_prepared = True  # so that `prepare` does not divide the rows again
    use_stateful_dataloader = True  # so that `save_state` and `load_state` include it

    # Lightning makes it anew for `predict`, with these arguments.
    def __init__(
        self, dataset: "_Passes", sampler: None = None, batch_sampler: None = None
    ) -> None:
        # Accelerate skips batches in a plain DataLoader with these settings, which would draw
        # from torch's global generator if it had none of its own.
        super().__init__(dataset, batch_size=None, collate_fn=_as_is, generator=torch.Generator())
        vars(self)["sampler"] = dataset  # for sampler.set_epoch

    def __iter__(self) -> Any:
        return iter(self.dataset)

    def __len__(self) -> int:
        """The steps in a pass."""
        return self.dataset.steps()

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: object) -> NoReturn:
        raise frameworks.not_a_dataset()

    def __reduce__(self) -> tuple[Any, ...]:
        return FeedDataLoader, (self.dataset,)  # a generator cannot go to a spawned process

    @property
    def epoch(self) -> int:
        """The number of the pass that is under way, or else of the next one."""
        return self.dataset.number()

    @property
    def global_rows(self) -> int:
        """As `Loader.global_rows`."""
        return self.dataset.loader().global_rows

    def set_epoch(self, epoch: int) -> None:
        """Says which pass the next loop makes. A state that was loaded for that pass stays."""
        self.dataset.set_epoch(epoch)

    def state_dict(self) -> State:
        """The position, as JSON. It is equal on all ranks after the same step."""
        return self.dataset.state()

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Makes the next loop continue the one that `state` is from, at any world size."""
        self.dataset.load(state, strict=strict)

    def stats(self) -> dict[str, Any]:
        """As `Loader.stats`."""
        return self.dataset.loader().stats()

    def close(self) -> None:
        """Ends the background work and frees the cluster. A later loop starts it again."""
        self.dataset.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@dataclass(kw_only=True)
class _Pass:
    """One time through the feed: an epoch, or all that `repeat` gives."""

    number: int = 0
    start: State | None = None  # where it was loaded at, if anywhere
    taken: int = 0  # batches since then
    is_live: bool = False  # a loop is in it
    trained_to: State | None = None  # where the caller stands, if it reads ahead
    parked_at: State | None = None  # where it stood when a loop within it took the loader


class _Passes(IterableDataset[Any]):
    """Does the work, as Accelerate takes the dataset out of a DataLoader to skip batches.

    It has no `len`, which scripts would take for the number of rows.
    """

    def __init__(self, recipe: Recipe, options: Options, group: Any, distributed: bool) -> None:
        self._recipe, self._restarts = recipe, options.restart
        self._options = replace(options, restart=False)
        self._is_endless = not (recipe.epochs or recipe.steps)
        self._group, self._is_distributed = group, distributed
        self._call = ranks.next_call("dataloader") if distributed else ""
        self._loader: Loader | None = None
        self._made_for: tuple[ranks.Peers, Options] | None = None
        self._pass = _Pass()
        self._asked: int | None = None  # by set_epoch
        self._lag = 0  # of the passes behind a trainer's epochs
        self._moves = 0

    def __iter__(self) -> Iterator[Any]:
        ranks.refuse_dataloader_worker(0, 1)
        peers = self._peers()
        frameworks.refuse_second_sharding(peers.ranks)
        caller = frameworks.find_caller(self)
        self._check(peers, caller)
        loader, outer = self._loader_for(peers), self._pass
        current = self._begin(caller)
        if current.start:  # the state says better where to go on, so these are only for counting
            yield from [None] * caller.discards
        try:
            with frameworks.end_mark() as mark:
                is_watched = bool(mark or caller.reads_ahead or caller.checkpoint is not None)
                ahead = loader.state_dict() if caller.reads_ahead else None
                while not self._is_over(current):
                    moves = self._moves
                    for batch in loader:
                        current.taken += 1
                        if is_watched:
                            if mark:
                                mark.end_of_dataloader = self._is_over(current)
                            if ahead:
                                current.trained_to, ahead = ahead, loader.state_dict()
                            if caller.checkpoint is not None:
                                caller.save(loader.state_dict())
                        yield batch
                        if self._moves != moves:
                            self._return_to(current)
                            loader = self.loader()
                            break
            self._switch(_Pass(number=current.number + 1))
            if self._asked == current.number:  # Lightning tells its first epoch after the start
                self._asked = None
        finally:
            current.is_live = False
            if outer.is_live and self._pass is current and current.taken <= 1:
                self._return_to(outer)

    def loader(self) -> Loader:
        return self._loader or self._loader_for(self._peers())

    def steps(self) -> int:
        if self._is_endless:
            raise TypeError("This dataloader has no len(): repeat() has no end.")
        return len(self._loader_for(self._peers())) * (self._recipe.epochs or 1)

    def number(self) -> int:
        return self._pass.number if self._pass.is_live else self._next_number()

    def set_epoch(self, epoch: int) -> None:
        self._asked = whole_number("epoch", epoch, least=0)

    def state(self) -> State:
        if self._asked not in (None, self._pass.number) and not self._pass.is_live:
            self._start(self._next_pass())
        if self._pass.trained_to:
            return dict(self._pass.trained_to)
        state = self.loader().state_dict()
        return state | {_LOOP_IS_OPEN: True} if self._is_over(self._pass) else state

    def load(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        loader, epochs = self.loader(), self._recipe.epochs
        self._park()
        loader.load_state_dict(state, strict=strict)
        has_ended = loader._has_ended() and (state.get(_LOOP_IS_OPEN) or epochs != 1)
        number = loader._loops_done() - bool(has_ended)
        self._switch(_Pass(number=number, start=loader.state_dict()))
        self._asked = None

    def close(self) -> None:
        if self._loader:
            self._loader.close()

    def __getstate__(self) -> dict[str, Any]:
        # Its number may be given out again in the process that it goes to.
        copy = {"_call": f"{self._call}-copy", "_made_for": None}
        return vars(self) | copy | {"_pass": replace(self._pass, is_live=False)}

    def _peers(self) -> ranks.Peers:
        if not self._is_distributed:
            return ranks.Peers()
        is_plain = self._group is None and not ranks.in_ray_train()
        return ranks.find_peers(ranks.default_group() if is_plain else self._group)

    def _check(self, peers: ranks.Peers, caller: frameworks.Caller) -> None:
        if not self._is_distributed or self._group is not None:
            return
        if not peers.run:
            ranks.warn_if_among_several("Start the process group before the loop.")
        elif caller.replicas not in (None, peers.ranks):
            raise RecipeError(
                f"The trainer spreads {caller.replicas} copies of the model over {peers.ranks} "
                "ranks, and the ranks of one copy need equal batches. Pass the data-parallel "
                "group: feed.dataloader(group=...)."
            )

    def _loader_for(self, peers: ranks.Peers) -> Loader:
        """Lightning starts the process group after a dataloader is made, so it may need another."""
        options = on_workers_device(self._options)
        if options.device is None:
            options = replace(options, device=frameworks.accelerator_device())
        if self._loader is None or self._made_for != (peers, options):
            loader = loader_among(self._recipe, options, peers, self._call, calls_alone=True)
            if self._loader:
                loader.load_state_dict(self._loader.state_dict())
                self._loader.close()
            self._loader, self._made_for = loader, (peers, options)
            self._moves += 1
        return self._loader

    def _begin(self, caller: frameworks.Caller) -> _Pass:
        if caller.leaves_rows and not (self._pass.number or self._pass.taken):
            ranks.warn(
                "The checkpoint is from the middle of an epoch that Lightning counts as finished, "
                "so the rest of that epoch's rows are left out. If max_steps ended the run, resume "
                "it with max_steps too."
            )
        if caller.saved:
            self.load(caller.saved)
        if caller.epoch is not None:
            self._follow(caller.epoch, is_mid_epoch=caller.is_mid_epoch)
        following = self._next_pass()
        self._start(following)
        following.is_live = True
        return following

    def _follow(self, epoch: int, *, is_mid_epoch: bool) -> None:
        """Asks for the pass that a trainer's epoch stands for, unless a state knows better."""
        self._asked, current = None, self._pass
        if current.start and not current.taken:
            if self._is_over(current):  # a trainer has no use for an empty loop
                self._switch(current := _Pass(number=current.number + 1, start=current.start))
            if is_mid_epoch or current.number >= epoch:
                # Lightning counts an epoch that max_steps cut short, and then goes on with it.
                self._lag = max(epoch - current.number, 0)
                return
        if not self._restarts:
            self._lag = min(self._lag, epoch)
            self._asked = epoch - self._lag

    def _next_number(self) -> int:
        current = self._pass
        if self._is_endless:
            return 0
        if self._asked is not None:
            return self._asked
        # One batch is a look, which not every rank may take, so it must not use up the pass.
        if current.taken > 1 and not self._restarts:
            return current.number + 1
        return current.number + bool(current.taken and not current.start and self._is_over(current))

    def _next_pass(self) -> _Pass:
        current, number = self._pass, self._next_number()
        if self._restarts:
            return _Pass(number=number)
        if self._is_endless and current.taken > 1:  # its one pass goes on
            return _Pass(start=current.trained_to or self.loader().state_dict())
        is_unused = number == current.number and current.taken <= 1
        return _Pass(number=number, start=current.start if is_unused else None)

    def _start(self, following: _Pass) -> None:
        loader = self.loader()
        self._park()
        if following.start:
            loader.load_state_dict(following.start)
        else:
            loader._start_loop(following.number)
        self._switch(following)
        self._asked = None

    def _park(self) -> None:
        if self._pass.is_live:
            self._pass.parked_at = self.loader().state_dict()

    def _return_to(self, outer: _Pass) -> None:
        if self._pass is not outer and outer.parked_at:
            self._park()
            self.loader().load_state_dict(outer.parked_at)
            self._switch(outer)

    def _switch(self, to: _Pass) -> None:
        self._pass = to
        self._moves += 1

    def _is_over(self, one: _Pass) -> bool:
        return self.loader()._loops_done() > one.number


def _as_is(batch: Any) -> Any:
    return batch
