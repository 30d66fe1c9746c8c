"""Where `cache` may stand in a recipe, and what its entries are keyed by."""

from feeds.core.errors import RecipeError
from feeds.core.versions import release
from feeds.formats.files.source import FilesSource
from feeds.recipe.actors import first_in_actors
from feeds.recipe.fetching import leaves_files_unread
from feeds.recipe.recipe import Recipe
from feeds.stages.cache import Cache
from feeds.storage.places import full_path, is_url


def cache(recipe: Recipe, folder: object, version: str | int | None) -> Recipe:
    if is_url(path := full_path(folder, "cache")):
        raise RecipeError(f"cache takes a folder on each node's disk, not {path}.")
    if not isinstance(version, str | int | None):
        raise RecipeError(f"cache's version must be text or a whole number, not {version!r}.")
    _check_source(recipe)
    for stage in recipe.stages:
        if stage.varies_by_epoch or stage.shuffles or (stage.limits_rows and not stage.placed):
            raise RecipeError(
                f"cache keeps the same rows for every epoch, but those of {stage} vary. Call cache "
                "before it."
            )
        if stage.needs_neighbours:
            raise RecipeError(
                f"cache keeps each chunk alone, but {stage} joins rows of several. Call cache "
                "before it."
            )
        if stage.function and version is None:
            raise RecipeError(
                f"cache cannot tell when the code of {stage} changes. Pass version=, and change it "
                "whenever the function would give other rows."
            )
    if one := first_in_actors(recipe.stages):
        raise RecipeError(
            f"cache cannot follow {one}, which runs in actors of its own because of num_gpus or "
            "concurrency. Store the function's results with write_parquet, and read those."
        )
    return recipe.then(Cache(path, version))


def deciding_values(recipe: Recipe, index: int) -> list[object]:
    """All that decides a chunk's rows at the cache which is stage `index`, as JSON."""
    source = recipe.listed
    found: list[object] = [release(), source.label, source.selection, repr(source.schema)]
    found += [source.manifest.identity, source.revision, bool(recipe.id_columns)]
    for link, before in zip(recipe.links[: index + 1], recipe.schemas, strict=False):
        found += [link.stage.description, link.stage.batch_rows, repr(link.schema)]
        if before is not None:
            found.append(sorted(link.stage.spec(before).reads or ()))
    return found


def _check_source(recipe: Recipe) -> None:
    source = recipe.source
    if recipe.parts:
        raise RecipeError("cache keeps a source's chunks. Call it on each feed, before mix.")
    if source.varies_by_epoch:
        raise RecipeError(
            f"cache keeps the same rows for every epoch, but those of {source.label} vary."
        )
    if isinstance(source, FilesSource) and leaves_files_unread(recipe):
        raise RecipeError(
            "cache would hold only paths here, as read_files fetches bytes when a stage uses them. "
            "Call it after that stage, or store the files with write_parquet and read those."
        )
