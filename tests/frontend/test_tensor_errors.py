"""Mistakes in composite ops and tensor-level formulas are reported where they stand."""

import re
import textwrap

import pytest

from opforge import project
from opforge.compiled import CompositeOp
from opforge.frontend.composite import table
from support import tensor_cases
from support.diagnostics import diagnostics
from support.projects import FIXTURES, ROOT, write_project

FUNC = "f(Tensor x, Tensor y, int n=1, Tensor? w=None) -> Tensor"


def composite(body, func=FUNC, extra=""):
    indented = textwrap.indent(body, "    ")
    return f"library: lib\nops:\n- func: {func}\n  composite: |\n{indented}\n{extra}"


def only(found):
    assert len(found) == 1, found
    return found[0][2:]


@pytest.mark.parametrize(
    ("body", "underlined", "message"),
    [
        ("return x + z", "z", "unknown name 'z'"),
        ("return x.unsqueze(0)", "x.unsqueze", "did you mean 'unsqueeze'?"),
        ("return torch.fft(x)", "torch.fft", "not a torch function that opforge has"),
        ("return x.add_(1)", "x.add_(1)", "may write to 'x'"),
        ("x[0] = 1\nreturn x", "x[0]", "may write to 'x'"),
        ("return x * x.tolist()", "x.tolist", "with item()"),
        ("return x.sum(dims=1)", "x.sum(dims=1)", "did you mean 'dim'?"),
        ("return x.select(0)", "x.select(0)", "'index' is missing"),
        (
            "return x.unsqueeze(0.5)",
            "x.unsqueeze(0.5)",
            "an int for 'dim', not a float",
        ),
        ("return x.t(1)", "x.t(1)", "too many arguments"),
        ("return x + w", "x + w", "test it with 'is None' first"),
        ("return w.t()", "w.t", "test it with 'is None' first"),
        ("return x + 'a'", "x + 'a'", "does not apply to a tensor and a str"),
        ("return x if x > 0 else y", "x > 0", "use torch.where"),
        ("check((x > 0).all(), 'a')\nreturn x", "(x > 0).all()", "tensor's values"),
        ("check(n > 0, n)\nreturn x", "n", "expected a str"),
        ("assert n > 0\nreturn x", "assert n > 0", "check(condition"),
        ("return x.shape", "x.shape", "expected a tensor, not a list of ints"),
        ("return x, y", "x, y", "expected a tensor"),
        ("if n:\n    return x", "if n:", "missing return"),
        ("if n:\n    z = x\nreturn z", "z", "may be read before it is assigned"),
        ("for i in range(n):\n    z = x\nreturn z", "z", "before it is assigned"),
        ("z = 'a'\nif n:\n    z = x\nreturn z", "z", "has no one type"),
        ("a, b = x, y, x\nreturn a", "a, b", "expected 2 values to unpack, not 3"),
        ("return (x, y)[2]", "(x, y)[2]", "out of range"),
        ("return x[0.5]", "x[0.5]", "as index"),
        ("x.exp()\nreturn x", "x.exp()", "not used"),
        ("return f(x, y)", "f(x, y)", "no recursion: f -> f"),
        ("def g(a):\n    return g(a)\nreturn g(x)", "g(a)", "calls itself"),
        ("def g(a):\n    a.append(1)\ng([0])\nreturn x", "a.append(1)", "a copy"),
        ("z = n > 0 and n\nreturn x", "n > 0 and n", "'and' and 'or' take bools"),
        ("z = n > 0 and (n or True)\nreturn x", "n or True", "take bools"),
        ("return exp", "exp", "not a function"),
        ("return x * 2**63", "2**63", "64 bits"),
        ("return {x}", "{x}", "this kind of expression"),
        ("break", "break", "not inside a loop"),
    ],
)
def test_a_bad_body(tmp_path, body, underlined, message):
    text, found = only(diagnostics(tmp_path, composite(body)))
    assert text == underlined and message in found


