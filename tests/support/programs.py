"""Random integer bodies, with nested branches, loops, jumps and failing divisions."""

import random
import textwrap

# The seeds of those that are part of the scalar_code library.
COMPILED_PROGRAMS = range(12, 22)

_NAMES = ["x", "y", "a", "b", "u"]


def random_program(seed):
    """A body over the tensors x and y and the integer n."""
    draw = random.Random(seed)

    def value(names, depth=2):
        if depth == 0 or draw.random() < 0.25:
            return draw.choice([*names, "n", str(draw.randint(-3, 9))])
        a, b = value(names, depth - 1), value(names, depth - 1)
        name = draw.choice([*names, "n"])
        return draw.choice(
            [
                *[f"({a} {operator} {b})" for operator in "+-*^"],
                f"min({a}, {b})",
                f"({a} if {test(names, depth - 1)} else {b})",
                f"({a} // {name} if {name} else {b})",
                f"({a} % ({name} + 7))",
            ]
        )

    def test(names, depth=1):
        a, operator = value(names, depth), draw.choice(["<", ">=", "!="])
        simple = f"{a} {operator} {value(names, depth)}"
        if depth and draw.random() < 0.3:
            return f"{simple} {draw.choice(['and', 'or'])} not ({test(names, 0)})"
        return draw.choice([simple, simple, f"n > {draw.randint(-3, 3)}"])

    def block(names, depth, in_loop):
        lines = []
        for _ in range(draw.randint(1, 3)):
            kinds = ["assign", "assign", "swap"] + [
                "if",
                "if",
                "range",
                "tuple",
                "while",
            ] * (depth > 0)
            lines += statement(draw.choice(kinds), names, depth, in_loop)
        return lines

    def inner(names, depth, in_loop, may_jump=False):
        lines = block(names, depth - 1, in_loop)
        if may_jump and draw.random() < 0.5:
            lines.append(
                draw.choice(
                    [f"return {value(names)}"] + ["break", "continue"] * in_loop
                )
            )
        return textwrap.indent("\n".join(lines), "    ").split("\n")

    def statement(kind, names, depth, in_loop):
        first, second = draw.sample(_NAMES, 2)
        index = f"i{depth}"
        if kind == "assign":
            source = value([] if first == "u" else names)
            return [f"{first} = {source} % 101"]
        if kind == "swap":
            return [f"{first}, {second} = {second}, {first}"]
        if kind == "if":
            otherwise = ["else:", *inner(names, depth, in_loop, True)] * draw.randint(
                0, 1
            )
            return [
                f"if {test(names)}:",
                *inner(names, depth, in_loop, True),
                *otherwise,
            ]
        if kind == "while":
            head = [
                f"{index} = 0",
                f"while {index} < 4 and ({test(names)}):",
                f"    {index} += 1",
            ]
        else:
            over = "(2, -1, 5)" if kind == "tuple" else f"range({value(names, 1)} % 4)"
            head = [f"for {index} in {over}:"]
        return head + inner([*names, index], depth, True)

    lines = [
        "a, b, u = 0, 1, n",
        *block(_NAMES, 3, False),
        "return x + 3 * y + 5 * a + 7 * b + u",
    ]
    return "\n".join(lines)


def run_as_python(body, x, y, n):
    """The result, or None if the body divides by zero."""
    scope = {}
    exec(f"def f(x, y, n):\n{textwrap.indent(body, '    ')}", scope)
    try:
        return scope["f"](x, y, n)
    except ZeroDivisionError:
        return None
