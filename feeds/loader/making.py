"""Loaders for where they are asked for: alone, as shards, or as one of several ranks."""

import contextlib
import hashlib
import json
import uuid
from dataclasses import replace
from functools import partial
from typing import Any

from feeds.core.errors import RecipeError, flag
from feeds.core.schema import require_columns
from feeds.loader import ranks
from feeds.loader.devices import parse_device
from feeds.loader.loader import Loader
from feeds.loader.ranks import Peers
from feeds.order.dealing import Seating
from feeds.planner.runner import default_timeout
from feeds.recipe.cautions import warnings_about
from feeds.recipe.describe import describe
from feeds.recipe.recipe import Recipe, check_batch_schema
from feeds.recipe.state import Identity
from feeds.runtime.local import LocalServer
from feeds.runtime.options import Options
from feeds.runtime.server import Delivery, Server
from feeds.stages.select import Select
from feeds.tasks.chain import Chain


def make_loader(recipe: Recipe, options: Options, *, distributed: bool, group: Any) -> Loader:
    ranks.check_group(group, distributed=(distributed := flag("distributed", distributed)))
    peers = ranks.find_peers(group) if distributed else Peers()
    if distributed and not peers.run:
        ranks.warn_if_among_several("To divide them, use feed.dataloader(), or loader(group=...).")
    call = ranks.next_call(f"loader-of-{peers.ranks}") if peers.run else ""
    loader = loader_among(recipe, on_workers_device(options), peers, call, group is not None)
    warn_about(recipe)
    loader._open()  # the dealer boots while the caller builds its model
    return loader


def on_workers_device(options: Options) -> Options:
    if options.device is not None or not ranks.in_ray_train():
        return options
    import ray.train.torch

    return replace(options, device=ray.train.torch.get_device())


def loader_among(
    recipe: Recipe, options: Options, peers: Peers, call: str, calls_alone: bool
) -> Loader:
    """`call` is equal for the loaders that belong together."""
    seating = Seating(peers.ranks, peers.per_node, calls_alone)
    delivery = _delivery(recipe, options, seating, peers.world_size)
    if peers.group and peers.ranks > 1:
        _require_one_feed(recipe, peers, call)
    if options.local:
        return Loader(delivery, peers.rank, partial(LocalServer, delivery))
    name = f"{peers.run}-{call}" if peers.world_size > 1 else uuid.uuid4().hex
    if peers.ranks < peers.world_size:
        name += ranks.agreed(f"read {peers.group} {call}", f"-{_whole_digest(delivery)}")
    serve = partial(
        _dealer_client, delivery, name, peers.world_rank, peers.rank, None, bool(peers.group)
    )
    return Loader(delivery, peers.rank, serve)


def make_shards(
    recipe: Recipe, options: Options, count: int, ranks_per_node: int | None
) -> list[Loader]:
    if options.local:
        seating = Seating(count, min(ranks_per_node or count, count))
        delivery = make_delivery(recipe, options, seating)
        return [Loader(delivery, rank, partial(LocalServer, delivery)) for rank in range(count)]
    import ray

    from feeds.runtime.ray import cluster

    cluster.connect()
    ranks_per_node = ranks_per_node or (1 if len(cluster.live_nodes()) > 1 else count)
    delivery = make_delivery(recipe, options, Seating(count, min(ranks_per_node, count)))
    serve = partial(_dealer_client, delivery, uuid.uuid4().hex)
    address = ray.get_runtime_context().gcs_address
    return [Loader(delivery, rank, partial(serve, rank, rank, address)) for rank in range(count)]


def make_delivery(recipe: Recipe, options: Options, seating: Seating) -> Delivery:
    delivery = _delivery(recipe, options, seating, seating.ranks)
    warn_about(recipe)
    return delivery


def warn_about(recipe: Recipe) -> None:
    for message in warnings_about(recipe):
        ranks.warn(message)


def _delivery(recipe: Recipe, options: Options, seating: Seating, members: int) -> Delivery:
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
    Chain(recipe.source.schema, recipe.links, None)  # raises if a column in use cannot be read
    options = replace(options, timeout=options.timeout or default_timeout())
    return Delivery(recipe=recipe, seating=seating, options=options, members=members)


def _only_what_is_yielded(recipe: Recipe, names: tuple[str, ...]) -> Recipe:
    assert recipe.batching
    used = [name for name in names if name != "valid" or recipe.batching.tail != "pad"]
    if recipe.schema is not None:
        require_columns(recipe.schema, used, "as_tuple")
    kept = dict.fromkeys([*used, *recipe.batching.bucket_columns])
    return recipe.then(Select(kept)) if kept else recipe


def _require_one_feed(recipe: Recipe, peers: Peers, call: str) -> None:
    """Ranks that divide different orders would lose and repeat rows, and no dealer may see it."""
    identity = Identity(recipe)
    mine = json.dumps([identity.data, identity.recipe])
    if difference := identity.difference(*json.loads(ranks.agreed(f"{peers.group} {call}", mine))):
        raise RecipeError(
            f"Another rank made its loader from {difference} Build the same feed on every rank, "
            "with the same seed, and make the loaders in the same order."
        )


def _whole_digest(delivery: Delivery) -> str:
    """Two groups share a read only if this shows that they asked for the same rows and columns."""
    from ray import cloudpickle

    recipe = delivery.recipe
    known = [describe(recipe), Identity(recipe).data, delivery.options.expand_late]
    parts = [recipe, *(reading for _, reading in recipe.sources())]
    # A function's stage draws its token anew in every process.
    stages = [vars(stage) | {"_callee": stage.function} for part in parts for stage in part.stages]
    with contextlib.suppress(Exception):  # the dealer's client says what cannot be pickled
        return hashlib.sha256(repr(known).encode() + cloudpickle.dumps(stages)).hexdigest()[:16]
    return uuid.uuid4().hex


def _dealer_client(
    delivery: Delivery,
    name: str,
    member: int,
    rank: int,
    address: str | None,
    in_group: bool = False,
) -> Server:
    import ray

    from feeds.runtime.ray import cluster
    from feeds.runtime.ray.client import DealerClient

    cluster.connect(address)
    if in_group and ranks.default_group():
        # Ranks may know one head by different addresses.
        ranks.warn_if_on_separate_rays(ray.get_runtime_context().get_session_name())
    return DealerClient(delivery, name, member, rank)
