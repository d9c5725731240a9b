"""A running function, and how it calls others: helpers and ops are inlined."""

from __future__ import annotations

import ast
from dataclasses import replace

from opforge import ir
from opforge.frontend import binding, syntax
from opforge.frontend.environment import Constant
from opforge.frontend.kernel import reductions, shapes
from opforge.frontend.scalar import loops, op_calls, sequences, specials
from opforge.frontend.scalar.arithmetic import Arithmetic
from opforge.frontend.scalar.expressions import Context
from opforge.frontend.scalar.statements import Statements
from opforge.frontend.scalar.widening import is_narrow
from opforge.frontend.syntax import Code
from opforge.frontend.values import (
    Closure,
    LoweringError,
    Method,
    OpName,
    Scope,
    Special,
    Unusable,
    Value,
    describe,
    number,
)
from opforge.ir import builder as build
from opforge.ir.builtins import Builtin
from opforge.spec import limits
from opforge.spec.declarations import Op
from opforge.spec.diagnostics import AlreadyReported, Diagnostic, count
from opforge.spec.dtypes import DType

_ACCUMULATORS = {"sum": (0, ast.Add()), "prod": (1, ast.Mult())}


class Frame(Statements):
    def loop(self, node: ast.While | ast.For) -> None:
        loops.lower(self, node)

    def declare(self, node: ast.AnnAssign) -> None:
        shapes.declare(self, node)

    def child(self) -> Frame:
        return Frame(self.context, self.code, Scope(self.scope))

    def define(self, constant: Constant) -> None:
        names = syntax.bound_names([constant.node])
        known = self.context.constants.names
        known.update(dict.fromkeys(names, Unusable("is defined in terms of itself")))
        frame = Frame(self.context, constant.code, Scope())
        with self.builder.block() as statements:
            frame.run([constant.node])
        if statements:
            span = constant.code.span(constant.node)
            raise Diagnostic(
                span, "this constant cannot be worked out while generating"
            )
        known.update({name: frame.scope.names[name] for name in names})

    def call(self, node: ast.Call) -> Value:
        function = self.evaluate(node.func)
        if self.context.tensors and (combine := reductions.combiner_of(function, node)):
            return reductions.lower(self, combine, node)
        match function, node.args:
            case Special("any" | "all" as kind), _:
                return reductions.lower_any_or_all(self, kind, node)
            case Special("sum" | "prod" as kind), [ast.GeneratorExp() as generator]:
                return self._accumulate(kind, generator)
        arguments = self.evaluate_all(node.args)
        keywords = {
            word.arg or "**": self.evaluate(word.value) for word in node.keywords
        }
        if isinstance(function, Method):
            arguments.insert(0, function.receiver)
            function = function.function
        match function:
            case Closure():
                return self._inline(function, arguments, keywords)
            case OpName(name):
                overloads = self.context.environment.library.overloads[name]
                op, given = op_calls.bind(overloads, arguments, keywords)
                return self._as_stated(self._call_op(node, op, given), node)
            case Builtin() | Special() | DType() if keywords:
                raise LoweringError("a built-in takes no keyword arguments")
            case Builtin():
                return specials.call_builtin(self.arithmetic, function, arguments)
            case Special("check") if self.context.tensors:
                return specials.check_with_values(self.arithmetic, arguments)
            case Special(name):
                return specials.call_special(self.arithmetic, name, arguments)
            case DType():
                cast = specials.call_cast(self.arithmetic, function, arguments)
                return self._as_stated(cast, node)
        raise LoweringError(f"cannot call {describe(function)}")

    def _as_stated(self, value: Value, node: ast.Call) -> Value:
        """A cast or an op wraps as its type says, even on the way to a subscript."""
        if isinstance(value, tuple):
            return tuple(self._as_stated(item, node) for item in value)
        if isinstance(value, ir.Var | ir.Call | ir.Select) and is_narrow(value.type):
            value = ir.Cast(
                value, value.type
            )  # See Note [Indices are computed in i64].
        if isinstance(value, ir.Cast):
            return self.builder.widening.read(value, node)
        return value

    def comprehend(
        self, item: ast.expr, clauses: list[ast.comprehension]
    ) -> tuple[Value, ...]:
        """The tuple that a comprehension makes, which is unrolled."""
        if not clauses:
            return (self.evaluate(item),)
        values: list[Value] = []
        for value in sequences.items(self.evaluate(clauses[0].iter)):
            frame = self.child()
            frame.assign(clauses[0].target, value)
            if all(map(frame._filter_holds, clauses[0].ifs)):
                values += frame.comprehend(item, clauses[1:])
        return tuple(values)

    def _filter_holds(self, test: ast.expr) -> bool:
        if (decided := build.known(self.condition(test))) is None:
            raise LoweringError("only sum() and prod() take an 'if' on run-time values")
        return decided

    def _accumulate(self, name: str, generator: ast.GeneratorExp) -> Value:
        """Runs `sum(e for ...)` as the loop that it abbreviates."""
        start, operator = _ACCUMULATORS[name]
        total = f"<{name}>"
        body: ast.stmt = ast.AugAssign(
            ast.Name(total, ast.Store()), operator, generator.elt
        )
        for clause in reversed(generator.generators):
            for test in reversed(clause.ifs):
                body = ast.If(test, [body], [])
            body = ast.For(clause.target, clause.iter, [body], [])
        statements: list[ast.stmt] = [
            ast.Assign([ast.Name(total, ast.Store())], ast.Constant(start)),
            body,
            ast.Return(ast.Name(total, ast.Load())),
        ]
        for statement in statements:
            ast.fix_missing_locations(ast.copy_location(statement, generator))
        return self.child().run_function(statements, f"this {name}")

    def _inline(
        self, closure: Closure, arguments: list[Value], keywords: dict[str, Value]
    ) -> Value:
        node = closure.node
        syntax.check_callable(closure.code, node)
        parameters = syntax.parameters(node)
        defaults: dict[str, Value | ast.expr] = {
            **syntax.defaults(node),
            **closure.defaults,
        }
        try:
            given = binding.bind(parameters, defaults, arguments, keywords)
        except LoweringError as error:
            raise LoweringError(f"{node.name}(): {error}") from None
        context = self._entering(node, node.name)
        local = syntax.local_names(node)
        frame = Frame(context, closure.code, Scope(closure.scope, local))
        frame.result_name = node.name
        for name in (parameter.name for parameter in parameters):
            if isinstance(value := given[name], ast.expr):
                value = Frame(context, closure.code, Scope()).evaluate(value)
            frame.scope.names[name] = self.arithmetic.name(value, name)
        try:
            return frame.run_function(node.body, f"'{node.name}'")
        except Diagnostic as diagnostic:
            if closure.code.is_builtin:
                raise LoweringError(diagnostic.message) from None
            raise

    def _call_op(self, node: ast.Call, op: Op, given: dict[str, Value]) -> Value:
        dtype = op_calls.dtype(self.arithmetic, op, given)
        arithmetic = Arithmetic(self.builder, dtype)
        values = op_calls.convert(arithmetic, op, given)
        if op not in self.context.environment.bodies:
            raise AlreadyReported
        kind, span = op.result_dtype(dtype), self.code.span(node)

        def run(
            context: Context, given: dict[str, Value], inlines: bool
        ) -> tuple[ir.Expr, ...]:
            if not inlines:
                return op_calls.invoke(arithmetic, op, given, kind.compute, span)
            context = replace(context, stack=self._entering(op, op.name).stack)
            results = run_op(context, op, given, op.schema.name)
            return tuple(arithmetic.coerce(result, kind) for result in results)

        types = {op.types[0].name: dtype}
        own = replace(
            self.context, arithmetic=arithmetic, types=types, constants=Scope()
        )
        self.builder.callees.add(op)
        if own.around_calls:
            results = own.around_calls(own, op, values, run)
        else:
            results = run(own, values, own.inline_ops)
        return results if len(results) > 1 else results[0]

    def _entering(self, function: object, name: str) -> Context:
        if function in self.context.stack:
            raise LoweringError(f"'{name}' calls itself; the language has no recursion")
        limits.check_call_depth(len(self.context.stack))
        return replace(self.context, stack=(*self.context.stack, function))


