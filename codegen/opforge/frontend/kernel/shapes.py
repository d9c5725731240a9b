"""Lowers a declaration, `x: T[*A, N @ dim]`, to its size names and its checks."""

from __future__ import annotations

import ast
from dataclasses import dataclass, replace

from opforge import ir
from opforge.frontend import syntax
from opforge.frontend.kernel.accesses import Tensors
from opforge.frontend.scalar.statements import Statements
from opforge.frontend.values import LoweringError, Value, describe
from opforge.ir import builtins
from opforge.lower.partition import fill_stage
from opforge.spec.diagnostics import suggestion
from opforge.spec.dtypes import DType
from opforge.spec.limits import MAX_AXES

_INVERSES: dict[type, builtins.Builtin] = {
    ast.Add: builtins.SUBTRACT,
    ast.Sub: builtins.ADD,
    ast.Mult: builtins.FLOOR_DIVIDE,
}
_UNSOLVED = "a new size stands alone, or in a form such as '2 * D + 1'"


def declare(frame: Statements, tensors: Tensors, node: ast.AnnAssign) -> None:
    target, declared = node.target, node.annotation
    if not isinstance(target, ast.Name) or not isinstance(declared, ast.Subscript):
        message = "a declaration reads 'name: T[sizes]', or 'T[()]' with no axes"
        if node.value:
            cast = f"{ast.unparse(declared)}({ast.unparse(node.value)})"
            message += f"; for a variable, write '{ast.unparse(target)} = {cast}'"
        raise LoweringError(message)
    name, shape = target.id, declared.slice
    items = shape.elts if isinstance(shape, ast.Tuple) else [shape]
    if name in frame.scope.names and frame.scope.names[name] is None:
        return
    schema, in_helper = tensors.op.schema, len(frame.context.stack) > 1
    is_nested = frame.builder.statements is not tensors.top or bool(frame.scope.parent)
    is_taken = any(buffer.name == name for buffer in tensors.buffers)
    is_parameter = any(p.name == name for p in schema.arguments + schema.results)
    if is_nested and is_parameter and not in_helper:
        raise LoweringError(
            "the declaration of an argument or a result stands at the top of the body, "
            "or under an 'if' on 'is None', a dtype or a static value"
        )
    if is_taken and not in_helper:
        raise LoweringError(f"'{name}' is already declared")
    if len(items) > MAX_AXES:
        raise LoweringError(f"a declaration has at most {MAX_AXES} sizes and groups")
    text = f"[{', '.join(map(ast.unparse, items))}]"
    declaration = _Declaration(frame, tensors, name, text)
    lower = declaration.lower_local if is_nested or is_taken else declaration.lower
    lower(node, declared.value, items)


