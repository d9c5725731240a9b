"""A running function, and how it calls others: helpers and ops are inlined."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import replace

from opforge import ir
from opforge.frontend import binding, syntax, values
from opforge.frontend.environment import Constant, definitions, unreserved
from opforge.frontend.kernel import reductions, shapes
from opforge.frontend.scalar import (
    bitcasts,
    lists,
    loops,
    op_calls,
    sequences,
    specials,
)
from opforge.frontend.scalar.arithmetic import Arithmetic
from opforge.frontend.scalar.draws import numbered
from opforge.frontend.scalar.expressions import Context, Results
from opforge.frontend.scalar.statements import Statements
from opforge.frontend.scalar.widening import is_narrow
from opforge.frontend.syntax import Code
from opforge.frontend.values import Closure, LoweringError, Scope, Special, Value
from opforge.ir.builtins import Builtin
from opforge.spec.declarations import AXES, KEY, Op
from opforge.spec.declared_dtypes import is_declaration
from opforge.spec.diagnostics import AlreadyReported, Diagnostic, count
from opforge.spec.dtypes import DType

_ACCUMULATORS = {"sum": ("total", 0, ast.Add()), "prod": ("product", 1, ast.Mult())}
_NO_KEYWORDS = "a built-in takes no keyword arguments"


class Frame(Statements):
    def statement(self, node: ast.stmt) -> None:
        if isinstance(node, ast.While | ast.For):
            loops.lower(self, node)
        elif isinstance(node, ast.AnnAssign) and self.context.tensors:
            shapes.declare(self, self.context.tensors, node)
        else:
            super().statement(node)

    def define(self, constant: Constant) -> None:
        node, known = constant.node, self.context.constants
        circular = values.Unusable("is defined in terms of itself")
        names = dict.fromkeys(syntax.bound_names([node]), circular)
        frame = Frame(self.context, constant.code, Scope())
        known.update(names)
        try:
            with self.builder.block() as statements, values.located(frame.code, node):
                frame.statement(node)
        finally:  # After an error, every use must meet it: this one may be a trial's.
            for name in names:
                del known[name]
        if statements:
            message = "this constant cannot be worked out while generating"
            raise frame.code.error(node, message)
        for identity in lists.identities(tuple(frame.scope.names.values())):
            identity.made = -1  # Before any function starts, so none can change it.
        known.update({name: frame.scope.names[name] for name in names})

    def call(self, node: ast.Call) -> Value:
        function = self.callee(node.func)
        if isinstance(function, Special) and function.name in _ACCUMULATORS:
            node = syntax.with_positional_start(node)
        if reductions.is_reduction(function, node, self):
            return reductions.lower(self, function.name, node)
        match function, node.args:
            case Special("sum" | "prod" as kind), [ast.GeneratorExp() as terms, *start]:
                if node.keywords or start[1:]:
                    message = "takes no keyword or further argument but 'start'"
                    raise LoweringError(f"{kind}() {message}")
                return self._accumulate(kind, terms, *start)
        arguments = self.evaluate_all(node.args)
        keywords = {k.arg or "**": self.evaluate(k.value) for k in node.keywords}
        if isinstance(function, values.Method):
            arguments, function = [function.receiver, *arguments], function.function
        if isinstance(function, values.OpName) and function.name in unreserved():
            function = self._op_or_builtin(function, arguments, keywords)
        with self.builder.draws.calling(self.code, node):
            return self._apply(node, function, arguments, keywords)

    def _apply(
        self,
        node: ast.Call,
        function: Value,
        arguments: list[Value],
        keywords: dict[str, Value],
    ) -> Value:
        match function:
            case Builtin("round") if keywords or len(arguments) == 2:
                return self._inline(definitions()["_round"], arguments, keywords)
            case Closure():
                return self._inline(function, arguments, keywords)
            case values.OpName(name):
                overloads = self.context.environment.library.overloads[name]
                op, given = op_calls.bind(overloads, arguments, keywords)
                results = self._call_op(node, op, given)
                stated = tuple(self._as_stated(result, node) for result in results)
                return stated if len(stated) > 1 else stated[0]
            case Builtin() | Special() | DType() if keywords:
                raise LoweringError(_NO_KEYWORDS)
            case Builtin():
                return specials.call_builtin(self.arithmetic, function, arguments)
            case Special("bitcast"):
                return self._as_stated(bitcasts.lower(self.context, arguments), node)
            case Special(name):
                return specials.call_special(self.context, name, arguments)
            case DType() if len(arguments) != 1:
                raise LoweringError(f"a cast takes 1 argument, not {len(arguments)}")
            case DType():
                cast = self.arithmetic.coerce(arguments[0], function)
                return self._as_stated(cast, node)
        raise LoweringError(f"cannot call {values.describe(function)}")

    def _op_or_builtin(
        self, name: values.OpName, arguments: list[Value], keywords: dict[str, Value]
    ) -> Value:
        """Where an overload would call itself, it means the built-in of its name."""
        overloads = self.context.environment.library.overloads[name.name]
        op, _ = op_calls.bind(overloads, arguments, keywords)
        return unreserved()[name.name] if op in self.context.stack else name

    def _as_stated(self, value: ir.Expr, node: ast.Call) -> Value:
        """A cast or an op wraps as its type says, even on the way to a subscript.

        See Note [Indices are computed in i64].
        """
        if isinstance(value, ir.Var | ir.Call | ir.Select) and is_narrow(value.type):
            value = ir.Cast(value, value.type)
        is_cast = isinstance(value, ir.Cast)
        return self.builder.widening.read(value, node) if is_cast else value

    def comprehend(
        self, item: ast.expr, clauses: list[ast.comprehension]
    ) -> tuple[Value, ...]:
        """The tuple that a comprehension makes, which is unrolled."""
        if not clauses:
            return (self.evaluate(item),)
        found: list[Value] = []
        items = sequences.items(self.evaluate(clauses[0].iter))
        with self.builder.repeating(len(items)):
            for value, index in zip(items, numbered(items), strict=True):
                frame = self.child()
                frame.assign(clauses[0].target, value)
                with self.builder.draws.iterating(index):
                    if all(map(frame._filter_holds, clauses[0].ifs)):
                        found += frame.comprehend(item, clauses[1:])
        return tuple(found)

    def _filter_holds(self, test: ast.expr) -> bool:
        if (decided := ir.known(self.condition(test))) is None:
            raise LoweringError("only sum() and prod() take an 'if' on run-time values")
        return decided

    def _accumulate(
        self, name: str, generator: ast.GeneratorExp, start: ast.expr | None = None
    ) -> Value:
        """Runs `sum(e for ...)` as the loop that it abbreviates."""
        label, unit, operator = _ACCUMULATORS[name]
        first = values.number(self.evaluate(start)) if start else values.Literal(unit)
        frame, total = self.child(), ast.Name(f"<{label}>", ast.Store())
        frame.assign(total, self.arithmetic.term(first))
        body: ast.stmt = ast.AugAssign(total, operator, generator.elt)
        for clause in reversed(generator.generators):
            for test in reversed(clause.ifs):
                body = ast.If(test, [body], [])
            body = ast.For(clause.target, clause.iter, [body], [])
        statements = [body, ast.Return(total)]
        for statement in statements:
            ast.fix_missing_locations(ast.copy_location(statement, generator))
        return frame.run_function(statements, f"this {name}")

    def _inline(
        self, closure: Closure[Value], listed: list[Value], named: dict[str, Value]
    ) -> Value:
        node, local = closure.node, syntax.bound_names(closure.node.body)
        defaults = syntax.defaults(node) | dict(closure.defaults)
        given = binding.bind_function(closure, defaults, listed, named)
        stack = binding.push(self.context.stack, node, node.name)
        context = replace(self.context, stack=stack)
        frame = Frame(context, closure.code, Scope(closure.scope, local))
        frame.result_name = node.name
        for name in (parameter.name for parameter in syntax.parameters(node)):
            if isinstance(value := given[name], ast.expr):
                value = Frame(context, closure.code, Scope()).evaluate(value)
            frame.scope.names[name] = self.named(value, name)
        earlier = len(log := self.builder.changed_lists)
        try:
            returned = frame.run_function(node.body, f"'{node.name}'")
        except Diagnostic as diagnostic:
            if closure.code.is_builtin:
                raise LoweringError(diagnostic.message) from None
            raise
        lists.forget(self.scope.names, log[earlier:], but=node.name)
        return returned

    def _call_op(self, node: ast.Call, op: Op, given: dict[str, Value]) -> Results:
        callee = Arithmetic(
            self.builder, op_calls.dtype(self.arithmetic, op.public, given)
        )
        arguments = {
            p.name: callee.name(op_calls.convert(callee, p, given[p.name]), p.name)
            for p in op.public.schema.arguments
        }
        if op not in self.context.environment.bodies:
            raise AlreadyReported

        def run(context: Context, given: dict[str, Value], inlines: bool) -> Results:
            if not inlines:
                return op_calls.invoke(callee, op, given, self.code.span(node))
            stack = binding.push(self.context.stack, op, op.name)
            results = run_op(replace(context, stack=stack), op, given, op.schema.name)
            dtype = op.result_dtype(callee.dtype)
            return tuple(callee.coerce(result, dtype) for result in results)

        types = {op.types[0].name: callee.dtype}
        own = replace(self.context, arithmetic=callee, types=types, constants={})
        self.builder.callees.add(op)
        if op.unkeyed and op in own.environment.library.derivatives:
            raise LoweringError(
                f"'{op.name}' draws random numbers and has an entry of derivatives, "
                "so scalar code cannot call it; use a helper and grad_as()"
            )
        if op.unkeyed:  # It draws from its caller's key, as a helper does.
            return run(own, arguments, True)
        if own.around_calls:
            return own.around_calls(own, op, arguments, run)
        return run(own, arguments, own.inline_ops)


def run_op(context: Context, op: Op, arguments: dict[str, Value], name: str) -> Results:
    """The outputs of an op's body, not yet rounded to a half type."""
    code, written = context.environment.bodies[op], op.schema.written
    statements = [each for each in code.statements if not is_declaration(each)]
    if not op.schema.results:
        statements += [ast.copy_location(ast.Return(), s) for s in code.statements[-1:]]
    code = replace(code, statements=statements)
    dtypes = op.output_dtypes(context.arithmetic.dtype)
    names = [argument.name for argument in written]
    own = {"key": lambda: arguments[KEY], "element": arguments.get(AXES)}
    with values.scoped(
        context.arithmetic.builder.draws, **own if KEY in arguments else {}
    ):
        return run_code(context, code, arguments, name, dtypes, f"'{op.name}'", names)


