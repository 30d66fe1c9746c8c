"""What a recipe will do that its user may not expect."""

from collections.abc import Iterator

from feeds.formats.source import ListedSource
from feeds.order.grouping import spread_groups
from feeds.order.layout import WINDOW_CHUNKS, Layout
from feeds.recipe.recipe import Mix, Recipe

WELL_MIXED_CHUNKS = 200


def warnings_about(recipe: Recipe, *, is_mixed: bool = False) -> Iterator[str]:
    if isinstance(source := recipe.source, Mix):
        for part in source.parts.values():
            yield from warnings_about(part, is_mixed=True)
        return
    by_position = any(stage.placed and not stage.limits_rows for stage in recipe.stages)
    if by_position and (warning := source.order_warning()):
        yield warning
    if recipe.shuffle:
        yield from weak_shuffle(source, recipe.default_layout(is_one_pool=is_mixed))


def weak_shuffle(source: ListedSource, layout: Layout) -> Iterator[str]:
    manifest = source.manifest
    windows = spread_groups(manifest.rows, layout.window_rows, seed=0, epoch=0)
    held = 1 if layout.section_rows else len(windows[0])
    is_whole = len(windows) == 1 and not layout.section_rows
    if is_whole or held >= WELL_MIXED_CHUNKS or not (columns := source.sorted_columns()):
        return
    wanted = -(-int(manifest.nbytes.mean() * WINDOW_CHUNKS * 1.01) >> 30)
    whole = -(-int(manifest.nbytes.sum()) >> 20)
    remedy = (
        f'shuffle(window="{max(wanted, 1)}GiB"), for {WINDOW_CHUNKS} chunks'
        if len(manifest.rows) >= 2 * WINDOW_CHUNKS
        else f'shuffle(window="all"), which holds {whole:,} MiB'
    )
    yield (
        f"A weak shuffle: {source.label} is stored in the order of {columns[0]!r}, and a batch "
        f"draws on only {held:,} of its {len(manifest.rows):,} chunks. Pass {remedy}, or store the "
        "rows in smaller chunks."
    )
