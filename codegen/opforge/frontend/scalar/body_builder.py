"""A builder that also records what lowering a body finds out on the way."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from opforge import ir
from opforge.analysis.intervals import Stepped
from opforge.frontend.scalar.widening import Widening
from opforge.ir.builder import Builder, implied
from opforge.spec import limits
from opforge.spec.declarations import Op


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
        self._steps = 0

    def step(self) -> None:
        self._steps += 1
        limits.check_steps(self._steps)

    @contextmanager
    def side(self, condition: ir.Expr, holds: bool) -> Iterator[list[ir.Statement]]:
        """Diverts the statements of one side of a branch."""
        outer = self.presence
        self.presence = outer | dict(implied(condition, holds))
        try:
            with self.block() as statements:
                yield statements
        finally:
            self.presence = outer

    @contextmanager
    def naming(self, hint: str) -> Iterator[None]:
        outer, self.hint = self.hint, hint
        try:
            yield
        finally:
            self.hint = outer
