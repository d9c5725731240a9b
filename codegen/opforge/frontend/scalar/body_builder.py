"""A builder that also records what lowering a body finds out on the way."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import AbstractContextManager

from opforge import ir
from opforge.analysis.intervals import Stepped
from opforge.frontend.scalar.draws import Draws
from opforge.frontend.scalar.lists import Identity
from opforge.frontend.scalar.widening import Widening
from opforge.frontend.values import scoped
from opforge.spec import limits
from opforge.spec.declarations import Op
from opforge.spec.dtypes import DType

# How often code may be lowered, on average, before its trials count as its size.
_TRIALS = 4


class BodyBuilder(ir.Builder):
    def __init__(
        self, *, binds_reads: bool = False, widened: frozenset[Hashable] = frozenset()
    ) -> None:
        super().__init__(binds_reads=binds_reads)
        self.depends_on_half = False
        """Whether the code would differ if its dtype were another that loads as f32."""
        self.rounded: dict[ir.Expr, DType] = {}
        """The f32 values that were cast to a narrower float, which `bitcast` needs."""
        self.presence: dict[ir.Expr, bool] = {}
        """What the enclosing branches say of whether optional arguments are given."""
        self.callees: set[Op] = set()
        """The library's ops that the code calls."""
        self.widening = Widening(widened)
        self.draws = Draws(self)
        self.stepped: Stepped = {}
        self.changed_lists: list[Identity] = []
        """Each that has been changed in place so far, on any path."""
        self.iterations = 1
        """The product of the trip counts of the enclosing loops that can unroll."""
        self.is_speculating = False
        """Whether an error only means that an enclosing loop must be unrolled."""
        self.size = 0
        """The operations lowered so far. Whoever discards a trial sets it back."""
        self._steps = 0

    def step(self) -> None:
        self.size += 1
        self._steps += 1
        limits.check_steps(max(self.size, self._steps // _TRIALS))

    def note_rounding(self, value: ir.Expr, dtype: DType) -> ir.Expr:
        if dtype is not dtype.compute:
            self.rounded[value] = dtype
        return value

    def naming(self, hint: str) -> AbstractContextManager[None]:
        return scoped(self, hint=hint)

    def repeating(self, times: int) -> AbstractContextManager[None]:
        return scoped(self, iterations=self.iterations * times)
