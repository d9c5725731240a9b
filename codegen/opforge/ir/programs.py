"""An op's body as IR, once for each case that it is specialised on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from opforge import ir
from opforge.spec.declarations import Op
from opforge.spec.dtypes import DType


class Presence(Enum):
    ABSENT = auto()
    PRESENT = auto()


Choice: TypeAlias = Presence | bool | int | float | str | tuple[()]
"""The empty tuple is an empty list, where the schema states a length."""


@dataclass(frozen=True)
class Case:
    """A dtype, and what is fixed about the arguments at some positions."""

    dtype: DType
    choices: tuple[tuple[int, Choice], ...]


@dataclass(frozen=True)
class Variant:
    case: Case
    function: ir.Function


@dataclass(frozen=True)
class Kernel:
    """Elementwise code for an op. The first variant that matches a call is its own."""

    op: Op
    results: tuple[str, ...]
    variants: tuple[Variant, ...]
    input_dtypes: Mapping[int, DType] = field(default_factory=dict)
    """Those that are declared, by position. The others are the case's."""
    result_dtypes: Mapping[int, DType] = field(default_factory=dict)


@dataclass(frozen=True)
class Gradient:
    """How one input gets its gradient. Positions count arguments, then results."""

    position: int
    saves: tuple[int, ...]
    passes: int | None
    """The result whose gradient this is, unchanged. No kernel runs for it."""


@dataclass(frozen=True)
class Derivatives:
    """Those of a pointwise op. See Note [The arguments of a derivative]."""

    gradients: tuple[Gradient, ...]
    constant_results: tuple[int, ...]
    fused: Kernel
    """Every gradient, in one pass over the data."""
    recorded: Kernel
    """The same, with the library's ops left as calls, to run as tensor ops."""
    tangents: Kernel | None
    """Forward-mode formulas. Other results take their tangents from the gradients."""

    @property
    def as_tensor_ops(self) -> list[Kernel]:
        return [self.recorded, self.tangents] if self.tangents else [self.recorded]


@dataclass(frozen=True)
class Refusal:
    """What an op of `grad_order` 0 would be differentiated by. Asking for it raises."""

    inputs: tuple[int, ...]
    constant_results: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Program:
    body: ir.Block
    buffers: tuple[ir.Buffer, ...]
    sizes: frozenset[ir.Var]
    """The variables that declarations bind. None is negative."""
    callees: frozenset[Op] = frozenset()
    """The ops whose bodies it has inlined."""


@dataclass(frozen=True, eq=False)
class ShapedVariant:
    types: Mapping[str, DType]
    choices: tuple[tuple[int, Choice], ...]
    program: Program
    """Shared by the variants that differ only in dtypes that load as f32."""

    def dtype(self, buffer: ir.Buffer) -> DType:
        element = buffer.element
        return self.types[element] if isinstance(element, str) else element


IS_SAVING = ir.Read(0, "is_saving", DType.bool, ir.Field.SETTING)


class Residuals(NamedTuple):
    """An op's, in order. See Note [Residuals]."""

    results: tuple[int, ...] = ()
    """Which of its own results are among them."""
    temporaries: int = 0
    values: int = 0
    """These take memory only in a call that saves."""

    @property
    def added(self) -> int:
        return self.temporaries + self.values


@dataclass(frozen=True)
class ShapedKernel:
    """The first variant that matches a call is its own."""

    op: Op
    variants: tuple[ShapedVariant, ...]
    residuals: Residuals = field(default_factory=Residuals)
    """Those that it gives, or for a backward, that end its arguments."""
    forward: ShapedKernel | None = None
    """For a backward that takes residuals, the kernel that saves them."""

    @property
    def floats(self) -> frozenset[str]:
        """The arguments and results that some variant has as floats."""
        return frozenset(
            buffer.name
            for variant in self.variants
            for buffer in variant.program.buffers
            if buffer.type.is_float and buffer.role is not ir.Role.TEMPORARY
        )

    @property
    def callees(self) -> frozenset[Op]:
        return frozenset().union(*(v.program.callees for v in self.variants))

    @property
    def carriers(self) -> dict[str, str]:
        """For some dtype variables, an argument or result that always has the dtype."""
        each = [
            {
                (b.element, b.name)
                for b in variant.program.buffers
                if b.role is not ir.Role.TEMPORARY and isinstance(b.element, str)
            }
            for variant in self.variants
        ]
        return dict(sorted(set.intersection(*each)))
