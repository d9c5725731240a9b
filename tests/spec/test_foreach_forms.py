"""The schemas of the forms over lists, and what cannot have them."""

import pytest

from opforge import project
from opforge.explain.report import explain
from opforge.spec import forms
from opforge.spec.diagnostics import UserError
from support.projects import write_project


def checked(folder, func, *lines):
    keys = "".join(f"  {line}\n" for line in lines)
    ops = f"library: demo\ngrad_order: 0\nops:\n- func: {func}\n{keys}"
    return project.check(write_project(folder, ops))


@pytest.mark.parametrize(
    ("func", "autogen", "body", "expected"),
    [
        (
            "f.Tensor(Tensor x, Tensor self) -> Tensor",
            "inplace, out, scalar",
            "return x",
            [
                "foreach_f.Tensor(Tensor[] x, Tensor[] self) -> Tensor[]",
                "foreach_f_.Tensor(Tensor(a!)[] self, Tensor[] x) -> ()",
                "foreach_f.Scalar_Tensor(Scalar x, Tensor[] self) -> Tensor[]",
                "foreach_f_.Scalar_Tensor(Tensor(a!)[] self, Scalar x) -> ()",
                "foreach_f.Scalar(Tensor[] x, Scalar self) -> Tensor[]",
            ],
        ),
        (
            "_f(Tensor(a!) x, int j=1, Tensor? y=None, *, int k=2) -> Tensor(a!)",
            "foreach",
            "x += 1",
            ["_foreach_f(Tensor(a!)[] x, int j, Tensor[] y, *, int k=2) -> ()"],
        ),
    ],
)
def test_each_tensor_becomes_a_list(tmp_path, func, autogen, body, expected):
    keys = f"autogen: [{autogen}, foreach]", f"pointwise: {body}", "types: {T: f32}"
    library, ops = checked(tmp_path, func, *keys)
    found = forms.foreach_forms(library.ops[0])
    assert [str(form.schema) for form in found] == expected
    assert "share launches" in explain(library, ops, found[0].schema.name)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["composite: return x"], "ops.yaml:5:13.*only a pointwise op has a 'foreach'"),
        (
            ["pointwise: return x", "handwritten: {cpu: k.cpp:f}"],
            "ops.yaml:7:3.*a hand-written kernel takes no lists",
        ),
        (
            [
                "pointwise: return x\n- func: foreach_f.a(Tensor x) -> Tensor",
                "pointwise: return x",
            ],
            "ops.yaml:7:9.*'foreach_f' is the foreach form of 'f'",
        ),
    ],
)
def test_what_has_no_form_over_lists(tmp_path, lines, message):
    with pytest.raises(UserError, match=message):
        checked(tmp_path, "f(Tensor x) -> Tensor", "autogen: [foreach]", *lines)
