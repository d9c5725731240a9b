"""Plans keep a body's meaning, and put work where it is cheapest."""

import random

import pytest

from opforge import ir, project
from opforge.ir import interpreter
from opforge.ir.builtins import Target
from opforge.pipeline import plan_function
from support.diagnostics import one_op
from support.passes import verifying
from support.programs import random_program, run_as_python
from support.projects import write_project


def planned(folder, body, target, dtype="i64", arguments="Tensor x, Tensor y, int n"):
    ops = one_op(body, f"f({arguments}) -> Tensor", dtype)
    [checked] = project.check(write_project(folder, ops))[1]
    function = checked.forward.variants[0].function
    with verifying():
        return plan_function(checked.op, function, [target])[target]


def kinds(block):
    return [type(statement) for statement in ir.walk(block)]


@pytest.mark.parametrize("target", [Target.SIMD, Target.CUDA, Target.TENSOR])
@pytest.mark.parametrize("seed", [*range(60), 157, 199, 237])
def test_a_plan_does_what_python_does(tmp_path, seed, target):
    body, draw = random_program(seed), random.Random(seed)
    found = planned(tmp_path, body, target)
    whole = ir.Block(
        found.prologue.statements + found.body.statements, found.body.yields
    )
    for _ in range(20):
        arguments = [draw.randint(-9, 9) for _ in range(3)]
        try:
            [result] = interpreter.run(
                ir.Function(found.dtype, found.inputs, whole), arguments
            )
        except interpreter.CheckFailed:
            result = None
        assert result == run_as_python(body, *arguments), body


def test_the_host_runs_what_needs_only_scalars(tmp_path):
    body = (
        "k = prod(i + 1 for i in range(n))\n"
        "if n > 3:\n    check(k > 0, 'overflow')\n    x += 1\nreturn x * k"
    )
    found = planned(tmp_path, body, Target.CUDA)
    assert {ir.Loop, ir.Check} <= set(kinds(found.prologue))
    assert not {ir.Loop, ir.Check} & set(kinds(found.body))


def test_a_check_behind_an_elements_branch_stays_with_the_element(tmp_path):
    found = planned(tmp_path, "if x > 0:\n    return x // n\nreturn x", Target.CUDA)
    assert found.can_fail and ir.Check not in kinds(found.prologue)


def test_only_a_costly_side_is_worth_testing_for(tmp_path):
    cheap = planned(
        tmp_path, "if x > 0:\n    y = x * 3 + y * y - 1\nreturn y", Target.SIMD
    )
    costly = planned(tmp_path, "if x > 0:\n    y = T(exp(y))\nreturn y", Target.SIMD)
    assert ir.If not in kinds(cheap.body) and ir.If in kinds(costly.body)


def test_a_counter_stays_scalar_in_a_loop_that_elements_leave_unevenly(tmp_path):
    body = "for i in range(n):\n    if x > 99:\n        break\n    x += i\nreturn x"
    found = planned(tmp_path, body, Target.SIMD)
    [loop] = [s for s in ir.walk(found.body) if isinstance(s, ir.Loop)]
    varies = {var.name: found.varying.varies(var) for var in loop.carried}
    assert varies["x"] and not varies["i"]


def test_an_input_that_is_not_read_is_not_loaded(tmp_path):
    assert list(planned(tmp_path, "z = x * 2\nreturn y", Target.SIMD).inputs) == [1]
