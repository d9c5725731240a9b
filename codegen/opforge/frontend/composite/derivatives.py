"""An op's derivatives as tensor code. See Note [The values of a tensor formula]."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from opforge.frontend.composite.context import Program
from opforge.spec.schema import Parameter, Schema


@dataclass(frozen=True)
class TensorFormula:
    """Positions count the op's arguments, then its results."""

    targets: tuple[int, ...]
    saves: tuple[tuple[int, ...], ...]
    """For each target."""
    program: Program

    @staticmethod
    def of(
        schema: Schema, targets: Sequence[Parameter], program: Program
    ) -> TensorFormula:
        """Every target saves all that the program reads."""
        declared = schema.arguments + schema.results
        saves = tuple(i for i, p in enumerate(declared) if p.name in program.read)
        positions = tuple(map(declared.index, targets))
        return TensorFormula(positions, (saves,) * len(targets), program)


@dataclass(frozen=True)
class TensorDerivatives:
    gradients: tuple[TensorFormula, ...]
    tangents: tuple[TensorFormula, ...]
    constant_results: tuple[int, ...] = ()
    linear_results: tuple[int, ...] = ()
    is_transposable: bool = True
    """Whether no gradient detaches its seed, so that tangents follow from gradients."""
    unstated: tuple[int, ...] = ()
    """Arguments with no key. If one needs a gradient after all, the call raises."""
