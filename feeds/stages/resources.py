"""What stages that share a task ask of Ray."""

from collections.abc import Iterable, Mapping

from feeds.stages.base import NativeStage


def asked_by(stages: Iterable[NativeStage]) -> dict[str, float]:
    """The most that any of them asks for, and the least `concurrency` that any allows."""
    found: dict[str, float] = {}
    for stage in stages:
        found |= {name: max(value, found.get(name, 0)) for name, value in stage.resources.items()}
        if most := stage.concurrency:
            found["concurrency"] = min(most, found.get("concurrency", most))
    return found


def in_actors(resources: Mapping[str, float]) -> bool:
    """Whether it takes processes of its own, which last as long as the read."""
    return "num_gpus" in resources or "concurrency" in resources
