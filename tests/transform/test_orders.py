"""grad_order decides which derivatives are generated."""

import pytest

from opforge import project
from support.diagnostics import one_op
from support.kernels import kernel_op
from support.projects import write_project

BODY = "x: T[N]\nresult: T[N]\nfor n in grid(N):\n  result[n] = sin(x[n])"
HALVING = "y = x[n]\n  while y > 1:\n    y = y / 2\n  result[n] = y"


def with_order(ops, order):
    return ops.replace("ops:", f"grad_order: {order}\nops:", 1)


def kernel(body):
    return kernel_op(body, "f(Tensor x) -> Tensor", "{T: f64}")


@pytest.mark.parametrize("order", [0, 1, 2])
def test_each_order_adds_two_kernels(tmp_path, order):
    _, ops = project.check(write_project(tmp_path, with_order(kernel(BODY), order)))
    roles = [each.op.name.removeprefix("_f_derived_") for each in ops[1:]]
    assert roles == ["backward", "tangent", "hessian", "curvature"][: 2 * order]
    assert bool(ops[0].refusal) == (order == 0)


@pytest.mark.parametrize(
    "ops",
    [
        kernel(BODY.replace("result[n] = sin(x[n])", HALVING)),
        one_op("while x > 1:\n    x = x / 2\nreturn x", types="f32"),
    ],
    ids=["kernel", "pointwise"],
)
def test_at_0_a_body_need_not_be_differentiable(tmp_path, ops):
    _, [only] = project.check(write_project(tmp_path, with_order(ops, 0)))
    assert not only.derivatives and only.refusal.inputs == (0,)


def test_an_op_that_no_order_differentiates_refuses_nothing(tmp_path):
    ops, entry = with_order(kernel(BODY), 0), "- name: f\n  x: non_differentiable"
    _, [only] = project.check(write_project(tmp_path, ops, entry))
    assert not only.refusal


@pytest.mark.parametrize(("term", "count"), [("2 * x[n]", 1), ("sin(x[n])", 4)])
def test_an_op_that_is_said_to_be_linear_is_its_own_tangent(tmp_path, term, count):
    """Unless its gradient shows that it is not."""
    ops, entry = (
        kernel(BODY.replace("sin(x[n])", term)),
        "- {name: f, result: auto_linear}",
    )
    _, (_, *derived) = project.check(write_project(tmp_path, ops, entry))
    assert len(derived) == count and derived[0].op.name == "_f_derived_backward"


def test_no_derived_name_is_one_that_python_mangles(tmp_path):
    ops = kernel_op(BODY, "_f(Tensor x) -> Tensor", "{T: f64}")
    _, (_, *derived) = project.check(write_project(tmp_path, ops))
    assert derived and not any(each.op.name.startswith("__") for each in derived)
