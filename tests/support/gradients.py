"""Compares derived kernels with finite differences of what they differentiate."""

import itertools
from types import SimpleNamespace

import pytest

from opforge import ir
from opforge.compiled import ShapedOp
from opforge.ir import kernel_interpreter
from opforge.ir.builtins import Target
from opforge.ir.interpreter import CheckFailed
from opforge.ir.kernel_interpreter import Array
from opforge.ir.programs import Presence
from opforge.spec.dtypes import DType
from support.kernels import assert_agrees
from support.passes import verified
from support.plan_machine import PlanMachine
from support.projects import write_project

STEP = 1e-6


class Kink(Exception):
    """The slopes on the two sides of a point differ, so there is nothing to compare."""


def derived_ops(folder, ops, derivatives=None):
    """The checked ops of a project with one kernel, by their roles."""
    checked = verified(write_project(folder, ops, derivatives))
    primal, *others = (op for op in checked if isinstance(op, ShapedOp))
    found = {op.kernel.op.schema.name.rpartition("_")[2]: op for op in others}
    return SimpleNamespace(primal=primal, **{"hessian": None, **found})


def run(checked, arguments, draw=None):
    """The results in order. With `draw`, the plan must give them too."""
    op, forward = checked.kernel.op, checked.kernel.forward
    if forward and len(arguments) < len(op.schema.arguments):
        arguments = [*arguments, *residuals(forward, arguments)]
    for variant in checked.kernel.variants:
        if _takes(variant, arguments):
            try:
                results = kernel_interpreter.run(variant.program, arguments)
            except CheckFailed as failure:
                if not str(failure):  # A static size has another value.
                    continue
                raise
            if draw:
                assert_agrees(
                    variant.program, checked.plans[variant.program], arguments, draw
                )
            return [results[result.name] for result in op.schema.results]
    raise AssertionError(f"no variant of {op.name} takes {arguments}")


def residuals(forward, arguments, machine=None):
    """What a kernel saves, with junk in the elements that it leaves unwritten.

    `machine` makes what runs a program, if that is not to be the interpreter.
    """
    for variant in (v for v in forward.variants if _takes(v, arguments)):
        program = variant.program
        own = machine(program) if machine else Interpreted(program, arguments)
        own.is_saving = True
        try:
            results = own.run()
        except CheckFailed as failure:
            if not str(failure):
                continue
            raise
        saved = sorted((b.slot, b.name) for b in program.buffers if b.is_residual)
        given = (forward.op.schema.results[at].name for at in forward.residuals.results)
        arrays = map(results.get, [*given, *(name for _, name in saved)])
        return [
            Array.of(a.shape, (77 if x is None else x for x in a.flat()))
            for a in arrays
        ]
    raise AssertionError(f"no variant of {forward.op.name} takes {arguments}")


class Interpreted(kernel_interpreter.ShapedMachine):
    def __init__(self, program, arguments):
        super().__init__(arguments)
        self._program = program

    def run(self):
        self.block(self._program.body)
        return self.results()


def assert_saves(primal, arguments, draw):
    """Each back end's plan stores the residuals that the interpreter does.

    It also gives the same results in a call that does not save.
    """
    run(primal, arguments, draw)
    forward, plans = primal.planned
    expected = values(residuals(forward, arguments))
    for target in Target.SIMD, Target.CUDA:
        found = residuals(
            forward,
            arguments,
            lambda p, on=target: PlanMachine(plans[p], arguments, draw, on),
        )
        assert values(found) == pytest.approx(expected, nan_ok=True), target


def _takes(variant, arguments):
    return all(_holds(arguments[at], choice) for at, choice in variant.choices) and all(
        isinstance(value, float) == (variant.dtype(buffer) is DType.f64)
        for buffer in variant.program.buffers
        if buffer.role is ir.Role.ARGUMENT and not (buffer.base or buffer.is_residual)
        for value in arguments[buffer.slot].flat()[:1]
    )


