"""What the two YAML files declare, once read and checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property

from opforge.spec.diagnostics import Span
from opforge.spec.dtypes import DType
from opforge.spec.schema import Kind, Parameter, Schema
from opforge.spec.text import Text

GRAD_ORDERS = (0, 1, 2)

KEY = "_opforge_key"
"""The hidden argument of an op that draws. See Note [Random numbers]."""
AXES = "_opforge_axes"
"""A pointwise one also takes the number of last axes that its positions count."""


class BodyKind(StrEnum):
    POINTWISE = "pointwise"
    KERNEL = "kernel"
    COMPOSITE = "composite"


class Promotion(StrEnum):
    DEFAULT = "default"
    INT_TO_FLOAT = "int_to_float"
    ALWAYS_BOOL = "always_bool"


class Autocast(StrEnum):
    FLOAT32 = "float32"
    LOWER = "lower"
    PROMOTE = "promote"


class Autogen(StrEnum):
    INPLACE = "inplace"
    OUT = "out"
    SCALAR = "scalar"
    FOREACH = "foreach"


@dataclass(frozen=True)
class TypeVariable:
    name: str
    dtypes: tuple[DType, ...]
    """Every dtype that it can be."""
    span: Span
    follows: tuple[str, ...] = ()
    """Earlier variables whose dtype in the same call is one of its choices."""
    listed: tuple[DType, ...] = ()
    """Its other choices, where it follows some."""

    def choices(self, earlier: Mapping[str, DType]) -> list[DType]:
        taken = {*self.listed, *(earlier[name] for name in self.follows)}
        return [dtype for dtype in self.dtypes if dtype in taken or not self.follows]


@dataclass(frozen=True)
class Static:
    """The values that an argument or a size is specialised on, and if others are."""

    name: str
    values: tuple[bool | int | float | str, ...]
    others: bool
    span: Span


@dataclass(frozen=True)
class Handwritten:
    """A C++ function that runs instead of the body on one device."""

    device: str
    function: str
    sources: Mapping[str, str]
    """Texts, by their paths in the project. The first defines the function."""
    span: Span


@dataclass(frozen=True, eq=False)
class Op:
    schema: Schema
    doc: str
    types: tuple[TypeVariable, ...]
    kind: BodyKind
    body: Text
    promotion: Promotion
    autogen: frozenset[Autogen]
    statics: tuple[Static, ...]
    autocast: Autocast | None
    reference: Text | None
    layouts: Mapping[str, str]
    """For some results, the argument whose stride order they take."""
    declares_types: bool
    """Whether it has the key `types`. A composite op without it takes every dtype."""
    inputs: tuple[Text, ...] = ()
    """Each says what one kind of valid call looks like."""
    bench: tuple[Text, ...] = ()
    """Each gives the sizes of one call to time."""
    allows_atomics: bool = False
    """Whether its float sums may run in any order that the hardware happens on."""
    replaces: str | None = None
    """The ATen op that it stands in for."""
    handwritten: tuple[Handwritten, ...] = ()
    grad_order: int = max(GRAD_ORDERS)
    """The highest derivative to generate."""
    declared: Mapping[str, DType] = field(default_factory=dict)
    """The tensors of a pointwise op that take no part in promotion, by name."""
    is_rare: bool = False
    """Whether it runs too seldom to be worth compiling specialized copies of."""
    unkeyed: Schema | None = None
    """If it draws random numbers, the schema that was declared, which has no key."""

    @property
    def name(self) -> str:
        return self.schema.full_name

    @property
    def symbolic_arguments(self) -> tuple[int, ...]:
        """The positions of those that a compiled program need not know the value of."""
        statics = {static.name for static in self.statics}
        return tuple(
            position
            for position, argument in enumerate(self.schema.arguments)
            if argument.kind is Kind.SYMINT and argument.name not in statics
        )

    @property
    def can_be_differentiated(self) -> bool:
        """Whether a result can be a float, so that autograd has something to record."""
        follows = self.promotion is not Promotion.ALWAYS_BOOL and any(
            dtype.is_float for variable in self.types for dtype in variable.dtypes
        )
        own = [self.declared.get(result.name) for result in self.schema.results]
        return any(dtype.is_float if dtype else follows for dtype in own)

    @property
    def outputs(self) -> tuple[Parameter, ...]:
        """Its results, and then its written arguments."""
        return self.schema.results + self.schema.written

    @property
    def public(self) -> Op:
        """The op as its callers see it."""
        if not self.unkeyed:
            return self
        declared = {n: d for n, d in self.declared.items() if n not in (KEY, AXES)}
        return replace(self, schema=self.unkeyed, declared=declared, unkeyed=None)

    def registered(self, form: Schema) -> Schema:
        """One of its forms, under the name that torch knows it by."""
        overload = f"{form.overload}_keyed".removeprefix("_")
        return replace(form, overload=overload) if self.unkeyed else form

    def as_private(self, schema: Schema) -> Op:
        """One that the generator makes from it, with no other forms or kernels."""
        return replace(
            self,
            schema=schema,
            autogen=frozenset(),
            autocast=None,
            replaces=None,
            handwritten=(),
            unkeyed=None,
        )

    def result_dtype(self, promoted: DType) -> DType:
        """Of a pointwise op whose inputs have promoted to a dtype."""
        return DType.bool if self.promotion is Promotion.ALWAYS_BOOL else promoted

    def output_dtypes(self, promoted: DType) -> list[DType]:
        """The same for each of its outputs, with any declaration."""
        result = self.result_dtype(promoted)
        return [
            self.declared.get(each.name, promoted if each.is_written else result)
            for each in self.outputs
        ]


@dataclass(frozen=True)
class Formula:
    """The gradients of some inputs, or the tangents of some results."""

    targets: tuple[Parameter, ...]
    text: Text


@dataclass(frozen=True)
class Derivative:
    """An entry of derivatives.yaml."""

    span: Span
    gradients: tuple[Formula, ...] = ()
    tangents: tuple[Formula, ...] = ()
    constant_results: frozenset[str] = frozenset()
    linear_results: frozenset[str] = frozenset()
    unstated: tuple[Parameter, ...] = ()
    """The tensor arguments that have no key, and were not meant to have one."""

    @property
    def covered(self) -> list[Parameter]:
        """The arguments that have a formula."""
        return [target for formula in self.gradients for target in formula.targets]


@dataclass(frozen=True)
class Library:
    name: str
    helpers: tuple[Text, ...]
    ops: tuple[Op, ...]
    derivatives: Mapping[Op, Derivative]
    broken: frozenset[str]
    """Ops whose declarations have errors. What mentions them reports nothing more."""
    misnamed: frozenset[str] = frozenset()
    """Ops whose entries in derivatives.yaml may be among those that were not read."""

    def entry(self, op: Op) -> Derivative:
        """The op's own, or else one with no keys."""
        unstated = () if op.schema.name in self.misnamed else op.schema.tensors
        entry = self.derivatives.get(op, Derivative(op.schema.span, unstated=unstated))
        exact = {name for name, dtype in op.declared.items() if not dtype.is_float}
        return replace(
            entry,
            unstated=tuple(each for each in entry.unstated if each.name not in exact),
            constant_results=entry.constant_results.union(
                result.name for result in op.schema.results if result.name in exact
            ),
        )

    @cached_property
    def overloads(self) -> Mapping[str, list[Op]]:
        """The ops by name, without the overload's."""
        found: dict[str, list[Op]] = {}
        for op in self.ops:
            found.setdefault(op.schema.name, []).append(op)
        return found

    @cached_property
    def callees(self) -> Mapping[str, list[Op]]:
        """The same, and by the names of in-place forms, which tensor code may call."""
        found = dict(self.overloads)
        for name, ops in self.overloads.items():
            if in_place := [op for op in ops if Autogen.INPLACE in op.autogen]:
                found[f"{name}_"] = [*found.get(f"{name}_", ()), *in_place]
        return found
