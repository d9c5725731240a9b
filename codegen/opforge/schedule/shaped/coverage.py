"""Shows that every cell of a new tensor gets a value.

Stores stay in range. So if some are sure to run, never meet in a cell, and are as many
as the tensor has cells, they fill it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opforge.lang import builder as build
from opforge.lang import ir
from opforge.schedule.shaped import stages
from opforge.schedule.shaped.algebra import Algebra
from opforge.schedule.shaped.overlap import never_meet
from opforge.schedule.shaped.polynomials import Polynomial
from opforge.schedule.shaped.sites import Site, Step, accesses, ranges
from opforge.spec.diagnostics import Mistake

_ONE = Polynomial.number(1)


def filled(body: ir.Block, sizes: frozenset[ir.Var]) -> ir.Block:
    """Refuses a tensor with gaps, and zeroes one that is read while it may have some."""
    algebra = Algebra.of(body, sizes, wraps=True)

    def with_zeros(declared: ir.Statement) -> list[ir.Statement]:
        if not isinstance(declared, ir.Declare) or not declared.span:
            return [declared]
        buffer = declared.buffer
        if buffer.role is ir.Role.ARGUMENT:
            return [declared]
        coverage, statements = Coverage(algebra, buffer), body.statements
        first = next((at for at, s in enumerate(statements) if _reads(s, buffer)), None)
        if coverage.is_full(statements[:first]):
            return [declared]
        if first is None or not coverage.is_full(statements):
            raise Mistake(
                declared.span,
                f"cannot show that every element of '{buffer.name}' is written; give it "
                f"a value to start with, as in '{buffer.name}: ... = 0'",
            )
        return [declared, stages.filling(buffer, build.constant(0, buffer.type))]

    return ir.Block(tuple(new for s in body.statements for new in with_zeros(s)))


def _reads(statement: ir.Statement, buffer: ir.Buffer) -> bool:
    return any(
        access.buffer.root is buffer and (isinstance(access, ir.Load) or access.combine)
        for access in accesses(statement)
    )


@dataclass(frozen=True)
class Coverage:
    algebra: Algebra
    buffer: ir.Buffer
    accumulations: bool = False
    """Whether they count as stores."""

    def is_full(self, statements: Sequence[ir.Statement]) -> bool:
        return self._fill(list(self._certain(ir.Block(tuple(statements)), ())))

    def _fill(self, certain: list[Site | None]) -> bool:
        sizes = map(self.algebra.value, self.buffer.shape)
        cells = math.prod(sizes, start=_ONE)
        found = [(site, self._count(site) if site else cells) for site in certain]
        for first in range(len(found)):
            chosen: list[Site] = []
            total = Polynomial()
            for site, count in found[first:]:
                if site is None:
                    return True
                if never_meet(self.algebra, [*chosen, site]):
                    chosen.append(site)
                    if (total := total + count) == cells:
                        return True
        return False

    def _count(self, site: Site) -> Polynomial:
        value = self.algebra.value
        return math.prod(
            (value(r.stop) - value(r.start) for r in site.ranges), start=_ONE
        )

    def _certain(
        self, block: ir.Block, path: tuple[Step, ...]
    ) -> Iterator[Site | None]:
        """The stores that run whatever the conditions. None stands for a whole fill."""
        for position, statement in enumerate(block.statements):
            inner = (*path, Step(block.statements[:position], statement))
            if isinstance(statement, ir.Store) and statement.buffer is self.buffer:
                if self.accumulations or not statement.combine:
                    yield Site(statement, inner)
            elif ranges(statement) or isinstance(statement, ir.Stage):
                yield from self._certain(ir.blocks(statement)[0], inner)
            elif isinstance(statement, ir.If):
                a, b = (
                    list(self._certain(side, path)) for side in ir.blocks(statement)
                )
                if not path and self._fill(a) and self._fill(b):
                    yield None
                else:
                    others = [self._cells(site) for site in b if site]
                    yield from (s for s in a if s and self._cells(s) in others)

    def _cells(self, site: Site) -> object:
        """Equal for stores to the same cells, though each has loops of its own."""
        indices = [r.index for r in site.ranges]
        bounds = [
            (self.algebra.value(r.start), self.algebra.value(r.stop))
            for r in site.ranges
        ]
        return bounds, [
            (
                indices.index(at)
                if isinstance(at, ir.Var) and at in indices
                else self.algebra.value(at)
            )
            for at in site.access.subscripts
        ]
