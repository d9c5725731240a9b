"""Random stencils, searches, contractions and unpackings, over integers or floats."""

import random

from opforge.ir.kernel_interpreter import Array
from support.kernels import DECLARATIONS, kernel_op


def random_kernel(seed):
    draw = random.Random(seed)
    kind = KINDS[seed % len(KINDS)]
    result, *lines = kind(lambda *options: draw.choice(options))
    body = "\n".join([f"result: {result}", *lines])
    return kernel_op(DECLARATIONS + body, types="{T: i32}")


def _stencil(pick):
    row, column = pick("i", "i + u - 1", "i * k - u"), pick(
        "j + v - n", "j * k + v - 1"
    )
    tests = [f"0 <= {row} < N", f"0 <= {column} < M", *pick([], ["u != v"], ["k > 0"])]
    guard = " and ".join(tests[: pick(1, 3, 3, 3, 3)])
    term = pick("y[v] * {}", "{} * (self[u] + y[v])").format(f"m[{row}, {column}]")
    taps = "for u in range(min(N, 3))", "for v in range(min(M, 3))"
    total = pick(
        [f"total = sum({term} {' '.join(taps)} if {guard})"],
        [f"total = max(({term} {' '.join(taps)} if {guard}), default=7)"],
        [
            *(
                "total, count = 0, 0",
                f"{taps[0]}:",
                f"  {taps[1]}:",
                f"    if {guard}:",
            ),
            *(f"      total += {term}", "      count += 1", "total *= count"),
        ],
    )
    test = pick("True", "True", "i != 1", "i < j", "j % 2 == 0")
    lines = *total, f"result[i, j] {pick('=', '+=')} total"
    head = "i64[N, M] = 3", "for i, j in grid(N, M):", f"  if {test}:"
    return *head, *(f"    {line}" for line in lines)


def _written_out(pick):
    taps = [f"at(i + {pick(-1, 0, 1)}, j + {v})" for v in (-1, 0, 1, pick("n", "2"))]
    return (
        "i64[N, M]",
        "def at(a, b):",
        f"  return m[a, b] * self[a] if 0 <= a < N and 0 <= b < M else {pick(0, 'k')}",
        "for i, j in grid(N, M):",
        f"  result[i, j] = {pick(' + ', ' - ').join(taps)}",
    )


def _contraction(pick):
    dtype = pick("i64", "f32")
    term = pick(
        "m[i, d] * m[j, d]", "abs(m[i, d] - m[j, d])", "m[i, d] * m[j, d] + y[d]"
    )
    inner = f"sum({dtype}({term}) for d in range(M){pick('', '', ' if d != i')})"
    if pick(True, True, False):
        return f"{dtype}[N, N]", "for i, j in grid(N, N):", f"  result[i, j] = {inner}"
    outer = f"sum({inner} * self[j] for j in range(N))"
    return f"{dtype}[N]", "for i in grid(N):", f"  result[i] = {outer}"


def _search(pick):
    difference = pick("self[i] - y[j]", "m[i, 0] * y[j]", "m[i, k] + y[j]")
    # Division gives infinities and NaNs, and the integers give ties.
    term = pick("{}", "f32({})", "f32({}) / y[j]", "inf + ({})").format(difference)
    test = pick("", "", " if j != i", " if y[j] > 0")
    search = f"{pick('argmin', 'argmax')}(({term} for j in range(M){test}), default=-1)"
    return "i64[N]", "for i in grid(N):", f"  result[i] = {search}"


def _unpacking(pick):
    word = pick("m[i, d // 4]", "u32(m[i, d // 4] * 715827883)", "i8(m[i, d // 4] - 3)")
    field = pick(
        "(({} >> 8 * (d % 4)) & 255) - 128", "({} >> (d & 3)) % 4", "{} >> 11 * (d % 4)"
    ).format(word)
    term = f"({field}) * y[{pick('d // 32', 'd // k', '(d + n) // 4 // 8')}]"
    length = pick("4 * M", "4 * M", "4 * M + n")
    if pick(True, False):
        store = f"  result[i, d] = {term}"
        return "i64[N, 4 * M + 3] = 0", f"for i, d in grid(N, {length}):", store
    total = f"sum({term} * m[j, d // 4] for d in range({length}))"
    return "i64[N, N]", "for j, i in grid(N, N):", f"  result[j, i] = {total}"


KINDS = _stencil, _contraction, _unpacking, _stencil, _search, _written_out


def random_arguments(draw):
    rows, columns = draw.choice([0, 1, 3, 4, 5, 5, 6]), draw.choice([0, 1, 3, 3, 4, 5])

    def tensor(*shape):
        return Array.of(shape, draw.choices(range(-2, 5), k=Array(shape).size))

    n, k = draw.choice([0, 0, 0, 1, 2, -1]), draw.choice([1, 1, 1, 2, 4, 5, 0, -3])
    return [tensor(rows), tensor(columns), tensor(rows, columns), n, k]
