"""Scalar code on lists with a stated length, through the interpreter."""

import textwrap

import pytest

from opforge import project
from opforge.ir import interpreter
from support.diagnostics import diagnostics, one_op
from support.projects import write_project

SCHEMA = "f(Tensor x, int[2] size, int[2] stride{}) -> Tensor"


def run(folder, ops, *arguments):
    """Calls the first op, whose variant for an empty list comes first if it has one."""
    op, *_ = project.check(write_project(folder, ops))[1]
    variant = next(
        variant
        for variant in op.forward.variants
        if all(c != () or not arguments[at] for at, c in variant.case.choices)
    )
    return interpreter.run(variant.function, arguments)[0]


@pytest.mark.parametrize("default", ["=[]", ""])
@pytest.mark.parametrize(
    "choice",
    [
        "stride = size if len(stride) == 0 else stride",
        "stride = stride if len(stride) else size",
        "stride = stride or size",
        "if not stride:\n    stride = size",
        "if stride == []:\n    stride = size",
    ],
)
def test_a_body_may_test_for_an_empty_list(tmp_path, default, choice):
    body = f"{choice}\nreturn 10 * stride[0] + stride[1]"
    ops = one_op(body, SCHEMA.format(default))
    assert run(tmp_path, ops, 0, [1, 2], []) == 12
    assert run(tmp_path, ops, 0, [1, 2], [3, 4]) == 34


def test_a_body_that_needs_the_items_refuses_an_empty_list_at_the_call(tmp_path):
    ops = one_op("a, b = stride\nreturn 10 * a + b", SCHEMA.format("=[]"))
    assert run(tmp_path, ops, 0, [1, 2], [3, 4]) == 34
    with pytest.raises(interpreter.CheckFailed, match="stride must have 2 items"):
        run(tmp_path, ops, 0, [1, 2], [])


def test_a_wrong_name_is_reported_where_only_an_empty_list_meets_it(tmp_path):
    ops = one_op("return (stride or sise)[0]", SCHEMA.format("=[]"))
    [(_, _, underlined, _)] = diagnostics(tmp_path, ops)
    assert underlined == "sise"


def test_tuples_compare_item_by_item(tmp_path):
    ops = one_op("return 1 if stride == size else 0", SCHEMA.format(""))
    found = [run(tmp_path, ops, 0, [1, 2], s) for s in ([1, 2], [1, 3], [0, 2], [])]
    assert found == [1, 0, 0, 0]


@pytest.mark.parametrize("given", ["3", "[3]", "(3, 3)"])
def test_a_call_of_another_op_repeats_a_lone_item(tmp_path, given):
    callee = """\
    - func: g(Tensor x, int[2] size) -> Tensor
      types: {T: i32}
      pointwise: return x * prod(size)
    """
    ops = one_op(f"return g(x, {given})") + textwrap.dedent(callee)
    assert run(tmp_path, ops, 2) == 18
