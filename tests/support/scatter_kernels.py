"""Random kernels that accumulate floats into cells that the data picks."""

import random

from support.kernels import DECLARATIONS, kernel_op


def random_scatter(seed):
    """The arguments hold small integers, so the sums are exact in any order."""
    draw = random.Random(seed)

    def pick(*options):
        return draw.choice(options)

    def load(names):
        rows = [n for n in names if n in "irk"] or ["0"]
        columns = [n for n in names if n in "jz"] or ["0"]
        a, b = pick(*rows), pick(*columns)
        return pick(f"self[{a}]", f"y[{b}]", f"m[{a}, {b}]", f"m[{a}, {b}]")

    def value(names):
        slow = f"sum(m[q, 0] * {pick(*names)} for q in range(N))"
        return pick(load(names), load(names), pick(*names), "1", slow)

    def subscript(size, own, names):
        data = load(names)
        mixed = f"({data} + {pick(*names)}) % max({size}, 1)"
        return pick(data, data, mixed, *[own] * 3 * (own in names), "0")

    def accumulation(names):
        cell = f"result[{subscript('N', 'i', names)}, {subscript('M', 'j', names)}]"
        term = value(names)
        return [f"{cell} = max({cell}, {term})" if is_max else f"{cell} += {term}"]

    def nested(header, names, depth):
        return [header, *(f"  {line}" for line in block(names, depth + 1))]

    def block(names, depth):
        roll = draw.random() if depth < 3 else 1
        if roll < 0.15:
            test = pick(f"{load(names)} > 0", f"{pick(*names)} != 1", "n > 0")
            return nested(f"if {test}:", names, depth)
        if roll < 0.3 and "r" not in names:
            bounds = pick(f"{load(names)}, {load(names)}", load(names), "N")
            return nested(f"for r in range({bounds}):", [*names, "r"], depth)
        if roll < 0.4 and "j" not in names:
            return nested("for j in grid(M):", [*names, "j"], depth)
        if roll < 0.47:
            return [f"check({load(names)} != 5, 'no')", *block(names, depth + 1)]
        if roll < 0.55:
            name = f"v{depth}"
            return [f"{name} = {value(names)}", *block([*names, name], depth + 1)]
        return accumulation(names) + (block(names, depth + 1) if roll < 0.7 else [])

    is_max, names = draw.random() < 0.1, pick("i", "ij", "ij", "ji")
    extents = ", ".join("N" if name == "i" else "M" for name in names)
    lines = nested(f"for {', '.join(names)} in grid({extents}):", list(names), 0)
    start = f"result: {pick('f32', 'f64')}[N, M] = {pick('0', 'm')}"
    extra = "accumulate: atomic" * (draw.random() < 0.1)
    return kernel_op(DECLARATIONS + "\n".join([start, *lines]), extra=extra)
