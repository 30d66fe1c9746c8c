"""What a column holds, apart from its values."""

import dataclasses
import importlib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

import numpy as np

from feeds.core.errors import DataError, RecipeError, nearest_names

T = TypeVar("T")

TEXT_TYPES = ("string", "bytes")


@dataclass(frozen=True)
class Field:
    """One column's type.

    `dtype` is a numpy name, "string" or "bytes". `shape` is that of one row, with None for an axis
    whose length varies. `problem` says why the column cannot be read; using it is then an error.

    `logical` is the Arrow type of the times or the long decimals that the numbers stand for.
    `nesting` says what each dot in the column's name was stored as: "struct", "map", either after
    some times "list ", or "" for a dot in a name. A batch shows neither, so neither counts in `==`.
    """

    dtype: str
    shape: tuple[int | None, ...] = ()
    sparse: bool = False
    problem: str | None = None
    _: KW_ONLY
    logical: Any = dataclasses.field(default=None, compare=False)
    nesting: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    def __post_init__(self) -> None:
        if self.dtype == "bfloat16":
            dtype_of(self.dtype)

    @property
    def time(self) -> Any:
        """`logical`, if it is a time."""
        return self.logical if self.dtype == "int64" else None

    @property
    def described(self) -> str:
        return str(self) if self.logical is None else f"{self} ({self.logical})"

    def reshaped(self, shape: Iterable[int | None]) -> "Field":
        """The field of the same numbers in dense rows of another shape."""
        return Field(self.dtype, tuple(shape), logical=self.time)

    @property
    def is_text(self) -> bool:
        return self.dtype in TEXT_TYPES

    @property
    def is_ragged(self) -> bool:
        return None in self.shape

    def __repr__(self) -> str:
        logical = "" if self.logical is None else f", logical={self.logical}"
        return (
            f"Field(dtype={self.dtype!r}, shape={self.shape!r}, sparse={self.sparse!r}, "
            f"problem={self.problem!r}{logical})"
        )

    def __str__(self) -> str:
        if self.problem:
            return "unreadable"
        axes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return ("sparse " if self.sparse else "") + self.dtype + (f"[{axes}]" if axes else "")


Schema = dict[str, Field]


def fixed_bytes(field: Field) -> int:
    """The bytes of one expanded row; 0 where the type does not tell."""
    if field.is_text or field.is_ragged or field.problem:
        return 0
    return dtype_of(field.dtype).itemsize * math.prod(size or 0 for size in field.shape)


def nested_shape(shape: Sequence[int | None]) -> tuple[int | None, ...]:
    """Ragged rows are nested lists, so an axis that varies makes those before it lists too."""
    depth = max((axis + 1 for axis, size in enumerate(shape) if size is None), default=0)
    return (*[None] * depth, *shape[depth:])


def dtype_of(name: Any) -> np.dtype:
    """`np.dtype`, with bfloat16. Its library is slow to load, so only a feed that uses it pays."""
    if isinstance(name, str) and name == "bfloat16":
        importlib.import_module("ml_dtypes")  # which teaches numpy the name
    found: np.dtype = np.dtype(name)
    return found


def is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def common_dtype(dtypes: Collection[np.dtype] | Collection[str]) -> np.dtype:
    """numpy's common type. With others, bfloat16 counts as float32."""
    kinds = set(map(dtype_of, dtypes))
    if len(kinds) > 1:
        kinds = {np.dtype(np.float32) if is_bfloat16(kind) else kind for kind in kinds}
    return np.result_type(*kinds)


def structs_of(columns: Iterable[str]) -> dict[str, list[str]]:
    """Each name that comes before a dot, with the columns whose names begin so."""
    structs: dict[str, list[str]] = {}
    for name in (name for name in columns if "." in name):
        parts = name.split(".")
        for end in range(1, len(parts)):
            structs.setdefault(".".join(parts[:end]), []).append(name)
    return structs


def by_member(columns: Collection[str], given: Mapping[str, T]) -> dict[str, T]:
    """`given`, with a struct's entry repeated for those of its fields that have none."""
    structs = {} if all(name in columns for name in given) else structs_of(columns)
    found: dict[str, T] = {}
    for name, value in given.items():
        for member in [name] if name in columns else structs.get(name, [name]):
            found[member] = given.get(member, value)
    return found


def with_members(columns: Collection[str], names: Iterable[str]) -> tuple[str, ...]:
    """`names`, with each struct's fields in its place."""
    return tuple(by_member(columns, dict.fromkeys(names)))


def column_names(columns: str | Iterable[str], call: str) -> tuple[str, ...]:
    """The `columns` argument of `call`, which is one name or several, as a tuple."""
    single = isinstance(columns, str) or not isinstance(columns, Iterable)
    names: tuple[Any, ...] = (columns,) if single else tuple(columns)
    if not names or not all(isinstance(name, str) for name in names):
        raise RecipeError(f"{call} takes a column name or a list of names, not {columns!r}.")
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise RecipeError(f"{call} names column {twice!r} twice.")
    return names


def field_named(schema: Schema, name: str, call: str) -> Field:
    """The field of a column whose values `call` uses."""
    require_columns(schema, [name], call)
    if problem := schema[name].problem:
        raise DataError(problem)
    return schema[name]


def require_columns(schema: Schema, names: Iterable[str], call: str) -> None:
    for name in names:
        if name not in schema:
            if fields := structs_of(schema).get(name):
                raise RecipeError(f"{call}: {name!r} is a struct. Name one of {fields}.")
            raise RecipeError(f"{call}: there is no column {name!r}. {nearest_names(name, schema)}")


def require_unused(taken: Iterable[str], names: Iterable[str], call: str) -> None:
    """Refuses new columns that would overwrite others."""
    used = set(taken)
    for name in names:
        if name in used:
            raise RecipeError(
                f"{call} would make a second column {name!r}. Rename one, or leave it out with "
                "select."
            )
        used.add(name)


def number_dtype(dtype: object, call: str) -> str:
    """The numpy name of a dtype that a user gave as a name, or as a numpy or torch type."""
    given: Any = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
    try:
        found = dtype_of(given) if given is not None else None
    except TypeError:
        found = None
    if found is None or not (found.kind in "biu" or is_float(found)) or found.itemsize > 8:
        raise RecipeError(
            f"{call}: {dtype!r} is not a number type. Use bool, int8 to int64, uint8 to uint64, "
            "float16 to float64, or bfloat16."
        )
    return str(found.name)
