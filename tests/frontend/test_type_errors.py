"""Mistakes in bodies are reported where they stand, once."""

import pytest

from support.diagnostics import diagnostics, one_op


@pytest.mark.parametrize(
    ("body", "underlined", "message"),
    [
        ("return sqr(x)", "sqr", "unknown name 'sqr'; did you mean 'sqrt'?"),
        ("total = x\nreturn totl", "totl", "did you mean 'total'?"),
        ("if not is_int(T):\n    return oops\nreturn x", "oops", "unknown name"),
        ("return float(x)", "float", "cast with f32(x)"),
        ("return x +", "", "invalid syntax"),
        ("return f32(x) << 1", "f32(x) << 1", "'<<' takes integers, not f32"),
        ("return x / 2", "return x / 2", "a float is returned where the result is i32"),
        ("return abs(x, x)", "abs(x, x)", "takes 1 argument, not 2"),
        ("return x + 'a'", "x + 'a'", "expected a number, not a string"),
        ("return x[0]", "x[0]", "cannot subscript i32"),
        ("return x(1)", "x(1)", "cannot call i32"),
        ("return (1, 2)[2]", "(1, 2)[2]", "out of range"),
        ("return x, x", "return x, x", "returns 1 value, not a tuple of 2"),
        ("a, b = x, x, x\nreturn a", "a, b = x, x, x", "cannot unpack"),
        ("return x + 1 // 0", "1 // 0", "division by zero"),
        ("return x < 1 << 70", "x < 1 << 70", "does not fit in i64"),
        ("y = x", "y = x", "missing return"),
        ("x + 1", "x + 1", "is a 'return' missing?"),
        ("if x:\n    return x", "if x:", "missing return"),
        ("while x:\n    return x", "while x:", "missing return"),
        ("while True:\n    x += 1\nreturn x", "while True:", "never ends"),
        ("if x:\n    y = 1\nreturn y", "y", "not assigned on every path"),
        ("for i in range(x):\n    y = i\nreturn y", "y", "if the loop does not run"),
        ("y = None if x else 1\nreturn y", "None if x else 1", "None on one path"),
        ("for i in range(0.5):\n    pass\nreturn x", "range(0.5)", "takes integers"),
        ("def g(a):\n    return g(a)\nreturn g(x)", "g(a)", "no recursion"),
        ("return f(x)", "f(x)", "no recursion"),
        ("def g(ab):\n    return ab\nreturn g(a=x)", "g(a=x)", "did you mean 'ab'?"),
        ("def g(a):\n    return a\nreturn g()", "g()", "the argument 'a' is missing"),
        ("def g(a):\n    return a\nreturn g(x, a=x)", "g(x, a=x)", "given twice"),
        ("def g(a, a):\n    return a\nreturn g(x, x)", "def g(a, a):", "same name"),
        ("def g(a):\n    return a\nreturn g(a=1, a=x)", "g(a=1, a=x)", "given twice"),
        ("*a, *b = x, x\nreturn b", "*a, *b", "at most one '*'"),
        ("return sum((x for _ in range(2)), first=1)", "", "takes no keyword"),
        ("check(x > 0)\nreturn x", "check(x > 0)", 'check(condition, "message")'),
        ("break\nreturn x", "break", "not inside a loop"),
        ("import os\nreturn x", "import os", "no such statement"),
        ("return (lambda: x)()", "lambda: x", "no such expression"),
    ],
)
def test_a_mistake_in_a_body(tmp_path, body, underlined, message):
    [(_, _, text, found)] = diagnostics(tmp_path, one_op(body, types="[i32, i64]"))
    assert message in found and (text == underlined or not underlined)


@pytest.mark.parametrize(
    ("made", "used"),
    [("r = range(y)", "sum(1 for _ in r)"), ("def r(k=y): return k", "r()")],
)
def test_what_holds_a_variable_does_not_outlive_it(tmp_path, made, used):
    lines = ["if is_int(T):", "if x:", "    if x > 5: return 0", "y = x + 1", made]
    body = "\n    ".join(lines) + f"\nreturn {used}"
    [(_, _, text, message)] = diagnostics(tmp_path, one_op(body))
    assert text == "r" and "made under a run-time condition" in message


def test_an_optional_argument_must_be_tested(tmp_path):
    ops = one_op("return x + y", "f(Tensor x, Tensor? y=None) -> Tensor")
    assert "test it with 'is None' first" in diagnostics(tmp_path, ops)[0][3]


def test_a_helper_that_nothing_calls_is_still_checked(tmp_path):
    ops = one_op("return x", helpers="def unused(a):\n    return b")
    assert [found[1:3] for found in diagnostics(tmp_path, ops)] == [(4, "b")]


def test_a_body_that_explodes_when_inlined_is_refused(tmp_path):
    chain = [f"def h{n}(a):\n    return h{n + 1}(h{n + 1}(a))" for n in range(40)]
    helpers = "\n".join([*chain, "def h40(a):\n    return a + 1"])
    [found] = diagnostics(tmp_path, one_op("return h0(x)", helpers=helpers))
    assert "too large" in found[3]


def test_too_many_variants_are_refused(tmp_path):
    func = f"f(Tensor x, {', '.join(f'int? a{n}' for n in range(11))}) -> Tensor"
    assert "2048 kernels" in diagnostics(tmp_path, one_op("return x", func))[0][3]
