"""A source's chunks after the stages that go by position, and the passes which that takes."""

from collections import Counter

import numpy as np

from feeds.order.arrays import Array
from feeds.order.layout import Layout
from feeds.planner.caching import CachedChunks
from feeds.planner.chunks import Chunks, PlacedChunks, StagedChunks, StoredChunks
from feeds.planner.numbering import NumberedChunks
from feeds.planner.runner import Needs, Runner
from feeds.planner.survey import survey
from feeds.recipe.recipe import Recipe
from feeds.stages.cache import Cache
from feeds.stages.placed import PlacedStage, Question, Survey
from feeds.stages.row_ids import id_columns


class Placing:
    def __init__(self, recipe: Recipe, layout: Layout, run: Runner, feed: tuple[int, ...]) -> None:
        self._recipe, self._layout, self._run, self._feed = recipe, layout, run, feed
        self.chunks: Chunks = StoredChunks(recipe.listed)
        self.checks: list[int] = []  # of what the passes found
        self._done = 0  # the stages that `chunks` has been through
        if id_columns(recipe.stages):
            self.chunks = NumberedChunks(
                self.chunks, self._survey(0, Question(), None)[0].chunk_bounds
            )
            self.checks.clear()  # or a state from without the ids would not fit
        interleaved_by: tuple[str, ...] = ()  # of windows that overlap
        for index, link in enumerate(recipe.links[: recipe.chunk_stages]):
            if isinstance(stage := link.stage, Cache):
                self.chunks = CachedChunks(self.chunks, recipe, self._done, index, layout)
                self._done = index + 1
            elif stage.placed:
                assert isinstance(stage, PlacedStage)
                if interleaved_by:
                    stage.check_interleaved(interleaved_by)
                found, dropped = self._survey(index, stage.question, stage.rows_needed)
                self.chunks = PlacedChunks(self._staged(index), link, found, dropped)
                self._done = index + 1
                if found.interleaving and stage.overlap:
                    interleaved_by = stage.question.by

    @property
    def varies_by_epoch(self) -> bool:
        stages = self._recipe.stages[: self._done]
        return self._recipe.source.varies_by_epoch or any(s.varies_by_epoch for s in stages)

    def counts(self, stop: int) -> Array:
        """The rows that each chunk gives after `stop` stages, which treat each row alone."""
        return np.diff(self._survey(stop, Question(), None)[0].chunk_bounds)

    def _staged(self, stop: int) -> Chunks:
        links = [link for link in self._recipe.links[self._done : stop] if not link.stage.shuffles]
        return StagedChunks(self.chunks, links, self._layout, self._feed) if links else self.chunks

    def _survey(
        self, stop: int, asked: Question, enough: int | None
    ) -> tuple[Survey, Counter[str]]:
        """Of the rows after `stop` stages."""
        recipe, layout = self._recipe, self._layout
        known = recipe.links[stop - 1].surveys if stop else recipe.source_surveys
        has_function = any(stage.function for stage in recipe.stages[:stop])
        key = (asked, enough, has_function and (layout.call_rows, layout.order, self._feed))
        if key not in known:
            rows = recipe.before(0).default_layout().window_rows
            known[key] = survey(
                self._staged(stop),
                asked,
                enough,
                rows,
                self._run,
                Needs(recipe.before(stop).resources),
            )
        found: tuple[Survey, Counter[str]] = known[key]
        self.checks += {found[0].check} - set(self.checks)
        return found