def _holds(given, choice):
    if isinstance(choice, Presence):
        return (given is not None) == (choice is Presence.PRESENT)
    return given == choice


def random_like(array, draw):
    return array and Array.of(array.shape, (draw.uniform(-1, 1) for _ in array.flat()))


def values(arrays):
    return [value for array in arrays for value in array.flat()]


def dot(first, second):
    pairs = (
        pair
        for a, b in zip(first, second, strict=True)
        if a and b
        for pair in zip(a.flat(), b.flat(), strict=True)
    )
    return sum(a * b for a, b in pairs)


def slope(function, arguments, directions):
    """Of each result along `directions`, which are by position."""

    def at(step):
        moved = list(arguments)
        for position, direction in directions.items():
            if direction:
                pairs = zip(arguments[position].flat(), direction.flat(), strict=True)
                moved[position] = Array.of(
                    direction.shape, (x + step * v for x, v in pairs)
                )
        return function(moved)

    def between(low, high, width):
        return [
            Array.of(
                a.shape,
                ((y - x) / width for x, y in zip(a.flat(), b.flat(), strict=True)),
            )
            for a, b in zip(low, high, strict=True)
        ]

    before, here, after = at(-STEP), at(0), at(STEP)
    left, right = between(before, here, STEP), between(here, after, STEP)
    if values(left) != pytest.approx(values(right), rel=1e-2, abs=1e-2):
        raise Kink
    return between(before, after, 2 * STEP)


def assert_differentiates(ops, arguments, draw, plans=True):
    """Every kernel of `derived_ops`, at f64 arguments."""
    schema, floats = ops.primal.kernel.op.schema, ops.primal.kernel.floats
    inputs = [at for at, p in enumerate(schema.arguments) if p.name in floats]
    outputs = [at for at, r in enumerate(schema.results) if r.name in floats]
    flags = [True] * len(inputs) if len(inputs) > 1 else []
    planned = draw if plans else None

    def primal(given):
        results = run(ops.primal, given)
        return [results[at] for at in outputs]

    def close(expected):
        return pytest.approx(expected, rel=1e-4, abs=1e-5)

    if plans and ops.primal.saving:
        assert_saves(ops.primal, arguments, draw)
    seeds = [random_like(result, draw) for result in primal(arguments)]
    along, across = (
        {at: random_like(arguments[at], draw) for at in inputs} for _ in "uv"
    )
    u, v = [*along.values()], [*across.values()]
    gradients = run(ops.backward, [*arguments, *seeds, *flags], planned)
    for at, gradient in zip(inputs, gradients, strict=True):
        expected = dot(seeds, slope(primal, arguments, {at: along[at]}))
        assert dot([gradient], [along[at]]) == close(expected), schema.arguments[
            at
        ].name
    for wanted in itertools.product((True, False), repeat=len(flags)):
        if any(wanted) and not all(wanted):
            some = run(ops.backward, [*arguments, *seeds, *wanted], planned)
            for is_wanted, part, whole in zip(wanted, some, gradients, strict=True):
                assert not is_wanted or part.flat() == close(whole.flat())

    tangents = run(ops.tangent, [*arguments, *u], planned)
    assert values(tangents) == close(values(slope(primal, arguments, along)))
    if ops.primal.op.grad_order < 2:
        return

    bent = slope(lambda x: run(ops.backward, [*x, *seeds, *flags]), arguments, along)
    curved = slope(lambda x: run(ops.tangent, [*x, *u]), arguments, across)
    if ops.hessian:
        found = run(ops.hessian, [*arguments, *seeds, *u, *flags], planned)
        assert values(found) == close(values(bent))
        found = run(ops.curvature, [*arguments, *u, *v], planned)
        assert values(found) == close(values(curved))
    else:
        assert values(bent + curved) == close([0] * len(values(bent + curved)))
