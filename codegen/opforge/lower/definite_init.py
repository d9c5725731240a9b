"""Definite initialization: shows that every element of a new tensor gets a value.

Stores stay in range. So if some are sure to run, never meet in an element, and are as
many as the tensor has elements, they fill it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from opforge import ir
from opforge.analysis.accesses import (
    Site,
    Step,
    accesses,
    checked,
    entered,
    sites,
    stores,
)
from opforge.analysis.dependence import candidate_pairs, may_meet
from opforge.analysis.polynomials import Atom, Polynomial
from opforge.analysis.prover import Facts
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir import builtins
from opforge.lower import partition, races
from opforge.spec.diagnostics import Diagnostic

_ONE = Polynomial.number(1)
# Each run-time flag that stores stand under doubles the cases to try.
_MAX_FLAGS = 4


def ensure_initialized(body: ir.Block, sizes: frozenset[ir.Var]) -> ir.Block:
    """Refuses a tensor with gaps, and zeroes one that may be read with some."""
    ints, statements = SymbolicInts.of(body, sizes, wraps=True), body.statements

    def with_zeros(declared: ir.Statement) -> list[ir.Statement]:
        if not isinstance(declared, ir.Declare) or not declared.is_authored:
            return [declared]
        buffer = declared.buffer
        if buffer.role is ir.Role.ARGUMENT:
            return [declared]
        coverage = Coverage(ints, checked(*statements), buffer)
        first = next((at for at, s in enumerate(statements) if _reads(s, buffer)), None)
        if coverage.is_full(statements[:first]):
            return [declared]
        if not replace(coverage, is_strict=False).is_full(statements):
            # A race leaves gaps too, and is then the mistake to report.
            races.refuse_races(body, sizes)
            cause = f"cannot show that every element of '{buffer.name}' is written"
            if any(s.combine and s.buffer.root is buffer for s in stores(*statements)):
                cause += " before it is accumulated into"
            assert declared.span
            raise Diagnostic(
                declared.span,
                f"{cause}; give it a value to start with, "
                f"as in '{buffer.name}: ... = 0'",
            )
        return [declared, partition.fill_stage(buffer, ir.constant(0, buffer.type))]

    return ir.Block(tuple(new for s in body.statements for new in with_zeros(s)))


def _reads(statement: ir.Statement, buffer: ir.Buffer) -> bool:
    return any(
        access.buffer.root is buffer and (isinstance(access, ir.Load) or access.combine)
        for access in accesses(statement)
    )


@dataclass(frozen=True)
class Coverage:
    ints: SymbolicInts
    checked: Sequence[ir.Expr]
    """What the host has made sure of in any call that returns."""
    buffer: ir.Buffer
    accumulations: bool = False
    """Whether they count as stores."""
    is_strict: bool = True
    """Whether to allow for two negative extents, whose product counts no iterations."""
    flags: Mapping[Polynomial, bool] = field(default_factory=dict)
    """The conditions that have been taken to go one way for the whole call."""

    def is_full(self, statements: Sequence[ir.Statement]) -> bool:
        block = ir.Block(tuple(statements))
        if self._fill(list(self._certain(block, ()))):
            return True
        flag = next(self._undecided(block), None)
        if flag is None or len(self.flags) == _MAX_FLAGS:
            return False
        return all(self._taking(flag, way).is_full(statements) for way in (True, False))

    def _taking(self, flag: Polynomial, holds: bool) -> Coverage:
        ints = self.ints.choosing(flag, holds)
        return replace(self, ints=ints, flags={**self.flags, flag: holds})

    def _undecided(self, block: ir.Block) -> Iterator[Polynomial]:
        """The conditions around the stores that are the same at every point."""
        for site in (s for s in sites(*block.statements) if self._counts(s.access)):
            loops = [s for s in site.around if not isinstance(s, ir.If)]
            for branch in (s for s in site.around if isinstance(s, ir.If)):
                elsewhere = self.ints.elsewhere(ir.definitions(*loops))
                flag = _flag(self.ints, branch.condition)[0]
                is_fixed = flag == _flag(elsewhere, branch.condition)[0]
                if is_fixed and flag not in self.flags:
                    yield flag

    def _counts(self, statement: ir.Statement) -> bool:
        return (
            isinstance(statement, ir.Store)
            and statement.buffer is self.buffer
            and (self.accumulations or not statement.combine)
        )

    def _fill(self, certain: list[Site]) -> bool:
        elements = math.prod(map(self.ints.value, self.buffer.shape), start=_ONE)
        if self.flags and not elements.terms:
            return True
        found = [site for site in certain if self._is_countable(site)]
        rivals: dict[Site, set[Site]] = defaultdict(set)
        for a, b in candidate_pairs(self.ints, found):
            if may_meet(self.ints, a, b):
                rivals[b].add(a)
        # A store that meets a later one may be what keeps that from being counted.
        blockers = set().union(*(own - {site} for site, own in rivals.items()))
        for first in 0, *(at + 1 for at, site in enumerate(found) if site in blockers):
            chosen: set[Site] = set()
            missing = elements
            for site in found[first:]:
                if site not in rivals[site] and chosen.isdisjoint(rivals[site]):
                    chosen.add(site)
                    missing -= math.prod(self._extents(site), start=_ONE)
                    if self._is_zero(missing):
                        return True
        return False

    def _extents(self, site: Site) -> list[Polynomial]:
        value = self.ints.value
        return [value(loop.stop) - value(loop.start) for loop in site.ranges]

    def _is_countable(self, site: Site) -> bool:
        """One negative extent does no harm: it only makes the count too low."""
        extents = self._extents(site)
        if not self.is_strict or len(extents) < 2:
            return True
        filled = (size > 0 for size in self.buffer.shape)
        facts = Facts(self.ints).given(*self.checked, *filled)
        natural = [extent for extent in extents if facts.is_natural(extent)]
        sizes = list(map(self.ints.value, self.buffer.shape))
        others = (extent for extent in extents if extent not in natural)
        return sum(all(other * n not in sizes for n in natural) for other in others) < 2

    def _is_zero(self, value: Polynomial) -> bool:
        """Checks such as `N == M` and `C % groups == 0` say that counts are equal."""
        for values in self._equations() if value.terms else ():
            value = value.replaced(values)
        return not value.terms

    def _equations(self) -> Iterator[dict[Atom, Polynomial]]:
        natural = Facts(self.ints).given(*self.checked).natural
        for zero in (fact for fact in natural if -fact in natural):
            meaning = self.ints.meanings[zero.lone_atom] if zero.lone_atom else None
            if meaning and meaning.operation is builtins.MODULO:
                dividend, divisor = meaning.operands
                if dividend.lone_atom:
                    whole = divisor * self.ints.quotient(dividend, divisor)
                    yield {dividend.lone_atom: whole}
            else:
                yield zero.solved()

    def _certain(
        self, block: ir.Block, path: tuple[Step, ...], is_optional: bool = False
    ) -> Iterator[Site]:
        """The stores that run whatever the conditions.

        One side of a branch stands for both, so its own checks must not count as facts.
        """
        for position, statement in enumerate(block.statements):
            before = () if is_optional else block.statements[:position]
            inner = (*path, Step(before, statement))
            if isinstance(statement, ir.Store) and self._counts(statement):
                yield Site(statement, inner)
            elif isinstance(statement, ir.For | ir.Stage):
                yield from self._certain(statement.body, inner, is_optional)
            elif isinstance(statement, ir.If):
                flag, holds = _flag(self.ints, statement.condition)
                if flag in self.flags:
                    taken = ir.blocks(statement)[self.flags[flag] != holds]
                    yield from self._certain(taken, inner, is_optional)
                else:
                    yield from self._on_both_sides(statement, path)

    def _on_both_sides(self, branch: ir.If, path: tuple[Step, ...]) -> Iterator[Site]:
        sides = [list(self._certain(side, path, True)) for side in ir.blocks(branch)]
        if not all(sides):
            return
        around = [condition for step in path for condition in step.conditions]
        for own, other in ((0, 1), (1, 0)):
            facts = Facts(self.ints).given(*around, *entered(branch, other))
            for site in sides[own]:
                if any(self._are_alike(facts, site, twin) for twin in sides[other]):
                    yield site

    def _are_alike(self, facts: Facts, a: Site, b: Site) -> bool:
        """Whether two stores reach the same elements, each in loops of its own."""
        if len(a.ranges) != len(b.ranges):
            return False
        value, renamed = self.ints.value, {}
        pairs = list(zip(a.access.subscripts, b.access.subscripts, strict=True))
        for x, y in zip(a.ranges, b.ranges, strict=True):
            renamed[max(value(y.index).atoms)] = value(x.index)
            pairs += [(x.start, y.start), (x.stop, y.stop)]
        gaps = (value(x) - value(y).replaced(renamed) for x, y in pairs)
        return all(facts.is_natural(gap) and facts.is_natural(-gap) for gap in gaps)


def _flag(ints: SymbolicInts, condition: ir.Expr) -> tuple[Polynomial, bool]:
    """A condition without its negations, and which way that goes when it holds."""
    condition = ints.resolved(condition)
    if isinstance(condition, ir.Call) and condition.builtin is builtins.INVERT:
        flag, holds = _flag(ints, *condition.operands)
        return flag, not holds
    return ints.value(condition), True
