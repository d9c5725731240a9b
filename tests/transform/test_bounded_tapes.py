"""A backward takes memory and time in proportion to its loops, and stays right."""

import random

import pytest

from opforge import ir
from opforge.analysis.accesses import accesses
from opforge.ir.builtins import Target
from opforge.ir.kernel_interpreter import Array, ShapedMachine
from support.gradients import assert_differentiates, derived_ops
from support.sequence_kernels import (
    PACKED,
    allocated,
    assert_gradients,
    attention,
    floats,
    offsets,
    state_space,
    state_space_shapes,
    tensors,
)

ROWS = "a: T[B, L]\nx: T[B, L]\nresult: T[B, L]\nfor b in grid(B):\n  h = 0.5\n"
STRIPS = {
    "state in variables": (
        state_space(extra="static: {N: [3]}"),
        state_space_shapes(1, 2, 3, 5),
    ),
    "state in memory, in waves": (state_space("scan"), state_space_shapes(2, 9, 1, 3)),
    "causal attention": (attention("i + 1"), [(1, 4, 2)] * 3),
    "a value from the top, and steps that are skipped": (
        tensors(
            """\
x: T[N]
c: T[K]
result: T[N]
gain = sum(c[k] for k in range(K))
for n in grid(N):
  y = x[n]
  for k in reversed(range(K + 2)):
    y = sin(y * gain) + (c[k] if k < K else x[n])
  result[n] = y
""",
            "x",
            "c",
            order=2,
        ),
        [(2,), (7,)],
    ),
    "a loop around grids": (
        tensors(
            """\
x: T[N]
c: T[K]
result: T[N] = x
for k in range(K):
  for n in grid(N):
    result[n] = sin(result[n]) * c[k]
""",
            "x",
            "c",
        ),
        [(3,), (9,)],
    ),
}
OVER_SEGMENTS = {
    "stored": """\
result: T[E, D] = 0
for s, d in grid(S, D):
  h = 0.5
  for t in {}(range(offsets[s], offsets[s + 1])):
    h = sin(h * x[t, d])
    result[t, d] = 2 * h
""",
    "pooled": """\
result: T[S, D]
for s, d in grid(S, D):
  h = 0.5
  for t in {}(range(offsets[s], offsets[s + 1])):
    h = sin(h * x[t, d] + 1)
  result[s, d] = h
""",
    "in an array": """\
result: T[S, D]
for s in grid(S):
  h: T[D] = 0.5
  for t in {}(range(offsets[s], offsets[s + 1])):
    for d in range(D):
      h[d] = sin(h[d] * x[t, d])
  for d in range(D):
    result[s, d] = h[d]
""",
    "in an inner grid": """\
result: T[S, D] = 0
for s in grid(S):
  for d in grid(min(offsets[s] + 1, D)):
    h = 0.5
    for t in {}(range(offsets[s + 1] - offsets[s])):
      h = sin(h * x[0, d] + t)
    result[s, d] = h
""",
}


class Counting(ShapedMachine):
    blocks = 0

    def block(self, block):
        self.blocks += 1
        return super().block(block)


def packed(folder, name, order=""):
    body = PACKED + OVER_SEGMENTS[name].format(order)
    return derived_ops(folder, tensors(body, "x", "offsets"))


def tables(op):
    variant = op.kernel.variants[0]
    declared = (s.buffer for s in ir.find(ir.Declare, *variant.program.body.statements))
    return [b.name for b in declared if b.role in (ir.Role.SCRATCH, ir.Role.TEMPORARY)]


def backward_memory(ops, shapes, seed):
    """Of the gradients and the workspace, in elements, on the worse device."""
    [plan], wanted = ops.backward.plans.values(), [True] * len(shapes)
    arguments = [*map(Array, [*shapes, seed]), *wanted]
    hosts = (plan.launches[target].host for target in (Target.SIMD, Target.CUDA))
    return max(
        allocated(
            ShapedMachine(arguments), ir.Block(plan.shapes.statements + h.statements)
        )
        for h in hosts
    )


@pytest.mark.parametrize("name", STRIPS)
def test_a_loop_in_strips_has_the_derivatives_of_its_values(tmp_path, name):
    (text, shapes), draw = STRIPS[name], random.Random(0)
    ops = derived_ops(tmp_path, text)
    assert any(table.endswith("_checkpoints") for table in tables(ops.backward))
    check = assert_differentiates if ops.hessian else assert_gradients
    check(ops, floats(draw, *shapes), draw)


