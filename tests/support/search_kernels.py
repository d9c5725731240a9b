"""Random kernels that search, by a reduction or by hand, and use what they find."""

import random

from support.kernels import kernel_op
from support.random_writer import RandomWriter

SCHEMA = "f(Tensor x, Tensor w, Tensor ids, int k) -> Tensor"
DECLARATIONS = ["x: T[B, N]", "w: T[N]", "ids: i64[N]", "result: T[B, N]"]


def search_op(*lines):
    return kernel_op("\n".join([*DECLARATIONS, *lines]), SCHEMA, "{T: f64}")


def random_search(seed):
    return search_op(*_Writer(random.Random(seed)).body())


def _indented(lines):
    return [f"  {line}" for line in lines]


class _Writer(RandomWriter):
    def body(self):
        is_per_row = self.chance(0.5)
        self._others = "0" if is_per_row else "j"
        search = self.pick(self._reduction, self._by_hand, self._by_hand, self._ranking)
        lines = search()
        value = self.pick("best", "best * best", "sin(best) * w[j]", "best + x[b, j]")
        store = f"result[b, j] = {value}"
        if is_per_row:
            inside = [*lines, "for j in grid(N):", f"  {store}"]
            return ["for b in grid(B):", *_indented(inside)]
        return ["for b, j in grid(B, N):", *_indented([*lines, store])]

    def _loops(self):
        """Their names and ranges, the subscript that they make, and its guard."""
        j = self._others
        return self.pick(
            ([("n", "N")], "n", "True"),
            ([("n", "1, N")], "n", "True"),
            ([("n", "N")], "ids[n]", "True"),
            ([("n", "k")], f"{j} + n - 1", f"0 <= {j} + n - 1 < N"),
            ([("n", f"max({j} - 1, 0), min({j} + k, N)")], "n", "True"),
            ([("n", "ids[0], N")], "n", "True"),
            ([("n", "N"), ("m", "k")], "n + m", "n + m < N"),
            ([("n", "k"), ("m", "k")], f"{j} + n - m", f"0 <= {j} + n - m < N"),
            ([("n", "2"), ("m", "N")], "m", "n != m"),
        )

    def _term(self, at):
        return self.pick(
            f"x[b, {at}]",
            f"x[b, {at}] * w[{at}]",
            f"(x[b, {at}] - w[{self._others}]) ** 2",
            f"sum(x[b, {at}] * w[c] for c in range(N))",
            f"min(x[b, c] * w[{at}] for c in range(N))",
        )

    def _reduction(self):
        loops, at, guard = self._loops()
        clauses = " ".join(f"for {name} in range({over})" for name, over in loops)
        guard += self.pick("", "", f" and x[b, {at}] < 0.7", f" and ids[{at}] != 1")
        terms = f"({self._term(at)} {clauses} if {guard})"
        return [f"best = {self.pick('max', 'min')}({terms}, default=w[0])"]

    def _nest(self, update):
        loops, at, guard = self._loops()
        lines = [f"if {guard}:", *_indented([f"value = {self._term(at)}", *update])]
        for name, over in reversed(loops):
            lines = [f"for {name} in range({over}):", *_indented(lines)]
        return lines

    def _by_hand(self):
        first = self.pick("-9.0", "w[0]", "x[b, 0] * 0.5")
        update = self.pick(
            ["if value > best:", "  best, at = value, n"],
            ["best = value if value > best else best"],
            ["if at < 0 or abs(value) > abs(best):", "  best, at = 2 * value, n"],
            [
                "if value > best + 0.5:",
                "  best = value",
                "elif value > best:",
                "  best = w[0] * value",
            ],
            [
                "if value > best:",
                "  best = value",
                "elif value < -0.8:",
                "  best = 0.25",
            ],
            [
                "if value > best:",
                "  best, other = value, best",
                "elif value > other:",
                "  other = value",
            ],
            ["other += value", "if value > best:", "  best = value"],
            # These two do more with the value than select it.
            ["if value > best:", "  best = value", "other += best"],
            ["if value > best:", "  best = value - 0.5 * best"],
        )
        start = f"best, other, at = {first}, -9.0, -1"
        return [start, *self._nest(update), "best += 0.5 * other"]

    def _ranking(self):
        insertion = [
            "if value > top[2]:",
            "  at = 2",
            "  while at > 0 and top[at - 1] < value:",
            "    top[at] = top[at - 1]",
            "    at -= 1",
            "  top[at] = value",
        ]
        return [
            "top: T[3] = -9",
            *self._nest(insertion),
            "best = top[0] * top[1] - top[2]",
        ]
