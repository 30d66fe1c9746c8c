"""Imports point one way, and a name means one thing."""

import ast
import graphlib
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "feeds"
PARTS = [  # each may import those before it
    "core",
    "order",
    "storage",
    "columns",
    "windows",
    "stages",
    "formats",
    "stitching",
    "recipe",
    "tasks",
    "planner",
    "runtime",
    "loader",
    "api",
    "train",
    "cli",
    "__main__",
]
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): ast.parse(path.read_text())
    for path in sorted(PACKAGE.rglob("*.py"))
}


def part_of(module):
    return module.split(".")[1] if "." in module else "__init__"


def imports(node, *, in_functions=True):
    """What it imports when it runs. `from a import b` gives "a.b"."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    elif in_functions or not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        for child in ast.iter_child_nodes(node):
            yield from imports(child, in_functions=in_functions)


@cache
def all_imports(module, in_functions=True):
    return list(imports(TREES[module], in_functions=in_functions))


def own_imports(module, in_functions=True):
    names = [name for name in all_imports(module, in_functions) if name.startswith("feeds.")]
    return {name if name in TREES else name.rpartition(".")[0] for name in names} - {module}


def test_no_part_imports_one_above_it():
    levels = [*PARTS, "__init__"]
    upward = [
        (module, other)
        for module in TREES
        for other in own_imports(module)
        if levels.index(part_of(other)) > levels.index(part_of(module))
    ]
    assert upward == []


def test_there_is_no_circle_between_modules():
    order = graphlib.TopologicalSorter({module: own_imports(module) for module in TREES})
    assert set(order.static_order()) == set(TREES)


def test_few_modules_lie_loose():
    assert len(list(PACKAGE.glob("*.py"))) <= 4


def loaded_with(module):
    """All that importing it loads, by way of other modules of feeds too."""
    seen, waiting = set(), [module]
    while waiting:
        if (one := waiting.pop()) not in seen:
            seen.add(one)
            waiting += own_imports(one, in_functions=False)
    return {name.split(".")[0] for one in seen for name in all_imports(one, False)}


@pytest.mark.parametrize(
    ("last_part", "banned"),
    [("order", {"ray", "torch", "tiledb"}), ("planner", {"ray", "torch"}), ("runtime", {"torch"})],
)
def test_tasks_load_no_more_than_they_need(last_part, banned):
    parts = PARTS[: PARTS.index(last_part) + 1]
    found = {m: loaded_with(m) & banned for m in TREES if part_of(m) in parts}
    found.pop("feeds.windows.sliced", None)  # a torch module, which no task uses
    assert {module: names for module, names in found.items() if names} == {}


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name
        for tree in TREES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_what_is_private_to_ray_is_used_in_one_file():
    def names(tree):
        found = (n for n in ast.walk(tree) if isinstance(n, ast.Attribute) and n.attr[0] == "_")
        return [*imports(tree), *map(ast.unparse, found)]

    users = {
        module
        for module, tree in TREES.items()
        for name in names(tree)
        if name.startswith("ray.") and "._" in name.replace(".__", "")
    }
    assert users == {"feeds.runtime.ray.ray_data"}
