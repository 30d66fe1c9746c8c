"""Modules that are loaded when they are first needed."""

import contextlib
import gc
import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any


def lazy_names(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A module's `__getattr__`. A name whose home is the name itself is that submodule."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes[name]}")
        return module if homes[name] == name else getattr(module, name)

    return find


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Around imports and compiling, of whose time the garbage collector would take a fifth."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def load(*modules: str) -> None:
    """A task can run this before it has imported anything large."""
    with without_collections():
        for module in modules:
            importlib.import_module(module)
