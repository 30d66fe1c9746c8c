"""Loaders for where they are asked for: alone, as shards, or on a Ray Train worker."""

import itertools
import sys
import uuid
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from feeds.core.errors import FeedWarning, RecipeError
from feeds.core.schema import require_columns
from feeds.loader.devices import parse_device
from feeds.loader.loader import Loader
from feeds.order.dealing import Seating
from feeds.planner.runner import default_timeout
from feeds.recipe.cautions import warnings_about
from feeds.recipe.recipe import Recipe, check_batch_schema
from feeds.runtime.options import Options
from feeds.runtime.server import Delivery, LocalServer, Server
from feeds.stages.select import Select
from feeds.tasks.chain import Chain

_calls: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


def make_loader(recipe: Recipe, options: Options, *, distributed: bool) -> Loader:
    rank, seating, name = 0, Seating(1, 1), uuid.uuid4().hex
    if in_ray_train():
        import ray.train.torch

        if options.device is None:
            options = replace(options, device=ray.train.torch.get_device())
        if distributed and ray.train.get_context().get_world_size() > 1:
            rank, seating, name = _seat_in_ray_train()
    loader = _loader(make_delivery(recipe, options, seating), rank, name, None)
    loader._open()  # the dealer boots while the caller builds its model
    return loader


def make_shards(
    recipe: Recipe, options: Options, ranks: int, ranks_per_node: int | None
) -> list[Loader]:
    address = None
    if not options.local:
        import ray

        from feeds.runtime.ray import cluster

        cluster.connect()
        address = ray.get_runtime_context().gcs_address
        ranks_per_node = ranks_per_node or (1 if len(cluster.live_nodes()) > 1 else None)
    delivery = make_delivery(recipe, options, Seating(ranks, min(ranks_per_node or ranks, ranks)))
    name = uuid.uuid4().hex
    return [_loader(delivery, rank, name, address) for rank in range(ranks)]


def in_ray_train() -> bool:
    if (train := sys.modules.get("ray.train")) is None:
        return False
    try:
        train.get_context().get_world_rank()
    except RuntimeError:
        return False
    return True


def _seat_in_ray_train() -> tuple[int, Seating, str]:
    import ray.train

    context, runtime = ray.train.get_context(), ray.get_runtime_context()
    ranks = context.get_world_size()
    # Every start of the workers has its own placement group, and so its own dealers.
    group = f"{context.get_experiment_name()}-{runtime.get_placement_group_id()}"
    seating = Seating(ranks, context.get_local_world_size())
    return context.get_world_rank(), seating, f"{group}-{next(_calls[group])}"


def make_delivery(
    recipe: Recipe, options: Options, seating: Seating, members: int | None = None
) -> Delivery:
    if (batching := recipe.batching) is None:
        raise RecipeError("The feed has no batch size. Add .batch(size) before making a loader.")
    if batching.global_size and batching.global_size < seating.ranks:
        raise RecipeError(
            f"batch(global_size={batching.global_size}) has too few rows to give each of "
            f"{seating.ranks} ranks one. Use a larger batch, or fewer ranks."
        )
    if options.device is not None:
        parse_device(options.device)
    if recipe.schema is not None:
        check_batch_schema(recipe.schema, batching)
    if options.as_tuple:
        recipe = _only_what_is_yielded(recipe, options.as_tuple)
    Chain(recipe.source.schema, recipe.steps, None)  # raises if a column in use cannot be read
    options = replace(options, timeout=options.timeout or default_timeout())
    for message in warnings_about(recipe):
        warnings.warn(message, FeedWarning, stacklevel=4)
    return Delivery(
        recipe=recipe, seating=seating, options=options, members=members or seating.ranks
    )


def _only_what_is_yielded(recipe: Recipe, names: tuple[str, ...]) -> Recipe:
    assert recipe.batching
    used = [name for name in names if name != "valid" or recipe.batching.tail != "pad"]
    if recipe.schema is not None:
        require_columns(recipe.schema, used, "as_tuple")
    kept = dict.fromkeys([*used, *filter(None, [recipe.batching.bucket])])
    return recipe.then(Select(kept)) if kept else recipe


def _loader(delivery: Delivery, rank: int, name: str, address: str | None) -> Loader:
    if delivery.options.local:
        return Loader(delivery, rank, partial(LocalServer, delivery))
    return Loader(delivery, rank, partial(_dealer_client, delivery, name, rank, address))


def _dealer_client(delivery: Delivery, name: str, rank: int, address: str | None) -> Server:
    from feeds.runtime.ray import cluster
    from feeds.runtime.ray.client import DealerClient

    cluster.connect(address)
    return DealerClient(delivery, name, rank)
