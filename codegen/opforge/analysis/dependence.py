"""Works out when two accesses to one tensor can meet in an element."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import combinations, combinations_with_replacement

from opforge import ir
from opforge.analysis.accesses import Site, ranges
from opforge.analysis.polynomials import Atom, Polynomial
from opforge.analysis.prover import Facts
from opforge.analysis.symbolic_int import Algebra
from opforge.ir import builtins

# Each run-time flag that a subscript depends on doubles the cases to try.
_MAX_FLAGS = 4


def shared_indices(
    algebra: Algebra, a: Site, b: Site, scope: Iterable[ir.Statement]
) -> frozenset[ir.Var] | None:
    """The indices that must agree for the two to meet, or None if they never do.

    The variables of `scope` may differ between the two, and all others are the same.
    """
    inner = {var for s in ir.within(*scope) for var in ir.introduced(s)}
    if a.access.buffer is not b.access.buffer:
        return frozenset()
    common = {r.index for r in a.ranges} & {r.index for r in b.ranges} & inner
    pairs = zip(a.access.subscripts, b.access.subscripts, strict=True)
    plain = frozenset(x for x, y in pairs if x is y and x in common)
    if plain == common and a.access is b.access:
        return frozenset(common)
    return _Pair(a, b, inner, common).solve(algebra, frozenset(common & plain), 0)


def never_meet(algebra: Algebra, found: Sequence[Site]) -> bool:
    """Whether no element is reached twice by these accesses, in any order of events."""
    for a, b in combinations_with_replacement(found, 2):
        loops = [
            step.statement for step in (*a.path, *b.path) if ranges(step.statement)
        ]
        if any(isinstance(step.statement, ir.Loop) for step in a.path):
            return False
        shared = shared_indices(algebra, a, b, loops)
        if shared is None:
            continue
        if not shared.issuperset(r.index for r in a.ranges + b.ranges):
            return False
        if a is not b and not are_alternatives(a, b):
            return False
    return True


def are_alternatives(a: Site, b: Site) -> bool:
    steps = zip(a.path, b.path, strict=False)
    return any(x.statement is y.statement and x.side != y.side for x, y in steps)


class _Pair:
    def __init__(
        self, a: Site, b: Site, inner: set[ir.Var], common: set[ir.Var]
    ) -> None:
        self._a, self._b, self._inner = a, b, inner
        self._common = [r.index for r in a.ranges if r.index in common]

    def solve(
        self, here: Algebra, known: frozenset[ir.Var], flags: int
    ) -> frozenset[ir.Var] | None:
        there = here.elsewhere(self._inner - known)
        pairs = zip(self._a.access.subscripts, self._b.access.subscripts, strict=True)
        zeros = [here.value(x) - there.value(y) for x, y in pairs]
        if flags < _MAX_FLAGS and (flag := next(_flags(here, there, zeros), None)):
            cases = (
                self.solve(here.choosing(flag, x), known, flags + 1)
                for x in (True, False)
            )
            met = [case for case in cases if case is not None]
            return frozenset.intersection(*met) if met else None
        if any(zero.is_never_zero for zero in zeros):
            return None

        facts = _facts(here, *self._a.conditions) | _facts(there, *self._b.conditions)
        zeros += _undivided(facts, zeros)
        if facts.is_contradictory or any(
            facts.is_natural(gap - 1) for zero in zeros for gap in (zero, -zero)
        ):
            return None
        found = {
            index
            for index in self._common
            if index not in known
            and _is_pinned(facts, zeros, here.value(index), there.value(index))
        }
        if not found and not known.issuperset(self._common):
            gaps = {
                i: here.value(i) - there.value(i)
                for i in self._common
                if i not in known
            }
            if (equal := _by_substitution(facts, zeros, gaps)) is None:
                return None
            found = equal
        return self.solve(here, known | found, flags) if found else known


# The accesses of a stage are compared in pairs, and most stand under the same tests.
@lru_cache(maxsize=128)
def _facts(algebra: Algebra, *conditions: ir.Expr) -> Facts:
    return Facts(algebra).given(*conditions)


def _by_substitution(
    facts: Facts, zeros: list[Polynomial], gaps: dict[ir.Var, Polynomial]
) -> set[ir.Var] | None:
    """The gaps that must be zero, or None if the points cannot meet.

    This reads one point's conditions in terms of the other's indices, which tells apart
    the two halves of a symmetric matrix, or the blocks of a row.
    """
    natural, pending = list(facts.natural), list(zeros)
    while pending:
        values = pending.pop().solved()
        natural = [fact.replaced(values) for fact in natural]
        pending = [zero.replaced(values) for zero in pending]
        gaps = {index: gap.replaced(values) for index, gap in gaps.items()}
    new = tuple(fact for fact in natural if fact not in facts.natural)
    facts |= Facts(facts.algebra, new)

    def refutes(*assumed: Polynomial) -> bool:
        known = facts | Facts(facts.algebra, assumed)
        return any(known.is_natural(-fact - 1) for fact in (*assumed, *new))

    if refutes():
        return None
    return {i for i, gap in gaps.items() if refutes(gap - 1) and refutes(-gap - 1)}


def _flags(
    here: Algebra, there: Algebra, zeros: list[Polynomial]
) -> Iterator[Polynomial]:
    """The conditions that subscripts choose by, and that both points share."""
    for atom in sorted(atom for zero in zeros for atom in zero.atoms):
        choice = here.meanings[atom].condition
        if choice and (value := here.value(choice[1])) == there.value(choice[1]):
            yield value


def _undivided(facts: Facts, zeros: list[Polynomial]) -> list[Polynomial]:
    """Equal remainders have equal dividends, if close or with equal quotients."""
    divisions = []
    while pair := next(_equal_divisions(facts, zeros), None):
        x, y = (facts.algebra.meanings[atom] for atom in pair)
        divisions.append((x.operation, x.operands[0] - y.operands[0], x.operands[1]))
        zeros = [zero.replaced({pair[1]: Polynomial.atom(pair[0])}) for zero in zeros]
    dividends = [
        gap
        for operation, gap, divisor in divisions
        if operation is builtins.MODULO
        and (
            any((builtins.FLOOR_DIVIDE, g, divisor) in divisions for g in (gap, -gap))
            or _is_below(facts, gap, divisor)
        )
    ]
    return zeros + dividends if divisions else []


def _equal_divisions(
    facts: Facts, zeros: list[Polynomial]
) -> Iterator[tuple[Atom, Atom]]:
    for zero in zeros:
        for a, b in combinations(sorted(zero.atoms), 2):
            x, y = facts.algebra.meanings[a], facts.algebra.meanings[b]
            if (
                x.operation in (builtins.FLOOR_DIVIDE, builtins.MODULO)
                and (x.operation, x.operands[1:]) == (y.operation, y.operands[1:])
                and _is_pinned(facts, [zero], Polynomial.atom(a), Polynomial.atom(b))
            ):
                yield a, b


def _is_pinned(
    facts: Facts, zeros: list[Polynomial], x: Polynomial, y: Polynomial
) -> bool:
    """Whether x and y are equal: a step between them is more than the rest can undo."""
    for zero in zeros:
        if (parts := zero.split(max(x.atoms))) and parts[0].terms:
            step, rest = parts[0], zero - parts[0] * (x - y)
            if any(_is_below(facts, rest, size) for size in (step, -step)):
                return True
    return _is_below(facts, x - y, Polynomial.number(1))


def _is_below(facts: Facts, value: Polynomial, bound: Polynomial) -> bool:
    return facts.is_natural(bound - 1 - value) and facts.is_natural(bound - 1 + value)
