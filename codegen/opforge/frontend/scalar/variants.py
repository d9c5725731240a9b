"""Lowers code once for each case that it is specialised on."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Generic, TypeAlias, TypeVar

from opforge import ir
from opforge.frontend import syntax, values
from opforge.frontend.environment import Environment
from opforge.frontend.scalar import sequences
from opforge.frontend.scalar.arithmetic import Arithmetic
from opforge.frontend.scalar.body_builder import BodyBuilder
from opforge.frontend.scalar.expressions import Context, Results
from opforge.frontend.scalar.frames import run_op
from opforge.frontend.scalar.overflows import insert_overflow_checks
from opforge.frontend.values import Value
from opforge.ir.programs import Case, Choice, Kernel, Presence, Program, Variant
from opforge.spec import limits
from opforge.spec.declarations import AXES, KEY, BodyKind, Op
from opforge.spec.diagnostics import Diagnostic, Report
from opforge.spec.dtypes import BY_NAME, DType
from opforge.spec.object_arguments import mentions
from opforge.spec.schema import OBJECTS, Kind, Parameter

MAX_VARIANTS = 1024

_ITEM_TYPES = {Kind.FLOAT: DType.f64, Kind.SCALAR: DType.f64, Kind.BOOL: DType.bool}

Types: TypeAlias = dict[str, DType]
Choices: TypeAlias = tuple[tuple[int, Choice], ...]
_Code = TypeVar("_Code", ir.Function, Program)


@dataclass
class Specializer(Generic[_Code]):
    """Lowers one piece of code, for a pointwise op or a kernel, a case at a time."""

    environment: Environment
    op: Op
    report: Report
    _general: dict[Choices, list[tuple[Types, _Code]]] = field(default_factory=dict)
    """The dtypes that load as f32 mostly have the same code, so one stands for all."""

    def lower(
        self, types: Types, choices: Choices, run: Callable[[Context], _Code]
    ) -> _Code | None:
        general = self._general.setdefault(choices, [])
        for lowered, code in general:
            if _stands_for(lowered, types):
                return code
        found: _Code | None = None
        with limits.enforced(self.op), (errors := Report()).recovering():
            found, builder = self._settled(types, errors, run)
            if not builder.depends_on_half and not any(errors):
                general.append((types, found))
        if any(errors) and any(choice == () for _, choice in choices):
            return None  # Code need not suit an empty list, which then fails a check.
        for error in errors:
            self.report.add(error.span, error.message)
        return found

    def _settled(
        self, types: Types, report: Report, run: Callable[[Context], _Code]
    ) -> tuple[_Code, BodyBuilder]:
        """Only a lowering shows which tensors are f64, and which give indices.

        Both decide types, so it is repeated until they stay the same.
        """
        is_shaped = self.op.kind is BodyKind.KERNEL
        floats = (dtype for dtype in types.values() if dtype.is_float)
        dtype = next(floats, types[self.op.types[0].name])
        builder = BodyBuilder(binds_reads=is_shaped)
        has_doubles = DType.f64 in self.op.declared.values()
        while True:
            arithmetic = Arithmetic(builder, dtype, has_doubles)
            code = run(Context(self.environment, arithmetic, types, report))
            widened = builder.widening.needed(code.body)
            buffers = code.buffers if isinstance(code, Program) else ()
            has_doubles |= any(buffer.type is DType.f64 for buffer in buffers)
            is_real_known = arithmetic.real is DType.f64 or not has_doubles
            if is_real_known and widened == builder.widening.widened:
                body = insert_overflow_checks(code.body, builder.stepped, is_shaped)
                return replace(code, body=body), builder
            builder = BodyBuilder(binds_reads=is_shaped, widened=widened)


def _stands_for(lowered: Types, wanted: Types) -> bool:
    """Only a lowering at a half type has shown that it does not matter which."""
    return all(
        dtype is lowered[name]
        or (dtype.compute is lowered[name].compute is not lowered[name])
        for name, dtype in wanted.items()
    )


def all_choices(op: Op, names: Collection[str], times: int) -> list[Choices]:
    """For the static and optional arguments in `names`. Each makes `times` kernels."""
    statics = {static.name: static for static in op.statics}
    axes: list[list[tuple[int, Choice]]] = []
    for position, argument in enumerate(op.schema.arguments):
        static, may_be_empty = statics.get(argument.name), _may_be_empty(op, argument)
        # A stated length is checked even by code that does not read the list.
        is_read = argument.name in names or argument.length
        if argument.kind in OBJECTS and not mentions(op.body, argument.name):
            continue
        if is_read and (static or argument.optional or may_be_empty):
            choices: list[Choice] = [Presence.ABSENT] if argument.optional else []
            choices += static.values if static else []
            choices += [()] if may_be_empty else []
            choices += [Presence.PRESENT] if not static or static.others else []
            axes.append([(position, choice) for choice in choices])
    check_count(op, times * math.prod(map(len, axes)))
    return list(product(*axes)) if times else []


def _may_be_empty(op: Op, parameter: Parameter) -> bool:
    """Whether a list with a stated length, such as `int[2] stride=[]`, may be empty.

    It may if that is its default, or if the body tests for it, as in `if not stride`.
    Otherwise it is a tuple of that length, to which the runtime repeats a lone item.
    """
    if not parameter.length or parameter.default == ():
        return bool(parameter.length)
    tested: list[ast.expr] = []
    for node in syntax.walk(syntax.parse(op.body).statements):
        match node:
            case ast.If(test) | ast.IfExp(test) | ast.UnaryOp(ast.Not(), test):
                tested.append(test)
            case ast.BoolOp(_, operands):
                tested += operands[:-1]
            case ast.Compare(ops=[ast.Is() | ast.IsNot(), *_]):
                pass
            case ast.Compare(left, _, rights):
                tested += [left, *rights]
    spellings = {parameter.name, f"len({parameter.name})"}
    return not spellings.isdisjoint(map(ast.unparse, tested))


def check_count(op: Op, total: int) -> None:
    if total > MAX_VARIANTS:
        message = (
            f"the dtypes, static values and optional arguments of '{op.name}' "
            f"make {total} kernels; the limit is {MAX_VARIANTS}"
        )
        raise Diagnostic(op.schema.span, message)


def argument_value(
    arithmetic: Arithmetic,
    position: int,
    parameter: Parameter,
    choices: Choices,
    declared: DType | None = None,
) -> Value:
    name, kind = parameter.name, parameter.kind
    choice = dict(choices).get(position, Presence.PRESENT)
    if choice is Presence.ABSENT:
        return None
    if kind is Kind.DTYPE and isinstance(choice, str):
        return BY_NAME[choice]
    if kind in OBJECTS:
        return values.ObjectArgument(name, kind.value)
    if not isinstance(choice, Presence):
        return ir.integer(choice) if type(choice) is int else values.constant(choice)
    if parameter.is_list:
        listed = values.ListArgument(position, name, _ITEM_TYPES.get(kind, DType.i64))
        if parameter.length is None:
            return listed
        return sequences.unpack(arithmetic, listed, parameter.length)
    if name in (KEY, AXES):  # See Note [Positions].
        return ir.index("key" if name == KEY else "position")
    if kind is Kind.TENSOR:
        return ir.Var(name, (declared or arithmetic.dtype).compute)
    if kind is Kind.STR:
        return values.TextArgument(position, name)
    if kind in (Kind.FLOAT, Kind.SCALAR):
        own = arithmetic.dtype if arithmetic.dtype.is_int else DType.i64
        is_real = kind is Kind.FLOAT or arithmetic.dtype.is_float
        default = arithmetic.real if is_real else own
        return values.Weak(default, partial(ir.Read, position, name))
    return ir.Read(position, name, _ITEM_TYPES.get(kind, DType.i64))


def lower_op(environment: Environment, op: Op, report: Report) -> Kernel:
    """The kernel of a pointwise op's body."""

    def lower(context: Context, arguments: dict[str, Value]) -> Results:
        return run_op(replace(context, stack=(op,)), op, arguments, "value")

    arguments = op.schema.arguments
    dtypes = op.types[0].dtypes if op in environment.bodies else ()
    every = cases(op, dtypes, [argument.name for argument in arguments])
    declared = declared_at(op, arguments)
    variants = lower_cases(environment, op, arguments, every, lower, report, declared)
    names = tuple(each.name for each in op.outputs)
    return Kernel(op, names, variants, declared, declared_at(op, op.outputs))


