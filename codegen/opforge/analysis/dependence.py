"""Works out when two accesses to one tensor can meet in an element."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import combinations
from statistics import mode

from opforge import ir
from opforge.analysis.accesses import Site
from opforge.analysis.polynomials import Atom, Polynomial
from opforge.analysis.prover import Facts
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir import builtins

# Each run-time flag that a subscript depends on doubles the cases to try.
_MAX_FLAGS = 4


def never_meet(ints: SymbolicInts, found: Sequence[Site]) -> bool:
    """Whether no element is reached twice by these accesses, in any order of events."""
    return not any(may_meet(ints, *pair) for pair in candidate_pairs(ints, found))


def may_meet(ints: SymbolicInts, a: Site, b: Site) -> bool:
    """Whether two accesses, or two executions of one, may reach the same element."""
    around = [*a.around, *b.around]
    if any(isinstance(statement, ir.Loop) for statement in around):
        return True
    if (shared := shared_indices(ints, a, b, filter(ir.ranges, around))) is None:
        return False
    is_one_iteration = shared.issuperset(r.index for r in a.ranges + b.ranges)
    return not (is_one_iteration and (a is b or are_alternatives(a, b)))


def may_meet_later(ints: SymbolicInts, first: Site, then: Site, in_order: bool) -> bool:
    """Whether `then` may reach an element after `first` has.

    A lattice stores `a[t]` and reads `a[t - 1]`: the two meet, but the store is always
    ahead. Each loop around both is tried as the outermost one that has moved on. With
    `in_order`, `then` is later in the text, so it follows even if none has.
    """
    common = [loop for loop in first.loops if loop in then.loops]
    for loop in common:
        if isinstance(loop, ir.For) and first.access.buffer is then.access.buffer:
            inner = _introduced(loop)
            indices = {r.index for r in first.ranges} & {r.index for r in then.ranges}
            pair = _Pair(first, then, inner, indices & inner, loop.index)
            shared = pair.solve(ints, frozenset(), 0)
            if shared is not None and loop.index not in shared:
                return True
        elif shared_indices(ints, first, then, [loop]) is not None:
            return True
    if not in_order or are_alternatives(first, then):
        return False
    own = (loop for loop in first.loops + then.loops if loop not in common)
    return shared_indices(ints, first, then, own) is not None


def candidate_pairs(
    ints: SymbolicInts, found: Sequence[Site]
) -> Iterator[tuple[Site, Site]]:
    """Each access with itself and the later ones, unless the GCD test parts them.

    `y[n, 0]` and `y[n, 1]`, or `y[2 * n]` and `y[2 * n + 1]`, differ modulo their
    coefficients. Grouping by that keeps a body of many such stores linear.
    """
    keys: list[tuple[int | None, ...]] = [()] * len(found)
    for subscripts in zip(*(site.access.subscripts for site in found), strict=True):
        values = list(map(ints.value, subscripts))
        steps = [math.gcd(*(c for _, c in value.varying)) for value in values]
        usual = mode(steps) or 2**64
        for at, (value, step) in enumerate(zip(values, steps, strict=True)):
            keys[at] += (None if step % usual else value.offset % usual,)
    groups: dict[object, list[int]] = defaultdict(list)
    for at, key in enumerate(keys):
        groups[None if None in key else key].append(at)
    for at, key in enumerate(keys):
        others = (
            range(len(found)) if None in key else sorted(groups[key] + groups[None])
        )
        yield from ((found[at], found[other]) for other in others if other >= at)


def shared_indices(
    ints: SymbolicInts, a: Site, b: Site, scope: Iterable[ir.Statement]
) -> frozenset[ir.Var] | None:
    """The indices that must agree for the two to meet, or None if they never do.

    The variables of `scope` may differ between the two, and all others are the same.
    """
    inner = _introduced(*dict.fromkeys(scope))
    if a.access.buffer is not b.access.buffer:
        return frozenset()
    common = {r.index for r in a.ranges} & {r.index for r in b.ranges} & inner
    pairs = zip(a.access.subscripts, b.access.subscripts, strict=True)
    plain = frozenset(x for x, y in pairs if x is y and x in common)
    if plain == common and a.access is b.access:
        return frozenset(common)
    return _Pair(a, b, inner, common).solve(ints, frozenset(common & plain), 0)


@lru_cache(maxsize=16)
def _introduced(*scope: ir.Statement) -> frozenset[ir.Var]:
    return frozenset(ir.definitions(*scope))


def are_alternatives(a: Site, b: Site) -> bool:
    steps = zip(a.path, b.path, strict=False)
    return any(x.statement is y.statement and x.side != y.side for x, y in steps)


class _Pair:
    def __init__(
        self,
        a: Site,
        b: Site,
        inner: frozenset[ir.Var],
        common: set[ir.Var],
        advanced: ir.Var | None = None,
    ) -> None:
        """`advanced` is an index that is greater for `b`, unless they must share it."""
        self._a, self._b, self._inner, self._advanced = a, b, inner, advanced
        self._common = [r.index for r in a.ranges if r.index in common]

    def solve(
        self, here: SymbolicInts, known: frozenset[ir.Var], flags: int
    ) -> frozenset[ir.Var] | None:
        there = here.elsewhere(self._inner - known)
        pairs = zip(self._a.access.subscripts, self._b.access.subscripts, strict=True)
        zeros = [here.value(x) - there.value(y) for x, y in pairs]
        if flags < _MAX_FLAGS and (flag := next(_flags(here, there, zeros), None)):
            sides = (here.choosing(flag, holds) for holds in (True, False))
            cases = (self.solve(side, known, flags + 1) for side in sides)
            met = [case for case in cases if case is not None]
            return frozenset.intersection(*met) if met else None
        if self._advanced in known or _have_no_solution(zeros):
            return None

        facts = _facts(here, *self._a.conditions) | _facts(there, *self._b.conditions)
        if index := self._advanced:
            facts |= Facts(here, (there.value(index) - here.value(index) - 1,))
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
            loose = (index for index in self._common if index not in known)
            gaps = {index: here.value(index) - there.value(index) for index in loose}
            if (equal := _by_substitution(facts, zeros, gaps)) is None:
                return None
            found = equal
        return self.solve(here, known | found, flags) if found else known


# The accesses of a stage are compared in pairs, and most stand under the same tests.
@lru_cache(maxsize=128)
def _facts(ints: SymbolicInts, *conditions: ir.Expr) -> Facts:
    return Facts(ints).given(*conditions)


def _have_no_solution(zeros: list[Polynomial]) -> bool:
    """By Gaussian elimination, which parts `r[i, d - i]` from `r[j - 1, d - j]`."""
    pending = list(zeros)
    while pending and not any(zero.is_never_zero for zero in pending):
        values = pending.pop().solved()
        pending = [zero.replaced(values) for zero in pending]
    return bool(pending)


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
    facts |= Facts(facts.ints, new)

    def refutes(*assumed: Polynomial) -> bool:
        known = facts | Facts(facts.ints, assumed)
        return any(known.is_natural(-fact - 1) for fact in (*assumed, *new))

    if refutes():
        return None
    return {i for i, gap in gaps.items() if refutes(gap - 1) and refutes(-gap - 1)}


def _flags(
    here: SymbolicInts, there: SymbolicInts, zeros: list[Polynomial]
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
        x, y = (facts.ints.meanings[atom] for atom in pair)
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
            x, y = facts.ints.meanings[a], facts.ints.meanings[b]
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
