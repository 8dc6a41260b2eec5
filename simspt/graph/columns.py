"""Tables of typed, read-only columns, which know their defaults and what they refer to."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from enum import Enum, IntEnum, auto
from functools import cache, cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from simspt.support.arrays import NONE, Array, flat
from simspt.support.errors import InputError

_LONG_COLUMN = 1 << 20


class Tier(Enum):
    """What a table or column means to code that does not know it."""

    CORE = auto()  # Every release knows it.
    ESSENTIAL = auto()  # Results would be wrong without it.
    ADVISORY = auto()  # It only adds detail.


class Column(NamedTuple):
    dtype: type
    default: Any
    refers_to: str | None
    or_none: bool
    kinds: type[IntEnum] | None
    tier: Tier

    def is_default(self, values: Array) -> bool:
        """Whether `values` hold nothing but the default."""
        if self.default is MISSING:
            return False
        if not values.size:
            return True
        # Most columns differ in their first row, and a repeated scalar has no other.
        first, is_nan = values.flat[0], math.isnan(self.default)
        if not (math.isnan(first) if is_nan else first == self.default):
            return False
        if not any(values.strides):
            return True
        return bool((np.isnan(values) if is_nan else values == self.default).all())


def column(
    of: type,
    default: Any = MISSING,
    refers_to: str | None = None,
    *,
    or_none: bool = False,
    tier: Tier = Tier.CORE,
) -> Any:
    """Declare a column of a NumPy type or an enumeration. A scalar given for it fills every row.

    One that has a `tier` is optional: it costs nothing while it holds only its default.
    """
    dtype, kinds = (np.uint8, of) if issubclass(of, IntEnum) else (of, None)
    spec = Column(dtype, default, refers_to, or_none or default == NONE, kinds, tier)
    return field(default=default, metadata={"column": spec})


def _stored(values: Array, rows: int, spec: Column) -> Array:
    """An unused column takes no memory, nor does a long one that holds one value throughout."""
    if spec.tier is not Tier.CORE and spec.is_default(values):
        return np.broadcast_to(spec.dtype(spec.default), rows)
    if rows >= _LONG_COLUMN and (not any(values.strides) or values.min() == values.max()):
        return np.broadcast_to(values.flat[0].astype(spec.dtype), rows)
    return flat(values if values.ndim else np.full(rows, values, spec.dtype), spec.dtype)


def refuse_rows(bad: Array, table: str, problem: str, first_row: int = 0) -> None:
    if bad.any():
        row = first_row + int(bad.argmax())
        raise InputError(f"Invalid graph: row {row} of {table} {problem}.")


@dataclass(frozen=True, eq=False)
class Table:
    """Read-only columns of one length. It takes over the arrays that it is given."""

    tier: ClassVar[Tier] = Tier.CORE

    def __post_init__(self) -> None:
        given = {name: np.asarray(getattr(self, name)) for name in self.specs()}
        lengths = {len(values) for values in given.values() if values.ndim}
        if len(lengths) != 1:
            raise InputError(f"The columns of {type(self).__name__} differ in length.")
        (rows,) = lengths
        for name, spec in self.specs().items():
            object.__setattr__(self, name, _stored(given[name], rows, spec))

    def __len__(self) -> int:
        return len(getattr(self, next(iter(self.specs()))))

    def columns(self) -> dict[str, Array]:
        """All but the optional columns that hold nothing."""
        return {name: getattr(self, name) for name in self._names_in_use}

    @cached_property
    def _names_in_use(self) -> list[str]:
        return [
            name
            for name, spec in self.specs().items()
            if spec.tier is Tier.CORE or not spec.is_default(getattr(self, name))
        ]

    def take(self, rows: Array | slice) -> Self:
        """The rows chosen by an index, a mask or a slice."""
        if isinstance(rows, np.ndarray):
            if rows.dtype == bool and len(rows) == len(self):
                if rows.all():
                    return self
                rows = np.flatnonzero(rows)
            elif rows.dtype == np.int32:
                rows = rows.astype(np.intp)  # Or else each column would convert it.
        return type(self)(**{name: values[rows] for name, values in self.columns().items()})

    def check(self, table: str, lengths: Mapping[str, int], first_row: int = 0) -> None:
        """Refuse unknown kinds, and references beyond the `lengths` of the run's tables."""
        for name, values in self.columns().items():
            spec = self.specs()[name]
            if (target := spec.refers_to) and len(values):
                least = NONE if spec.or_none else 0
                if values.min() < least or values.max() >= lengths[target]:
                    outside = (values < least) | (values >= lengths[target])
                    problem = f"has a {name} that is not among the {target}"
                    refuse_rows(outside, table, problem, first_row)
            if spec.kinds:
                problem = "is of an unknown kind. A newer simspt may know it"
                refuse_rows(values >= len(spec.kinds), table, problem, first_row)

    @classmethod
    @cache
    def specs(cls) -> dict[str, Column]:
        return {each.name: each.metadata["column"] for each in fields(cls)}

    @classmethod
    def references(cls) -> dict[str, str]:
        """For each column of indices, the part of the graph that it points into."""
        return {name: spec.refers_to for name, spec in cls.specs().items() if spec.refers_to}

    @classmethod
    @cache
    def empty(cls) -> Self:
        return cls(**{name: np.zeros(0, spec.dtype) for name, spec in cls.specs().items()})

    @classmethod
    def from_rows(cls, rows: Sequence[dict[str, Any]]) -> Self:
        given = set().union(*rows)
        columns = {
            name: [row.get(name, spec.default) for row in rows]
            for name, spec in cls.specs().items()
            if spec.tier is Tier.CORE or name in given
        }
        return cls(**columns)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        parts = parts or [cls.empty()]
        names = {name for part in parts for name in part.columns()}
        return cls(**{name: np.concatenate([getattr(p, name) for p in parts]) for name in names})
