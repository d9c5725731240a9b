"""Lowers code once for each case that it is specialised on."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from itertools import product
from typing import TypeAlias

from opforge import ir
from opforge.frontend import sized_lists
from opforge.frontend.environment import Environment
from opforge.frontend.scalar import op_calls, sequences
from opforge.frontend.scalar.arithmetic import Arithmetic
from opforge.frontend.scalar.body_builder import BodyBuilder
from opforge.frontend.scalar.expressions import Context
from opforge.frontend.scalar.frames import run_op
from opforge.frontend.scalar.overflows import insert_overflow_checks
from opforge.frontend.values import ListArgument, Scope, TextArgument, Value, Weak
from opforge.ir import builder as build
from opforge.ir.programs import Case, Choice, Kernel, Presence, Variant
from opforge.spec import limits
from opforge.spec.declarations import Op
from opforge.spec.diagnostics import Diagnostic, Report
from opforge.spec.dtypes import DType
from opforge.spec.schema import Kind, Parameter

MAX_VARIANTS = 1024

_ITEM_TYPES = {Kind.FLOAT: DType.f64, Kind.BOOL: DType.bool}


Lowering: TypeAlias = Callable[[Context, dict[str, Value]], tuple[ir.Expr, ...]]


def lower_op(environment: Environment, op: Op, report: Report) -> Kernel:
    """The kernel of an op's body."""

    def lower(context: Context, arguments: dict[str, Value]) -> tuple[ir.Expr, ...]:
        context.stack = (op,)
        return run_op(context, op, arguments, "value")

    arguments = op.schema.arguments
    dtypes = op.types[0].dtypes if op in environment.bodies else ()
    every = cases(op, dtypes, [argument.name for argument in arguments])
    variants = lower_cases(environment, op, arguments, every, lower, report)
    return Kernel(op, tuple(result.name for result in op.schema.results), variants)


def cases(op: Op, dtypes: Iterable[DType], names: Collection[str]) -> list[Case]:
    """Each dtype, with each choice for the static and optional arguments in `names`."""
    dtypes = list(dtypes)
    axes = choice_axes(op, names)
    check_count(op, len(dtypes) * math.prod(map(len, axes)))
    return [Case(dtype, choices) for dtype in dtypes for choices in product(*axes)]


def choice_axes(op: Op, names: Collection[str]) -> list[list[tuple[int, Choice]]]:
    statics = {static.name: static for static in op.statics}
    axes: list[list[tuple[int, Choice]]] = []
    for position, argument in enumerate(op.schema.arguments):
        static = statics.get(argument.name)
        may_be_empty = sized_lists.may_be_empty(op, argument)
        # A stated length is checked even by code that does not read the list.
        is_read = argument.name in names or argument.length
        if is_read and (static or argument.optional or may_be_empty):
            choices: list[Choice] = [Presence.ABSENT] if argument.optional else []
            choices += static.values if static else []
            choices += [()] if may_be_empty else []
            choices += [Presence.PRESENT] if not static or static.others else []
            axes.append([(position, choice) for choice in choices])
    return axes


def report_for(choices: Iterable[tuple[int, Choice]], report: Report) -> Report:
    """Code need not suit an empty list. Such a call then fails the length's check."""
    return Report() if any(choice == () for _, choice in choices) else report


def check_count(op: Op, total: int) -> None:
    if total > MAX_VARIANTS:
        message = (
            f"the dtypes, static values and optional arguments of '{op.name}' "
            f"make {total} kernels; the limit is {MAX_VARIANTS}"
        )
        raise Diagnostic(op.schema.span, message)


def lower_cases(
    environment: Environment,
    op: Op,
    parameters: tuple[Parameter, ...],
    every: list[Case],
    lower: Lowering,
    report: Report,
) -> tuple[Variant, ...]:
    """Calls `lower` for each case, with the values of `parameters` by name."""
    variants = []
    # The dtypes that load as f32 mostly have the same code, so one stands for all.
    shared: dict[Case, ir.Function] = {}
    for case in every:
        loaded = replace(case, dtype=case.dtype.compute)
        if loaded in shared:
            variants.append(Variant(case, replace(shared[loaded], dtype=case.dtype)))
            continue
        diagnostics, types = Report(), {op.types[0].name: case.dtype}
        arithmetic = Arithmetic(BodyBuilder(), case.dtype)
        context = Context(environment, arithmetic, types, diagnostics)
        own = report_for(case.choices, report)
        with limits.enforced(op), diagnostics.recovering():
            function, builder = _function(context, case, parameters, lower)
            if own is report or not any(diagnostics):
                variants.append(Variant(case, function))
                if loaded != case and not builder.depends_on_half:
                    shared[loaded] = function
        for diagnostic in diagnostics:
            own.add(diagnostic.span, diagnostic.message)
    return tuple(variants)


def _function(
    context: Context, case: Case, parameters: tuple[Parameter, ...], lower: Lowering
) -> tuple[ir.Function, BodyBuilder]:
    choices, builder = dict(case.choices), context.arithmetic.builder
    inputs: dict[int, ir.Var] = {}
    names: dict[str, Value] = {}
    for position, parameter in enumerate(parameters):
        choice = choices.get(position, Presence.PRESENT)
        value = argument_value(context.arithmetic, position, parameter, choice)
        if isinstance(value, ir.Var):
            inputs[position] = value
            value = builder.widening.read(value, parameter.name)
        names[parameter.name] = value
    results = lower(context, names)
    body = ir.Block(tuple(builder.statements), results)
    if (widened := builder.widening.needed(body)) != builder.widening.widened:
        arithmetic = Arithmetic(BodyBuilder(widened=widened), case.dtype)
        context = replace(context, arithmetic=arithmetic, constants=Scope())
        return _function(context, case, parameters, lower)
    body = insert_overflow_checks(body, builder.stepped, has_host=False)
    return ir.Function(case.dtype, inputs, body), builder


def argument_value(
    arithmetic: Arithmetic, position: int, parameter: Parameter, choice: Choice
) -> Value:
    name, kind = parameter.name, parameter.kind
    if choice is Presence.ABSENT:
        return None
    if not isinstance(choice, Presence):
        fixed = op_calls.constant(choice)
        return build.constant(choice, DType.i64) if type(choice) is int else fixed
    if parameter.is_list:
        listed = ListArgument(position, name, _ITEM_TYPES.get(kind, DType.i64))
        if parameter.length is None:
            return listed
        return sequences.unpack(arithmetic, listed, parameter.length)
    if kind is Kind.TENSOR:
        return ir.Var(name, arithmetic.dtype.compute)
    if kind is Kind.STR:
        return TextArgument(position, name)
    if kind in (Kind.FLOAT, Kind.SCALAR):
        own = arithmetic.dtype if arithmetic.dtype.is_int else DType.i64
        is_real = kind is Kind.FLOAT or arithmetic.dtype.is_float
        default = arithmetic.real if is_real else own
        return Weak(default, lambda dtype: ir.Read(position, name, dtype))
    return ir.Read(position, name, _ITEM_TYPES.get(kind, DType.i64))
