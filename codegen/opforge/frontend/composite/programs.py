"""Lowers a whole body or formula: its inputs, its statements and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from opforge.frontend import syntax
from opforge.frontend.composite import (
    builtins,
    ir,
    iteration,
    objects,
    seeds,
    sharing,
    types,
    writes,
)
from opforge.frontend.composite.context import Context, Names, Program, Value
from opforge.frontend.composite.conversions import Converter, fits, mismatch, unpacked
from opforge.frontend.composite.frames import Frame
from opforge.frontend.composite.types import ListOf, Maybe, TupleOf, Type
from opforge.frontend.environment import Environment
from opforge.frontend.syntax import Code
from opforge.frontend.values import LoweringError, Scope, Unusable
from opforge.spec import limits
from opforge.spec.declarations import Op
from opforge.spec.diagnostics import AlreadyReported, Diagnostic, Report, count
from opforge.spec.schema import Parameter


def read_input(parameter: Parameter, position: int, tensor: types.Base) -> ir.Let:
    """The value at a position of the call."""
    kind = types.of_parameter(parameter, tensor)
    value = ir.call(f"call.get<{{T}}>({position})", kind)
    if parameter.length and not parameter.optional and not parameter.is_tensor:
        name, length = ir.constant(parameter.name), ir.constant(parameter.length)
        value = ir.call("of::py::of_length({op}, {*})", kind, name, value, length)
    origins = frozenset([parameter.name])
    var = ir.Var(parameter.name, type=kind, origins=origins, shares=sharing.new(0, 1))
    return ir.Let(var, value)


def composite_carriers(op: Op) -> dict[str, str]:
    """In a composite op, the first dtype variable is the first tensor's dtype."""
    tensors = op.schema.tensors
    return {op.types[0].name: tensors[0].name} if tensors else {}


def _dtypes(op: Op, inputs: Sequence[ir.Let], carriers: Mapping[str, str]) -> Names:
    """`carriers` names, for some dtype variables, a tensor that has that dtype."""
    unbound = Unusable("is not known here; take a tensor's dtype, as in x.dtype")
    found: Names = {variable.name: unbound for variable in op.types}
    tensors = {e.var.name: e.var for e in inputs if e.var.type in types.TENSORS}
    for variable, name in carriers.items():
        if name in tensors:
            found[variable] = builtins.dtype_of(tensors[name])
    return found


@dataclass
class Programs:
    """Lowers the library's tensor-level code, and each composite body only once."""

    environment: Environment
    report: Report
    _bodies: dict[Op, Program | None] = field(default_factory=dict)
    _entered: list[Op] = field(default_factory=list)

    def composite(self, op: Op) -> Program:
        if op in self._entered:
            cycle = [each.name for each in self._entered[self._entered.index(op) :]]
            path = " -> ".join([*cycle, op.name])
            raise LoweringError(f"the language has no recursion: {path}")
        if op not in self._bodies:
            limits.check_call_depth(len(self._entered))
            self._bodies[op] = None
            self._entered.append(op)
            with self.report.recovering():
                self._bodies[op] = self._composite(op)
            self._entered.pop()
        if program := self._bodies[op]:
            return program
        raise AlreadyReported

    def _composite(self, op: Op) -> Program:
        if op not in self.environment.bodies:
            raise AlreadyReported
        arguments = enumerate(op.schema.arguments)
        inputs = [read_input(p, position, types.TENSOR) for position, p in arguments]
        program = self.lower(
            op,
            self.environment.bodies[op],
            inputs,
            composite_carriers(op),
            {each.var.name: each.var for each in inputs},
            f"'{op.name}'",
            [types.of_parameter(result) for result in op.schema.results],
            _as_result,
        )
        return replace(program, body=_dtype_checks(op) + program.body)

    def lower(
        self,
        op: Op,
        code: Code,
        inputs: Sequence[ir.Let],
        carriers: Mapping[str, str],
        names: Mapping[str, Value],
        subject: str,
        results: Sequence[Type],
        convert: Callable[[Converter, ir.Expr, Type], ir.Expr],
        seeded: Sequence[ir.Var] = (),
    ) -> Program:
        context = Context(self.environment, op, self.composite, stack=(op,))
        context.dtypes, context.seeds = _dtypes(op, inputs, carriers), tuple(seeded)
        written = {each.name for each in op.schema.written}
        for var in (each.var for each in inputs):
            group = context.written if var.name in written else context.read_only
            group[var.name] = var
        local = syntax.bound_names(code.statements)
        frame = Frame(context, code, Scope(None, local, dict(names)))

        def finish(value: ir.Expr) -> ir.Expr:
            if not results and value.type is types.NONE:
                return ir.pack()
            returned = len(results) + len(op.schema.handed_back)
            items = list(_returned_items(frame, value, returned, subject))
            for place, result in reversed(op.schema.handed_back):
                _check_handed_back(frame, result, items.pop(place))
            writes.refuse_stale(context, value)
            terms = (seeds.term(context, item) for item in items)
            pairs = zip(terms, results, strict=True)
            return ir.pack(*(convert(context.converter, *pair) for pair in pairs))

        frame.finish = finish
        with limits.enforced(op):
            falls_through = frame.run(code.statements)
        if falls_through and not results:
            frame.block.append(ir.Return(ir.pack()))
        elif falls_through:
            span = code.span(code.statements[-1]) if code.statements else code.text.span
            raise Diagnostic(span, f"missing return: {subject} can end without a value")
        read = frozenset(context.converter.read)
        return Program(tuple(inputs), frame.block, read, context.uses)


