"""A local array means the same in variables as in memory, and has derivatives."""

import os
import random
import textwrap

import pytest
import torch

from opforge import ir
from opforge.frontend.environment import environment
from opforge.frontend.kernel.variants import lower_kernel
from opforge.ir import kernel_interpreter
from opforge.ir.builtins import Target
from opforge.ir.interpreter import CheckFailed
from opforge.ir.kernel_interpreter import Array
from opforge.spec.diagnostics import Report
from opforge.spec.loader import load
from support.array_cases import CASES, CLIPPING
from support.array_kernels import random_kernel
from support.diagnostics import diagnostics
from support.gradients import assert_differentiates, derived_ops, run
from support.kernels import FAILED, as_arrays, assert_agrees, kernel_op


def temporaries(checked):
    [variant] = checked.kernel.variants
    return [b for b in variant.program.buffers if b.role is ir.Role.TEMPORARY]


@pytest.mark.parametrize("size", ["3", "K"])
@pytest.mark.parametrize("name", CASES)
def test_values_and_derivatives(tmp_path, name, size):
    case, draw = CASES[name], random.Random(0)
    body = case.body.format(size=size)
    ops = derived_ops(tmp_path, kernel_op(body, case.schema, "{T: f64}"))
    assert bool(temporaries(ops.primal)) == (size == "K")
    arguments = case.arguments(3)
    expected = case.oracle(*arguments)
    expected = expected if isinstance(expected, tuple) else [expected]
    found = run(ops.primal, as_arrays(arguments), draw)
    for array, tensor in zip(found, expected, strict=True):
        assert array.flat() == pytest.approx(tensor.flatten().tolist())
    assert_differentiates(ops, as_arrays(arguments), draw)


def test_a_slice_of_a_static_array_is_a_tuple(tmp_path):
    body = """
    x: T[N, 3]
    result: T[N, 3]
    for n in grid(N):
        a: T[3] = x[n]
        a[:] = a[::-1]
        a[argmax(a[:])] = sum(v * v for v in a[1:])
        result[n] = a[:]
    """
    op = kernel_op(textwrap.dedent(body), "f(Tensor x) -> Tensor", "{T: f64}")
    ops, draw = derived_ops(tmp_path, op), random.Random(0)
    arguments = as_arrays([torch.tensor([[1, 2, 3], [6, 5, 4]]).double()])
    assert run(ops.primal, arguments, draw)[0].flat() == [5, 2, 1, 4, 5, 61]
    assert_differentiates(ops, arguments, draw)


def test_polygon_clipping(tmp_path):
    schema = "f(Tensor first, Tensor second) -> Tensor"
    ops = derived_ops(tmp_path, kernel_op(CLIPPING, schema, "{T: f64}"))
    square = torch.tensor([[[1, 1], [-1, 1], [-1, -1], [1, -1]]]).double()
    diamond = torch.tensor([[[1, 0], [0, 1], [-1, 0], [0, -1]]]).double() * 1.5
    arguments, draw = as_arrays([square, diamond]), random.Random(0)
    assert run(ops.primal, arguments, draw)[0].flat() == pytest.approx([3.5])
    assert_differentiates(ops, arguments, draw)
    # In variables, its derivatives would be fifty times as long.
    assert len(temporaries(ops.primal)) == 2


@pytest.mark.parametrize(
    "seed", range(int(os.environ.get("OPFORGE_TEST_ARRAYS", "12")))
)
def test_a_random_kernel_means_what_it_says(tmp_path, seed):
    ops, draw = derived_ops(tmp_path, random_kernel(seed)), random.Random(seed)
    report = Report()
    library = load(tmp_path, report)
    [written] = lower_kernel(
        environment(library, report), *library.ops, report
    ).variants
    x = Array.of((2, 3), (draw.uniform(-1, 1) for _ in range(6)))
    arguments = [x, Array.of((2,), draw.choices(range(4), k=2))]
    expected = kernel_interpreter.run(written.program, arguments)["result"]
    assert run(ops.primal, arguments, draw)[0].flat() == pytest.approx(expected.flat())
    assert_differentiates(ops, arguments, draw)


def test_a_counter_that_starts_past_its_bound_fails_the_backward(tmp_path):
    body = """\
x: T[N]
result: T[N] = x
for n in grid(N):
    j, value = first, x[n]
    while j != 0 and value > 0.5:
        j, value = j - 1, value * value
    result[n] = value"""
    ops = derived_ops(
        tmp_path, kernel_op(body, "f(Tensor x, int first) -> Tensor", "{T: f64}")
    )
    x = Array.of((1,), [0.9])
    assert_differentiates(ops, [x, 2], random.Random(0))
    with pytest.raises(CheckFailed, match="starts past the bound"):
        run(ops.backward, [x, -1, x])