def test_strips_of_each_sample_s_own_length(tmp_path):
    body = """\
x: T[B, L]
w: T[L]
lengths: i64[B]
result: T[B]
for b in grid(B):
  f, g, h = 0.1, 0.2, 0.3
  for t in range(lengths[b] // 3, lengths[b]):
    f, g, h = sin(g * x[b, t]), cos(h * w[t]), sin(f * g)
  result[b] = f + g + h
"""
    ops, draw = derived_ops(
        tmp_path, tensors(body, "x", "w", "lengths")
    ), random.Random(0)
    assert "f_checkpoints" in tables(ops.backward)
    for length, lengths in (0, [0, 0, 0]), (17, [17, 0, 10]):
        arguments = *floats(draw, (3, length), (length,)), Array.of([3], lengths)
        assert_gradients(ops, arguments, draw)


@pytest.mark.parametrize(
    ("loop", "extra"), [("range", "static: {N: [16]}"), ("scan", "")]
)
def test_a_state_space_model_takes_eight_times_its_input(tmp_path, loop, extra):
    ops = derived_ops(tmp_path, state_space(loop, extra))
    for batch, channels, length in (2, 1536, 1024), (1, 96, 128), (4, 256, 16384):
        shapes = state_space_shapes(batch, channels, 16, length)
        assert backward_memory(ops, shapes, shapes[0]) <= 8 * Array(shapes[0]).size


def test_attention_takes_twelve_times_its_queries_at_any_length(tmp_path):
    ops = derived_ops(tmp_path, attention())
    for shape in (4, 256, 64), (1, 4096, 32), (64, 65536, 128):
        assert backward_memory(ops, [shape] * 3, shape) <= 12 * Array(shape).size


@pytest.mark.parametrize(
    ("step", "tapes"),
    [
        ("h += a[b, t] * x[b, t];result[b, t] = h", []),
        ("h = a[b, t] * h + x[b, t];result[b, t] = h", []),
        ("result[b, t] = h;h = sin(a[b, t] * h) + x[b, t]", []),
        ("h = a[b, t] * h + x[b, t];result[b, t] = 2 * h", ["h_tape"]),
    ],
)
def test_a_value_that_is_unused_or_stored_has_no_tape(tmp_path, step, tapes):
    lines = "".join(f"    {line}\n" for line in step.split(";"))
    body = f"{ROWS}  for t in reversed(range(L)):\n{lines}"
    ops, draw = derived_ops(tmp_path, tensors(body, "a", "x")), random.Random(0)
    assert [name for name in tables(ops.backward) if name != "result"] == tapes
    assert_gradients(ops, floats(draw, (2, 4), (2, 4)), draw)


def test_a_result_that_rounds_is_no_tape(tmp_path):
    body = (
        ROWS + "  for t in range(L):\n    h *= a[b, t] + x[b, t]\n    result[b, t] = h"
    )
    text = tensors(body, "a", "x").replace("T: f64", "T: bf16")
    assert tables(derived_ops(tmp_path, text).backward) == ["h_tape"]


@pytest.mark.parametrize("order", ["", "reversed"])
@pytest.mark.parametrize("name", OVER_SEGMENTS)
def test_packed_sequences_have_the_derivatives_of_their_values(tmp_path, name, order):
    draw = random.Random(0)
    arguments = *floats(draw, (45, 1)), offsets(3, 0, 40, 1)
    assert_gradients(packed(tmp_path, name, order), arguments, draw)


@pytest.mark.parametrize("name", OVER_SEGMENTS)
def test_packed_sequences_are_not_quadratic(tmp_path, name):
    [variant] = packed(tmp_path, name).backward.kernel.variants

    def cost(*lengths):
        rows = sum(lengths) if name == "stored" else len(lengths)
        x, seed = floats(random.Random(0), (sum(lengths), 1), (rows, 1))
        machine = Counting([x, offsets(*lengths), seed])
        machine.block(variant.program.body)
        return machine.blocks, sum(array.size for array in machine._arrays.values())

    assert cost(800)[0] < 7 * cost(200)[0]
    assert cost(*[10] * 40)[1] < 4.5 * cost(*[10] * 10)[1]


PENDULUM = """\
x: T[N]
c: T[K]
result: T[N]
for n in grid(N):
  angle, speed = x[n], c[0]
  for _ in range(K + 4):
    speed -= sin(angle) / 8
    angle += speed / 8
  result[n] = angle
"""


def test_a_strip_that_touches_only_its_tape_runs_on_vectors(tmp_path):
    ops, draw = derived_ops(tmp_path, tensors(PENDULUM, "x", "c")), random.Random(0)
    [plan] = ops.backward.plans.values()
    taping = [
        stage
        for stage in plan.launches[Target.SIMD].stages
        if any(access.buffer.name == "angle_tape" for access in accesses(stage))
    ]
    assert len(taping) == 2 and all(stage.schedule.vector_axes for stage in taping)
    assert_gradients(ops, floats(draw, (5,), (3,)), draw)
