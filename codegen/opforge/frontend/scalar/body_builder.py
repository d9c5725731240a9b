"""A builder that also records what lowering a body finds out on the way."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from opforge import ir
from opforge.analysis.intervals import Stepped
from opforge.frontend.scalar.widening import Widening
from opforge.ir.builder import Builder
from opforge.spec import limits
from opforge.spec.declarations import Op

# How often code may be lowered, on average, before its trials count as its size.
_TRIALS = 4


class BodyBuilder(Builder):
    def __init__(
        self, *, binds_reads: bool = False, widened: frozenset[Hashable] = frozenset()
    ) -> None:
        super().__init__(binds_reads=binds_reads)
        self.depends_on_half = False
        """Whether the code would differ if its dtype were another that loads as f32."""
        self.presence: dict[ir.Expr, bool] = {}
        """What the enclosing branches say of whether optional arguments are given."""
        self.callees: set[Op] = set()
        """The library's ops that the code calls."""
        self.widening = Widening(widened)
        self.stepped: Stepped = {}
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

    @contextmanager
    def naming(self, hint: str) -> Iterator[None]:
        outer, self.hint = self.hint, hint
        try:
            yield
        finally:
            self.hint = outer

    @contextmanager
    def repeating(self, times: int) -> Iterator[None]:
        outer, self.iterations = self.iterations, self.iterations * times
        try:
            yield
        finally:
            self.iterations = outer
