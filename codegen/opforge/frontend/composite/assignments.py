"""Binds names, unpacks sequences, and changes lists."""

from __future__ import annotations

import ast
from abc import ABC

from opforge.frontend.composite import (
    ir,
    iteration,
    operators,
    sharing,
    subscripts,
    types,
)
from opforge.frontend.composite.context import Context, Scope
from opforge.frontend.composite.conversions import append, length, unpacked
from opforge.frontend.composite.expressions import Expressions
from opforge.frontend.composite.types import INT, ListOf, TupleOf
from opforge.frontend.syntax import Code
from opforge.frontend.values import LoweringError
from opforge.spec.diagnostics import count


class Assignments(Expressions, ABC):
    def __init__(self, context: Context, code: Code, scope: Scope) -> None:
        super().__init__(context, code, scope)
        self.block: ir.Block = []

    def change(self, value: ir.Expr, name: str, node: ast.expr | ast.stmt) -> None:
        """Changes a value through a name. See Note [Changes in place]."""
        if not (identities := sharing.own(value)):
            return
        if sharing.is_hidden(identities):
            raise LoweringError(
                "Python may show this change elsewhere too: a list has the value "
                "twice, or a helper keeps it; assign a new value, as in a = a + b"
            )
        change = sharing.Change(identities, name, self.code.span(node))
        self.context.changes.append(change)
        for other, held in self.scope.names.items():
            if other != name:
                self.scope.names[other] = change.seen_by(held)

    def update(self, node: ast.AugAssign) -> None:
        """`a += b`, which changes a list or a tensor but replaces a number."""
        old, operand = self.expressions([node.target, node.value])
        if old.type in types.TENSORS:
            old = ir.let(self.block, "target", self.converter.widen(old, types.TENSOR))
        new = self.operate(node.op, old, operand)
        if old.type is types.TENSOR:
            new = ir.sharing(
                ir.call("of::py::updated({0}, {1})", new.type, old, new), ir.shares(new)
            )
        match node.target:
            case ast.Name(name) | ast.Subscript(ast.Name(name)):
                self.change(old, name, node)
        self.assign(node.target, new)

    def list_method(
        self, name: str, method: str, values: list[ir.Expr], node: ast.expr | ast.stmt
    ) -> None:
        if method == "extend":
            self.converter.as_list(values[0])
            items = self._own_list(name)
            longer = operators.binary(self.converter, ast.Add(), items, values[0])
            self.change(items, name, node)
            self.scope.names[name] = ir.let(self.block, name, longer)
        elif method == "insert":
            position = self.converter.expect(values[0], INT)
            self.edit(name, "of::py::insert({0}, {1}, {2})", node, position, values[1])
        else:
            self.block.append(append(*self._editable(name, values[0], node)))

    def _own_list(self, name: str) -> ir.Expr:
        value = self.lookup(name)
        if not isinstance(value, ir.Expr) or not isinstance(
            value.type, ListOf | TupleOf
        ):
            raise LoweringError(
                f"'{name}' is not a list, and nothing else can be changed in place here"
            )
        if name in self.scope.borrowed or name not in self.scope.names:
            raise LoweringError(
                f"'{name}' belongs to other code; change a copy, from list()"
            )
        return value

    def _editable(
        self, name: str, item: ir.Expr | None, node: ast.expr | ast.stmt
    ) -> tuple[ir.Var, ir.Expr]:
        """A list as a variable that can hold an item, and the item in its type."""
        items = self._own_list(name)
        self.change(items, name, node)
        kind = self.converter.as_list(items, item.type if item else INT)[1]
        kind = types.join(kind, item.type) if item else kind
        if not (isinstance(items, ir.Var) and items.is_mutable) or items.type != ListOf(
            kind
        ):
            copy = ir.Var(name, ListOf(kind), ir.origins(items), is_mutable=True)
            copy.shares = ir.shares(items) - sharing.own(items)
            copy.shares |= {ir.Identity(types.depth(copy.type), sharing.now())}
            self.block.append(ir.Let(copy, self.converter.widen(items, copy.type)))
            self.scope.names[name] = items = copy
        assert isinstance(items, ir.Var)
        item = self.converter.widen(item, kind) if item else ir.NONE
        items.origins |= ir.origins(item)
        # An item that is assigned may well be the one that it replaces.
        if not isinstance(node, ast.Subscript):
            items.shares |= sharing.repeated([items.shares, ir.shares(item)])
        items.shares |= ir.shares(item)
        return items, item

    def edit(
        self,
        name: str,
        spelling: str,
        node: ast.expr | ast.stmt,
        position: ir.Expr,
        item: ir.Expr | None = None,
    ) -> None:
        items, item = self._editable(name, item, node)
        self.block.append(ir.Do(ir.call(spelling, types.NONE, items, position, item)))

    def assign(self, target: ast.expr, value: ir.Expr) -> None:
        with self.at(target):
            match target:
                case ast.Name(name):
                    self._bind_name(name, value)
                case ast.Tuple(targets) | ast.List(targets):
                    stars = [isinstance(each, ast.Starred) for each in targets]
                    inner = [
                        t.value if isinstance(t, ast.Starred) else t for t in targets
                    ]
                    names = [t.id if isinstance(t, ast.Name) else "item" for t in inner]
                    # Every item is worked out before any name changes.
                    items = [
                        ir.let(self.block, *pair)
                        for pair in zip(names, self.unpack(value, stars), strict=True)
                    ]
                    for each, item in zip(inner, items, strict=True):
                        self.assign(each, item)
                case ast.Subscript(ast.Name(name), index):
                    self._own_list(name)
                    position = self.converter.expect(self.expression(index), INT)
                    at = "of::py::position({op}, {1}, of::py::len({0}))"
                    self.edit(name, f"{{0}}[{at}] = {{2}}", target, position, value)
                case _:
                    raise LoweringError(
                        "only names and the items of lists can be assigned"
                    )

    def _bind_name(self, name: str, value: ir.Expr) -> None:
        names, old = self.scope.names, self.scope.names.get(name)
        names[name] = held = ir.let(self.block, name, value)
        self.scope.borrowed -= {name}
        if isinstance(held, ir.Var) and not held.shares:
            held.shares = frozenset([ir.Identity(0, sharing.now())])
        if isinstance(old, ir.Expr):
            given_up = ir.shares(old) - ir.shares(held)
            sharing.release(given_up, names, self.block, self.first_serial)

    def unpack(self, value: ir.Expr, starred: list[bool]) -> list[ir.Expr]:
        """A value for each target. One that is starred takes a list."""
        targets, stars = len(starred), [i for i, flag in enumerate(starred) if flag]
        if len(stars) > 1:
            raise LoweringError("an assignment has at most one '*'")
        needed = targets - len(stars)
        wanted = "at least " * len(stars) + count(needed, "value")
        if isinstance(value.type, TupleOf):
            given = len(value.type.items)
            if given < needed or (given > needed and not stars):
                raise LoweringError(f"expected {wanted} to unpack, not {given}")
            held: ir.Expr = ir.pack(*unpacked(self.block, value))
        else:
            held = ir.let(self.block, "list", self.converter.as_list(value)[0])
            size, op = length(held), ast.GtE() if stars else ast.Eq()
            has_enough = operators.binary(self.converter, op, size, ir.constant(needed))
            text = ir.constant(f"expected {wanted} to unpack, not ")
            message = ir.call("c10::str({0}, {1})", types.STR, text, size)
            self.block.append(iteration.check(has_enough, message))
        items = []
        for position in range(targets):
            from_end = position - targets
            if position in stars:
                stop = ir.constant(from_end + 1 or None)
                part = subscripts.Slice(ir.constant(position), stop, ir.constant(1))
                rest = subscripts.sliced(self.converter, held, part)
                items.append(sharing.copied(rest, is_list=True))
            else:
                index = from_end if stars and position > stars[0] else position
                items.append(subscripts.item(self.converter, held, ir.constant(index)))
        return items
