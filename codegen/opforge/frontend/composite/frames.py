"""A running function, and what it can call."""

from __future__ import annotations

import ast

from opforge.frontend import syntax
from opforge.frontend.binding import bind_function, push
from opforge.frontend.composite import (
    builtins,
    calls,
    ir,
    iteration,
    sharing,
    types,
    writes,
)
from opforge.frontend.composite.context import Global, TorchName, Value
from opforge.frontend.composite.conversions import collect
from opforge.frontend.composite.records import Owner
from opforge.frontend.composite.signatures import Argument, Starred, plain
from opforge.frontend.composite.statements import Statements
from opforge.frontend.environment import BUILT_IN, TENSOR_NAMES, Constant, unreserved
from opforge.frontend.values import Closure, LoweringError, Scope, scoped
from opforge.ir.builtins import CONSTANTS
from opforge.spec.diagnostics import AlreadyReported, suggestion
from opforge.spec.schema import REDUCTIONS

_CIRCULAR = "is defined in terms of itself"


class Frame(Statements):
    def global_name(self, name: str) -> Value:
        context, environment = self.context, self.context.environment
        if name in context.dtypes:
            return context.dtypes[name]
        match environment.helpers.get(name):
            case Closure() as helper:
                return helper
            case Constant(node, code):
                frame = Frame(context, code, Scope())
                with scoped(context, stack=push(context.stack, node, name, _CIRCULAR)):
                    frame.run([node])
                value = frame.scope.names[name]
                assert isinstance(value, ir.Expr)
                return _kept(ir.inline(frame.block, value))
        if name in CONSTANTS:
            return ir.constant(CONSTANTS[name])
        if name in REDUCTIONS and name not in environment.library.overloads:
            return ir.constant(REDUCTIONS[name])
        if name == "torch":
            return TorchName()
        if name in environment.library.broken or not environment.complete:
            raise AlreadyReported
        known = [
            *BUILT_IN,
            *unreserved(),
            *TENSOR_NAMES,
            *environment.library.callees,
        ]
        if name not in known:
            raise LoweringError(f"unknown name '{name}'{suggestion(name, known)}")
        return Global(name)

    def call(self, node: ast.Call) -> ir.Expr:
        emitted, written = len(self.block), len(self.context.writes)
        value = self._call(node)
        if self.context.writes[written:] and self.block[emitted:]:
            if node not in self.leading:
                raise LoweringError(
                    "a call that writes cannot be part of a larger expression; "
                    "give it a statement of its own"
                )
            self.observe_writes(written)
        return value

    def _call(self, node: ast.Call) -> ir.Expr:
        context, since, function = self.context, sharing.now(), self.callee(node.func)
        if isinstance(function, Global) and function.name in ("sum", "prod"):
            is_op = function.name in context.environment.library.overloads
            node = node if is_op else syntax.with_positional_start(node)
        if isinstance(function, Global) and function.name in iteration.NAMES:
            item = ast.copy_location(ast.Name("<item>"), node)
            return self.comprehend(item, [ast.comprehension(item, node, [], 0)])
        seen, words = len(self.changes), [word.arg or "**" for word in node.keywords]
        given = self.arguments([*node.args, *(word.value for word in node.keywords)])
        arguments = given[: len(given) - len(words)]
        keywords = dict(zip(words, plain(given[len(arguments) :]), strict=True))
        match function:
            case Closure():
                return self._inline(function, plain(arguments), keywords)
            case TorchName(_, overloads, receiver) if overloads:
                if receiver:
                    arguments.insert(0, self.current(node.func, receiver, seen))
                out = ir.NONE if receiver else keywords.pop("out", ir.NONE)
                made = calls.call_torch(context, overloads, arguments, keywords)
                if overloads[0].name.endswith("_"):
                    return writes.method(context, self.block, made, since)
                if out.type is not types.NONE:
                    return writes.into(context, self.block, out, made)
                return made
            case Global(name) if self._means_op(name, arguments):
                return calls.call_op(context, self.block, name, arguments, keywords)
            case Global("check"):
                raise LoweringError("check() is a statement, and has no value")
            case Global(name) if name in unreserved():
                return builtins.call_unreserved(
                    context, name, plain(arguments), keywords
                )
            case Global() if keywords:
                raise LoweringError("a built-in takes no keyword arguments")
            case Global(name):
                return builtins.call(context, name, *plain(arguments))
            case ir.Var(type=types.DTYPE) | ir.Call(type=types.DTYPE):
                to = calls.overloads(Owner.TENSOR, "to")
                return calls.call_torch(context, to, [*arguments, function], keywords)
        raise LoweringError("this is not a function")

    def _means_op(self, name: str, arguments: list[Argument]) -> bool:
        """A built-in's name is the op's only for tensors, and outside the op itself."""
        if name in unreserved():
            overloads = self.context.environment.library.overloads.get(name, ())
            return any(op not in self.context.stack for op in overloads)
        if name not in BUILT_IN and name not in TENSOR_NAMES:
            return True
        kinds = (each.type for each in arguments if not isinstance(each, Starred))
        return (
            name in self.context.environment.library.overloads
            and name != self.context.op.schema.name
            and any(map(types.holds_tensors, kinds))
        )

    def comprehend(self, item: ast.expr, fors: list[ast.comprehension]) -> ir.Expr:
        seen, items = len(self.changes), self._collect(item, fors)
        if not self.changes[seen:]:
            return items
        # The next iteration reads what this one has changed.
        self.observe(self.changes[seen:])
        return self._collect(item, fors)

    def _collect(self, item: ast.expr, fors: list[ast.comprehension]) -> ir.Expr:
        frame = Frame(self.context, self.code, Scope(self.scope))
        whole, loops = frame.block, []
        for clause in fors:
            loops.append(over := iteration.iterate(frame, clause.iter, set()))
            index = ir.Var("i", type=types.INT)
            if over.item(index) is index and isinstance(clause.target, ast.Name):
                index.name = clause.target.id
            frame.block.append(loop := ir.Loop([], index, over.count()))
            frame.block = loop.body
            frame.assign(clause.target, over.item(index))
            for test in map(frame.condition, clause.ifs):
                frame.block.append(branch := ir.If(test.value, []))
                frame.block = branch.then
                frame.scope.names |= test.holds
        value = frame.expression(item)
        items = collect(frame.block, value)
        for over in loops:
            over.refuse(self.changes[frame.first_change :])
        # In `[y for _ in range(n)]`, every item is the same object.
        is_outer = isinstance(item, ast.Name) and item.id not in frame.scope.names
        twice = sharing.hidden(value.shares) if is_outer else frozenset()
        listed = ir.inline([ir.Let(items, None), *whole], items)
        return sharing.copied(listed, is_list=True, more=twice)

    def _default(self, function: Closure[Value], name: str, node: ast.expr) -> ir.Expr:
        outside = Frame(self.context, function.code, Scope())
        if isinstance(value := function.defaults.get(name), ir.Expr):
            return outside.current(node, value, function.seen)
        return _kept(outside.expression(node))

    def _inline(
        self, function: Closure[Value], listed: list[ir.Expr], named: dict[str, ir.Expr]
    ) -> ir.Expr:
        node, written = function.node, syntax.defaults(function.node).items()
        defaults = {name: self._default(function, name, each) for name, each in written}
        given = bind_function(function, defaults, listed, named)
        scope = Scope(function.scope, syntax.bound_names(node.body))
        frame = Frame(self.context, function.code, scope)
        frame.borrowed, earlier = set(given), len(self.context.writes)
        scope.names |= {name: ir.let(frame.block, name, v) for name, v in given.items()}
        with scoped(self.context, stack=push(self.context.stack, node, node.name)):
            frame.run([*node.body, ast.copy_location(ast.Return(), node)])
        if not frame.returns:
            raise LoweringError(f"'{node.name}' never returns")
        kind = types.join(*(each.value.type for each in frame.returns))
        inlined = ir.Inline(frame.block, type=kind)
        for each in frame.returns:
            each.value = self.converter.widen(each.value, kind)
            inlined.absorb(each.value)
        match frame.block:
            case [ir.Return(only)]:
                return only
        touched = (i for memory, _ in self.context.writes[earlier:] for i in memory)
        if any(identity.serial < frame.first_serial for identity in touched):
            return ir.let(self.block, node.name, inlined)
        return inlined


def _kept(value: ir.Expr) -> ir.Expr:
    """A constant or a default. Python would keep a change to it for the next call."""
    return sharing.having(value, value.shares | sharing.hidden(value.shares))
