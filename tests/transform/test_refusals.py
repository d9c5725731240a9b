"""A body that cannot be differentiated is a located mistake, which an entry mends."""

import pytest

from opforge import project
from support.diagnostics import diagnostics, one_op
from support.kernels import kernel_op
from support.projects import write_project

SCHEMA = "f(Tensor x, Tensor y) -> Tensor"
HEAD = "x: T[N]\ny: T[N]\nresult: T[N]\n"
NEWTON = """\
for n in grid(N):
    root = x[n]
    while root * root - x[n] > 1e-9:
        root = (root + x[n] / root) / 2
    result[n] = root * y[n]"""


def test_a_while_loop_in_a_kernel_is_refused(tmp_path):
    [found] = diagnostics(tmp_path, kernel_op(HEAD + NEWTON, SCHEMA, "{T: f64}"))
    assert found == (
        "ops.yaml",
        11,
        "root * root - x[n] > 1e-9",
        "'f' cannot be differentiated from its body: this 'while' loop changes 'root'; "
        "give a formula or non_differentiable for 'x', 'y' in derivatives.yaml",
    )


def test_a_while_loop_in_a_pointwise_body_is_refused(tmp_path):
    ops = one_op("while x > 1:\n    x = x / 2\nreturn x", types="f32")
    [(_, line, text, message)] = diagnostics(tmp_path, ops)
    assert (line, text) == (8, "x > 1") and "for 'x' in derivatives.yaml" in message


@pytest.mark.parametrize("formula", ["non_differentiable", "grad * y / (2 * x.sqrt())"])
def test_an_entry_for_what_the_loop_touches_is_enough(tmp_path, formula):
    ops = kernel_op(HEAD + NEWTON, SCHEMA, "{T: f64}")
    found = project.check(write_project(tmp_path, ops, f"- name: f\n  x: {formula}"))[1]
    assert [result.name for result in found[1].op.schema.results] == ["grad_y"]


def test_an_overwrite_that_no_tape_can_hold_is_refused(tmp_path):
    body = """\
x: T[N]
y: i64[N]
result: T[N] = x
for n in grid(N):
    for k in range(y[n]):
        result[n] = sin(result[n])"""
    [(_, line, _, message)] = diagnostics(tmp_path, kernel_op(body, SCHEMA, "{T: f64}"))
    assert line == 11 and "a loop whose length is not known" in message
