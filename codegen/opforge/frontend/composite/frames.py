"""A running function, and what it can call."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

from opforge.frontend import binding, syntax
from opforge.frontend.composite import (
    builtins,
    calls,
    ir,
    iteration,
    sharing,
    signatures,
    types,
)
from opforge.frontend.composite.context import Function, Global, Scope, TorchName, Value
from opforge.frontend.composite.conversions import append
from opforge.frontend.composite.records import Owner
from opforge.frontend.composite.signatures import Argument, Starred
from opforge.frontend.composite.statements import Statements
from opforge.frontend.environment import BUILT_IN, TENSOR_NAMES, Constant
from opforge.frontend.values import Closure, LoweringError
from opforge.ir import builtins as scalar
from opforge.spec import limits
from opforge.spec.diagnostics import AlreadyReported, suggestion


class Frame(Statements):
    def global_name(self, name: str) -> Value:
        environment = self.context.environment
        match environment.helpers.get(name):
            case Closure(node, code):
                return Function(node, code, self.context.globals)
            case Constant(node, code):
                frame = Frame(self.context, code, Scope(self.context.globals))
                with self._entering(node, f"'{name}' is defined in terms of itself"):
                    frame.run([node])
                value = frame.scope.names[name]
                assert isinstance(value, ir.Expr)
                return _kept(ir.inline(frame.block, value))
        if name in scalar.CONSTANTS:
            return ir.constant(scalar.CONSTANTS[name])
        if name == "torch":
            return TorchName()
        known = (BUILT_IN, TENSOR_NAMES, environment.library.overloads)
        if name in environment.library.broken or not environment.complete:
            raise AlreadyReported
        if not any(name in table for table in known):
            raise LoweringError(
                f"unknown name '{name}'{suggestion(name, chain(*known))}"
            )
        return Global(name)

    def call(self, node: ast.Call) -> ir.Expr:
        function = self.evaluate(node.func)
        if isinstance(function, Global) and function.name in iteration.NAMES:
            return self._listed(node)
        seen, words = len(self.context.changes), node.keywords
        given = self.arguments([*node.args, *(word.value for word in words)])
        arguments, named = (
            given[: len(given) - len(words)],
            given[len(given) - len(words) :],
        )
        keywords = dict(
            zip(
                (word.arg or "**" for word in words),
                signatures.plain(named),
                strict=True,
            )
        )
        match function:
            case Function():
                return self._inline(function, signatures.plain(arguments), keywords)
            case TorchName(owner, name, receiver) if name:
                if receiver:
                    arguments.insert(0, self.current(node.func, receiver, seen))
                overloads = calls.overloads(owner, name)
                return calls.call_torch(self.context, overloads, arguments, keywords)
            case Global(name) if self._means_op(name, arguments):
                return calls.call_op(self.context, name, arguments, keywords)
            case Global("check"):
                raise LoweringError("check() is a statement, and has no value")
            case Global() if keywords:
                raise LoweringError("a built-in takes no keyword arguments")
            case Global(name):
                return builtins.call(self.context, name, signatures.plain(arguments))
            case ir.Var(type=types.DTYPE) | ir.Call(type=types.DTYPE):
                casts = calls.overloads(Owner.TENSOR, "to")
                return calls.call_torch(
                    self.context, casts, [*arguments, function], keywords
                )
        raise LoweringError("this is not a function")

    def _means_op(self, name: str, arguments: list[Argument]) -> bool:
        """A built-in's name is the op's only for tensors, and outside the op itself."""
        if name not in BUILT_IN and name not in TENSOR_NAMES:
            return True
        return (
            name in self.context.environment.library.overloads
            and name != self.context.op.schema.name
            and any(
                not isinstance(each, Starred) and types.holds_tensors(each.type)
                for each in arguments
            )
        )

    def _listed(self, node: ast.Call) -> ir.Expr:
        """`range(n)` and the like, outside a `for`."""
        item = ast.copy_location(ast.Name("<item>"), node)
        return self.comprehend(item, [ast.comprehension(item, node, [], 0)])

    def comprehend(self, item: ast.expr, clauses: list[ast.comprehension]) -> ir.Expr:
        seen = len(self.context.changes)
        with self.watching():
            items = self._comprehension(item, clauses)
        # The next iteration reads what this one has changed.
        return (
            self._comprehension(item, clauses) if self.context.changes[seen:] else items
        )

    def _comprehension(
        self, item: ast.expr, clauses: list[ast.comprehension]
    ) -> ir.Expr:
        frame = Frame(self.context, self.code, Scope(self.scope))
        whole, loops = frame.block, []
        for clause in clauses:
            over = iteration.iterate(frame, frame.block, clause.iter)
            loops.append(over)
            name = clause.target.id if isinstance(clause.target, ast.Name) else "i"
            is_range = over.item(index := ir.Var(name, types.INT)) is index
            index = index if is_range else ir.Var("i", types.INT)
            loop = ir.Loop([], index, over.count())
            frame.block.append(loop)
            frame.block = loop.body
            frame.assign(clause.target, over.item(index))
            for node in clause.ifs:
                test = frame.condition(node)
                frame.block.append(branch := ir.If(test.value, []))
                frame.block = branch.then
                frame.scope.names |= test.holds
        value = frame.expression(item)
        items = ir.Var("items", types.ListOf(value.type), is_mutable=True)
        frame.block.append(append(items, value))
        for over in loops:
            self.refuse_changes(over, frame.first_change)
        # In `[y for _ in range(n)]`, every item is the same object.
        is_outer = isinstance(item, ast.Name) and item.id not in frame.scope.names
        twice = sharing.hidden(ir.shares(value)) if is_outer else ()
        listed = ir.inline([ir.Let(items, None), *whole], items)
        return sharing.copied(listed, is_list=True, more=twice)

    @contextmanager
    def _entering(self, node: ast.AST, message: str) -> Iterator[None]:
        if node in self.context.entered:
            raise LoweringError(message)
        self.context.entered.append(node)
        limits.check_call_depth(len(self.context.entered))
        try:
            yield
        finally:
            self.context.entered.pop()

    def _bind(
        self, function: Function, arguments: list[ir.Expr], keywords: dict[str, ir.Expr]
    ) -> dict[str, ir.Expr]:
        node, outside = function.node, Frame(
            self.context, function.code, function.scope
        )
        syntax.check_callable(function.code, node)
        defaults = {
            name: (
                outside.current(default, function.defaults[name], function.seen)
                if name in function.defaults
                else _kept(outside.expression(default))
            )
            for name, default in syntax.defaults(node).items()
        }
        try:
            return binding.bind(syntax.parameters(node), defaults, arguments, keywords)
        except LoweringError as error:
            raise LoweringError(f"{node.name}(): {error}") from None

    def _inline(
        self, function: Function, arguments: list[ir.Expr], keywords: dict[str, ir.Expr]
    ) -> ir.Expr:
        node, given = function.node, self._bind(function, arguments, keywords)
        scope = Scope(function.scope, {}, syntax.local_names(node), frozenset(given))
        frame = Frame(self.context, function.code, scope)
        with self._entering(
            node, f"'{node.name}' calls itself; the language has no recursion"
        ):
            for name, value in given.items():
                scope.names[name] = ir.let(frame.block, name, value)
            if frame.run(node.body):
                frame.returns.append(ir.Return(ir.NONE))
                frame.block.append(frame.returns[-1])
        if not frame.returns:
            raise LoweringError(f"'{node.name}' never returns")
        kind = types.join_all(each.value.type for each in frame.returns)
        for each in frame.returns:
            each.value = self.converter.widen(each.value, kind)
        match frame.block:
            case [ir.Return(only)]:
                return only
        values = [each.value for each in frame.returns]
        return ir.Inline(frame.block, kind, ir.origins(*values), ir.shares(*values))


def _kept(value: ir.Expr) -> ir.Expr:
    """A constant or a default. Python would keep a change to it for the next call."""
    return ir.sharing(value, ir.shares(value) | sharing.hidden(ir.shares(value)))
