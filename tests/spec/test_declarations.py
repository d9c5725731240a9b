"""Mistakes in the two files' keys and schemas are reported where they stand."""

import pytest

from opforge import project
from opforge.spec import forms
from support.diagnostics import diagnostics, one_op
from support.projects import write_project

FLOAT_OP = one_op("return x * y", "f(Tensor x, Tensor y, int n=1) -> Tensor", "floats")


def only(found):
    assert len(found) == 1, found
    return found[0]


@pytest.mark.parametrize(
    ("func", "underlined", "message"),
    [
        ("f", "f", "expected 'name(arguments) -> results'"),
        ("f(Tensor x -> Tensor", "(", "not closed"),
        ("f(Tensor x)", ")", "expected '->'"),
        ("f(Tensr x) -> Tensor", "Tensr x", "did you mean 'Tensor'?"),
        ("f(Tensor) -> Tensor", "Tensor", "expected a type and a name"),
        ("f(Tensor x,, int n) -> Tensor", ",", "nothing stands before"),
        ("f(Tensor x, int x) -> Tensor", "int x", "used twice"),
        ("f(Tensor x, float None) -> Tensor", "float None", "cannot be a name"),
        ("f(Tensor x, int n=0.5) -> Tensor", "int n=0.5", "not a default for int"),
        ("f(int n=1, Tensor x) -> Tensor", "Tensor x", "needs a default"),
        ("f(Tensor x, int[][] n) -> Tensor", "int[][] n", "unsupported type"),
        ("f(Tensor x, int[0] n) -> Tensor", "int[0] n", "unsupported type"),
        ("f(Tensor x, int(a) n) -> Tensor", "int(a) n", "unsupported type"),
        ("f(Tensor x, str[] s) -> Tensor", "str[] s", "unsupported type"),
        ("f(Tensor(ab) x) -> Tensor", "Tensor(ab) x", "unsupported type"),
        ("f(Tensor(a) x) -> Tensor", "Tensor(a) x", "returns no views"),
        ("f(Tensor x) -> int", "int", "each result"),
        ("f(int x) -> Tensor", "f", "at least one Tensor"),
        ("f_(Tensor x) -> Tensor", "f_", "in-place form"),
        ("synchronize(Tensor x) -> Tensor", "synchronize", "reserved"),
    ],
)
def test_a_bad_schema(tmp_path, func, underlined, message):
    file, line, text, found = only(diagnostics(tmp_path, one_op("return x", func)))
    assert (file, line, text) == ("ops.yaml", 5, underlined) and message in found


@pytest.mark.parametrize(
    ("extra", "underlined", "message"),
    [
        ("autogem: [out]", "autogem", "unknown key 'autogem'; did you mean 'autogen'?"),
        ("types: {T: i64}", "types", "repeated key 'types', first given on line 6"),
        ("autogen: [out, inplce]", "inplce", "did you mean 'inplace'?"),
        ("autogen: [scalar]", "scalar", "two or more tensors"),
        ("promote: widest", "widest", "expected one of default, int_to_float"),
        ("promote: int_to_float", "int_to_float", "needs a float"),
        ("grad_order: 3", "3", "expected one of 0, 1, 2"),
        ("grad_order: true", "true", "expected one of 0, 1, 2"),
        ("doc: [a, b]", "[a, b]", "must be text"),
        ("static: {n: [1]}", "n", "no argument 'n'"),
        ("reference: torch.abs(x", "(", "invalid syntax"),
        ("doc: a: b", ":", "invalid YAML"),
    ],
)
def test_a_bad_key(tmp_path, extra, underlined, message):
    _, line, text, found = only(
        diagnostics(tmp_path, one_op("return x") + f"  {extra}\n")
    )
    assert (line, text) == (9, underlined) and message in found


