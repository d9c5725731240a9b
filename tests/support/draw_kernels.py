"""Random kernels that draw random numbers in every kind of loop."""

import ast
import random
import re
import textwrap

import torch

from support import philox
from support.random_writer import RandomWriter

OP = """library: lib
helpers: |
  def noise():
      return rand() - rand()
ops:
- func: f(Tensor self, int k) -> Tensor
  types: {{T: f64}}
  static: {{k: [3, any]}}
  kernel: |
    self: T[N, M]
    result: T[N, M] = 0
{}
"""
# What a loop runs over, given `k`, and how its iterations are numbered.
_LOOPS = {
    "range(k)": "{}",
    "range(M - 1, 0, -2)": "{}",
    "reversed(range(0, 2 * k, 2))": "{}",
    "(7, 4)": "{}",
    "(0.5, 1.5)": "int({})",
}


class _Writer(RandomWriter):
    """A draw lists the loops around it between brackets, which `as_language` drops."""

    def term(self, loops):
        drawn = f"{self.pick('rand', 'rand', 'noise')}(<{', '.join(loops)}>)"
        return f"{drawn} * {self.pick('self[i, j]', 'self[i, j] * self[0, j]', '1')}"

    def loop(self, loops):
        name, over = self.fresh("t"), self.pick(*_LOOPS)
        return f"for {name} in {over}", [*loops, _LOOPS[over].format(name)]

    def statement(self, loops, depth):
        kind = self.pick("term", "sum", "if", *["for", "while"] * (depth < 2))
        if kind == "term":
            return [f"total += {self.term(loops)}"]
        if kind == "if":
            return [
                f"if rand(<{', '.join(loops)}>) < 0.5:",
                *self.block(loops, depth + 2),
            ]
        header, inner = self.loop(loops)
        if kind == "sum":
            return [f"total += sum({self.term(inner)} {header})"]
        if kind == "for":
            return [f"{header}:", *self.block(inner, depth + 1)]
        count = self.fresh("w")
        body = self.block([*loops, count], depth + 1)
        return [f"{count} = 0", f"while {count} < 2:", *body, f"  {count} += 1"]

    def block(self, loops, depth):
        count = self.pick(1, 2) if depth < 2 else 1
        return [
            f"  {line}" for _ in range(count) for line in self.statement(loops, depth)
        ]


def random_body(seed):
    writer = _Writer(random.Random(seed))
    target = writer.pick("result[i, j] =", "result[i, j] =", "result[i // 2, j] +=")
    lines = ["for i, j in grid(N, M):", "  total = 0.0", *writer.block(["i", "j"], 0)]
    return "\n".join([*lines, f"  {target} total"])


def as_language(body):
    return OP.format(textwrap.indent(re.sub(r"\(<.*?>\)", "()", body), "    "))


def as_python(body, rows, k, key):
    """The result in row-major order."""
    plain = re.sub(r"\(<.*?>\)", "()", body)
    calls = [node for node in ast.walk(ast.parse(plain)) if isinstance(node, ast.Call)]
    calls.sort(key=lambda call: (call.lineno, call.col_offset))
    draws = (at for at, c in enumerate(calls, 1) if c.func.id in ("rand", "noise"))
    code = re.sub(r"\(<(.*?)>\)", lambda found: f"([{next(draws)}], {found[1]})", body)

    def rand(path, *indices):
        return philox.uniform(key, path, *indices, dtype=torch.float64).item()

    given = torch.tensor(rows, dtype=torch.float64)
    names = {
        "rand": rand,
        "noise": lambda path, *at: rand([*path, 1], *at) - rand([*path, 2], *at),
        "grid": lambda n, m: ((i, j) for i in range(n) for j in range(m)),
        **{"self": given, "result": torch.zeros_like(given), "k": k},
        **dict(zip("NM", given.shape, strict=True)),
    }
    exec(code, names)
    return names["result"].flatten().tolist()
