"""What bodies mean, through the interpreter."""

import math
import random
import struct

import pytest

from opforge import ir, project
from opforge.ir import interpreter
from opforge.spec.dtypes import DType
from support.diagnostics import one_op
from support.programs import random_program, run_as_python
from support.projects import write_project


def f32(value):
    return struct.unpack("f", struct.pack("f", value))[0]


def lower(folder, body, dtype, arguments="Tensor x"):
    ops = one_op(body, f"f({arguments}) -> Tensor", dtype)
    entry = "- {name: f, x: non_differentiable}" if "f" in dtype else None
    [op] = project.check(write_project(folder, ops, entry))[1]
    return op.forward.variants[0].function


@pytest.mark.parametrize(
    ("dtype", "body", "x", "expected"),
    [
        ("u8", "return (x + 200) // 2", 100, 22),
        ("u8", "return (i64(x) + 200) // 2", 100, 150),
        ("u8", "return x < 256", 255, 1),
        ("u8", "return min(x, 1000)", 255, 255),
        ("u8", "return sum(i + 1 for i in reversed(range(x)))", 0, 0),
        ("u8", "return sum(i + 1 for i in reversed(range(x, 3)))", 0, 6),
        ("i8", "return x & 0xF0", -1, -16),
        ("i8", "return (x * (2 if x else 3)) // 2", 100, -28),
        ("i32", "return x // -1", -(2**31), -(2**31)),
        ("i32", "return i32(x / 2 * 4)", 3, 6),
        ("i32", "return x**3", 2**11, 0),
        ("i64", "return (x > 0) + (x > 1)", 2, 2),
        ("i64", "return x or 7", 0, 7),
        ("i64", "return 0 < x < 3", 3, 0),
        ("i64", "return -7 // x * 10 + -7 % x", 4, -19),
        (
            "i64",
            "return sum(i * j for i in range(x) for j in (1, 10) if i != 2)",
            4,
            44,
        ),
        ("i64", "return len(range(2, x)) + 10 * len(range(x, 2))", 7, 5),
        ("i64", "return len(range(x, 0, -3)) + 10 * len(range(0, 9, x))", 7, 23),
        ("i64", "a, *rest = (x, 2, 3)\nreturn a + len(rest) + max(rest)", 10, 15),
        ("i64", "return max(x * c for c in [-k for k in range(4) if k != 3])", -2, 4),
        ("i64", "return sum([6 // k for k in (0, 1, 2) if k if 6 // k > 3])", 0, 6),
        ("i64", "def g(x, y=x):\n    return x - y\nreturn g(10)", 3, 7),
        ("i64", "def g(y=x + 1):\n    return y\nx = 100\nreturn g()", 3, 4),
        ("f32", "return x + 0.1 - x", 1, f32(f32(1.1) - 1)),
        ("f32", "return f64(x) + 1e-10 - x", 1, f32(1 + 1e-10 - 1)),
        ("f32", "return x // 0.1", 1, 9),
        ("f32", "return round(x) + round(x + 1)", 2.5, 6),
        ("f32", "return i8(x) + i64(nan)", 1e9, 127),
        (
            "f32",
            "total = 0\nfor i in range(3):\n    total += x\nreturn total",
            0.5,
            1.5,
        ),
        ("f32", "n = x * 2\nn = i64(n)\nreturn n >> 1", 3.75, 3),
        ("f16", "return (x + 0.0001) - x > 0", 1, 1),
        ("f16", "return T(x + 0.0001) - x > 0", 1, 0),
        ("f64", "return 1 if isnan(max(x, nan)) and isnan(min(nan, x)) else 0", 1, 1),
    ],
)
def test_a_rule_of_the_language(tmp_path, dtype, body, x, expected):
    assert interpreter.run(lower(tmp_path, body, dtype), [x]) == (expected,)


def test_an_argument_keeps_its_digits_only_where_it_meets_an_f64(tmp_path):
    body = "return (f64(x) * (1 - a) - x * (1 - a)) * 1e9"
    function = lower(tmp_path, body, "f32", "Tensor x, float a")
    [found] = interpreter.run(function, [1, 0.1])
    assert math.isclose(found, (0.9 - f32(1 - f32(0.1))) * 1e9, rel_tol=1e-6)


def test_nothing_becomes_f64_unasked(tmp_path):
    body = "return x * pi / n + sqrt(a) ** 1.5 + n / 3 + exp(n) + (0.5 if n else a)"
    function = lower(tmp_path, body, "bf16", "Tensor x, float a, int n")
    types = {e.type for e in ir.subexpressions(*ir.all_expressions(function.body))}
    assert DType.f32 in types and DType.f64 not in types


def test_half_types_get_their_own_code_where_the_body_tells_them_apart(tmp_path):
    ops = one_op("return 1 if T == bf16 else 2", types="floats")
    [op] = project.check(
        write_project(tmp_path, ops, "- {name: f, x: non_differentiable}")
    )[1]
    found = {
        str(v.case.dtype): interpreter.run(v.function, [0])[0]
        for v in op.forward.variants
    }
    assert found == {"f16": 2, "bf16": 1, "f32": 2, "f64": 2}


@pytest.mark.parametrize("seed", range(150))
def test_a_random_program_does_what_python_does(tmp_path, seed):
    body, draw = random_program(seed), random.Random(seed)
    function = lower(tmp_path, body, "i64", "Tensor x, Tensor y, int n")
    for _ in range(20):
        arguments = [draw.randint(-9, 9) for _ in range(3)]
        try:
            [found] = interpreter.run(function, arguments)
        except interpreter.CheckFailed:
            found = None
        assert found == run_as_python(body, *arguments), body
