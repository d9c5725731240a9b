"""The built-ins that torch also has, in the interpreter, against torch."""

import math

import pytest
import torch

from opforge import project
from opforge.frontend.composite import table
from opforge.frontend.environment import BUILT_IN, unreserved
from opforge.ir import interpreter
from opforge.ir.kernel_interpreter import Array
from support.gradients import run
from support.projects import write_project
from support.torch_maths import FORMULAS, RECORDS, in_torch, operands

SCHEMA = "(Tensor a, Tensor b) -> Tensor"


def op(name, body, types="f64", kind="pointwise"):
    return f"- func: {name}{SCHEMA}\n  types: {{T: {types}}}\n  {kind}: |\n    {body}\n"


def checked(folder, *ops, helpers=""):
    text = f"library: maths\nhelpers: '{helpers}'\nops:\n{''.join(ops)}"
    return project.check(write_project(folder, text))[1][: len(ops)]


def value(checked_op, *arguments):
    return interpreter.run(checked_op.forward.variants[0].function, arguments)[0]


@pytest.mark.parametrize("case", RECORDS + FORMULAS)
def test_values_and_slopes_are_torchs(tmp_path, case):
    [f] = checked(tmp_path, op("f", f"return {case}"))
    a, b = (x.clone().requires_grad_() for x in operands(case, torch.float64, 30))
    expected = in_torch(case, a, b)
    rows = list(zip(a.tolist(), b.tolist(), strict=True))
    actual = a.new_tensor([value(f, *row) for row in rows])
    kept = torch.ones_like(a, dtype=torch.bool)
    if (
        "polygamma" in case
    ):  # At a pole or an infinity, torch has whatever rounding leaves.
        kept = a.isfinite() & ((a > 0) | (a != a.floor()))
    elif "gelu" in case:  # Some of torch's builds give NaN for it.
        kept = a != math.inf
    rtol = 1e-7 if "polygamma(1" in case else 1e-11  # torch's has nine digits.
    close = {
        "rtol": rtol,
        "atol": 1e-11 if "polygamma" in case else 1e-14,
        "equal_nan": True,
    }
    torch.testing.assert_close(actual[kept], expected[kept], **close)
    zeros = kept & (a == 0) & (expected == 0) & (case in RECORDS or "lu(a, " in case)
    assert torch.equal(actual[zeros].signbit(), expected[zeros].signbit())
    if not expected.requires_grad:
        return

    wanted = torch.autograd.grad(expected.sum(), (a, b), materialize_grads=True)
    function = f.derivatives.fused.variants[0].function
    found = a.new_tensor(
        [
            interpreter.run(function, [*row, y, 1.0, [True, True]])
            for row, y in zip(rows, actual.tolist(), strict=True)
        ]
    )
    kept &= expected.isfinite() & a.isfinite() & b.isfinite()
    if "gamma" in case:
        kept &= (a > 0) | (a != a.floor())
    for ours, theirs in zip(found.t(), wanted, strict=True):
        known = kept & theirs.isfinite()
        assert known.sum() >= 10
        torch.testing.assert_close(ours[known], theirs[known], rtol=1e-7, atol=1e-13)


@pytest.mark.parametrize(
    ("case", "a", "b", "expected"),
    [
        ("hypot(a, b)", 0, 0, (0, 0)),
        ("hypot(a, b)", -math.inf, 1, (-1, 0)),
        ("logaddexp(a, b)", -math.inf, -math.inf, (0.5, 0.5)),
        ("logaddexp(a, b)", -math.inf, 3, (0, 1)),
        ("asinh(a)", 1e200, 0, (1e-200, 0)),
        ("softplus(a, threshold=inf)", 1e4, 0, (1, 0)),
        ("silu(a)", -1e4, 0, (0, 0)),
        ("gelu(a, 'tanh')", 1e200, 0, (1, 0)),
        ("xlogy(a, b)", 0, 0, (0, 0)),
    ],
)
def test_a_slope_stays_finite(tmp_path, case, a, b, expected):
    [f] = checked(tmp_path, op("f", f"return {case}"))
    point = [float(a), float(b)]
    arguments = [*point, value(f, *point), 1.0, [True, True]]
    found = interpreter.run(f.derivatives.fused.variants[0].function, arguments)
    assert found == pytest.approx(expected, rel=1e-12, abs=0)


def test_every_elementwise_function_of_composites_is_a_built_in():
    names = list(table.FUNCTIONS)
    elementwise = names[names.index("abs") : names.index("softplus") + 1]
    assert len(elementwise) > 80
    assert set(elementwise) <= {*BUILT_IN, *unreserved()}


@pytest.mark.parametrize(
    ("case", "types", "a", "b", "expected"),
    [
        ("div(a, b, rounding_mode='trunc')", "i64", -(2**60) - 3, 2, -(2**59) - 1),
        ("clamp(a, 0, b) + relu(-a) + sign(a)", "i32", 9, 4, 5),
        ("nan_to_num(a)", "f16", math.inf, 0.0, 65504),
        ("nan_to_num(a)", "bf16", -math.inf, 0.0, torch.finfo(torch.bfloat16).min),
        ("nan_to_num(a)", "f32", math.inf, 0.0, torch.finfo(torch.float32).max),
    ],
)
def test_other_dtypes(tmp_path, case, types, a, b, expected):
    [f] = checked(tmp_path, op("f", f"return {case}", types))
    assert value(f, a, b) == expected


@pytest.mark.parametrize("name", ["hypot", "xlogy"])
def test_an_op_or_a_helper_comes_before_the_built_in(tmp_path, name):
    caller = op("f", f"return {name}(a, b)")
    f, _ = checked(tmp_path, caller, op(name, "return a - b"))
    assert value(f, 3.0, 4.0) == -1
    [f] = checked(tmp_path, caller, helpers=f"def {name}(x, y): return x * y")
    assert value(f, 3.0, 4.0) == 12
    caller = op("f", f"return {name}(a, b)", kind="composite")
    f, _ = checked(tmp_path, caller, op(name, "return a - b"))
    assert [callee.name for callee in f.body.uses.ops] == [name]


def test_an_op_that_cannot_be_called_leaves_its_name_to_the_built_in(tmp_path):
    [own] = checked(tmp_path, op("hypot", "return 2 * hypot(a, b)"))
    assert value(own, 3.0, 4.0) == 10
    composite = op("hypot", "return gelu(hypot(a, b), 'tanh')", kind="composite")
    f, own = checked(tmp_path, op("f", "return hypot(a, b)"), composite)
    assert value(f, 3.0, 4.0) == 5
    assert [each.name for each in own.body.uses.functions] == ["hypot", "gelu"]


def test_a_size_may_call_one_or_have_its_name(tmp_path):
    lines = [
        *("a: T[sign]", "b: T[N]", "result: T[clamp(N, 0, 2)]"),
        *("for n in grid(clamp(N, 0, 2)):", "  result[n] = relu(b[n]) + sign"),
    ]
    [f] = checked(tmp_path, op("f", "\n    ".join(lines), kind="kernel"))
    [result] = run(f, [Array.of([1], [0.0]), Array.of([3], [-1.0, 2.0, 3.0])])
    assert result.flat() == [1, 3]
