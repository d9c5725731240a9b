"""Binds names, unpacks sequences, and changes lists."""

from __future__ import annotations

import ast
from abc import ABC

from opforge.frontend.composite import ir, operators, sharing, subscripts, types, writes
from opforge.frontend.composite.conversions import length, unpacked
from opforge.frontend.composite.expressions import Expressions, unstarred
from opforge.frontend.composite.iteration import check
from opforge.frontend.composite.signatures import plain
from opforge.frontend.values import LoweringError, located
from opforge.spec.diagnostics import count

Node = ast.expr | ast.stmt

LIST_METHODS = {"append": 1, "extend": 1, "insert": 2}
"""With the number of arguments that each takes."""

_STORE = "{0}[of::py::position({op}, {2}, of::py::len({0}))] = {1}"


class Assignments(Expressions, ABC):
    def _change(self, value: ir.Expr, name: str, node: Node) -> None:
        """Changes a value through a name. See Note [Changes in place]."""
        identities = sharing.own(value)
        if any(identity.serial == sharing.HIDDEN for identity in identities):
            raise LoweringError(
                "Python may show this change elsewhere too: a list has the value "
                "twice, or a helper keeps it; assign a new value, as in a = a + b"
            )
        if identities:
            self.changes.append(sharing.Change(identities, name, self.code.span(node)))
            self.observe(self.changes[-1:], but=name)

    def observe_writes(self, since: int) -> None:
        """What was written into a tensor is among the origins of its views too."""
        for memory, origins in self.context.writes[since:]:
            for value in self.scope.names.values():
                if isinstance(value, ir.Expr) and value.shares & memory:
                    value.origins |= origins

    def _tensor_under(self, target: ast.expr) -> ir.Expr | None:
        """The `x` of `x[i]`, if that is a tensor."""
        base = self.expression(target.value) if type(target) is ast.Subscript else None
        return base if base and base.type in types.TENSORS else None

    def _refuse_rebinding(self, name: str, value: ir.Expr) -> None:
        is_own = self.scope.parent is None and len(self.context.stack) == 1
        argument = self.context.written.get(name) if is_own else None
        if argument and not value.shares & argument.shares:
            raise LoweringError(
                f"this would not write to '{name}'; use copy_(), or give the new "
                "value another name"
            )

    def update(self, node: ast.AugAssign) -> None:
        """`a += b`, which changes a list or a tensor but replaces a number."""
        old, operand = self.expressions([node.target, node.value])
        if self._tensor_under(node.target):
            part = ir.call("{0}.clone()", types.TENSOR, old)
            changed = operators.in_place(self.converter, node.op, part, operand)
            return self.assign(node.target, changed)
        if old.type is types.TENSOR and writes.reaches_caller(self.context, old):
            call = operators.in_place(self.converter, node.op, old, operand)
            writes.in_place(self.context, self.block, call)
            return self.observe_writes(-1)
        if old.type in types.TENSORS:
            old = ir.let(self.block, "target", self.converter.widen(old, types.TENSOR))
        new = self.operate(node.op, old, operand)
        if old.type is types.TENSOR:
            rounded = ir.call("of::py::updated({*})", new.type, old, new)
            new = sharing.having(rounded, new.shares)
        match node.target:
            case ast.Name(name) | ast.Subscript(ast.Name(name)):
                self._change(old, name, node)
        self.assign(node.target, new)

    def list_method(self, name: str, method: str, node: ast.Call) -> None:
        values, taken = plain(self.arguments(node.args)), LIST_METHODS[method]
        if len(values) != taken or node.keywords:
            raise LoweringError(f"{method}() takes {count(taken, 'argument')}")
        if method == "extend":
            self.converter.as_list(values[0])
            items = self._own_list(name)
            longer = operators.binary(self.converter, ast.Add(), items, values[0])
            self._change(items, name, node)
            self.scope.names[name] = ir.let(self.block, name, longer)
        elif method == "insert":
            position = self.converter.expect(values[0], types.INT)
            self.edit(name, node, "of::py::insert({0}, {2}, {1})", values[1], position)
        else:
            self.edit(name, node, ir.APPEND, values[0], ir.NONE)

    def _own_list(self, name: str) -> ir.Expr:
        value = self.lookup(name)
        if not isinstance(value, ir.Expr) or not isinstance(value.type, types.Sequence):
            problem = "is not a list, and nothing else can be changed in place here"
        elif name in self.borrowed or name not in self.scope.names:
            problem = "belongs to other code; change a copy, from list()"
        else:
            return value
        raise LoweringError(f"'{name}' {problem}")

    def edit(
        self, name: str, node: Node, spelling: str, item: ir.Expr | None, at: ir.Expr
    ) -> None:
        """Changes a list. The spelling's operands are it, an item and a position."""
        items = self._own_list(name)
        self._change(items, name, node)
        listed = types.join(items.type, types.ListOf(item.type)) if item else items.type
        kind = types.ListOf(types.item_of(listed))
        if not (isinstance(items, ir.Var) and items.is_mutable and items.type == kind):
            shares = sharing.of_items(items) | sharing.new(types.depth(kind))
            copy = ir.Var(name, True, type=kind, origins=items.origins, shares=shares)
            self.block.append(ir.Let(copy, self.converter.widen(items, kind)))
            self.scope.names[name] = items = copy
        item = self.converter.widen(item, kind.item) if item else ir.NONE
        # An item that is assigned may well be the one that it replaces.
        if spelling != _STORE:
            items.shares |= sharing.repeated([items.shares, item.shares])
        items.absorb(item)
        self.block.append(ir.call(spelling, types.NONE, items, item, at))

    def assign(self, target: ast.expr, value: ir.Expr) -> None:
        with located(self.code, target):
            match target:
                case ast.Name(name):
                    self._bind(name, value)
                case ast.Tuple(targets) | ast.List(targets):
                    stars = [isinstance(each, ast.Starred) for each in targets]
                    inner = list(map(unstarred, targets))
                    names = (t.id if isinstance(t, ast.Name) else "item" for t in inner)
                    # Every item is worked out before any name changes.
                    pairs = zip(names, self.unpack(value, stars), strict=True)
                    items = [ir.let(self.block, *pair) for pair in pairs]
                    for each, item in zip(inner, items, strict=True):
                        self.assign(each, item)
                case ast.Subscript(_, index) if base := self._tensor_under(target):
                    indices = self.indices(index)
                    subscripts.store(self.context, self.block, base, indices, value)
                    self.observe_writes(-1)
                case ast.Subscript(ast.Name(name), index):
                    self._own_list(name)
                    self._refuse_rebinding(name, value)
                    position = self.converter.expect(self.expression(index), types.INT)
                    self.edit(name, target, _STORE, value, position)
                case _:
                    message = (
                        "only names, subscripts and the items of lists can be assigned"
                    )
                    raise LoweringError(message)

    def _bind(self, name: str, value: ir.Expr) -> None:
        self._refuse_rebinding(name, value)
        names, old = self.scope.names, self.scope.names.get(name)
        names[name] = held = ir.let(self.block, name, value)
        self.borrowed -= {name}
        if isinstance(held, ir.Var) and types.holds_tensors(held.type):
            held.shares = held.shares or sharing.new(0)
        if isinstance(old, ir.Expr):
            given_up = old.shares - held.shares
            sharing.release(given_up, names, self.block, self.first_serial)

    def unpack(self, value: ir.Expr, starred: list[bool]) -> list[ir.Expr]:
        """A value for each target. One that is starred takes a list."""
        converter, stars, needed = self.converter, sum(starred), starred.count(False)
        wanted = "at least " * stars + count(needed, "value")
        problem = f"expected {wanted} to unpack, not "
        if isinstance(value.type, types.TupleOf):
            given = len(value.type.items)
            if given < needed or (given > needed and not stars):
                raise LoweringError(f"{problem}{given}")
            held: ir.Expr = ir.pack(*unpacked(self.block, value))
        else:
            held = ir.let(self.block, "list", converter.as_list(value))
            size, op = length(held), ast.GtE() if stars else ast.Eq()
            has_enough = operators.binary(converter, op, size, ir.constant(needed))
            message = ir.call("c10::str({*})", types.STR, ir.constant(problem), size)
            self.block.append(check(has_enough, message))

        def part(at: int) -> ir.Expr:
            from_end = at - len(starred)
            if not starred[at]:
                index = from_end if any(starred[:at]) else at
                return subscripts.item(converter, held, ir.constant(index))
            bounds = map(ir.constant, (at, from_end + 1 or None, 1))
            rest = subscripts.sliced(converter, held, subscripts.Slice(*bounds))
            return sharing.copied(rest, is_list=True)

        return list(map(part, range(len(starred))))
