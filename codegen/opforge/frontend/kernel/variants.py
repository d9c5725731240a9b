"""Lowers a shaped kernel once for each case that it is specialised on."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product

from opforge import ir
from opforge.frontend import syntax
from opforge.frontend.environment import BUILT_IN, Environment
from opforge.frontend.kernel.accesses import Tensors
from opforge.frontend.scalar import variants
from opforge.frontend.scalar.arithmetic import Arithmetic
from opforge.frontend.scalar.body_builder import BodyBuilder
from opforge.frontend.scalar.expressions import AroundCall, Context
from opforge.frontend.scalar.frames import Frame
from opforge.frontend.scalar.overflows import insert_overflow_checks
from opforge.frontend.values import OptionalArgument, Scope, Undeclared, Value
from opforge.ir.programs import Choice, Presence, Program, ShapedKernel, ShapedVariant
from opforge.spec import limits
from opforge.spec.declarations import Op, Static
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
    arguments, statics = op.schema.arguments, {static.name for static in op.statics}
    numbers = {
        a.name
        for a in arguments
        if a.optional and not (a.is_tensor or a.is_list or a.kind is Kind.STR)
    }
    for late in dict.fromkeys([frozenset(numbers - statics), frozenset[str]()]):
        diagnostics = Report()
        with limits.enforced(op):
            found = tuple(
                _Lowering(environment, op, late, diagnostics, around_calls).variants()
            )
        if not any(diagnostics) and found:
            _check_variables(op, found)
            return ShapedKernel(op, found)
    for diagnostic in diagnostics:
        report.add(diagnostic.span, diagnostic.message)
    raise AlreadyReported


@dataclass(frozen=True)
class _Lowering:
    environment: Environment
    op: Op
    late: frozenset[str]
    """The optional arguments that are tested at run time."""
    report: Report
    around_calls: AroundCall | None

    @property
    def _static_sizes(self) -> list[Static]:
        arguments = [argument.name for argument in self.op.schema.arguments]
        return [static for static in self.op.statics if static.name not in arguments]

    def variants(self) -> Iterator[ShapedVariant]:
        op = self.op
        names = {argument.name for argument in op.schema.arguments} - self.late
        axes = variants.choice_axes(op, names)
        sizes = [
            [{s.name: int(value)} for value in s.values] + ([{}] if s.others else [])
            for s in self._static_sizes
        ]
        bindings = _bindings(op)
        variants.check_count(
            op, len(bindings) * math.prod([*map(len, axes), *map(len, sizes)])
        )
        for choices, picked in product(product(*axes), product(*sizes)):
            fixed = {name: value for one in picked for name, value in one.items()}
            shared: list[tuple[Mapping[str, DType], Program]] = []
            seen = set()
            own = replace(self, report=variants.report_for(choices, self.report))
            for types in bindings:
                program = next((p for t, p in shared if _stands_for(t, types)), None)
                with own.report.recovering():
                    if not program:
                        program, is_general = own._program(types, dict(choices), fixed)
                        if is_general:
                            shared.append((types, program))
                    variant = ShapedVariant(types, choices, program)
                    # A variable that only an absent tensor has tells no calls apart.
                    if (dtypes := _argument_dtypes(variant)) not in seen:
                        seen.add(dtypes)
                        yield variant

    def _program(
        self, types: dict[str, DType], choices: dict[int, Choice], fixed: dict[str, int]
    ) -> tuple[Program, bool]:
        """The program, and whether other dtypes that load alike would give the same."""
        own = next((dtype for dtype in types.values() if dtype.is_float), None)
        dtype = own or types[self.op.types[0].name]
        arithmetic = Arithmetic(BodyBuilder(binds_reads=True), dtype)
        # Only a lowering shows which tensors the body declares, and which of them give
        # indices. Both decide types, so it is repeated if they do.
        while True:
            program = self._lower_body(arithmetic, types, choices, fixed)
            builder = arithmetic.builder
            widened = builder.widening.needed(program.body)
            again = Arithmetic(
                BodyBuilder(binds_reads=True, widened=widened),
                dtype,
                has_doubles=arithmetic.has_doubles
                or any(b.type is DType.f64 for b in program.buffers),
            )
            if widened == builder.widening.widened and again.real is arithmetic.real:
                break
            arithmetic = again
        body = insert_overflow_checks(program.body, builder.stepped, has_host=True)
        return replace(program, body=body), not builder.depends_on_half

    def _lower_body(
        self,
        arithmetic: Arithmetic,
        types: dict[str, DType],
        choices: dict[int, Choice],
        fixed: dict[str, int],
    ) -> Program:
        op, builder = self.op, arithmetic.builder
        code = self.environment.bodies[op]
        tensors = Tensors(op, builder.statements, fixed)
        diagnostics = Report()
        context = Context(
            self.environment, arithmetic, types, diagnostics, tensors=tensors
        )
        context.stack, context.around_calls = (op,), self.around_calls
        for node in syntax.returns(code.statements):
            message = "a kernel stores into its results, and does not return"
            raise Diagnostic(code.span(node), message)

        names = self._arguments(arithmetic, choices)
        outer = (types, self.environment.helpers, BUILT_IN)
        local = syntax.bound_names(code.statements) + [
            name
            for name in syntax.size_names(code.statements)
            if not any(name in table for table in outer)
        ]
        tensors.scope = Scope(None, frozenset(local), names)
        Frame(context, code, tensors.scope).run(code.statements)
        for diagnostic in diagnostics:
            self.report.add(diagnostic.span, diagnostic.message)
        if any(diagnostics):
            raise AlreadyReported

        declared = {buffer.name for buffer in tensors.buffers}
        for parameter in op.schema.tensors + op.schema.results:
            if (
                parameter.name not in declared
                and names.get(parameter.name, 0) is not None
            ):
                message = f"'{parameter.name}' needs a declaration in the body, such as"
                raise Diagnostic(parameter.span, f"{message} '{parameter.name}: T[N]'")
        self._check_static_sizes(code)
        sizes = [*tensors.sizes.values(), *(group.count for group in tensors.groups)]
        return Program(
            ir.Block(tuple(builder.statements)),
            tuple(tensors.buffers),
            frozenset(ir.variables(*sizes)),
            frozenset(builder.callees),
        )

    def _arguments(
        self, arithmetic: Arithmetic, choices: dict[int, Choice]
    ) -> dict[str, Value]:
        results = self.op.schema.results
        names: dict[str, Value] = {r.name: Undeclared(r.name) for r in results}
        for position, argument in enumerate(self.op.schema.arguments):
            choice, name = choices.get(position, Presence.PRESENT), argument.name
            value = variants.argument_value(arithmetic, position, argument, choice)
            if isinstance(value, ir.Read):
                value = arithmetic.name(value, name)
            if name in self.late:
                given = ir.Read(position, f"has_{name}", DType.bool, ir.Field.PRESENT)
                value = OptionalArgument(given, value)
            names[name] = Undeclared(name) if argument.is_tensor and value else value
        return names

    def _check_static_sizes(self, code: syntax.Code) -> None:
        named = syntax.size_names(code.statements)
        for static in self._static_sizes:
            if static.name not in named:
                message = f"'{self.op.name}' has no argument or size '{static.name}'"
                raise Diagnostic(static.span, message + suggestion(static.name, named))


def _bindings(op: Op) -> list[dict[str, DType]]:
    found: list[dict[str, DType]] = [{}]
    for variable in op.types:
        found = [
            earlier | {variable.name: dtype}
            for earlier in found
            for dtype in variable.choices(earlier)
        ]
        variants.check_count(op, len(found))
    return found


def _stands_for(lowered: Mapping[str, DType], wanted: Mapping[str, DType]) -> bool:
    """Only a lowering at a half type has shown that it does not matter which."""
    return all(
        dtype is lowered[name]
        or (dtype.compute is lowered[name].compute is not lowered[name])
        for name, dtype in wanted.items()
    )


def _argument_dtypes(variant: ShapedVariant) -> tuple[DType, ...]:
    buffers = variant.program.buffers
    return tuple(variant.dtype(b) for b in buffers if b.role is ir.Role.ARGUMENT)


def _check_variables(op: Op, found: tuple[ShapedVariant, ...]) -> None:
    for variable in op.types:
        roles = {
            buffer.role
            for variant in found
            for buffer in variant.program.buffers
            if buffer.element == variable.name
        }
        is_determined = len(variable.follows) + len(variable.listed) == 1
        if roles and ir.Role.ARGUMENT not in roles and not is_determined:
            message = (
                f"no argument has the dtype '{variable.name}', so no call can choose it"
            )
            raise Diagnostic(variable.span, message)