@dataclass
class _Declaration:
    frame: Statements
    tensors: Tensors
    name: str
    text: str

    def lower(
        self, node: ast.AnnAssign, dtype: ast.expr, items: list[ast.expr]
    ) -> None:
        frame, top, start = self.frame, self.tensors.top, node.value
        error = frame.code.error
        (role, slot), (element, loaded) = self._role(), self._element(dtype)
        for item in items:
            if message := _malformed(item):
                raise error(item, message)
        parts = list(map(_size_and_place, items))
        items = [size for size, _ in parts]
        places = tuple(self._integer(at, "place") if at else None for _, at in parts)
        is_given = role is ir.Role.ARGUMENT
        if is_given and start:
            raise error(start, "an argument has its own values to start with")
        new = [i for i in items if isinstance(i, ast.Starred) and self._unbound(i)]
        if is_given and len(new) > (2 if any(places) else 1):
            message = "nothing says where this group starts; place an axis with '@'"
            raise error(new[-1], message)

        position = len(top)
        axes = [
            self._bind(item, slot, axis) if is_given else self._size(item)
            for axis, item in enumerate(items)
        ]
        shape = tuple(a.count if isinstance(a, ir.Group) else a for a in axes)
        groups = tuple(a if isinstance(a, ir.Group) else None for a in axes)
        is_written = any(a.name == self.name for a in self.tensors.op.schema.written)
        buffer = ir.Buffer(self.name, role, element, loaded, shape, groups, slot)
        buffer = replace(buffer, is_read_only=is_given and not is_written)
        first = self._start(buffer, start, frame.evaluate(start)) if start else None
        sizes, span = () if is_given else shape, frame.code.span(node.target)
        declared = ir.Declare(
            buffer, sizes, places, first, self.text, span, is_authored=True
        )
        top.insert(position if is_given else len(top), declared)
        self.tensors.buffers.append(buffer)
        frame.scope.names[self.name] = buffer

    def lower_local(
        self, node: ast.AnnAssign, dtype: ast.expr, items: list[ast.expr]
    ) -> None:
        """An array that starts afresh each time. See lower/local_arrays.py."""
        frame, (_, loaded) = self.frame, self._element(dtype)
        for item in items:
            if message := _malformed(item):
                raise frame.code.error(item, message)
            if _size_and_place(item)[1]:
                raise frame.code.error(
                    item, "a local array has no axes to place with '@'"
                )
        axes = list(map(self._size, items))
        shape = tuple(a.count if isinstance(a, ir.Group) else a for a in axes)
        groups = tuple(a if isinstance(a, ir.Group) else None for a in axes)
        array = ir.Buffer(self.name, ir.Role.TEMPORARY, loaded, loaded, shape, groups)
        span = frame.code.span(node.target)
        start = frame.evaluate(node.value) if node.value else ir.constant(0, loaded)
        frame.builder.emit(ir.Declare(array, shape, text=self.text, span=span))
        if isinstance(start, tuple):
            if not shape or not all(isinstance(size, ir.Const) for size in shape):
                message = "only an array whose sizes are static can start as a tuple"
                raise frame.code.error(node.value or node.target, message)
            self.tensors.store(array, (), start, None, span)
        else:
            fill = fill_stage(
                array, self._start(array, node.value or node.target, start)
            )
            *read, store = fill.body.statements
            assert isinstance(store, ir.Store)
            located = replace(store, span=span)
            frame.builder.statements += ir.nest(ir.ranges(fill), *read, located)
        frame.scope.names[self.name] = array

    def _role(self) -> tuple[ir.Role, int]:
        schema = self.tensors.op.schema
        for slot, parameter in enumerate(schema.arguments + schema.results):
            if parameter.name == self.name:
                if not parameter.is_tensor:
                    raise LoweringError(f"'{self.name}' is not a tensor")
                is_argument = slot < len(schema.arguments)
                return ir.Role.ARGUMENT if is_argument else ir.Role.RESULT, slot
        return ir.Role.TEMPORARY, self.tensors.next_slot()

    def _element(self, node: ast.expr) -> tuple[DType | str, DType]:
        if not isinstance(dtype := self.frame.evaluate(node), DType):
            message = f"expected a dtype, not {describe(dtype)}"
            raise self.frame.code.error(node, message)
        if isinstance(node, ast.Name) and node.id in self.frame.context.types:
            return node.id, dtype.compute
        self.frame.builder.depends_on_half |= dtype is not dtype.compute
        return dtype, dtype.compute

    def _unbound(self, node: ast.expr) -> list[ast.Name]:
        local, names = self.frame.scope.local, self.frame.scope.names
        return [n for n in syntax.names_in(node) if n.id in local and n.id not in names]

    def _integer(self, node: ast.expr, name: str) -> ir.Expr:
        arithmetic, error = self.frame.arithmetic, self.frame.code.error
        for unknown in self._unbound(node):
            message = f"no declaration of an argument has given '{unknown.id}' yet"
            raise error(unknown, message + suggestion(unknown.id, self.tensors.sizes))
        if isinstance(value := self.frame.evaluate(node), ir.Group):
            raise error(node, f"'{value.name}' is a group; write '*{value.name}'")
        if isinstance(value, DType) or not arithmetic.default(value).is_int:
            raise error(node, f"expected an integer, not {describe(value)}")
        return self.frame.builder.bind(arithmetic.index(value), name)

    def _group(self, item: ast.Starred) -> ir.Group:
        if unknown := self._unbound(item):
            message = f"no declaration of an argument has given '*{unknown[0].id}' yet"
        elif isinstance(group := self.frame.evaluate(item.value), ir.Group):
            return group
        else:
            message = f"'*' takes a group of axes, not {describe(group)}"
        raise self.frame.code.error(item, message)

    def _size(self, item: ast.expr) -> ir.Group | ir.Expr:
        if isinstance(item, ast.Starred):
            return self._group(item)
        size = self._integer(item, f"{self.name}_size")
        claim = f"{self.name} would have shape {self.text}, but {ast.unparse(item)} is "
        self.frame.builder.check(size >= 0, _escaped(claim) + "{}", size)
        return size

    def _bind(self, item: ast.expr, slot: int, axis: int) -> ir.Group | ir.Expr:
        """Binds the size that an argument's axis is the first to name, or checks it."""
        frame, groups, unbound = self.frame, self.tensors.groups, self._unbound(item)
        given = ir.Read(slot, f"{self.name}_size", DType.i64, ir.Field.SIZE, axis)
        if isinstance(item, ast.Starred):
            if unbound and isinstance(item.value, ast.Name):
                name = item.value.id
                groups.append(ir.Group(name, len(groups), ir.index(name)))
                frame.builder.emit(ir.Let(groups[-1].count, given))
                frame.scope.names[name] = groups[-1]
            return self._group(item)
        if len(unbound) > 1:
            raise frame.code.error(item, "one axis can give only one new size")
        if unbound:
            self._solve(item, given)
        size = self._integer(item, f"{self.name}_size")
        if not unbound:
            self._expect(ir.equal(given, size), item, "= {}", size, given)
        return size

    def _solve(self, item: ast.expr, given: ir.Expr) -> None:
        """Gives the one new name in `item` the value for which `item` is `given`."""
        op: ast.operator
        node, value = item, given
        while not isinstance(node, ast.Name):
            match node:
                case ast.BinOp(new, ast.Sub() as op, old) if self._unbound(new):
                    pass
                case ast.BinOp(a, ast.Add() | ast.Mult() as op, b):
                    new, old = (a, b) if self._unbound(a) else (b, a)
                case _:
                    raise self.frame.code.error(item, _UNSOLVED)
            other = self._integer(old, "factor" if type(op) is ast.Mult else "offset")
            if isinstance(op, ast.Mult):
                is_positive = ir.call(builtins.GREATER, other, ir.ZERO)
                divides = is_positive & ir.equal(value % other, 0)
                self._expect(divides, item, "divisible by {}", other, given)
            node, value = new, ir.call(_INVERSES[type(op)], value, other)
        if value is not given:
            self._expect(value >= 0, item, f"and {node.id} >= 0", given)
        self._name(node.id, value)

    def _name(self, name: str, value: ir.Expr) -> None:
        builder, names = self.frame.builder, self.frame.scope.names
        var = names[name] = self.tensors.sizes[name] = ir.index(name)
        builder.emit(ir.Let(var, value))
        for static in (s for s in self.tensors.op.statics if s.name == name):
            if not static.others:
                listed = ", ".join(map(str, static.values))
                message = f"the size {name} of {self.name} must be one of {listed}"
                allowed = (ir.equal(var, int(each)) for each in static.values)
                builder.check(ir.disjunction(allowed), message + ", not {}", var)
            if name in self.tensors.fixed:
                fixed = names[name] = ir.integer(self.tensors.fixed[name])
                builder.emit(ir.Assumption(ir.equal(var, fixed), "", (), static.others))

    def _expect(
        self, holds: ir.Expr, item: ast.expr, demand: str, *shown: ir.Expr
    ) -> None:
        message = _escaped(f"{self.name} must have shape {self.text}")
        if isinstance(item, ast.Constant):
            shown = shown[-1:]
        else:
            message += f" with {_escaped(ast.unparse(item))} {demand}"
        self.frame.builder.check(holds, message + ", but its size there is {}", *shown)

    def _start(
        self, buffer: ir.Buffer, node: ast.expr, value: Value
    ) -> ir.Expr | ir.Buffer:
        builder = self.frame.builder
        if not isinstance(value, ir.Buffer):
            return builder.bind(self.tensors.element(buffer, value), "start")
        if value.groups != buffer.groups:
            message = f"'{value.name}' is declared with other axes than {self.text}"
            raise self.frame.code.error(node, message)
        self.tensors.element(buffer, ir.Undefined(value.type))
        message = f"{self.name} starts as {value.name}, "
        message += "but has size {} where that has size {}"
        for own, other in zip(buffer.shape, value.shape, strict=True):
            if own is not other:
                builder.check(ir.equal(own, other), message, own, other)
        return value


def _malformed(item: ast.expr) -> str | None:
    match item:
        case ast.Constant(value) if value is Ellipsis:
            return "for any number of axes, name a group, as in '*B'"
        case ast.Slice() | ast.Constant(str()):
            return "an axis takes a size or a bare name for one, such as N"
        case ast.Starred(ast.BinOp(_, ast.MatMult(), _)):
            return "'@' places one axis, not a group"
        case ast.BinOp(ast.BinOp(_, ast.MatMult(), _), _, _):
            return "put the place in brackets, as in 'N @ (dim + 1)'"
    return None


def _size_and_place(item: ast.expr) -> tuple[ast.expr, ast.expr | None]:
    match item:
        case ast.BinOp(size, ast.MatMult(), place):
            return size, place
        case ast.BinOp(left, op, right) if (parts := _size_and_place(right))[1]:
            # Python reads `N + M @ dim` as `N + (M @ dim)`.
            return ast.copy_location(ast.BinOp(left, op, parts[0]), item), parts[1]
    return item, None


def _escaped(text: str) -> str:
    return text.replace("{", "{{")
