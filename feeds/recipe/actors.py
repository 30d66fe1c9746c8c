"""Where a function with `num_gpus` or `concurrency` may stand: among the stages of slices."""

from collections.abc import Sequence

from feeds.core.errors import RecipeError
from feeds.stages.base import NativeStage
from feeds.stages.resources import asked_by, in_actors


def first_in_actors(stages: Sequence[NativeStage]) -> NativeStage | None:
    return next((stage for stage in stages if in_actors(asked_by([stage]))), None)


def check_may_follow(earlier: Sequence[NativeStage], stage: NativeStage) -> None:
    """These would run the function in the tasks that read, or in a pass beside the loader's."""
    if (stage.shuffles or stage.placed or stage.limits_rows) and (one := first_in_actors(earlier)):
        raise RecipeError(
            f"{stage} cannot follow {one}, which runs in actors of its own because of num_gpus or "
            "concurrency. Call it before that function, or store the function's results with "
            "write_parquet and read those."
        )
