"""Attributes that were added to a schema after some cells were written."""

from dataclasses import replace
from typing import Any

import tiledb
import tiledb.libtiledb as lt

from feeds.core.schema import Field
from feeds.formats.tiledb.attributes import Attribute, Feature
from feeds.formats.tiledb.pinned import Snapshot, stamps
from feeds.formats.tiledb.written import covers


def without_unwritten(
    snapshot: Snapshot, array: Any, features: dict[str, Feature]
) -> dict[str, Feature]:
    """Marks as unreadable the attributes that would give TileDB's own fill value in older cells."""
    address = snapshot.pinned.address
    if not snapshot.has_evolved:
        return features
    known = {}
    for name in {fragment.schema for fragment in snapshot.fragments}:
        for _, made in stamps([name]):
            with tiledb.open(address.uri, timestamp=made, ctx=address.context()) as then:
                known[name] = set(then.schema.attr_names)
    checked = dict(features)
    for name, feature in features.items():
        own = feature.stored[0].name
        older = [f for f in snapshot.fragments if name not in known.get(f.schema, {name})]
        if not older or not isinstance(feature, Attribute) or feature.own.nullable or own != name:
            continue
        newer = [f.box for f in snapshot.fragments if name in known.get(f.schema, {name})]
        is_rewritten = not array.schema.sparse and all(covers(newer, f.box) for f in older)
        if not is_rewritten and _has_default_fill(array, name):
            problem = (
                f"attribute {name!r} in {address.uri} was added after some cells were written, and "
                "has no values there. Write them, or leave it out with select."
            )
            checked[name] = replace(feature, cell=Field("", problem=problem))
    return checked


def _has_default_fill(array: Any, name: str) -> bool:
    attribute = array.schema.attr(name)
    plain = lt.Attribute(array.ctx, name, attribute._tiledb_dtype)
    plain._ncell = attribute._ncell
    return bool(plain._fill.tobytes() == attribute._fill.tobytes())
