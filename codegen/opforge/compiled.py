"""An op once every stage but the last has run, with a record for each kind of body."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from opforge.frontend.composite import context
from opforge.frontend.composite.derivatives import TensorDerivatives
from opforge.ir.plans import Cut, PointwisePlans, ShapedPlans
from opforge.ir.programs import Derivatives, Kernel, Refusal, ShapedKernel
from opforge.spec.declarations import Op


@dataclass(frozen=True)
class PointwiseOp:
    forward: Kernel
    derivatives: Derivatives | None
    plans: PointwisePlans
    refusal: Refusal | None = None

    @property
    def op(self) -> Op:
        return self.forward.op


@dataclass(frozen=True)
class ShapedOp:
    kernel: ShapedKernel
    plans: ShapedPlans
    derivatives: TensorDerivatives | None
    cuts: Sequence[Cut]
    """The ways in which it can be sharded."""
    refusal: Refusal | None = None
    saving: ShapedKernel | None = None
    """The same kernel with its residuals, if it has any. The plans are then its."""
    saving_cuts: Sequence[Cut] = ()

    @property
    def op(self) -> Op:
        return self.kernel.op

    @property
    def planned(self) -> tuple[ShapedKernel, ShapedPlans]:
        """The kernel that runs, and the plan of each of its programs."""
        own = self.saving or self.kernel
        pairs = zip(own.variants, self.kernel.variants, strict=True)
        return own, {new.program: self.plans[old.program] for new, old in pairs}


@dataclass(frozen=True)
class CompositeOp:
    op: Op
    body: context.Program
    derivatives: TensorDerivatives | None
    refusal: Refusal | None = None


CheckedOp: TypeAlias = PointwiseOp | ShapedOp | CompositeOp
