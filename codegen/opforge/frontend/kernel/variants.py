"""Lowers a shaped kernel once for each case that it is specialised on."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from opforge import ir
from opforge.frontend import syntax
from opforge.frontend.environment import BUILT_IN, Environment
from opforge.frontend.kernel.accesses import Tensors
from opforge.frontend.scalar import variants
from opforge.frontend.scalar.arithmetic import Arithmetic
from opforge.frontend.scalar.expressions import AroundCall, Context
from opforge.frontend.scalar.frames import Frame
from opforge.frontend.scalar.variants import Choices, Specializer, Types
from opforge.frontend.values import OptionalArgument, Scope, Undeclared, Value
from opforge.ir.programs import Program, ShapedKernel, ShapedVariant
from opforge.spec import limits
from opforge.spec.declarations import Op
from opforge.spec.diagnostics import AlreadyReported, Diagnostic, Report, suggestion
from opforge.spec.dtypes import DType
from opforge.spec.schema import Kind


def lower_kernel(
    environment: Environment,
    op: Op,
    report: Report,
    around_calls: AroundCall | None = None,
) -> ShapedKernel:
    """An optional number stays a run-time choice, unless the body needs it fixed."""
    if op not in environment.bodies:
        raise AlreadyReported
    optional = (a for a in op.schema.arguments if a.optional and not a.is_list)
    numbers = {a.name for a in optional if a.kind not in (Kind.TENSOR, Kind.STR)}
    numbers -= {static.name for static in op.statics}
    for late in (numbers, set()) if numbers else (numbers,):
        errors = Report()
        found = tuple(_variants(environment, op, late, errors, around_calls))
        if not any(errors) and found:
            _check_variables(op, found)
            return ShapedKernel(op, found)
    for error in errors:
        report.add(error.span, error.message)
    raise AlreadyReported


def _variants(
    environment: Environment,
    op: Op,
    late: set[str],
    report: Report,
    around_calls: AroundCall | None,
) -> Iterator[ShapedVariant]:
    """`late` are the optional arguments that are tested at run time."""

    def lower(choices: Choices, fixed: dict[str, int], context: Context) -> Program:
        context.stack, context.around_calls = (op,), around_calls
        names = _arguments(op, context.arithmetic, choices, late)
        return _program(op, context, names, fixed)

    bindings, names = _bindings(op), {a.name for a in op.schema.arguments}
    sizes = [
        [{s.name: int(value)} for value in s.values] + ([{}] if s.others else [])
        for s in op.statics
        if s.name not in names
    ]
    times = len(bindings) * math.prod(map(len, sizes))
    every = variants.all_choices(op, names - late, times)
    for choices, picked in product(every, product(*sizes)):
        run = partial(lower, choices, dict(ChainMap(*picked)))
        specializer = Specializer[Program](environment, op, report)
        # A variable that only an absent tensor has tells no calls apart.
        distinct: dict[tuple[DType, ...], ShapedVariant] = {}
        for types in bindings:
            if program := specializer.lower(types, choices, run):
                variant = ShapedVariant(types, choices, program)
                given = (b for b in program.buffers if b.role is ir.Role.ARGUMENT)
                distinct.setdefault(tuple(map(variant.dtype, given)), variant)
        yield from distinct.values()


def _arguments(
    op: Op, arithmetic: Arithmetic, choices: Choices, late: set[str]
) -> dict[str, Value]:
    names: dict[str, Value] = {r.name: Undeclared(r.name) for r in op.schema.results}
    for position, argument in enumerate(op.schema.arguments):
        name = argument.name
        value = variants.argument_value(arithmetic, position, argument, choices)
        if isinstance(value, ir.Read):
            value = arithmetic.name(value, name)
        if name in late:
            given = ir.Read(position, f"has_{name}", DType.bool, ir.Field.PRESENT)
            value = OptionalArgument(given, value)
        names[name] = Undeclared(name) if argument.is_tensor and value else value
    return names


def _program(
    op: Op, context: Context, names: dict[str, Value], fixed: dict[str, int]
) -> Program:
    builder, code = context.arithmetic.builder, context.environment.bodies[op]
    for node in syntax.returns(code.statements):
        raise code.error(node, "a kernel stores into its results, and does not return")
    sizes = syntax.size_names(code.statements)
    local = set(sizes).difference(context.types, context.environment.helpers, BUILT_IN)
    scope = Scope(None, local.union(syntax.bound_names(code.statements)), names)
    tensors = Tensors(op, context.arithmetic, builder.statements, fixed)
    frame = Frame(replace(context, tensors=tensors), code, scope)
    frame.results = [each.name for each in op.schema.results + op.schema.written]
    if op.unkeyed:
        builder.draws.key = partial(tensors.load, tensors.declare_key(), (), "key")
    frame.run(code.statements)
    if any(context.report):
        raise AlreadyReported

    declared = {buffer.name for buffer in tensors.buffers}
    for tensor in (
        *op.schema.tensors,
        *(r for r in op.schema.results if not r.optional),
    ):
        if tensor.name not in declared and names[tensor.name] is not None:
            message = f"'{tensor.name}' needs a declaration in the body, such as"
            raise Diagnostic(tensor.span, f"{message} '{tensor.name}: T[N]'")
    known = [*(argument.name for argument in op.schema.arguments), *sizes]
    for static in (static for static in op.statics if static.name not in known):
        message = f"'{op.name}' has no argument or size '{static.name}'"
        raise Diagnostic(static.span, message + suggestion(static.name, sizes))
    body = ir.Block(tuple(builder.statements))
    limits.check_accesses(sum(isinstance(s, ir.Access) for s in ir.walk(body)))
    bound = frozenset([*tensors.sizes.values(), *(g.count for g in tensors.groups)])
    return Program(body, tuple(tensors.buffers), bound, frozenset(builder.callees))


def _bindings(op: Op) -> list[Types]:
    found: list[Types] = [{}]
    for variable in op.types:
        name = variable.name
        found = [old | {name: new} for old in found for new in variable.choices(old)]
        variants.check_count(op, len(found))
    return found


def _check_variables(op: Op, found: tuple[ShapedVariant, ...]) -> None:
    buffers = [buffer for variant in found for buffer in variant.program.buffers]
    for variable in op.types:
        roles = {buffer.role for buffer in buffers if buffer.element == variable.name}
        is_determined = len(variable.follows) + len(variable.listed) == 1
        if roles and ir.Role.ARGUMENT not in roles and not is_determined:
            message = f"no argument has the dtype '{variable.name}'"
            raise Diagnostic(variable.span, f"{message}, so no call can choose it")
