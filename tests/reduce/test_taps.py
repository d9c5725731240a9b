"""Sums through the taps of a resampling, and the tables along its axes."""

import random

import pytest

from opforge import ir
from opforge.analysis.accesses import stores
from opforge.ir.builtins import Target
from opforge.ir.kernel_interpreter import Array
from support.gradients import derived_ops, random_like, run
from support.kernels import FAILED, assert_agrees, planned, printed, random_arguments
from support.projects import ops_of
from support.tap_kernels import random_taps

OPS = {name: op.replace("f32", "f64") for name, op in ops_of("resampling").items()}
SEPARABLE = ["bilinear", "cubic", "looped", "blurred", "mirrored"]


@pytest.mark.parametrize("first", range(0, 15, 5))
def test_random_taps_keep_their_meaning(tmp_path, first):
    outcomes = []
    for seed in range(first, first + 5):
        program, plan, op = planned(tmp_path / str(seed), random_taps(seed))
        assert all(printed(plan, op))
        draw = random.Random(seed)
        calls = (random_arguments(draw) for _ in range(5))
        outcomes += (assert_agrees(program, plan, call, draw) for call in calls)
    assert sum(outcome not in (None, FAILED) for outcome in outcomes) >= 10


def only_plan(checked):
    return checked.plans[checked.kernel.variants[0].program]


def scratch(launches):
    return [s.buffer for s in ir.find(ir.Allocate, *launches.host.statements)]


@pytest.mark.parametrize("name", SEPARABLE)
def test_a_separable_backward_is_one_gather_with_tables_along_the_axes(tmp_path, name):
    ops = derived_ops(tmp_path, OPS[name])
    plan = only_plan(ops.backward)
    declared = ir.find(ir.Declare, *plan.shapes.statements)
    assert not any(each.buffer.role is ir.Role.TEMPORARY for each in declared)
    for launches in plan.launches.values():
        host = launches.host.statements
        [store] = (s for s in stores(*host) if s.buffer.role is ir.Role.RESULT)
        assert not store.combine
        assert {len(buffer.shape) for buffer in scratch(launches)} == {1}
        assert len(ir.find(ir.Routine, *host)) <= 1 and not ir.find(ir.Invert, *host)

    draw = random.Random(0)
    arguments = [random_like(Array.of([1, 2, 3, 4], [0] * 24), draw), 4, 3, True]
    [result] = run(ops.primal, arguments, draw)
    seed = random_like(result, draw)
    [gradient] = run(ops.backward, [*arguments, seed], draw)
    # The op is linear, so its backward is its transpose.
    pairs = (arguments[0], gradient), (result, seed)
    a, b = (sum(map(float.__mul__, u.flat(), v.flat())) for u, v in pairs)
    assert a == pytest.approx(b, rel=1e-4)


@pytest.mark.parametrize("name", ["bilinear", "cubic"])
def test_a_forward_reads_its_taps_and_checks_none(tmp_path, name):
    host = only_plan(derived_ops(tmp_path, OPS[name]).primal).launches[Target.CUDA].host
    _, main = ir.find(ir.Stage, *host.statements)
    assert not ir.contains(ir.Check, main)
    every = ir.subexpressions(*ir.all_expressions(main.body))
    assert not any(isinstance(expr, ir.Cast) for expr in every)
