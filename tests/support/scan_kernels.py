"""Random kernels with searches, scans and lists, and a comparison with plain Python."""

import random

import pytest

from opforge.ir.kernel_interpreter import Array
from support.as_python import as_python
from support.kernels import (
    DECLARATIONS,
    FAILED,
    assert_agrees,
    kernel_op,
    meaning,
    planned,
)
from support.random_writer import RandomWriter

ROWS = "result: T[N, 4] = 0\nfor i in grid(N):\n"


def in_rows(text):
    """A body for each row `i`, which has four results. A semicolon ends a line."""
    return ROWS + "".join(f"  {line}\n" for line in text.split(";"))


def op_of(body, dtype="f64"):
    return kernel_op(DECLARATIONS + body, types=f"{{T: {dtype}}}")


def arguments_from(draw, value, sizes=(0, 1, 3, 5, 6)):
    rows, columns = draw.choice([1, 2, 3]), draw.choice(sizes)
    shapes = ((rows,), rows), ((columns,), columns), ((rows, columns), rows * columns)
    arrays = (Array.of(shape, [value() for _ in range(n)]) for shape, n in shapes)
    return [*arrays, draw.randrange(3), draw.choice([1, 2])]


def compare_with_python(folder, body, values=(-2.0, -0.5, 0.0, 1.0, 1.0), calls=6):
    """Of the program and its plans. Returns how many calls gave values."""
    dtype = "f64" if isinstance(values[0], float) else "i64"
    program, plan, _ = planned(folder, op_of(body, dtype))
    draw, computed = random.Random(0), 0
    for _ in range(calls):
        arguments = arguments_from(draw, lambda: draw.choice(values))
        expected, found = as_python(body, arguments), meaning(program, arguments, 10**5)
        if expected == FAILED:
            assert found == FAILED, body
        else:
            assert found["result"].flat() == pytest.approx(expected, nan_ok=True), body
            computed += 1
        assert_agrees(program, plan, arguments, draw, 10**5)
    return computed


def random_body(seed):
    writer = _Writer(random.Random(seed))
    return in_rows((writer.search, writer.scan, writer.lists)[seed % 3]())


class _Writer(RandomWriter):
    def bounds(self):
        return self.pick(
            "M", "n, M", "0, M, k", "M - 1, -1, -1", "M - 1, n, -k", "1, M, 2"
        )

    def search(self):
        kind = self.pick("max", "min")
        names, clauses, term = "j", f"for j in range({self.bounds()})", "m[i, j] + y[j]"
        if self.chance(0.6):
            over = self.pick("range(j)", "range(j, M, 2)", "(3, -1, 2)", "range(2)")
            names, term = "j, c", f"{term} * (c % 2)"
            clauses += f"{self.pick('', ' if j != n')} for c in {over}"
        terms = f"{term} {clauses}{self.pick('', ' if y[j] >= 0', ' if j % 3')}"
        default = self.pick("-1" if names == "j" else "(-1, -2)", None)
        keyword = f", default={default}" if default else ""
        lines = [
            f"{names} = arg{kind}(({terms}){keyword})",
            f"peak = {kind}(({terms}), default=7)",
        ]
        self.draw.shuffle(lines)
        lines += (
            f"result[i, {at}] = {v}"
            for at, v in enumerate(["peak", *names.split(", ")])
        )
        return ";".join(lines)

    def update(self, h):
        a, b = self.pick("y[t]", "0.5", "self[i]"), self.pick(
            "m[i, t]", "m[i, t] * y[t]"
        )
        linear = (
            f"{h} += {b}",
            f"{h} *= {a}",
            f"{h} = {a} * {h} + {b}",
            f"{h} = {b} - {h} / 2",
        )
        extremes = f"{h} = max({h}, {b})", f"{h} = min({b}, {h})"
        update = self.pick(*linear, f"{h} += {a} * ({b} - {h})", *extremes)
        return self.pick("", "", "if t % 2: ", "if y[t] > -0.7: ") + update

    def scan(self):
        over = self.pick("scan({})", "reversed(scan({}))").format(self.bounds())
        steps = [self.update(h) for h in ("g", "h[1]", "result[i, 3]")]
        lines = ["g = self[i]", "h = [0.5] * 2", f"for t in {over}:"]
        lines += (f"  {step}" for step in [*steps, "h[0] += g"])
        return ";".join([*lines, "result[i, 0], result[i, 1], result[i, 2] = g, *h"])

    def lists(self):
        lines = [
            "a = [0.0] * 2 + [self[i]]",
            "b = 3 * [1.0]",
            f"for t in range({self.bounds()}):",
        ]
        for _ in range(3):
            p, q = self.draw.sample("ab", 2)
            at = self.pick("0", "-1", "t % 3")
            lines.append(
                "  "
                + self.pick(
                    f"{p}[{at}] += m[i, t] * {q}[1]",
                    f"if y[t] > -0.7: {p}[{at}] = {q}[2] - m[i, t]",
                    f"for c in range(2): {p}[c] = {p}[c + 1] * y[t]",
                    f"{p}[0], {q}[1] = {q}[1], {p}[0] + y[t]",
                    f"{p} = {q}[1:] + [m[i, t]]",
                    "a, b = b, a",
                )
            )
        lines += [
            "for c in range(3): result[i, c] = a[c]",
            "result[i, 3] = sum(b, y[0] if M else 2)",
        ]
        return ";".join(lines)
