"""The derivative of each construct, in the interpreter."""

import math
import random

import pytest

from gradients import assert_differentiates, derived_ops, run
from kernels import kernel_op
from mistakes import one_op
from opforge import project
from opforge.lang import builtins, interpreter
from opforge.lang.execution import Array
from support import write_project

SCHEMA = "f(Tensor x, Tensor y) -> Tensor"
HEAD = "x: T[N]\ny: T[N]\nresult: T[N]\nfor n in grid(N):\n  a, b = x[n], y[n]\n"
CALLS = [
    f"{name}({', '.join(['a', 'b', 'a * b'][: builtin.arity])})"
    for name, builtin in builtins.FUNCTIONS.items()
    if not builtin.is_predicate and builtin is not builtins.GRAD_AS
]


def each(value, others=""):
    return kernel_op(f"{HEAD}  result[n] = {value}", SCHEMA, "{T: f64}") + others


def vector(*numbers):
    return Array.of([len(numbers)], map(float, numbers))


def slopes(ops, a, b):
    """By each input, in reverse mode and then in forward mode."""
    point = [vector(a), vector(b)]
    backward = run(ops.backward, [*point, vector(1), True, True])
    forward = (run(ops.tangent, [*point, vector(u), vector(1 - u)])[0] for u in (1, 0))
    return [array.flat()[0] for array in (*backward, *forward)]


@pytest.mark.parametrize("value", [*CALLS, "a ** b", "a % b", "a // b", "lgamma(-a)"])
def test_a_built_in_has_the_slopes_of_its_values(tmp_path, value):
    ops = derived_ops(tmp_path, each(f"{value} + a + b"))
    arguments = [vector(0.3, 2.7, 1.2), vector(0.8, -1.1, 0.45)]
    assert_differentiates(ops, arguments, random.Random(0), plans=False)


@pytest.mark.parametrize(
    ("value", "a", "b", "expected"),
    [
        ("1 / a if a != 0 else b", 0, 2, [0, 1]),
        ("a * b if b < 5 else a", 3, math.inf, [1, 0]),
        ("b if isnan(a) else a * b", math.nan, 2, [0, 1]),
        ("log(a) if a > 0 else -b", 0, 2, [0, -1]),
        ("max(a, b)", 2, 2, [1, 0]),
        ("min(b, a)", 2, 2, [0, 1]),
        ("abs(a) + b", 0, 2, [0, 1]),
        ("a ** b", 0, 2, [0, 0]),
        ("grad_as(floor(a), 3 * a) * b", 2.5, 2, [6, 2]),
        ("grad_as(a, 0) * b", 3, 2, [0, 3]),
    ],
)
def test_the_slope_at_an_awkward_point(tmp_path, value, a, b, expected):
    assert slopes(derived_ops(tmp_path, each(value)), a, b) == expected * 2


def test_a_call_of_an_op_has_the_derivative_that_its_entry_states(tmp_path):
    inner = "- func: g(Tensor u, Tensor v) -> Tensor\n  pointwise: return u * v\n"
    ops = derived_ops(
        tmp_path, each("g(a, b) ** 2", inner), "- name: g\n  u: 10 * grad"
    )
    assert slopes(ops, 3, 2) == [2 * 6 * 10, 2 * 6 * 3] * 2


@pytest.mark.parametrize("name", ["u", "grad", "grads", "grad_result"])
def test_an_argument_may_be_named_like_a_word_of_formulas(tmp_path, name):
    ops = one_op(
        f"return {name} * {name} * x", f"f(Tensor {name}, Tensor x) -> Tensor", "f64"
    )
    [op] = project.check(write_project(tmp_path, ops))[1]
    [variant] = op.derivatives.fused.variants
    result, seed, wanted = 45, 7, [True, True]
    found = interpreter.run(variant.function, [3, 5, result, seed, wanted])
    assert found == (seed * 2 * 3 * 5, seed * 3 * 3)
