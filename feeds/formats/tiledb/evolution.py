"""Attributes that were added to a schema after some cells were written."""

from dataclasses import replace
from typing import Any

from feeds.core.schema import Field
from feeds.formats.tiledb import native
from feeds.formats.tiledb.attributes import Attribute, Feature
from feeds.formats.tiledb.coverage import covers
from feeds.formats.tiledb.fragments import stamps
from feeds.formats.tiledb.version import ArrayVersion


def without_unwritten(
    version: ArrayVersion, array: Any, features: dict[str, Feature]
) -> dict[str, Feature]:
    """Marks as unreadable the attributes that would give TileDB's own fill value in older cells."""
    address = version.pinned.address
    if not version.has_evolved:
        return features
    known = {}
    for name in {fragment.schema for fragment in version.fragments}:
        for _, made in stamps([name]):
            with address.open(timestamp=made) as then:
                known[name] = set(then.schema.attr_names)
    checked = dict(features)
    for name, feature in features.items():
        own = feature.stored[0].name
        older = [f for f in version.fragments if name not in known.get(f.schema, {name})]
        if not older or not isinstance(feature, Attribute) or feature.own.nullable or own != name:
            continue
        newer = [f.box for f in version.fragments if name in known.get(f.schema, {name})]
        is_rewritten = not array.schema.sparse and all(covers(newer, f.box) for f in older)
        if not is_rewritten and native.default_fill(array, name) is not None:
            problem = (
                f"attribute {name!r} in {address.uri} was added after some cells were written, and "
                "has no values there. Write them, or leave it out with select."
            )
            checked[name] = replace(feature, cell=Field("", problem=problem))
    return checked