def run_op(
    context: Context, op: Op, arguments: dict[str, Value], name: str
) -> tuple[ir.Expr, ...]:
    """The results of an op's body, not yet rounded to a half type."""
    dtype = op.result_dtype(context.arithmetic.dtype)
    code = context.environment.bodies[op]
    wanted = len(op.schema.results)
    return run_code(context, code, arguments, name, wanted, dtype, f"'{op.name}'")


def run_code(
    context: Context,
    code: Code,
    names: dict[str, Value],
    name: str,
    wanted: int,
    dtype: DType,
    subject: str,
) -> tuple[ir.Expr, ...]:
    """Runs a body or a formula, which must return `wanted` numbers for `dtype`."""
    arithmetic = context.arithmetic

    def convert(value: Value) -> ir.Expr:
        numeric = number(value)
        if arithmetic.default(numeric).is_float and not dtype.is_float:
            raise LoweringError(
                f"a float is returned where the result is {dtype}; "
                "cast it, or give the op 'promote: int_to_float'"
                if dtype is arithmetic.dtype
                else "a float is returned where the result is bool; compare it"
            )
        if isinstance(numeric, ir.Cast) and numeric.to is dtype is not dtype.compute:
            return numeric.operand  # The store rounds.
        return arithmetic.coerce(numeric, dtype.compute)

    def finish(value: Value) -> Value:
        values = value if isinstance(value, tuple) else (value,)
        if value is None or len(values) != wanted:
            wanted_text = count(wanted, "value")
            raise LoweringError(
                f"{subject} returns {wanted_text}, not {describe(value)}"
            )
        return tuple(map(convert, values))

    local = frozenset(syntax.bound_names(code.statements))
    frame = Frame(context, code, Scope(None, local, dict(names)))
    frame.result_name, frame.finish = name, finish
    returned = frame.run_function(code.statements, subject)
    if not isinstance(returned, tuple):
        span = code.span(code.statements[-1]) if code.statements else code.text.span
        raise Diagnostic(span, f"missing return: {subject} returns nothing")
    return tuple(arithmetic.settle(number(item)) for item in returned)
