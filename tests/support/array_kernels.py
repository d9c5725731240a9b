"""Random kernels that keep their state in local arrays."""

import random

from support.kernels import kernel_op
from support.random_writer import RandomWriter

SCHEMA = "f(Tensor x, Tensor lengths) -> Tensor"


def random_kernel(seed):
    return kernel_op(_Writer(random.Random(seed)).body(), SCHEMA, "{T: f64}")


class _Writer(RandomWriter):
    """`arrays` maps each name to its size, and `indices` lists the integers at hand."""

    def body(self):
        loop = self.pick("grid(N)", "grid(N)", "grid(range(1, N))", "range(N)")
        lines = self.scope({}, ["n"], 0)
        head = ["x: T[N, M]", "lengths: i64[N]", "result: T[N, M] = 0"]
        return "\n".join([*head, f"for n in {loop}:", *_indented(lines)])

    def scope(self, arrays, indices, depth):
        name, size = self.fresh("a"), self.pick("2", "3", "M", "M + 1")
        start = self.pick("", " = 0.5", f" = {self.input(indices)}")
        lines, arrays = [f"{name}: T[{size}]{start}"], arrays | {name: size}
        for _ in range(self.pick(1, 2, 2 - depth)):
            lines += self.statement(arrays, indices, depth)
        term = f"sum({name}[e] * (e + 1) for e in range({size}))"
        return [*lines, f"result[n, {self.subscript('M', indices)}] += {term}"]

    def subscript(self, size, indices):
        a, b = self.pick(*indices), self.pick(*indices, "1", "lengths[n]")
        return self.pick("0", f"{a} % ({size})", f"({a} + {b}) % ({size})")

    def input(self, indices):
        return f"x[n, {self.subscript('M', indices)}]"

    def element(self, arrays, indices):
        name = self.pick(*arrays)
        return f"{name}[{self.subscript(arrays[name], indices)}]"

    def value(self, arrays, indices):
        old, given = self.element(arrays, indices), self.input(indices)
        return self.pick(given, f"sin({old} + {given})", f"{old} * {given}")

    def statement(self, arrays, indices, depth):
        name, index = self.pick(*arrays), self.fresh("i")
        size, inner = arrays[name], [*indices, index]
        kind = self.pick(*range(8 if depth < 2 else 2))
        if kind < 2:
            update = self.pick("=", "=", "+=", "*=")
            element = self.element(arrays, indices)
            return [f"{element} {update} {self.value(arrays, indices)}"]
        if kind == 2:
            new = f"cos({name}[{index}]) * {self.input(inner)}"
            return [f"for {index} in grid({size}):", f"  {name}[{index}] = {new}"]
        if kind == 3:
            first = self.pick(f"{size} - 1", f"lengths[n] % ({size})")
            return [
                f"{index} = {first}",
                f"while {index} > 0 and {self.input(inner)} > -0.7:",
                f"  {name}[{index}] = sin({name}[{index} - 1])",
                f"  {index} -= 1",
            ]
        write = self.scope if self.chance(0.3) else self.statement
        if kind == 4:
            then, otherwise = (write(arrays, indices, depth + 1) for _ in range(2))
            test = f"if {self.input(indices)} > 0:"
            return [test, *_indented(then), "else:", *_indented(otherwise)]
        over = self.pick("2", "M", "M - 1, -1, -1", "lengths[n]")
        step = f"x[n, {index}]" if over == "lengths[n]" else self.input(inner)
        body = [*write(arrays, inner, depth + 1), f"{name}[0] += {step}"]
        if over != "lengths[n]" and self.chance(0.3):
            body += [f"if {self.input(inner)} > 0.4:", "  break"]
        return [f"for {index} in range({over}):", *_indented(body)]


def _indented(lines):
    return [f"  {line}" for line in lines]