def run_code(
    context: Context,
    code: Code,
    names: dict[str, Value],
    name: str,
    dtypes: Sequence[DType],
    subject: str,
    written: Sequence[str] = (),
) -> Results:
    """Runs a body or a formula, which must give a number for each of `dtypes`.

    It returns the first of them, and leaves the rest in the names `written`.
    """
    arithmetic, wanted = context.arithmetic, len(dtypes) - len(written)

    def final(name: str, dtype: DType) -> ir.Expr:
        value = ir.constant(0, dtype) if names[name] is None else frame.lookup(name)
        if arithmetic.is_float(value) and not dtype.is_float:
            raise LoweringError(f"'{name}' is {dtype}, but ends as a float; cast it")
        return convert(value, dtype)

    def convert(value: Value, dtype: DType) -> ir.Expr:
        if arithmetic.is_float(value) and not dtype.is_float:
            raise LoweringError(
                f"a float is returned where the result is {dtype}; "
                "cast it, or give the op 'promote: int_to_float'"
                if dtype is arithmetic.dtype
                else f"a float is returned where the result is {dtype}; "
                + ("compare it" if dtype is DType.bool else "cast it")
            )
        if isinstance(value, ir.Cast) and value.to is dtype is not dtype.compute:
            return value.operand  # The store rounds.
        return arithmetic.coerce(value, dtype.compute)

    def finish(value: Value) -> Value:
        items = value if isinstance(value, tuple) else (value,)
        if not wanted and value is not None:
            message = f"{subject} has no results but what it writes"
            raise LoweringError(f"{message}; assign, as in '{written[0]} = ...'")
        if wanted and (value is None or len(items) != wanted):
            due = count(wanted, "value")
            raise LoweringError(
                f"{subject} returns {due}, not {values.describe(value)}"
            )
        results = map(convert, items[:wanted], dtypes)
        return (*results, *map(final, written, dtypes[wanted:]))

    local = syntax.bound_names(code.statements)
    frame = Frame(context, code, Scope(None, local, dict(names)))
    frame.result_name, frame.finish = name, finish
    returned = frame.run_function(code.statements, subject)
    if not isinstance(returned, tuple):
        span = code.span(code.statements[-1]) if code.statements else code.text.span
        raise Diagnostic(span, f"missing return: {subject} returns nothing")
    return tuple(map(arithmetic.settle, returned))
