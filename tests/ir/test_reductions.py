"""A reduction of several values gives the same however its terms are grouped."""

import math
import random

import pytest

from opforge import ir
from opforge.ir import builtins
from opforge.ir.verifier import verify
from opforge.spec.dtypes import DType
from support.plan_machine import VersionMachine

VALUES = (-math.inf, -1.0, 0.0, 2.0, 2.0, math.inf, math.nan)


def lookup(values, index):
    found = ir.constant(0, DType.f64)
    for at, value in enumerate(values):
        found = ir.select(ir.equal(index, at), ir.constant(value, DType.f64), found)
    return found


def first_winner(values, way):
    """The extreme and its position. A NaN wins."""
    nans = [at for at, value in enumerate(values) if math.isnan(value)]
    at = nans[0] if nans else values.index({"max": max, "min": min}[way.name](values))
    return values[at], at


@pytest.mark.parametrize("way", [builtins.MAX, builtins.MIN], ids=repr)
@pytest.mark.parametrize("lower", [lambda loop: loop, ir.as_recurrence])
def test_a_search_finds_the_first_winner_in_any_order(way, lower):
    draw = random.Random(0)
    for _ in range(100):
        values = draw.choices(VALUES, k=draw.randint(1, 7))
        n, row, column = map(ir.index, ("n", "row", "column"))
        totals = ir.Var("best", DType.f64), row, column, ir.index("count")
        terms = ir.Block((), (lookup(values, n), n // 3, n % 3, ir.ONE))
        every = ir.Range(n, ir.ZERO, ir.integer(len(values)))
        ways = way, ir.WINNER, ir.WINNER, builtins.ADD
        loop = ir.reduction(every, terms, totals, *ways)
        verify(ir.Block.of(loop))

        machine = VersionMachine([], draw, 1000)
        found = machine.block(ir.Block.of(lower(loop), yields=totals))
        best, at = first_winner(values, way)
        assert repr(found) == repr([best, *divmod(at, 3), len(values)]), values
