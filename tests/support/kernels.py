"""Small kernels, written or random, and a comparison of plan and meaning."""

import copy
import random
import textwrap

import pytest

from opforge import ir
from opforge.emit.generics import FunctionTemplate, Instance
from opforge.emit.shape_printer import ShapePrinter
from opforge.emit.stage_printer import StagePrinter
from opforge.frontend.environment import environment
from opforge.frontend.kernel.variants import lower_kernel
from opforge.ir import kernel_interpreter
from opforge.ir.builtins import Target
from opforge.ir.interpreter import CheckFailed
from opforge.ir.kernel_interpreter import Array
from opforge.ir.programs import Presence
from opforge.lower.local_arrays import place_local_arrays
from opforge.opt.dce import eliminate_dead_code
from opforge.pipeline import plan_shaped
from opforge.spec.diagnostics import Report
from opforge.spec.loader import load
from support.passes import printed_after, verifying
from support.plan_machine import Bounded, PlanMachine, TooLong
from support.projects import write_project
from support.random_writer import RandomWriter

SCHEMA = "f(Tensor self, Tensor y, Tensor m, int n, int k) -> Tensor"
DECLARATIONS = "self: T[N]\ny: T[M]\nm: T[N, M]\n"
FAILED = "failed"


def kernel_op(body, func=SCHEMA, types="{T: i64}", extra=""):
    """An ops.yaml whose body starts on line 6."""
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    return (
        f"library: lib\nops:\n- func: {func}\n  types: {types}\n"
        f"  kernel: |\n{body}\n{textwrap.indent(extra, '  ')}\n"
    )


def planned(folder, ops, arguments=None):
    """The program and plan of a call's variant, or of the first, and the op."""
    report = Report()
    library = load(write_project(folder, ops), report)
    report.raise_if_any()
    [op] = library.ops
    with report.recovering(), verifying():
        kernel = lower_kernel(environment(library, report), op, report)
        program = variant_for(place_local_arrays(kernel), arguments).program
        found = plan_shaped(op, program)
    report.raise_if_any()
    return program, found, op


def around(folder, body, *which):
    """The printed IR before and after a pass. A semicolon in `body` ends a line."""
    ops = kernel_op(DECLARATIONS + body.replace(";", "\n"))
    return printed_after(write_project(folder, ops), *which)


def variant_for(kernel, arguments):
    def holds(given, choice):
        if isinstance(choice, Presence):
            return (given is not None) == (choice is Presence.PRESENT)
        return given == choice

    return next(
        variant
        for variant in kernel.variants
        if arguments is None
        or (
            all(holds(arguments[at], choice) for at, choice in variant.choices)
            and all(
                str(arguments[b.slot].dtype) == f"torch.{variant.dtype(b).torch_name}"
                for b in variant.program.buffers
                if b.role is ir.Role.ARGUMENT and not b.base
            )
        )
    )


def printed(plan, op):
    variables = {variable.name: f"k{variable.name}" for variable in op.types}
    stages = (
        StagePrinter(
            FunctionTemplate(Instance(plan.launches[target], {})), target, variables
        ).function()
        for target in (Target.SIMD, Target.CUDA)
    )
    return [ShapePrinter(op, plan).function(), *stages]


def meaning(program, arguments, steps=4000):
    """The results, FAILED, or None if the language does not say or it is too slow."""
    outcome = _outcome(program.body, arguments, steps)
    # A read that nothing uses may be dropped, and its check with it.
    if (
        outcome == FAILED
        and _outcome(eliminate_dead_code(program.body), arguments, steps) != FAILED
    ):
        return None
    return outcome


def _outcome(body, arguments, steps):
    machine = Bounded(copy.deepcopy(arguments), steps)
    try:
        machine.block(body)
    except (CheckFailed, kernel_interpreter.OutOfRange):
        return FAILED
    except (TooLong, kernel_interpreter.Unwritten):
        return None
    # Two negative extents can leave cells out. A plan must then make them zero.
    return {
        name: Array.of(array.shape, (0 if x is None else x for x in array.flat()))
        for name, array in machine.results().items()
    }


def assert_agrees(program, plan, arguments, draw, steps=4000):
    """Returns what both gave. A plan that goes out of range raises."""
    if (expected := meaning(program, arguments, steps)) is None:
        return None
    for target in (None, Target.SIMD, Target.CUDA):
        launches = plan.launches[target or Target.SIMD]
        in_place = launches.can_overwrite and draw.random() < 0.5
        try:
            actual = PlanMachine(plan, arguments, draw, target, in_place).run()
        except CheckFailed:
            actual = FAILED
        except TooLong:
            assert expected == FAILED, f"the plan is far slower for {arguments}"
            continue
        assert _are_close(actual, expected), (
            target,
            in_place,
            arguments,
            actual,
            expected,
        )
    return expected