def declared_at(op: Op, tensors: Iterable[Parameter]) -> dict[int, DType]:
    """The dtypes that the op declares for some of its tensors, by their positions."""
    names = enumerate(tensor.name for tensor in tensors)
    return {at: op.declared[name] for at, name in names if name in op.declared}


def cases(op: Op, dtypes: Collection[DType], names: Collection[str]) -> list[Case]:
    """Each dtype, with each choice for the static and optional arguments in `names`."""
    every = all_choices(op, names, len(dtypes))
    return [Case(dtype, choices) for dtype in dtypes for choices in every]


def lower_cases(
    environment: Environment,
    op: Op,
    parameters: tuple[Parameter, ...],
    every: list[Case],
    lower: Callable[[Context, dict[str, Value]], Results],
    report: Report,
    declared: Mapping[int, DType] = {},
) -> tuple[Variant, ...]:
    """Calls `lower` for each case, with the values of `parameters` by name."""

    def function(case: Case, context: Context) -> ir.Function:
        arithmetic, builder = context.arithmetic, context.arithmetic.builder
        inputs: dict[int, ir.Var] = {}
        names: dict[str, Value] = {}
        for position, parameter in enumerate(parameters):
            dtype = declared.get(position)
            value = argument_value(arithmetic, position, parameter, case.choices, dtype)
            if isinstance(value, ir.Var):
                inputs[position] = value
                value = builder.widening.read(value, parameter.name)
            names[parameter.name] = value
        results = lower(context, names)
        body = ir.Block(tuple(builder.statements), results)
        return ir.Function(case.dtype, inputs, body)

    specializer, variants = Specializer[ir.Function](environment, op, report), []
    for case in every:
        types = {op.types[0].name: case.dtype}
        if found := specializer.lower(types, case.choices, partial(function, case)):
            variants.append(Variant(case, replace(found, dtype=case.dtype)))
    return tuple(variants)
