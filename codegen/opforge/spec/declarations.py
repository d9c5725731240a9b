"""What the two YAML files declare, once read and checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from opforge.spec.diagnostics import Span
from opforge.spec.dtypes import DType
from opforge.spec.schema import Parameter, Schema
from opforge.spec.text import Text


class Promotion(Enum):
    DEFAULT = "default"
    INT_TO_FLOAT = "int_to_float"
    ALWAYS_BOOL = "always_bool"


class Autocast(Enum):
    FLOAT32 = "float32"
    LOWER = "lower"
    PROMOTE = "promote"


class Autogen(Enum):
    INPLACE = "inplace"
    OUT = "out"
    SCALAR = "scalar"


@dataclass(frozen=True)
class TypeVariable:
    name: str
    dtypes: tuple[DType, ...]
    span: Span


@dataclass(frozen=True)
class Static:
    """The values that an argument is specialised on, and whether others are taken."""

    name: str
    values: tuple[bool | int | float | str, ...]
    others: bool


@dataclass(frozen=True, eq=False)
class Op:
    schema: Schema
    doc: str
    types: tuple[TypeVariable, ...]
    body: Text
    promotion: Promotion
    autogen: frozenset[Autogen]
    statics: tuple[Static, ...]
    autocast: Autocast | None
    reference: Text | None

    @property
    def name(self) -> str:
        return self.schema.full_name

    @property
    def can_be_differentiated(self) -> bool:
        """Whether a result can be a float, so that autograd has something to record."""
        return self.promotion is not Promotion.ALWAYS_BOOL and any(
            dtype.is_float for variable in self.types for dtype in variable.dtypes
        )


@dataclass(frozen=True)
class Formula:
    """The gradients of some inputs, or the tangents of some results."""

    targets: tuple[Parameter, ...]
    text: Text


@dataclass(frozen=True)
class Derivative:
    """An entry of derivatives.yaml. A tensor without a formula has no gradient."""

    gradients: tuple[Formula, ...]
    tangents: tuple[Formula, ...]
    constant_results: frozenset[str]


@dataclass(frozen=True)
class Library:
    name: str
    helpers: tuple[Text, ...]
    ops: tuple[Op, ...]
    derivatives: Mapping[Op, Derivative]
    broken: frozenset[str]
    """Ops whose declarations have mistakes. What mentions them reports nothing more."""

    @cached_property
    def overloads(self) -> Mapping[str, list[Op]]:
        """The ops by name, without the overload's."""
        found: dict[str, list[Op]] = {}
        for op in self.ops:
            found.setdefault(op.schema.name, []).append(op)
        return found