def _are_close(actual, expected):
    """A plan may add floats up in another order."""
    if FAILED in (actual, expected):
        return actual == expected
    return actual == expected or all(
        actual[name].shape == array.shape
        and any(isinstance(value, float) for value in array.flat())
        and actual[name].flat() == pytest.approx(array.flat(), 1e-4, 1e-5, nan_ok=True)
        for name, array in expected.items()
        if actual[name] != array
    )


def as_arrays(arguments):
    return [
        Array.of(a.shape, a.flatten().tolist()) if hasattr(a, "shape") else a
        for a in arguments
    ]


def random_arguments(draw):
    rows, columns = (draw.choice([0, 1, 2, 3, 3, 4, 5]) for _ in range(2))
    if draw.random() < 0.4:
        columns = rows
    wild = draw.random() < 0.25

    def tensor(*shape):
        pool = range(-2, 7) if wild else range(max(1, min(rows, columns)))
        return Array.of(shape, draw.choices(pool, k=Array(shape).size))

    def integer():
        if draw.random() < 0.12:
            return draw.choice([2**63 - 1, -(2**63), 2**62, 2**32, 2**31, 1 - 2**63])
        return draw.choice([-2, -1, 0, 0, 1, 1, 1, 2, 2, 3])

    return [tensor(rows), tensor(columns), tensor(rows, columns), integer(), integer()]


def random_kernel(seed):
    return _Writer(random.Random(seed)).kernel()


