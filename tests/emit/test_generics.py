"""Dtypes share a function template exactly when it can give each its own code."""

import re

import pytest

from opforge import project
from support.projects import write_project

POINTWISE = """
library: lib
ops:
- func: f(Tensor x) -> Tensor
  types: {{T: [{dtypes}]}}
  pointwise: return {value}
"""
SHAPED = """
library: lib
ops:
- func: f(Tensor x, Tensor index) -> Tensor
  types: {{T: [{dtypes}], I: [i32, i64]}}
  kernel: |
    x: T[M, N]
    index: I[M]
    result: T[M] = 0
    for m in grid(M):
        {statement}
"""


def source(folder, ops, path):
    derivatives = "- {name: f, x: non_differentiable}"
    return project.render(write_project(folder, ops, derivatives))[1][f"csrc/{path}"]


def served(text):
    """The dtypes of each function."""
    return sorted(re.findall(r"^// f\b.* for (?:T in )?([\w, ]+)", text, re.M))


@pytest.mark.parametrize(
    ("value", "spelling"),
    [
        ("x * 3", "x * T{3}"),
        ("x * 0.1", "x * T(0.1)"),
        ("x if x > 1 else -inf", "-of::kInfinity<T>"),
        ("x if x > 1 else -0.0", "of::negative_zero<T>"),
        ("log(x)", "OF_LIBM(log, x)"),
        ("x + (1e-7 if T == f32 else 1e-15)", "of::by_precision<T>(1e-07f, 1e-15)"),
        ("x + 1e300", "of::by_precision<T>(of::kInfinity<float>, 1e+300)"),
        # An f64 must not get the rounded constant, nor an f32 the f64's.
        ("x * f32(0.1)", "x * T(0.10000000149011612)"),
    ],
)
def test_both_precisions_keep_their_constants_and_calls(tmp_path, value, spelling):
    ops = POINTWISE.format(dtypes="f32, f64", value=value)
    text = source(tmp_path, ops, "cuda/f.cu")
    assert served(text) == ["f32, f64"] and spelling in text


@pytest.mark.parametrize(
    ("dtypes", "value", "functions"),
    [
        ("u8, i16, i64", "x + 1", ["u8, i16, i64"]),
        ("i32, f32", "x + x", ["f32", "i32"]),
        ("f32, f64", "x if T == f32 else x * x", ["f32", "f64"]),
        ("f32, f64", "x * -1e-60", ["f32", "f64"]),
        ("f16, bf16", "T(x * x) + x", ["bf16", "f16"]),
        ("i8, i16", "x + (3 if T == i8 else 5)", ["i16", "i8"]),
    ],
)
def test_what_differs_by_more_than_types_stays_apart(
    tmp_path, dtypes, value, functions
):
    ops = POINTWISE.format(dtypes=dtypes, value=value)
    assert served(source(tmp_path, ops, "cuda/f.cu")) == functions


@pytest.mark.parametrize(
    ("dtypes", "statement", "spelling"),
    [
        ("u8, i32, i64", "result[m] = max(x[m, n] for n in range(N))", "kLowest<T>"),
        ("bool, i64, f32", "result[m] = x[index[m], 0]", "const T x_value"),
        # The sums of halves stay f32, and those of doubles are not narrowed to that.
        ("bf16, f64", "result[index[m]] += x[m, 0]", "of::open<of::kDType<T>, 1>"),
    ],
)
def test_a_shaped_kernel_is_one_template(tmp_path, dtypes, statement, spelling):
    ops = SHAPED.format(dtypes=dtypes, statement=statement)
    text = source(tmp_path, ops, "cpu/f.cpp")
    assert served(text) == [dtypes] and spelling in text
