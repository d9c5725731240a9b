"""Random kernels whose plain stores go where index tensors say."""

import random

from opforge.ir.kernel_interpreter import Array
from support.kernels import kernel_op
from support.random_writer import RandomWriter

SCHEMA = "f(Tensor self, Tensor x, Tensor a, Tensor b, Tensor cuts) -> Tensor"
DECLARATIONS = """\
self: T[S, D]
x: T[N, D]
a: i64[N]
b: i64[N, D]
cuts: i64[G + 1]
"""


def store_op(body, types="{T: f64}", extra=""):
    """A semicolon in `body` ends a line."""
    return kernel_op(DECLARATIONS + body.replace(";", "\n"), SCHEMA, types, extra)


def store_arguments(draw, wild=False):
    """Few targets, so that most indices repeat. Wild ones may be out of range."""
    size, width = draw.choice([2, 3, 4]), draw.choice([1, 2, 3])
    count = draw.choice([0, 3, 4, 5, 5])
    keys = range(-1, size + 1) if wild else range(size)
    cuts = sorted(draw.choices(range(min(size, count) + 1), k=draw.choice([1, 3, 4])))

    def floats(*shape):
        return Array.of(shape, (draw.uniform(-1, 1) for _ in range(Array(shape).size)))

    def indices(*shape):
        return Array.of(shape, draw.choices(keys, k=Array(shape).size))

    return [
        floats(size, width),
        floats(count, width),
        indices(count),
        indices(count, width),
        Array.of((len(cuts),), cuts),
    ]


def random_store_kernel(seed):
    return _Writer(random.Random(seed)).kernel()


class _Writer(RandomWriter):
    def kernel(self):
        start = self.pick("self", "self", "0")
        target = self.pick("result", "result", "t")
        lines = [f"{target}: T[S, D] = {start}"]
        for _ in range(self.pick(1, 1, 2)):
            lines += self.stage(target)
        if target == "t":
            lines += ["result: T[S, D]", "for s, d in grid(S, D):"]
            lines += ["  result[s, d] = t[s, d] * t[s, d]"]
        return store_op("\n".join(lines), extra="autogen: [inplace]")

    def stage(self, target):
        header = self.pick(
            ["for n, d in grid(N, D):"],
            ["for d, n in grid(D, N):"],
            ["for n in grid(N):", "for d in range(D):"],
            ["for d in range(D):", "for n in grid(1 * N):"],
            [
                "for g, d in grid(G, D):",
                "for n in range(cuts[g], cuts[g + 1]):",
            ],
            ["for i, d in grid(N, D):", "for n in range(min(a[i], N)):"],
        )
        body = [line for _ in range(self.pick(1, 1, 2)) for line in self.store(target)]
        for line in reversed(header):
            body = [line, *_indented(body)]
        return body

    def store(self, target):
        lines, row = [], self.pick("a[n]", "a[n]", "b[n, d]", "(a[n] + b[n, 0]) % S")
        if self.chance(0.2):
            lines.append(f"for k in {self.pick('range', 'grid')}(G):")
            row = f"({row} + k) % S"
        if self.chance(0.4):
            tests = "a[n] >= 0", "b[n, d] > 0", "n % 2 == 0", "d > 0", "x[n, 0] > 0"
            lines.append(f"if {self.pick(*tests)}:")
        column = self.pick("d", "d", "d", "D - 1 - d")
        value = self.pick("x[n, d]", "x[n, d] * x[n, 0]", "x[n, d] * self[0, d]", "2")
        lines.append(f"{target}[{row}, {column}] = {value}")
        return ["  " * depth + line for depth, line in enumerate(lines)]


def _indented(lines):
    return [f"  {line}" for line in lines]
