"""Imports point one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "feeds"
LAYERS = [  # each may import its own and those before it
    {"errors", "lazy", "schema", "tally", "plan"},
    {"columns", "storage", "scan"},
    {"windows"},
    {"sources", "stages", "fitting"},
    {"sinks", "stitching"},
    {"recipe", "state"},
    {"engine"},
    {"loader"},
    {"feed", "outputs", "arranging", "describe"},
    {"cli", "train", "checkpoints", "opening", "__init__", "__main__"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}
FILES = sorted(PACKAGE.rglob("*.py"))


def part_of(file):
    return file.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_no_part_imports_one_above_it():
    upward = [
        (file.name, name)
        for file in FILES
        for name in imports(ast.walk(ast.parse(file.read_text())))
        if name[0] == "feeds" and name[1:] and LEVEL[name[1]] > LEVEL[part_of(file)]
    ]
    assert upward == []


@pytest.mark.parametrize(
    ("parts", "banned"),
    [
        ({"plan"}, {"ray", "torch", "pyarrow", "tiledb"}),
        (
            {"columns", "storage", "sources", "sinks", "stitching", "stages", "fitting"},
            {"ray", "torch"},
        ),
        ({"engine"}, {"torch"}),
    ],
)
def test_tasks_load_no_more_than_they_need(parts, banned):
    found = [
        (file.name, name[0])
        for file in FILES
        if part_of(file) in parts
        for name in imports(ast.parse(file.read_text()).body)
        if name[0] in banned
    ]
    assert found == []