class _Writer(RandomWriter):
    """`indices` maps each loop's name to the size that it runs up to."""

    def __init__(self, draw):
        super().__init__(draw)
        self.shapes = {"self": ["N"], "y": ["M"], "m": ["N", "M"]}
        self.readable, self.written = ["self", "y", "m"], []

    def kernel(self):
        lines, names = [], []
        if self.chance(0.15):
            demand = self.pick("n > 0", "k >= 0", "M <= N", "N == M", "N % 2 == 0")
            lines.append(f"check({demand}, 'no')")
        for name in self.pick(["result"], ["result"], ["t", "result"]):
            shape = self.pick(
                *[["N"], ["N"], ["M"], ["N", "M"], ["N", "M"], ["N + M"], ["2 * N"]],
                *[["N * M"], ["n"], [], ["N", "2"], ["N - 1"], ["N", "N"]],
                ["n * k"],
            )
            self.shapes[name], self.written = shape, [name]
            start = self.pick(" = 0", " = 0", " = 1", " = k", "")
            if shape == ["N"] and self.chance(0.4):
                start = " = self"
            lines.append(f"{name}: T[{', '.join(shape) or '()'}]{start}")
            if not start or self.chance(0.2):
                lines += self.fill(name, names)
            for _ in range(self.pick(1, 1, 2) if start else self.pick(0, 1)):
                lines += self.statement({}, names, 0, in_range=False)
            self.readable.append(name)
        is_like_self = self.shapes["result"] == ["N"]
        return kernel_op(
            DECLARATIONS + "\n".join(lines),
            extra="autogen: [inplace]" if is_like_self else "",
        )

    def fill(self, name, names):
        def loop(sizes, at, kind="grid", first=""):
            indices = {self.fresh("i"): size for size in sizes}
            inner, body = list(names), []
            if self.chance(0.4):
                inner.append(self.fresh("v"))
                body.append(f"{inner[-1]} = {self.reduction(indices, names, 1)}")
            cell = at.format(*indices) or "()"
            body.append(f"{name}[{cell}] = {self.value(indices, inner)}")
            if self.chance(0.15):
                test = f"if {self.condition(indices, names)}:"
                if len(indices) == 1 and self.chance(0.5):
                    test, cell = (
                        f"if {''.join(indices)} != {self.pick(0, 1)}:",
                        at.format(0),
                    )
                other = f"{name}[{cell}] = {self.value(indices, inner)}"
                body[-1:] = [test, *_indented(body[-1:]), "else:", f"  {other}"]
            for index, size in reversed(indices.items()):
                body = [f"for {index} in {kind}({first}{size}):", *_indented(body)]
            return body

        kind = self.pick("grid", "grid", "grid", "range")
        match self.shapes[name]:
            case ["N + M"] if self.chance(0.8):
                second = self.pick("N + {0}", "N + M - 1 - {0}", "M + {0}")
                return loop(["N"], "{0}", kind) + loop(["M"], second)
            case ["2 * N"] if self.chance(0.8):
                a, b = self.pick(("2 * {0}", "2 * {0} + 1"), ("{0}", "{0} + N"))
                return loop(["N"], a) + loop(["N"], b, kind)
            case ["N * M"] if self.chance(0.8):
                at = self.pick("{0} * M + {1}", "{0} + N * {1}", "{0} * N + {1}")
                return loop(["N", "M"], at, kind)
            case ["n * k"]:
                return loop(["n", "k"], "{0} * k + {1}", kind)
            case ["N", "N"] if self.chance(0.5):
                cut, value = (
                    self.pick("j < i", "j <= i", "j != i", "j < i + k"),
                    "i - j",
                )
                return [
                    "for i, j in grid(N, N):",
                    f"  if {cut}:",
                    f"    {name}[i, j] = {value}",
                    f"    {name}[j, i] = self[i]",
                ]
            case [size] if self.chance(0.15):
                width = self.pick("2", "n", "M")
                inner = self.pick(
                    f"range(g * {width}, min((g + 1) * {width}, {size}))",
                    f"range(g * {width}, g * {width} + {self.pick('2', 'n', 'M')})",
                )
                return [
                    f"for g in grid(({size}) // {width}):",
                    f"  for e in {inner}:",
                    f"    {name}[e] = g + e",
                ]
            case [size] if self.chance(0.2):
                test = self.pick("n > 0", "not k", "N == M", "y[0] > 0")
                a, b = (_indented(self.fill(name, names)) for _ in range(2))
                return [f"if {test}:", *a, self.pick("else:", "if n <= 0:"), *b]
            case [size] if self.chance(0.15):
                cut = self.pick("n", "1", "M", f"({size}) // 2")
                return loop([cut], "{0}") + loop([size], "{0}", "range", f"{cut}, ")
            case [size] if self.chance(0.3):
                at = self.pick(f"({{0}} + k) % ({size})", f"{size} - 1 - {{0}}")
                return loop([size], at, kind)
            case shape:
                return loop(shape, ", ".join(["{}"] * len(shape)), kind)

    def size(self, indices, names):
        if self.chance(0.7):
            return self.pick("N", "M", *self.shapes[self.written[0]])
        return self.pick("n", "2", "3", "N - 1", "N - k", "M // 2", *indices, *names)

    def range(self, indices, names):
        size = self.size(indices, names)
        if self.chance(0.65):
            return f"range({size})", size
        first = self.pick("1", "k", "-1", *indices, *names)
        step = self.pick("2", "k", "-2")
        return self.pick(
            (f"range({first}, {size})", size),
            (f"range({first}, {size}, {step})", size),
            (f"range({size} - 1, -1, -1)", size),
            (f"range({first}, {first} + 2)", None),
        )

    def subscript(self, size, indices, names, depth):
        fitting = [index for index, own in indices.items() if own == size]
        if fitting and self.chance(0.6):
            return self.pick(*fitting)
        a, b = (self.pick(*indices, *indices, *names[-1:], "k") for _ in range(2))
        at = self.pick(
            *(a, a, "0", f"{a} + {b}", f"{a} - {b}", f"{a} + 1", f"{a} // 2"),
            *(f"2 * {a}", f"{a} * n + {b}", f"{size} - 1 - {a}", f"{a} // n"),
            *(f"{a} * ({size}) // M", f"{a} * k", f"abs({a} - k)", f"{a} - k"),
            *(f"({a} if n > 0 else {b})", f"{a} % 2 + {a} // 2 * 2", f"{a} >> k"),
            *(f"{a} % n * n + {b} % n", f"(2 * {a} + 3) // 2", f"i32({a} * n)"),
        )
        if depth < 2 and self.chance(0.15):
            at = self.load(indices, names, depth + 1)
        return self.pick(at, at, f"({at}) % ({size})", f"min(max({at}, 0), {size} - 1)")

    def cell(self, name, indices, names, depth=0):
        at = (self.subscript(s, indices, names, depth) for s in self.shapes[name])
        return f"{name}[{', '.join(at) or '()'}]"

    def load(self, indices, names, depth):
        name = self.pick(*self.readable * 4, *self.written)
        return self.cell(name, indices, names, depth)

    def condition(self, indices, names, depth=1):
        a, b = (self.pick(*indices, *indices, *names, "n", "k") for _ in range(2))
        if depth < 3 and self.chance(0.2):
            parts = (self.condition(indices, names, depth + 1) for _ in range(2))
            return f"({self.pick(' and ', ' or ').join(parts)})"
        if self.chance(0.2):
            return f"{self.load(indices, names, 2)} > 0"
        return self.pick(
            *(f"{a} < {b}", f"{a} == {b}", f"{a} != 0", f"{a} % 2 == 0", "N > 0"),
            *(f"0 <= {a} - {b} < N", f"{a} < M", f"{a} + 1 < N", "n > 0"),
        )

    def reduction(self, indices, names, depth):
        inner, clauses = dict(indices), ""
        for _ in range(self.pick(1, 1, 1, 2)):
            over, size = self.range(inner, names)
            inner[index := self.fresh("r")] = size
            clauses += f" for {index} in {over}"
        if self.chance(0.3):
            clauses += f" if {self.condition(inner, names)}"
        terms = f"({self.value(inner, names, depth + 1)}{clauses})"
        return self.pick(
            *[f"sum{terms}"] * 3,
            f"prod{terms}",
            f"max{terms}",
            f"min({terms}, default=k)",
        )

    def value(self, indices, names, depth=0):
        roll = self.draw.random() if depth < 2 else self.draw.random() * 0.6
        if roll < 0.35:
            return self.load(indices, names, depth)
        if roll < 0.6:
            return self.pick(*indices, *names, *names, "n", "1")
        if roll < 0.7:
            return self.reduction(indices, names, depth)
        a, b = (self.value(indices, names, depth + 1) for _ in range(2))
        if roll < 0.8:
            return f"({a} if {self.condition(indices, names)} else {b})"
        return f"({a} {self.pick('+', '+', '*', '-', '//')} {b})"

    def block(self, indices, names, depth, in_range):
        names, lines = list(names), []
        for _ in range(self.pick(1, 1, 2)):
            lines += self.statement(indices, names, depth, in_range)
        return _indented(lines)

    def statement(self, indices, names, depth, in_range):
        roll = self.draw.random()
        if depth < 3 and roll < (0.7, 0.3, 0.15)[depth]:
            return self.loop(indices, names, depth)
        roll = self.draw.random()
        if roll < 0.2:
            line = f"{(name := self.fresh('v'))} = {self.value(indices, names)}"
            names.append(name)
            return [line, *self.statement(indices, names, depth, in_range)]
        test = f"if {self.condition(indices, names)}:"
        if roll < 0.35 and depth < 3:
            lines = [test, *self.block(indices, names, depth + 1, in_range)]
            if self.chance(0.4):
                lines += ["else:", *self.block(indices, names, depth + 1, in_range)]
            return lines
        if 0.35 <= roll < 0.42 and indices:
            jump = self.pick("break", "continue") if in_range else "continue"
            return [test, f"  {jump}", *self.statement(indices, names, depth, in_range)]
        if 0.42 <= roll < 0.45:
            return [f"check({self.condition(indices, names)}, 'no')"]
        cell = self.cell(self.written[0], indices, names)
        value = self.value(indices, names)
        adding = [f"{cell} += {value}"] * 4
        return [
            self.pick(*adding, f"{cell} = {value}", f"{cell} = max({cell}, {value})")
        ]

    def loop(self, indices, names, depth):
        if self.chance(0.6):
            own = {
                self.fresh("i"): self.size(indices, names)
                for _ in range(self.pick(1, 2))
            }
            header = f"for {', '.join(own)} in grid({', '.join(own.values())}):"
            return [header, *self.block(indices | own, names, depth + 1, False)]
        (over, size), index = self.range(indices, names), self.fresh("s")
        inner = indices | {index: size}
        if self.chance(0.5):
            return [
                f"for {index} in {over}:",
                *self.block(inner, names, depth + 1, True),
            ]
        names.append(carried := self.fresh("c"))
        step = f"  {carried} += {self.value(inner, names, 1)}"
        body = self.block(inner, names, depth + 1, True)
        if self.chance(0.25):
            header = [
                f"{index} = 0",
                f"while {index} < {size or 2}:",
                f"  {index} += 1",
            ]
            return [f"{carried} = 0", *header, step, *body]
        return [f"{carried} = 0", f"for {index} in {over}:", step, *body]


def _indented(lines):
    return [f"  {line}" for line in lines]