@pytest.mark.parametrize(
    ("func", "extra", "underlined", "message"),
    [
        ("f(Tensor x) -> Tensor?[]", "", "Tensor?[]", "can be None"),
        ("f(Tensor x) -> Tensor(a)", "", "Tensor(a)", "no argument is marked"),
        ("f(Tensor(a) x) -> Tensor", "", "Tensor(a) x", "of which a result is a view"),
        ("f(Tensor x) -> Layout", "", "Layout", "cannot return a Layout"),
        ("f(Tensor[]? x) -> Tensor", "", "Tensor[]? x", "a plain Tensor[]"),
        ("f(Tensor x) -> Tensor[]", "  autogen: [out]", "out", "no 'out' form"),
        ("f(Tensor[] x) -> Tensor", "  autogen: [inplace]", "inplace", "not a list"),
    ],
)
def test_a_bad_schema(tmp_path, func, extra, underlined, message):
    body = "return [x]" if func.endswith("[]") else "return x[0]"
    text, found = only(diagnostics(tmp_path, composite(body, func, extra)))
    assert text == underlined and message in found


@pytest.mark.parametrize(
    ("entry", "underlined", "message"),
    [
        ("x: grad", "f", "no derivative for 'y'"),
        ("x: grad\n  y: gradd", "gradd", "did you mean 'grad'?"),
        ("x, y: grad", "grad", "returns 2 values"),
        ("x: grad\n  y: x.shape", "x.shape", "expected a tensor"),
        ("x: grad\n  y: f(grad)", "f(grad)", "'y' is missing"),
        ("x: grad\n  y: grad\n  result: x_t + z_t", "z_t", "unknown name"),
    ],
)
def test_a_bad_formula(tmp_path, entry, underlined, message):
    ops = composite("return x * y", "f(Tensor x, Tensor y) -> Tensor")
    text, found = only(diagnostics(tmp_path, ops, f"- name: f\n  {entry}"))
    assert text == underlined and message in found


def test_a_default_is_what_it_was_at_the_def(tmp_path):
    body = "def g(t=x):\n    return t\nx = y\nreturn g()"
    [op] = project.check(write_project(tmp_path, composite(body)))[1]
    [returned] = op.body.body
    assert [var.name for var in returned.value.items] == ["x"]


def test_a_function_can_test_an_outer_name_twice(tmp_path):
    scaled = "    if w is not None:\n        t = t * w\n"
    body = f"def g(t):\n{scaled}{scaled}    return t\nreturn g(x)"
    [op] = project.check(write_project(tmp_path, composite(body)))[1]
    [returned] = op.body.body
    assert returned.value.origins == {"x", "w"}


def test_pointwise_code_cannot_call_a_composite(tmp_path):
    other = "- func: g(Tensor x) -> Tensor\n  pointwise: return f(x, x)\n"
    found = diagnostics(
        tmp_path, composite("return x", extra=other), "- name: g\n  x: f(grad, x)"
    )
    assert [each[2] for each in found] == ["f(x, x)", "f(grad, x)"]
    assert all("'f' is a composite op" in each[3] for each in found)


def test_every_record_of_the_table_is_in_the_compiled_tests(tmp_path):
    for source in (FIXTURES / "composites").glob("*.yaml"):
        (tmp_path / source.name).write_bytes(source.read_bytes())
    (tmp_path / "tensor_cases.yaml").write_text(tensor_cases.ops_yaml())
    ops = [op for op in project.check(tmp_path)[1] if isinstance(op, CompositeOp)]
    formulas = [f for op in ops if op.derivatives for f in op.derivatives.gradients]
    programs = [*(op.body for op in ops), *(formula.program for formula in formulas)]
    used = {function for program in programs for function in program.uses.functions}
    records = [record for overloads in table.FUNCTIONS.values() for record in overloads]
    assert [(r.name, r.signature) for r in records if r not in used] == []


def test_the_manual_lists_the_table():
    manual = (ROOT / "docs" / "composite.md").read_text()
    rows = manual.partition("| Family |")[2].partition("\n\n")[0]
    assert set(" ".join(re.findall("`(.*)`", rows)).split()) == set(table.FUNCTIONS)