@pytest.mark.parametrize(
    ("entry", "line", "underlined", "message"),
    [
        ("- name: ff\n  x: grad", 1, "ff", "no op 'ff'; did you mean 'f'?"),
        (
            "- name: f\n  x: grad\n  yy: grad",
            3,
            "yy",
            "no argument 'yy'; did you mean 'y'?",
        ),
        ("- name: f\n  x, y: grad, grad\n  n: grad", 3, "n", "not a tensor"),
        ("- name: f\n  x, y: grad", 2, "grad", "returns 2 values"),
        ("- name: f\n  x: grad * z\n  y: grad", 2, "z", "unknown name 'z'"),
        (
            "- name: f\n  x: grad.sum()\n  y: grad",
            2,
            "grad.sum",
            "not an elementwise function",
        ),
        (
            "- name: f\n  x: grad.clamp(1, 2, 3)\n  y: grad",
            2,
            "grad.clamp(1, 2, 3)",
            "too many",
        ),
        (
            "- name: f\n  x: f(x, y, i64(x))\n  y: grad",
            2,
            "f(x, y, i64(x))",
            "'n' is not a tensor",
        ),
        ("- name: f\n  x: at::mul(grad, y)\n  y: grad", 2, "at::", "looks like C++"),
        ("- x: grad", 1, "x: grad", "needs 'name'"),
        ("- name: f(Tensor x) -> Tensor", 1, "f(Tensor x) -> Tensor", "schema differs"),
    ],
)
def test_a_bad_derivative(tmp_path, entry, line, underlined, message):
    found = only(diagnostics(tmp_path, FLOAT_OP, entry))
    assert found[:3] == ("derivatives.yaml", line, underlined) and message in found[3]


def test_an_argument_called_grad_is_not_taken_for_the_gradient(tmp_path):
    ops = one_op("return grad", "f(Tensor grad) -> Tensor", "floats")
    found = only(diagnostics(tmp_path, ops, "- name: f\n  grad: 2 * grad"))
    assert found[:3] == ("derivatives.yaml", 2, "grad") and "another name" in found[3]


def test_every_mistake_is_reported_in_one_run(tmp_path):
    ops = """
        library: lib
        ops:
        - func: a(Tensor x -> Tensor
          pointwise: return x
        - func: b(Tensor x) -> Tensor
          docs: Hello.
          pointwise: |
            y = expp(x)
            z = x & 1
            if x > 0:
                return a(y) + z
    """
    derivatives = "- name: a\n  x: grad\n- name: b\n  x: gradd\n- name: c\n"
    assert [found[:3] for found in diagnostics(tmp_path, ops, derivatives)] == [
        ("ops.yaml", 3, "("),
        ("ops.yaml", 6, "docs"),
        ("ops.yaml", 8, "expp"),
        ("ops.yaml", 9, "x & 1"),
        ("ops.yaml", 10, "if x > 0:"),
        ("derivatives.yaml", 4, "gradd"),
        ("derivatives.yaml", 5, "c"),
    ]


def test_a_bad_schema_hides_no_mistake_under_another_key(tmp_path):
    ops = one_op("return x", "f_(Tensor x) -> Tensor") + "  replaces: sigmod"
    assert [found[2] for found in diagnostics(tmp_path, ops)] == ["f_", "sigmod"]


@pytest.mark.parametrize(
    ("func", "value", "form", "message"),
    [
        ("f(Tensor x) -> (Tensor, Tensor)", "x, x", "inplace", "with one result"),
        ("f(Tensor(a) x) -> Tensor(a)", "x", "out", "a view or a list has no 'out'"),
        ("f(Tensor[] x) -> Tensor", "x[0]", "inplace", "one tensor, not a list"),
        ("f(Tensor x, Tensor y) -> Tensor", "x", "scalar", "only a pointwise op"),
    ],
)
def test_a_form_that_an_op_cannot_have(tmp_path, func, value, form, message):
    ops = one_op(f"return {value}", func).replace("pointwise", "composite")
    ops += f"  autogen: {form}"
    found = only(diagnostics(tmp_path, ops))
    assert found[1:3] == (9, form) and message in found[3]


