"""The half of a feed that gets data out: loaders, passes and writers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

from feeds.core.errors import whole_number
from feeds.core.schema import Schema, column_names, require_columns
from feeds.order.dealing import Batching
from feeds.planner.scanning import RecipeScan, found_schema
from feeds.recipe.recipe import Recipe
from feeds.runtime.options import Options

if TYPE_CHECKING:
    import ray.data

    from feeds.loader.dataloader import FeedDataLoader
    from feeds.loader.loader import Loader
    from feeds.stages.fitted.categories import Categories
    from feeds.stages.fitted.scaler import Scaler
    from feeds.stages.fitted.vocab import Vocab

Columns = str | Iterable[str]


class Outputs:
    """Every pass runs on Ray Data, or in this process with `local=True`."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def loader(
        self,
        *,
        device: Any = None,
        as_tuple: Sequence[str] | None = None,
        prefetch: int | None = None,
        expand_late: bool = True,
        local: bool = False,
        distributed: bool = True,
        sparse: bool = False,
        prefetch_bytes: int | None = None,
        pools_ahead: int | None = None,
        timeout: float | None = None,
        group: Any = None,
        restart: bool = False,
    ) -> "Loader":
        """This rank's batches, in Ray Train or a torch.distributed `group`; elsewhere, all batches.

        Every rank must make the call, unless `distributed=False`. `local=True` needs no Ray.
        `prefetch` and `prefetch_bytes` cap the batches that wait on the device, `pools_ahead` the
        pools in the object store, and `timeout` the seconds to wait for a CPU. With `restart`,
        every loop starts its epoch again.
        """
        from feeds.loader.making import make_loader

        options = Options(
            device=device,
            as_tuple=as_tuple,
            prefetch=prefetch,
            prefetch_bytes=prefetch_bytes,
            pools_ahead=pools_ahead,
            expand_late=expand_late,
            sparse=sparse,
            local=local,
            timeout=timeout,
            restart=restart,
        )
        return make_loader(self._recipe, options, distributed=distributed, group=group)

    def dataloader(self, **loader_options: Any) -> "FeedDataLoader":
        """A torch DataLoader with a state, for torchrun, Lightning, Accelerate and the Trainer.

        It takes this rank's share of the default process group, or of `group`. Each loop is a new
        pass, unless a state was just loaded.
        """
        from feeds.loader.dataloader import make_dataloader

        return make_dataloader(self._recipe, **loader_options)

    def shards(
        self, n: int, *, ranks_per_node: int | None = None, **loader_options: Any
    ) -> list["Loader"]:
        """`n` picklable loaders that share one read, for any processes on the same Ray cluster.

        If each node gets `ranks_per_node` neighbouring shards, saying so makes for larger blocks.
        """
        from feeds.loader.making import make_shards

        if ranks_per_node is not None:
            ranks_per_node = whole_number("ranks_per_node", ranks_per_node)
        ranks = whole_number("The number of shards", n)
        return make_shards(self._recipe, Options(**loader_options), ranks, ranks_per_node)

    def peek(self) -> dict[str, Any]:
        """The first batch, or 8 rows if there is no batch size. It runs in this process."""
        from feeds.loader.direct import Direct

        direct = Direct(replace(self._recipe, batching=self._recipe.batching or Batching(size=8)))
        batch: dict[str, Any] = next(direct.batches(direct.slabs())).batches[0]
        return batch

    @property
    def schema(self) -> Schema:
        """Each column's `Field`. After a function, it runs a few rows in this process to see."""
        return dict(found_schema(self._recipe))

    def count(self, *, local: bool = False) -> int:
        """The rows in the first epoch. It takes a pass only where the manifest cannot tell."""
        return int(self._scan((), local).pool_rows().sum())

    def to_ray(self, epoch: int = 0) -> "ray.data.Dataset":
        """The rows of one epoch, in order and not batched, as a plain Ray Dataset."""
        from feeds.runtime.ray.dataset import as_dataset

        return as_dataset(self._recipe, whole_number("epoch", epoch, least=0))

    def fit_vocab(
        self,
        column: str,
        *,
        tokens: Literal["words", "characters"] | Callable[..., Any] = "words",
        lower: bool = False,
        min_count: int = 1,
        max_size: int | None = None,
        local: bool = False,
    ) -> "Vocab":
        """The tokens of a text column, for `tokenize`. Their ids depend on the data alone."""
        from feeds.stages.fitted.vocab import fit_vocab

        scan = self._scan([column], local, "fit_vocab")
        return fit_vocab(
            scan, column, tokens=tokens, lower=lower, min_count=min_count, max_size=max_size
        )

    def fit_scaler(self, columns: Columns, *, local: bool = False) -> "Scaler":
        """Each column's mean and standard deviation, as a function to pass to `map`."""
        from feeds.stages.fitted.scaler import fit_scaler

        names = column_names(columns, "fit_scaler")
        return fit_scaler(self._scan(names, local, "fit_scaler"), names)

    def fit_categories(
        self,
        columns: Columns,
        *,
        min_count: int = 1,
        max_size: int | None = None,
        local: bool = False,
    ) -> "Categories":
        """An id for each of the columns' values, as a function to pass to `map`."""
        from feeds.stages.fitted.categories import fit_categories

        names = column_names(columns, "fit_categories")
        scan = self._scan(names, local, "fit_categories")
        return fit_categories(scan, names, min_count=min_count, max_size=max_size)

    def write_parquet(
        self,
        path: str | PathLike[str],
        *,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        local: bool = False,
    ) -> None:
        """Writes one epoch's rows to a folder, which `read_parquet` reads whole or not at all."""
        from feeds.formats.parquet.writer import write_parquet

        write_parquet(
            self._scan(None, local), path, overwrite=overwrite, storage_options=storage_options
        )

    def write_tiledb(
        self,
        uri: str | PathLike[str],
        *,
        overwrite: bool = False,
        config: Mapping[str, Any] | None = None,
        local: bool = False,
    ) -> None:
        """Writes one epoch's rows to TileDB, which `read_tiledb` reads whole or not at all."""
        from feeds.formats.tiledb.writer import write_tiledb

        write_tiledb(self._scan(None, local), uri, overwrite=overwrite, config=config)

    def _scan(self, names: Sequence[str] | None, local: bool, call: str = "") -> RecipeScan:
        """A pass over some columns, or over all."""
        if names:
            require_columns(self.schema, column_names(names, call), call)
        return RecipeScan(self._recipe, local=local, wanted=names)
