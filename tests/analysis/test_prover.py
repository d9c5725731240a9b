"""The prover may give up, but what it proves is true, even where integers wrap."""

import random
from itertools import product

import pytest

from opforge import ir
from opforge.analysis.prover import Facts
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir import builtins
from opforge.ir.interpreter import Machine

N, M, K, I, J = (ir.index(name) for name in "NMkij")  # noqa: E741
LOOPS = ir.For(I, ir.ZERO, N, ir.Block((ir.For(J, ir.ZERO, M, ir.Block()),)))
INSIDE = [N > 0, M > 0, ir.in_range(I, ir.ZERO, N), ir.in_range(J, ir.ZERO, M)]
POINTS = [
    {N: n, M: m, I: i, J: j, K: k}
    for n, m, k in product((1, 2, 5), (1, 3), (-(2**63), -3, -1, 0, 1, 2, 2**63 - 1))
    for i, j in product({0, n // 2, n - 1}, {0, m - 1})
]
OPERATIONS = (
    *(builtins.ADD, builtins.SUBTRACT, builtins.MULTIPLY, builtins.FLOOR_DIVIDE),
    *(builtins.MODULO, builtins.MIN, builtins.MAX),
)
COMPARISONS = (
    *(builtins.LESS, builtins.LESS_EQUAL, builtins.GREATER, builtins.GREATER_EQUAL),
    *(builtins.EQUAL, builtins.NOT_EQUAL),
)


def value(draw, depth):
    if not depth or draw.random() < 0.25:
        return draw.choice([N, M, K, I, I, J, ir.integer(draw.randint(-2, 4))])
    a, b = value(draw, depth - 1), value(draw, depth - 1)
    if draw.random() < 0.1:
        return ir.select(condition(draw, 0), a, b)
    if draw.random() < 0.05:
        return ir.call(builtins.FUNCTIONS["abs"], a)
    return ir.call(draw.choice(OPERATIONS), a, b)


def condition(draw, depth):
    if depth and draw.random() < 0.1:
        a, b = condition(draw, depth - 1), condition(draw, depth - 1)
        either = ir.disjunction([a, b])
        return draw.choice([a & b, either, ~either])
    return ir.call(draw.choice(COMPARISONS), value(draw, depth), value(draw, 0))


def holds(test, point):
    return Machine((), point).block(ir.Block((), (test,)))[0]


@pytest.mark.parametrize("seed", range(8))
def test_nothing_false_is_proved(seed):
    draw, proved = random.Random(seed), 0
    for _ in range(12):
        given = [condition(draw, 1) for _ in range(draw.randint(0, 2))]
        ints = SymbolicInts.of(ir.Block((LOOPS,)), frozenset([N, M]), wraps=False)
        facts = Facts(ints).given(*INSIDE, *given)
        points = [p for p in POINTS if all(holds(test, p) for test in given)]
        for goal in filter(facts.proves, (condition(draw, 3) for _ in range(12))):
            proved += 1
            assert all(holds(goal, point) for point in points), (given, goal)
    assert proved
