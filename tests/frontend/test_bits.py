"""The 8-bit floats, u32 and bitcast, in the interpreter."""

import random

import pytest
import torch

from opforge import project
from opforge.ir import interpreter, numbers
from opforge.ir.kernel_interpreter import Array
from opforge.spec.diagnostics import UserError
from opforge.spec.dtypes import FLOAT8S, GROUPS, DType
from opforge.testing.tensors import torch_dtype
from support.gradients import run
from support.kernels import kernel_op
from support.projects import assert_identical, write_project
from support.torch_maths import float8_probes, to_float8


def function(folder, body, types, others=""):
    op = f"- func: f(Tensor x) -> Tensor\n  types: {{T: {types}}}\n  pointwise: {body}"
    [f, *_] = project.check(write_project(folder, f"library: a\nops:\n{op}\n{others}"))[
        1
    ]
    return lambda x: interpreter.run(f.forward.variants[0].function, [x])[0]


@pytest.mark.parametrize("dtype", FLOAT8S, ids=str)
def test_rounding_is_torchs(dtype):
    x = float8_probes()
    actual = torch.tensor([numbers.convert(each, dtype) for each in x.tolist()])
    assert_identical(actual, to_float8(x, torch_dtype(dtype)).float())


def test_the_groups_have_none_of_them():
    assert list(map(str, GROUPS["floats"])) == ["f16", "bf16", "f32", "f64"]
    assert list(map(str, GROUPS["ints"])) == ["u8", "i8", "i16", "i32", "i64"]


@pytest.mark.parametrize("dtype", numbers.FORMATS, ids=str)
def test_a_bitcast_is_torchs_view(tmp_path, dtype):
    signed, draw = DType[f"i{dtype.bits}"], random.Random(0)
    lowest, highest = signed.range[0], signed.range[-1]
    codes = [*range(-128, 128), *(draw.randint(lowest, highest) for _ in range(300))]
    codes += [lowest, highest, 0x7C00 & highest]
    values = torch.tensor(codes, dtype=torch_dtype(signed)).view(torch_dtype(dtype))
    body = "x: T[N]\ny: F[N]\nz: T[N]\nfor n in grid(N):\n  y[n] = bitcast(x[n], F)\n"
    body += "  z[n] = bitcast(y[n], T)"
    types = f"{{T: {signed}, F: {dtype}}}"
    ops = kernel_op(body, "f(Tensor x) -> (Tensor y, Tensor z)", types)
    [f] = project.check(write_project(tmp_path, ops))[1]
    y, z = run(f, [Array.of([len(codes)], codes)], random.Random(0))
    assert_identical(torch.tensor(y.flat(), dtype=torch.float64), values.double())
    is_number = ~values.double().isnan()
    assert torch.equal(
        torch.tensor(z.flat())[is_number], torch.tensor(codes)[is_number]
    )


@pytest.mark.parametrize(
    ("value", "types", "x", "expected"),
    [
        ("bitcast(x, u32) >> 23", "f32", -2.0, 384),
        ("bitcast(0x40490FDB, f32) * x", "f32", 1.0, torch.tensor(torch.pi).item()),
        ("bitcast(1.0, i64) >> 52", "i64", 0, 1023),
        ("bitcast(f16(x), i16)", "bf16", 1.0, 0x3C00),
        ("bitcast(x, f16)", "bf16", 1.0, 1.875),
        ("bitcast(x, u32) > 5", "i32", -1, 1),
        ("(u32(x) + i8(-2)) >> 32", "i64", 1, -1),
        ("(u32(x) - u8(2)) >> 31", "i64", 1, 1),
        ("u32(x)", "f64", -3.0, 0),
        ("u32(x)", "f64", 1e20, 2**32 - 1),
        ("nan_to_num(x)", "f8e5m2", float("inf"), 57344),
    ],
)
def test_a_value(tmp_path, value, types, x, expected):
    assert function(tmp_path, f"return {value}", types)(x) == expected


@pytest.mark.parametrize("name", ["bitcast", "u32"])
def test_an_op_of_that_name_comes_first(tmp_path, name):
    other = f"- func: {name}(Tensor x) -> Tensor\n  pointwise: return -x"
    assert function(tmp_path, f"return {name}(x)", "f32", other)(2.5) == -2.5


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("bitcast(x, i16)", r"f32 has 32 bits, but i16 has 16; .* f16\(x\) or bf16"),
        ("bitcast(i64(x), f32)", r"i64 has 64 bits, .* i32\(x\) or u32"),
        ("bitcast(x > 0, u8)", "a bool has no bits"),
        ("bitcast(256, f8e4m3)", "256 has more bits than f8e4m3"),
        ("bitcast(x)", r"expected bitcast\(number, dtype\)"),
    ],
)
def test_misuse(tmp_path, value, message):
    with pytest.raises(UserError, match=message):
        function(tmp_path, f"return {value}", "f32")


def test_a_declared_half_is_not_taken_for_the_ops_own(tmp_path):
    def checked(types):
        op = f"- func: f(Tensor x, Tensor h) -> Tensor\n  types: {{T: {types}}}\n"
        op += "  pointwise: |\n    h: f16\n    return bitcast(h, i16)"
        return project.check(write_project(tmp_path, f"library: a\nops:\n{op}"))[1][0]

    [variant] = checked("f32").forward.variants
    assert interpreter.run(variant.function, [0.0, 1.0]) == (0x3C00,)
    with pytest.raises(UserError, match="cast the number first"):
        checked("bf16")
