"""The final programs: what the pipeline produces, and what the printers spell."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from opforge import ir
from opforge.ir.builtins import Target
from opforge.ir.lanes import Varying
from opforge.ir.programs import Program
from opforge.ir.remarks import Remark
from opforge.spec.declarations import Op
from opforge.spec.dtypes import DType
from opforge.spec.schema import Schema


@dataclass(frozen=True)
class PointwisePlan:
    """A pointwise function, for one back end."""

    dtype: DType
    prologue: ir.Block
    """Runs on the host, once."""
    inputs: dict[int, ir.Var]
    """The tensors that are read, by argument position."""
    body: ir.Block
    varying: Varying
    can_fail: bool
    grain: int
    """The fewest elements that a CPU thread is given."""
    is_heavy: bool
    masked: Mapping[Op, Schema]
    """For each op that only some elements call, the private op that takes a mask."""
    remarks: tuple[Remark, ...]


PointwisePlans: TypeAlias = Mapping[tuple[ir.Block, Target], PointwisePlan]
"""By the function's body, which variants share."""


@dataclass(frozen=True)
class PartialUpcast:
    """A table of halves that changes only where `keys` points along `axis`."""

    table: ir.Buffer
    axis: int
    keys: ir.Buffer
    may_renumber: bool
    """Whether the keys are nothing but those subscripts."""


@dataclass(frozen=True)
class Launches:
    """What one back end runs for a shaped kernel."""

    host: ir.Block
    """Host code. Each of its stages has a schedule, versions and launch information."""
    widened: frozenset[ir.Buffer]
    """What accumulates in memory, and so stays f32 until the end if it is a half."""
    can_fail: bool
    """Whether it may stop after it has begun to write."""
    can_overwrite: bool
    """Whether the in-place form needs no temporary, or written arguments no copies."""
    can_vary: bool
    """Whether two runs may round differently."""
    remarks: tuple[Remark, ...]
    partial_upcast: PartialUpcast | None = None

    @property
    def stages(self) -> list[ir.Stage]:
        return ir.find(ir.Stage, *self.host.statements)

    @property
    def routines(self) -> set[str]:
        """What it calls in the runtime."""
        return {s.name for s in ir.find(ir.Routine, *self.host.statements)}


def widened_by(statement: ir.Statement) -> frozenset[ir.Buffer]:
    """What a stage that adds in order keeps in f32 for itself, if it is a half."""
    match statement:
        case ir.Stage(schedule=ir.Schedule(ordered_axes=axes)) if axes:
            stores = ir.find(ir.Store, statement)
            return frozenset(store.buffer.root for store in stores if store.combine)
    return frozenset()


@dataclass(frozen=True)
class ShapedPlan:
    shapes: ir.Block
    """The shape function: checks and declarations, which also run on meta tensors."""
    symbolic: Varying
    """Which of its values may be symbols while a compiler traces."""
    has_dynamic_results: bool
    """Whether a result's shape depends on data."""
    launches: Mapping[Target, Launches]


ShapedPlans: TypeAlias = Mapping[Program, ShapedPlan]


class Uncut(Enum):
    WHOLE = "whole"
    """Every part has all of the tensor."""
    SUMMED = "summed"
    """The result is the sum of what the parts give."""


Cut: TypeAlias = Mapping[int, int | Uncut]
"""By slot, the declared axis of an argument or a result that is cut."""