def _check_handed_back(frame: Frame, result: Parameter, value: ir.Expr) -> None:
    context = frame.context
    [name] = (
        each.name for each in context.op.schema.written if each.alias == result.alias
    )
    own, message = context.written[name], f"must return '{name}' itself"
    if value.type is not types.TENSOR or not value.shares & own.shares:
        advice = f"write to it, as in 'return {name}.copy_(value)'"
        raise LoweringError(f"'{context.op.name}' {message}; {advice}")
    if value is not own:
        is_same = ir.call("{0}.is_same({1})", types.BOOL, value, own)
        frame.block.append(iteration.check(is_same, ir.constant(f"the body {message}")))


def _as_result(converter: Converter, value: ir.Expr, wanted: Type) -> ir.Expr:
    """Only a call shows which kind of number a Scalar is, as that of `item()`."""
    if value.type is types.SCALAR and wanted is types.BOOL:
        return converter.truth(value)
    if value.type is types.SCALAR and wanted in types.INTEGERS:
        value = ir.call("of::py::exact_integer({op}, {0})", types.SYMINT, value)
    return converter.expect(value, wanted)


def _returned_items(
    frame: Frame, value: ir.Expr, wanted: int, subject: str
) -> Sequence[ir.Expr]:
    if wanted == 1:
        return [value]
    if isinstance(value.type, TupleOf) and len(value.type.items) == wanted:
        return unpacked(frame.block, value)
    if isinstance(value.type, ListOf):
        return frame.unpack(value, [False] * wanted)
    given = types.describe(value.type)
    raise LoweringError(f"{subject} returns {count(wanted, 'value')}, not {given}")


def as_derivative(converter: Converter, value: ir.Expr, wanted: Type) -> ir.Expr:
    """A gradient or a tangent may also be None, or a number for all its elements."""
    if value.type in types.NUMBERS and wanted is types.TENSOR:
        exact = converter.widen(value, types.SCALAR)
        return ir.call("at::scalar_tensor({0}, at::kDouble)", wanted, exact)
    for kind in (wanted, Maybe(wanted)):
        if fits(value.type, kind):
            return converter.widen(value, kind)
    raise mismatch(value.type, types.describe(wanted))


def _dtype_checks(op: Op) -> ir.Block:
    """The first tensor has a dtype of the first variable."""
    if not op.declares_types or not op.schema.tensors:
        return []
    first = op.schema.tensors[0]
    dtypes = ir.list_of(types.DTYPE, map(objects.dtype, op.types[0].dtypes))
    given = ir.constant(op.schema.arguments.index(first)), ir.constant(first.name)
    return [ir.call("call.require_dtype({*})", types.NONE, *given, dtypes)]
