"""A filter as text. States hold this text, so it must never change for a given filter."""

import hashlib
import json
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feeds.formats.parquet.columns import type_name
from feeds.formats.parquet.expressions import Call, Node, is_field, nodes_of, tree_of

types = pa.types
SHOWN_VALUES = 8
_OPERATORS = {
    **{"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="},
    **{"greater": ">", "greater_equal": ">=", "and_kleene": "and", "or_kleene": "or"},
}
_ESCAPES = str.maketrans({'"': r"\"", "\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"})


def spelled(expression: pc.Expression) -> str:
    """One line, which differs for filters that differ. The order of an `isin` set is no matter."""
    return _folded(nodes_of(tree_of(expression)), _text)


def spelled_in_version_1(expression: pc.Expression) -> str:
    """As pyarrow 27 printed it, with a digest in place of the `isin` sets."""
    nodes = nodes_of(tree_of(expression))
    try:
        text = _folded(nodes, _text_in_version_1)
    except NotImplementedError:  # nested literals, and options whose names only Arrow knows
        sets = r"\{value_set=.*?null_matching_behavior=\w+\}"
        text = re.sub(sets, "...", str(expression), flags=re.DOTALL)
    options = [node.options for node in nodes if isinstance(node, Call) and node.options]
    if not any("value_set" in one for one in options):
        return text
    values = [one["value_set"].as_py() if "value_set" in one else () for one in options]
    return f"{text} with values {_digest(repr([sorted(set(map(str, v))) for v in values]))}"


def _folded(nodes: list[Node], text_of: Callable[[Node, list[str]], str]) -> str:
    texts: list[str] = []
    for node in nodes:
        first = len(texts) - (len(node.arguments) if isinstance(node, Call) else 0)
        arguments = texts[first:]
        if isinstance(node, Call) and node.function in _OPERATORS:
            texts[first:] = [f"({f' {_OPERATORS[node.function]} '.join(arguments)})"]
        else:
            texts[first:] = [text_of(node, arguments)]
    return texts[0]


def _text(node: Node, arguments: list[str]) -> str:
    if is_field(node):
        names = ".".join(node).split(".")  # field("a", "b") and field("a.b") are one column
        return ".".join(n if _is_bare(n) else f"`{json.dumps(n)[1:-1]}`" for n in names)
    if not isinstance(node, Call):
        return _literal(node)
    for name, value in sorted(node.options.items()):
        if name == "value_set":
            arguments.append(_set(value.values))
        elif not value.is_valid:  # how a type is stored
            arguments.append(f"{name}={type_name(value.type)}")
        elif value.as_py():  # so that an option which a later Arrow adds changes nothing
            arguments.append(f"{name}={_values(pa.repeat(value, 1))[0]}")
    return f"{node.function}({', '.join(arguments)})"


def _is_bare(name: str) -> bool:
    return name.isascii() and name.isidentifier() and name not in ("true", "false", "null")


def _literal(value: pa.Scalar) -> str:
    (text,), kind = _values(pa.repeat(value, 1)), value.type
    # A narrow number changes where arithmetic rounds or wraps around.
    is_narrow = (types.is_integer(kind) or types.is_floating(kind)) and kind.bit_width < 64
    return f"{type_name(kind)}({text})" if is_narrow or types.is_uint64(kind) else text


def _set(values: pa.Array) -> str:
    texts = sorted(set(_values(values)), key=lambda text: (len(text), text))
    whole = f"[{', '.join(texts)}]"
    return whole if len(texts) <= SHOWN_VALUES else f"[{len(texts)} values {_digest(whole)}]"


def _values(values: pa.Array) -> list[str]:
    kind = values.type
    if types.is_dictionary(kind):
        return _values(values.dictionary_decode())
    if not types.is_temporal(kind) or types.is_interval(kind):
        return list(map(json.JSONEncoder(default=_other_value).encode, values.to_pylist()))
    counts = values.view(f"int{kind.bit_width}").fill_null(0).to_numpy().astype(np.int64)
    unit = getattr(kind, "unit", "D" if types.is_date32(kind) else "ms")
    if types.is_timestamp(kind) or types.is_date(kind):
        # The shortest exact form, as one instant may come in any unit.
        zone = "Z" if getattr(kind, "tz", None) else ""
        texts = [t + zone for t in np.datetime_as_string(counts.view(f"M8[{unit}]"), "auto")]
    else:
        nanoseconds = 1000 ** ("ns", "us", "ms", "s").index(unit)
        texts = [f"{count * nanoseconds}ns" for count in counts.tolist()]
    return [t if v else "null" for t, v in zip(texts, values.is_valid().to_pylist(), strict=True)]


def _other_value(value: object) -> dict[str, str]:
    return {type(value).__name__: value.hex() if isinstance(value, bytes) else str(value)}


def _text_in_version_1(node: Node, arguments: list[str]) -> str:
    if is_field(node):
        nested = " ".join(f"FieldRef.Name({name})" for name in node)
        return f"FieldRef.Nested({nested})" if node[1:] else str(node[0])
    if not isinstance(node, Call):
        return _literal_in_version_1(node)
    if "value_set" in node.options:
        arguments.append("...")
    elif node.options:
        options = (f"{name}={_option_in_version_1(v)}" for name, v in node.options.items())
        arguments.append(f"{{{', '.join(options)}}}")
    return f"{node.function}({', '.join(arguments)})"


def _option_in_version_1(value: pa.Scalar) -> str:
    if not value.is_valid and types.is_primitive(value.type):
        return str(value.type)
    if value.is_valid and value.type in (pa.bool_(), pa.int64()):
        return _literal_in_version_1(value)
    raise NotImplementedError


def _literal_in_version_1(value: pa.Scalar) -> str:
    kind = value.type
    if not value.is_valid:
        return f"null[{kind}]"
    if kind in (pa.string(), pa.large_string()):
        return f'"{value.as_py().translate(_ESCAPES)}"'
    if kind in (pa.binary(), pa.large_binary()) or types.is_fixed_size_binary(kind):
        return f'"{value.as_py().hex().upper()}"'
    if not types.is_primitive(kind) and not types.is_decimal(kind):
        raise NotImplementedError
    zone = "Z" if getattr(kind, "tz", None) else ""
    plain = value.cast(pa.timestamp(kind.unit)) if zone else value
    return f"{pc.cast(plain, pa.string()).as_py()}{zone}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
