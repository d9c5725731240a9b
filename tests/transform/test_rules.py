"""The derivative of each construct, in the interpreter."""

import math
import random
from itertools import product

import pytest

from opforge import project
from opforge.ir import builtins, interpreter
from opforge.ir.kernel_interpreter import Array
from support.diagnostics import one_op
from support.gradients import assert_differentiates, derived_ops, run
from support.kernels import kernel_op
from support.projects import write_project

SCHEMA = "f(Tensor x, Tensor y) -> Tensor"
HEAD = "x: T[N]\ny: T[N]\nresult: T[N]\nfor n in grid(N):\n  a, b = x[n], y[n]\n"
OPERATORS = ("*", "/", "**", "%", "//")
CALLS = [
    f"{name}({', '.join(['a', 'b', 'a * b'][: builtin.arity])})"
    for name, builtin in builtins.FUNCTIONS.items()
    if not builtin.is_predicate and builtin is not builtins.GRAD_AS
]
WITHIN_DOMAIN = {
    **{f"{name}(a)": (0.3, -0.8, 0.6) for name in ("acos", "asin", "atanh", "erfinv")},
    "acosh(a)": (1.3, 2.7, 9),
}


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
    inside = WITHIN_DOMAIN.get(value, (0.3, 2.7, 1.2))
    arguments = [vector(*inside), vector(0.8, -1.1, 0.45)]
    assert_differentiates(ops, arguments, random.Random(0), plans=False)


@pytest.mark.parametrize(
    ("value", "a", "b", "expected"),
    [
        ("1 / a if a != 0 else b", 0, 2, [0, 1]),
        ("a * b if b < 5 else a", 3, math.inf, [1, 0]),
        ("b if isnan(a) else a * b", math.nan, 2, [0, 1]),
        ("log(a) if a > 0 else -b", 0, 2, [0, -1]),
        ("max(a, b)", 2, 2, [0.5, 0.5]),
        ("min(b, a)", 2, 2, [0.5, 0.5]),
        ("max(a, b)", math.nan, 2, [1, 0]),
        ("max((a, b))", 2, 2, [1, 0]),
        ("min(5, b, a)", 2, 2, [0, 1]),
        ("max(v for v in (a, b))", 2, 2, [1, 0]),
        ("max(b if k else a for k in range(3))", 2, 2, [1, 0]),
        ("max(b if k else a for k in range(N + 1))", 2, 2, [1, 0]),
        ("max(a, 0) - a * b + log1p(exp(-abs(a)))", 0, 0, [0.5, 0]),
        ("sqrt(max(a, 0)) + max(a, 0) ** b", -1, 0.5, [0, 0]),
        ("sqrt(a * a + b * b)", 0, 0, [0, 0]),
        ("b * sqrt(a)", 0, 0, [0, 0]),
        ("exp(a * b)", -math.inf, 2, [0, 0]),
        ("atan2(a, b)", 0, 0, [0, 0]),
        ("atan2(a, b)", 1, math.inf, [0, 0]),
        ("abs(a) + b", 0, 2, [0, 1]),
        ("a ** b", 0, 2, [0, 0]),
        ("grad_as(floor(a), 3 * a) * b", 2.5, 2, [6, 2]),
        ("grad_as(a, 0) * b", 3, 2, [0, 3]),
    ],
)
def test_the_slope_at_an_awkward_point(tmp_path, value, a, b, expected):
    assert slopes(derived_ops(tmp_path, each(value)), a, b) == expected * 2


AWKWARD = [
    0,
    -0.0,
    1,
    -1,
    -2,
    0.5,
    1e-320,
    1e308,
    -1e308,
    math.inf,
    -math.inf,
    math.nan,
]


@pytest.mark.parametrize("value", [*CALLS, *(f"a {op} b" for op in OPERATORS)])
def test_a_zero_stays_zero_through_any_slope(tmp_path, value):
    ops = derived_ops(tmp_path, each(f"{value} + a + b"))
    x, y = (vector(*side) for side in zip(*product(AWKWARD, repeat=2), strict=True))
    zero, one = (vector(*[number] * len(x.flat())) for number in (0, 1))
    found = [
        *run(ops.backward, [x, y, zero, True, True]),
        *run(ops.tangent, [x, y, zero, zero]),
    ]
    if ops.hessian:
        for seed, along in ((zero, one), (one, zero)):
            found += run(ops.hessian, [x, y, seed, along, along, True, True])
            found += run(ops.curvature, [x, y, seed, seed, along, along])
    assert {number for array in found for number in array.flat()} == {0}


@pytest.mark.parametrize(
    ("value", "a", "b"),
    [
        *(("a * b", 3, 0), ("a / b", 3, math.inf), ("a ** b", 3, 0), ("a ** b", 0, 2)),
        *(("abs(a)", 0, 0), ("max(a, b)", 1, 2), ("min(a, b)", 2, 1), ("cos(a)", 0, 0)),
        *(("exp(a)", -math.inf, 0), ("log(a)", math.inf, 0), ("tanh(a)", math.inf, 0)),
        *(("sigmoid(a)", math.inf, 0), ("sigmoid(a)", -math.inf, 0)),
        *(("erf(a)", math.inf, 0), ("atan2(a, b)", 1, 0), ("fma(a, b, 1)", 3, 0)),
        *(("sqrt(a)", math.inf, 0), ("rsqrt(a)", math.inf, 0), ("b % a", 3, 1)),
    ],
)
def test_a_zero_slope_stops_an_infinite_derivative(tmp_path, value, a, b):
    ops, point = derived_ops(tmp_path, each(value)), [vector(a), vector(b)]
    backward = run(ops.backward, [*point, vector(math.inf), True, True])
    forward = run(ops.tangent, [*point, vector(math.inf), vector(0)])
    assert backward[0].flat() == forward[0].flat() == [0]


def test_an_infinite_slope_is_not_hidden(tmp_path):
    ops = derived_ops(tmp_path, each("sqrt(a) + log(b)"))
    assert slopes(ops, 0, 0) == [math.inf] * 4
    assert all(map(math.isnan, slopes(ops, -1, math.nan)))


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("x.relu()", 0),
        ("x.clamp(min=0)", 1),
        ("torch.clamp(x, -1, 0)", 1),
        ("torch.maximum(x, 0)", 0.5),
    ],
)
def test_a_torch_function_in_a_formula_has_torchs_slope_at_a_tie(
    tmp_path, formula, expected
):
    inner = "- func: g(Tensor x) -> Tensor\n  pointwise: return x\n"
    entry = f"- name: g\n  x: grad * {formula}"
    ops = derived_ops(tmp_path, each("g(a) + b", inner), entry)
    zero, one = vector(0), vector(1)
    [found, _] = run(ops.hessian, [zero, zero, one, one, zero, True, True])
    assert found.flat() == [expected]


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
    op = project.check(write_project(tmp_path, ops))[1][0]
    [variant] = op.derivatives.fused.variants
    result, seed, wanted = 45, 7, [True, True]
    found = interpreter.run(variant.function, [3, 5, result, seed, wanted])
    assert found == (seed * 2 * 3 * 5, seed * 3 * 3)
