"""What a recipe will do that its user may not expect."""

from collections.abc import Iterator

from feeds.formats.source import ListedSource, Manifest
from feeds.order.grouping import spread_groups
from feeds.order.layout import WINDOW_CHUNKS, Layout
from feeds.recipe.arranging import MAX_WINDOW_BYTES
from feeds.recipe.recipe import Recipe

WELL_MIXED_CHUNKS = 200


def warnings_about(recipe: Recipe, share: float | None = None) -> Iterator[str]:
    """`share` is that of a feed in a mix, whose batches draw on the other feeds' chunks too."""
    source = recipe.source
    for part, own in zip(source.parts.values(), source.shares, strict=True):
        yield from warnings_about(part, own * (share or 1))
    by_position = any(stage.placed and not stage.limits_rows for stage in recipe.stages)
    if by_position and (warning := source.order_warning()):
        yield warning
    if recipe.shuffle and not source.parts:
        yield from weak_shuffle(recipe.listed, recipe.default_layout(share=share), share or 1)


def weak_shuffle(source: ListedSource, layout: Layout, share: float = 1) -> Iterator[str]:
    manifest = source.manifest
    windows = spread_groups(manifest.rows, layout.window_rows, seed=0, epoch=0)
    is_cut = 0 < layout.section_rows < windows.sums(manifest.rows).max()
    held = 1 if is_cut else len(windows[0])
    is_whole = len(windows) == 1 and not is_cut
    if (
        is_whole
        or held >= int(share * WELL_MIXED_CHUNKS)
        or not (columns := source.sorted_columns())
    ):
        return
    yield (
        f"A weak shuffle: {source.label} is stored in the order of {columns[0]!r}, and a batch "
        f"draws on only {held:,} of its {len(manifest.rows):,} chunks. {_remedy(manifest)}"
    )


def _remedy(manifest: Manifest) -> str:
    """Windows are equal, so the size is that of the most which each have enough chunks."""
    windows = max(len(manifest.rows) // WINDOW_CHUNKS, 1)
    nbytes = -(-int(manifest.nbytes.sum()) // windows)
    if nbytes > MAX_WINDOW_BYTES:
        return "Store the rows in smaller chunks."
    unit, shift = ("GiB", 30) if nbytes > 8 << 30 else ("MiB", 20)
    size = f"{-(-nbytes >> shift)}{unit}"
    window = f'"{size}")' if windows > 1 else f'"all"), which holds {size}'
    return f"Pass shuffle(window={window}, or store the rows in smaller chunks."