@pytest.mark.parametrize(
    "scalar",
    [
        "return x + oops",
        "'y = ''it''''s''; return x + oops'",
        '"y = \\"\\u00e9\\"\\nreturn x + oops"',
        "|  # a comment\n\n      é = 1\n      return x + oops",
        ">-\n    return x\n    + oops",
        "&anchor |\n    return x + oops",
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_place_is_found_inside_any_style_of_scalar(tmp_path, scalar, newline):
    ops = one_op("").replace("pointwise: |\n\n", f"pointwise: {scalar}\n")
    found = only(diagnostics(tmp_path, ops.replace("\n", newline)))
    assert found[1:3] == (ops.count("\n"), "oops")


def test_two_ops_cannot_share_a_form(tmp_path):
    ops = (
        one_op("return x")
        + "  autogen: out\n- func: f.out(Tensor x) -> Tensor\n"
        + "  types: {T: i32}\n  pointwise: return x\n"
    )
    assert (
        "'f.out' is already declared by ops.yaml:5"
        in only(diagnostics(tmp_path, ops))[3]
    )


def test_included_files_add_ops_and_may_not_form_a_cycle(tmp_path):
    (tmp_path / "more.yaml").write_text(one_op("return x").replace("library: lib", ""))
    write_project(tmp_path, "library: lib\ninclude: [more.yaml]")
    assert [op.name for op in project.check(tmp_path)[0].ops] == ["f"]
    (tmp_path / "more.yaml").write_text("include: [ops.yaml]")
    found = only(diagnostics(tmp_path, "library: lib\ninclude: [more.yaml]"))
    assert found[0] == "more.yaml" and "ops.yaml -> more.yaml -> ops.yaml" in found[3]


@pytest.mark.parametrize(
    ("key", "inherited"), [("", 2), ("grad_order: 0", 0), ("grad_order: 1", 1)]
)
def test_an_ops_own_grad_order_wins_over_the_librarys(tmp_path, key, inherited):
    (tmp_path / "more.yaml").write_text(FLOAT_OP.replace("library: lib", ""))
    ops = f"library: lib\ninclude: more.yaml\n{key}\nops:" + "".join(
        f"\n- {{func: g{n}(Tensor x) -> Tensor, composite: return x, grad_order: {n}}}"
        for n in range(3)
    )
    library, _ = project.check(write_project(tmp_path, ops, "- {name: g0, x: grad}"))
    assert [op.grad_order for op in library.ops] == [inherited, 0, 1, 2]


def test_a_bad_grad_order_of_the_library(tmp_path):
    found = only(diagnostics(tmp_path, FLOAT_OP + "grad_order: 1.5"))
    assert found[1:3] == (9, "1.5") and "expected one of 0, 1, 2" in found[3]


def test_autogen_names_forms_as_aten_does(tmp_path):
    func = 'f.Tensor( int n,Tensor self ,Tensor other, *, str s = "a, b=" )->Tensor'
    ops = one_op("return self", f"'{func}'") + "  autogen: [inplace, out, scalar]\n"
    [op] = project.check(write_project(tmp_path, ops))[0].ops
    schemas = [str(form.schema) for form in forms.forms(op)]
    assert schemas[:3] == [
        'f.Tensor(int n, Tensor self, Tensor other, *, str s="a, b=") -> Tensor',
        'f_.Tensor(Tensor(a!) self, int n, Tensor other, *, str s="a, b=")'
        " -> Tensor(a!)",
        'f.Tensor_out(int n, Tensor self, Tensor other, *, str s="a, b=",'
        " Tensor(a!) out) -> Tensor(a!)",
    ]
    assert [schema.partition("(")[0] for schema in schemas[3:]] == [
        *(
            "f.Scalar_Tensor",
            "f.Scalar_Tensor_out",
            "f.Scalar",
            "f_.Scalar",
            "f.Scalar_out",
        )
    ]