HEAD = "self: T[N]\ny: T[M]\nm: T[N, M]\nresult: T[N] = 0\n"
HELPER = """\
def second(a, b):
    result: T[2] = a, b
    return result[1]
def fill_below(array, end):
    for at in range(M):
        if at == end:
            return
        array[at] = 7
"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a: T[{}] = self[i];b: T[{}] = a;b[1] += 1;result[i] = b[0] * b[1]", [2, 6]),
        ("a: T[2, {}];a[i, 1] = 5;result[i] = a[1, 1] + a[0, 0]", [0, 5]),
        ("a: bool[{}];a[i] |= True;result[i] = a[1]", [0, 1]),
        ("for j in grid(M):;  a: T[{}] = j;  result[i] += a[i] * m[i, j]", [4, 6]),
        ("for j in grid(self[i]):;  a: T[{}] = j;  result[i] += a[i] + 1", [1, 3]),
        ("for j in range(2):;  a: T[{}];  a[j] += 1;  result[i] += a[0]", [1, 1]),
        ("a: T[{}];for j in grid(M):;  a[0] += y[j];result[i] = a[0]", [15, 15]),
        ("result[i] = sum(second(i, y[j]) for j in range(M))", [15, 15]),
        ("a: T[2, 2] = (1, 2), (3, 4);p, q = a[i];result[i] = p * q", [2, 12]),
        ("a: T[{}];fill_below(a, i);result[i] = a[0] + a[1]", [0, 7]),
        ("a: T[{}];result[i] = a[self[i]]", FAILED),
        ("a: T[{}];a[i - 1] = 1;result[i] = a[0]", FAILED),
    ],
)
@pytest.mark.parametrize("size", ["2", "n"])
def test_small_bodies(tmp_path, body, expected, size):
    lines = body.replace("{}", size).replace(";", "\n  ")
    ops = kernel_op(f"{HEAD}{HELPER}for i in grid(N):\n  {lines}")
    primal = derived_ops(tmp_path, ops).primal
    [(program, plan)] = primal.plans.items()
    tensors = map(torch.tensor, ([1, 2], [7, 8], [[3, 4], [5, 6]]))
    found = assert_agrees(program, plan, as_arrays([*tensors, 2, 0]), random.Random(0))
    assert (found if found == FAILED else found["result"].flat()) == expected


def test_neighbouring_points_touch_neighbouring_elements(tmp_path):
    body = "for i, j in grid(N, M):\n  a: T[k] = m[i, j]\n  result[i] += a[n]"
    primal = derived_ops(tmp_path, kernel_op(HEAD + body)).primal
    [array], [plan] = temporaries(primal), primal.plans.values()
    choices = [remark.choice for remark in plan.launches[Target.CUDA].remarks]
    assert "the local array a is in memory, with a copy for each point" in choices
    assert [size.name for size in array.shape] == ["k", "N", "M"]


@pytest.mark.parametrize(
    ("line", "text", "message"),
    [
        ("a: T[i + 1]", "a", "must be known before its loop starts"),
        ("a: T[self[i]]", "a", "give it the largest size that it needs"),
        ("a: T[M @ 0]", "M @ 0", "no axes to place"),
        ("a: T[M] = 1, 2", "1, 2", "sizes are static"),
        ("a: T[3] = 1, 2", "a: T[3] = 1, 2", "cannot unpack a tuple of 2"),
        ("a: T[2] = 0.5", "a: T[2] = 0.5", "holds i64, not floats"),
        ("y: T[M]", "y: T[M]", "an argument or a result stands at the top"),
        ("p, q = m[i]", "m[i]", "takes 2 subscripts, not 1"),
        ("a: T[2]; result[i] = sum(a)", "sum(a)", "a[:] is the tuple of its items"),
        ("a: T[2]; result[i] = max(a)", "max(a)", "a[:] is the tuple of its items"),
        ("a: T[2, 2]; b: T[2]; a[0] = b", "a[0]", "b[:] is the tuple of its items"),
        ("a: T[M]; p, q = a[:]", "a[:]", "no slice unless its sizes are static"),
        ("a: T[2]; a[:] = 1", "a[:]", "expected a tuple"),
        ("p = m[i, :]", ":", "loop over that axis"),
        ("a: f32 = 0", "a: f32 = 0", "for a variable, write 'a = f32(0)'"),
    ],
)
def test_misuse_is_a_located_error(tmp_path, line, text, message):
    [found] = diagnostics(tmp_path, kernel_op(f"{HEAD}for i in grid(N):\n  {line}"))
    assert found[1:3] == (11, text) and message in found[3]
