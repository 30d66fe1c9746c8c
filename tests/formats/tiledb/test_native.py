"""What TileDB-Py does not document is used in one file."""

import ast
from pathlib import Path

import feeds

PACKAGE = Path(feeds.__file__).parent
NATIVE = PACKAGE / "formats" / "tiledb" / "native.py"
USERS = [*NATIVE.parent.glob("*.py"), *(PACKAGE / "stitching").glob("*.py")]
MODULES = {"libtiledb", "main", "datatypes", "cc", "core"}


def undocumented(file):
    tree = ast.parse(file.read_text())
    own = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    own.add("_replace")  # a named tuple's public method
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (one.name for one in node.names if one.name.startswith("tiledb."))
        elif isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "tiledb":
            yield node.module
        elif isinstance(node, ast.Attribute):
            owner, name = ast.unparse(node.value), node.attr
            is_private = name.startswith("_") and not name.endswith("__") and name not in own
            is_foreign = file in USERS and owner != "self"
            if (owner == "tiledb" and name in MODULES) or (is_private and is_foreign):
                yield f"{owner}.{name}"


def test_only_one_file_uses_what_tiledb_does_not_document():
    found = {file: set(undocumented(file)) for file in PACKAGE.rglob("*.py")}
    assert {"tiledb.libtiledb", "tiledb.main", "query._submit"} <= found.pop(NATIVE)
    assert {file.name: names for file, names in found.items() if names} == {}
