"""An op once every stage but the last has run, with a record for each kind of body."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from opforge.autodiff.formulas import Derivatives
from opforge.autodiff.tensor_formulas import TensorDerivatives
from opforge.lang.programs import Program, ShapedKernel
from opforge.lang.tensors import context
from opforge.lang.variants import Kernel
from opforge.schedule.shaped.plan import ShapedPlan
from opforge.spec.declarations import Op

Plans: TypeAlias = Mapping[Program, ShapedPlan]


@dataclass(frozen=True)
class PointwiseOp:
    forward: Kernel
    derivatives: Derivatives | None

    @property
    def op(self) -> Op:
        return self.forward.op


@dataclass(frozen=True)
class ShapedOp:
    kernel: ShapedKernel
    plans: Plans
    derivatives: TensorDerivatives | None

    @property
    def op(self) -> Op:
        return self.kernel.op


@dataclass(frozen=True)
class CompositeOp:
    op: Op
    body: context.Program
    derivatives: TensorDerivatives | None


CheckedOp: TypeAlias = PointwiseOp | ShapedOp | CompositeOp
