"""Random kernels that read or accumulate through the taps of a resampling."""

import random
from itertools import product

from support.kernels import DECLARATIONS, kernel_op


def random_taps(seed):
    """Each of two axes has a position, from its index or from data, and some taps."""
    draw = random.Random(seed)

    def pick(*options):
        return draw.choice(options)

    is_sampled, reads = draw.random() < 0.35, draw.random() < 0.25
    lines, guards = [], pick([], [], ["0 <= {y} < N", "0 <= {x} < M"], ["{x} != 1"])

    def taps(name, index, size):
        """Each tap's loop if it has one, its subscript, and its weight."""
        scale = pick("0.5", "1.5", f"({size} / 3)", "(0.75 if k > 0 else 1.25)")
        data = pick("m[i, j]", "self[i]", "y[j]", "m[i, j] - i")
        position = f"({data if is_sampled else index} + {pick('0', '0.5')}) * {scale}"
        lines.append(f"p{name} = {position}{pick('', '', ' - 0.5')}")
        lines.append(f"{name}0 = i64(floor(p{name}))")
        lines.append(f"f{name} = p{name} - {name}0")
        low, rest = f"{name}0", f"f{name}"
        edge = pick(
            *["{0}"] * (1 + 3 * (len(guards) == 2)),
            *[f"max(min({{0}}, {size} - 1), 0)"] * 3,
            f"min(abs({{0}} - 1), {size} - 1)",
            f"({{0}}) % max({size}, 1)",
        )
        window = f"range(max({low}, 0), min({low} + {pick('2', '3', 'n')}, {size}))"
        if draw.random() < 0.25:
            lines.append(f"mass_{name} = 1 + sum(t * {rest} ** 2 for t in {window})")
            weight = f"(t{name} - p{name}) / mass_{name}"
            return [(f"for t{name} in {window}", f"t{name}", weight)]
        if draw.random() < 0.2:
            tap = edge.format(f"{low} + t{name}")
            return [(f"for t{name} in range(3)", tap, f"(t{name} - {rest})")]
        weights = f"(1 - {rest})", rest, pick("2", f"{rest} * {rest}", "y[j]")
        count = pick(1, 2, 2, 2, 3)
        return [("", edge.format(f"{low} + {t}"), weights[t]) for t in range(count)]

    pairs = list(product(taps("y", "i", "N"), taps("x", "j", "M")))
    if len(pairs) > 2 and draw.random() < 0.2:
        pairs.pop(draw.randrange(len(pairs)))
    draw.shuffle(pairs)
    source = pick("m[i, j]", "m[i, j] * (c + 1)", "v")
    lines.append("v = m[i, j] + c")
    lines += ["result[c, i, j] = 0"] * reads
    for (outer, y, a), (inner, x, b) in pairs:
        test = " and ".join(guards).format(y=f"({y})", x=f"({x})")
        heads = [f"{h}:" for h in (outer, inner, test and f"if {test}") if h]
        added = f"result[c, {y}, {x}] += {source} * {a} * {b}"
        last = f"result[c, i, j] += m[{y}, {x}] * {a} * {b}" if reads else added
        lines += ("  " * depth + line for depth, line in enumerate([*heads, last]))
    head = ["result: f32[2, N, M] = 0", "for c, i, j in grid(2, N, M):"]
    return kernel_op(DECLARATIONS + "\n".join([*head, *(f"  {s}" for s in lines)]))


def random_sums(seed):
    """Several stages sum through a few keys, some of which change in between."""
    draw = random.Random(seed)
    elements = ["self[i], j", "keys[i], j", "i, m[i, j]", "m[i, j], j"]
    elements = draw.sample(elements, 2)
    lines = ["keys: i64[N] = self", "result: f64[N, M] = 0"]
    for _ in range(draw.choice([2, 3, 3])):
        element = draw.choice([elements[0], *elements])
        term = draw.choice(["m[i, j]", "y[j] + i", "1"])
        test = draw.choice(["", "", "", "if self[i] != 1:"])
        around = draw.choice(["", "", "", "if n > 1:", "for t in range(min(k, 2)):"])
        heads = [
            around,
            "for i, j in grid(N, M):",
            test,
            f"result[{element}] += {term}",
        ]
        lines += ("  " * depth + line for depth, line in enumerate(filter(None, heads)))
        if draw.random() < 0.2:
            lines += ["for i in grid(N):", "  keys[i] = N - 1 - keys[i]"]
    extra = "accumulate: atomic" * (draw.random() < 0.15)
    return kernel_op(DECLARATIONS + "\n".join(lines), extra=extra)
