"""Kernels with long sequential loops, and calls of them for the interpreter."""

import math
from itertools import accumulate

import pytest

from opforge import ir
from opforge.ir.kernel_interpreter import Array
from support.gradients import dot, random_like, run, slope
from support.kernels import kernel_op

STATE_SPACE = """\
u: T[Bt, Dm, L]
delta: T[Bt, Dm, L]
A: T[Dm, N]
B: T[Bt, N, L]
C: T[Bt, N, L]
result: T[Bt, Dm, L]
for b, d in grid(Bt, Dm):
  h: T[N] = 0
  for t in {loop}(L):
    dt = delta[b, d, t]
    for n in range(N):
      h[n] = exp(dt * A[d, n]) * h[n] + dt * B[b, n, t] * u[b, d, t]
    result[b, d, t] = sum(h[n] * C[b, n, t] for n in range(N))
"""
ATTENTION = """\
q: T[H, L, D]
k: T[H, L, D]
v: T[H, L, D]
result: T[H, L, D]
for h, i in grid(H, L):
  peak, mass = -inf, 0.0
  acc: T[D] = 0
  for j in range({stop}):
    score = sum(q[h, i, d] * k[h, j, d] for d in range(D))
    top = max(peak, score)
    scale, weight = exp(peak - top), exp(score - top)
    peak, mass = top, mass * scale + weight
    for d in range(D):
      acc[d] = acc[d] * scale + weight * v[h, j, d]
  for d in range(D):
    result[h, i, d] = acc[d] / mass
"""
PACKED = "x: T[E, D]\noffsets: i64[S + 1]\n"


def tensors(body, *names, extra="", order=1):
    """An op of tensors alone."""
    schema = f"f({', '.join(f'Tensor {name}' for name in names)}) -> Tensor"
    return kernel_op(body, schema, "{T: f64}", f"grad_order: {order}\n{extra}")


def state_space(loop="range", extra=""):
    names = "u", "delta", "A", "B", "C"
    return tensors(STATE_SPACE.format(loop=loop), *names, extra=extra)


def state_space_shapes(batch, channels, states, length):
    rows, shared = (batch, channels, length), (batch, states, length)
    return rows, rows, (channels, states), shared, shared


def attention(stop="L", extra=""):
    return tensors(ATTENTION.format(stop=stop), "q", "k", "v", extra=extra)


def floats(draw, *shapes):
    return [
        Array.of(shape, (draw.uniform(-1, 1) for _ in range(math.prod(shape))))
        for shape in shapes
    ]


def offsets(*lengths):
    return Array.of([len(lengths) + 1], accumulate(lengths, initial=0))


def assert_gradients(ops, arguments, draw):
    """All of them, and then the last alone, against differences and through plans."""
    kernel = ops.primal.kernel
    named = enumerate(kernel.op.schema.arguments)
    inputs = [at for at, argument in named if argument.name in kernel.floats]
    seeds = [random_like(result, draw) for result in run(ops.primal, arguments)]
    flags = [True] * len(inputs) if len(inputs) > 1 else []
    gradients = run(ops.backward, [*arguments, *seeds, *flags], draw)
    for at, gradient in zip(inputs, gradients, strict=True):
        along = random_like(arguments[at], draw)
        slopes = slope(lambda given: run(ops.primal, given), arguments, {at: along})
        assert dot([gradient], [along]) == pytest.approx(dot(seeds, slopes), 1e-4, 1e-5)
    if flags:
        last = [*arguments, *seeds, *[False] * (len(flags) - 1), True]
        assert run(ops.backward, last, draw)[-1].flat() == pytest.approx(
            gradient.flat()
        )


def allocated(machine, host):
    """The elements of all that a plan allocates, where each host loop starts.

    No stage runs, so the sizes may be large.
    """
    for statement in ir.walk(ir.map_stages(host, lambda _: [])):
        if isinstance(statement, ir.For):
            statement = ir.Let(statement.index, statement.start)
        if isinstance(statement, ir.Let):
            machine.block(ir.Block.of(statement))
    made = ir.find(ir.Declare | ir.Allocate, *host.statements)
    sizes = {each.buffer: each.sizes for each in made if each.sizes}
    return sum(math.prod(machine.block(ir.Block((), own))) for own in sizes.values())
