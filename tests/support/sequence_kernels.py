"""Kernels with long sequential loops, and calls of them for the interpreter."""

import math
import random
from itertools import accumulate

import pytest

from opforge import ir
from opforge.ir.kernel_interpreter import Array
from support.gradients import dot, random_like, run, slope
from support.kernels import kernel_op
from support.random_writer import RandomWriter
from support.scan_kernels import in_rows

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


def random_sequence(seed):
    """A body for `scan_kernels.compare_with_python`, whose loop walks rows of `m`."""
    return _Writer(random.Random(seed)).body()


class _Writer(RandomWriter):
    def update(self, h, inputs, is_scan):
        a = self.pick("y[t]", "0.5", "self[i]", "-1")
        b = self.pick("m[i, t]", "m[i, t] * y[t]", *(f"{g} - y[t]" for g in inputs))
        updates = [
            *(f"{h} += {b}", f"{h} *= {a}", f"{h} = {a} * {h} + {b}", f"{h} = {b}"),
            *(f"{h} = {b} - {h} / 2", f"{h} += {a} * ({b} - {h})"),
            *(f"{h} = max({h}, {b})", f"{h} = min({b}, {h})"),
            f"{h} = {b} if y[t] < 0 else {h} * {a}",
        ]
        if not is_scan:
            updates += f"{h} = abs({h}) - {b}", f"{h} = {b} if {b} > f else g / 2"
        return self.pick("", "", "if t % 2: ", "if y[t] > -0.7: ") + self.pick(*updates)

    def body(self):
        kind = self.pick("scan", "scan", "range")
        bounds = self.pick("M", "M", "M", "1, M", "n, M", "M - 1, -1, -1", "n + 3")
        over = self.pick("{}({})", "reversed({}({}))").format(kind, bounds)
        names = ["f", "g", "h"][: self.pick(1, 2, 3)]
        steps = [
            self.update(h, names[:at], kind == "scan") for at, h in enumerate(names)
        ]
        steps.append(self.pick("", "if t != n: ") + f"rows[i, t] = {' + '.join(names)}")
        added = f"result[i, 3] += {names[-1]} * m[i, t]"
        steps += self.pick([], [added], [f"if y[t] > 0: {added}"])
        self.draw.shuffle(steps)
        first = self.pick("self[i]", "sum(m[i, j] for j in range(M))")
        lines = [f"f, g, h = {first}, 0.5, -1.0", f"for t in {over}:"]
        lines += (f"  {step}" for step in steps)
        lines.append("result[i, 0], result[i, 1] = f, g + h")
        total = "result[i, 2] = sum(rows[i, j] * (j + 1) for j in range(M))"
        loop = in_rows(";".join(lines))
        return f"rows: T[N, M] = 0\n{loop}for i in grid(N):\n  {total}\n"
