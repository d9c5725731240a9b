"""The misuses of a pointwise op's declared dtypes and written arguments."""

import pytest

from support.diagnostics import diagnostics, one_op

READS, WRITES = "f(Tensor x, Tensor y) -> Tensor", "f(Tensor! x, Tensor y) -> ()"


@pytest.mark.parametrize(
    ("func", "types", "body", "underlined", "message"),
    [
        (READS, "f32", "z: f32\nreturn x", "z: f32", "no tensor 'z'"),
        (READS, "f32", "y: f32[N]\nreturn x", "y: f32[N]", "only a dtype"),
        (READS, "f32", "y: f32\ny: f16\nreturn x", "y: f16", "already declared"),
        (READS, "floats", "x: f32\ny: f32\nreturn x", "T", "no call can choose it"),
        (READS, "[f32, i32]", "y: f32\nreturn x", "T", "'grad_order: 0'"),
        (READS, "f32", "result: i8\nreturn x", "return x", "is i8; cast it"),
        (WRITES, "f32", "return x + y", "return x + y", "as in 'x = ...'"),
        (WRITES, "i32", "x = y / 2", "x = y / 2", "ends as a float"),
    ],
)
def test_a_misuse_is_located(tmp_path, func, types, body, underlined, message):
    [(_, _, text, found)] = diagnostics(tmp_path, one_op(body, func, types))
    assert text == underlined and message in found


@pytest.mark.parametrize(
    ("kind", "message"),
    [("pointwise", "into a helper"), ("composite", "write to a clone()")],
)
def test_no_call_writes_to_an_argument_unseen(tmp_path, kind, message):
    caller = f"- func: g(Tensor x) -> Tensor\n  {kind}: return f(x, x)\n"
    [(_, _, text, found)] = diagnostics(tmp_path, one_op("x = y", WRITES) + caller)
    assert text == "f(x, x)" and message in found
