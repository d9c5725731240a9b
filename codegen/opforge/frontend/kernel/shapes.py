"""Lowers a declaration, `x: T[*A, N @ dim]`, to its size names and its checks."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from opforge import ir
from opforge.frontend.kernel import accesses
from opforge.frontend.scalar.statements import Statements
from opforge.frontend.values import LoweringError, describe, number
from opforge.ir import builder as build
from opforge.ir import builtins
from opforge.spec.diagnostics import Diagnostic, suggestion
from opforge.spec.dtypes import DType
from opforge.spec.limits import MAX_AXES

_ZERO = build.constant(0, DType.i64)


def declare(frame: Statements, node: ast.AnnAssign) -> None:
    tensors = frame.context.tensors
    if not tensors:
        raise LoweringError("the language has no such statement")
    match node:
        case ast.AnnAssign(ast.Name(name), ast.Subscript(dtype, shape), start):
            items = shape.elts if isinstance(shape, ast.Tuple) else [shape]
        case _:
            raise LoweringError(
                "a declaration reads 'name: T[sizes]', or 'T[()]' with no axes"
            )
    if name in frame.scope.names and frame.scope.names[name] is None:
        return
    if frame.builder.statements is not tensors.top or frame.scope.parent:
        raise LoweringError(
            "a declaration stands at the top of the body, or under an 'if' on "
            "'is None', a dtype or a static value"
        )
    if any(buffer.name == name for buffer in tensors.buffers):
        raise LoweringError(f"'{name}' is already declared")
    if len(items) > MAX_AXES:
        raise LoweringError(f"a declaration has at most {MAX_AXES} sizes and groups")
    text = f"[{', '.join(map(ast.unparse, items))}]"
    _Declaration(frame, tensors, node, name, text).lower(dtype, items, start)


@dataclass
class _Declaration:
    frame: Statements
    tensors: accesses.Tensors
    node: ast.AnnAssign
    name: str
    text: str

    def lower(
        self, dtype: ast.expr, items: list[ast.expr], start: ast.expr | None
    ) -> None:
        frame, top = self.frame, self.tensors.top
        role, slot = self._role()
        element, loaded = self._element(dtype)
        for item in items:
            self._check_form(item)
        parts = list(map(_size_and_place, items))
        items = [size for size, _ in parts]
        places = tuple(self._integer(at, "place") if at else None for _, at in parts)
        is_given = role is ir.Role.ARGUMENT
        if is_given and start:
            raise self._diagnostic(
                start, "an argument has its own values to start with"
            )
        self._check_groups(items, any(places), is_given)

        position = len(top)
        axes = [
            self._bind(item, slot, axis) if is_given else self._size(item)
            for axis, item in enumerate(items)
        ]
        shape = tuple(a.count if isinstance(a, ir.Group) else a for a in axes)
        groups = tuple(a if isinstance(a, ir.Group) else None for a in axes)
        buffer = ir.Buffer(
            self.name, role, element, loaded, shape, groups, slot, is_read_only=is_given
        )
        first = self._start(buffer, start) if start else None
        sizes, span = () if is_given else shape, frame.code.span(self.node.target)
        declared = ir.Declare(
            buffer, sizes, places, first, self.text, span, is_authored=True
        )
        top.insert(position if is_given else len(top), declared)
        self.tensors.buffers.append(buffer)
        frame.scope.names[self.name] = buffer

    def _diagnostic(self, node: ast.expr, message: str) -> Diagnostic:
        return Diagnostic(self.frame.code.span(node), message)

    def _check_form(self, item: ast.expr) -> None:
        match item:
            case ast.Constant(value) if value is Ellipsis:
                message = "for any number of axes, name a group, as in '*B'"
            case ast.Slice() | ast.Constant(str()):
                message = "an axis takes a size or a bare name for one, such as N"
            case ast.Starred(ast.BinOp(_, ast.MatMult(), _)):
                message = "'@' places one axis, not a group"
            case ast.BinOp(ast.BinOp(_, ast.MatMult(), _), _, _):
                message = "put the place in brackets, as in 'N @ (dim + 1)'"
            case _:
                return
        raise self._diagnostic(item, message)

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
        dtype = self.frame.evaluate(node)
        if not isinstance(dtype, DType):
            raise self._diagnostic(node, f"expected a dtype, not {describe(dtype)}")
        if isinstance(node, ast.Name) and node.id in self.frame.context.types:
            return node.id, dtype.compute
        self.frame.builder.depends_on_half |= dtype is not dtype.compute
        return dtype, dtype.compute

    def _integer(self, node: ast.expr, name: str) -> ir.Expr:
        for unknown in self._unbound(node):
            hint = suggestion(unknown.id, self.tensors.sizes)
            message = (
                f"no declaration of an argument has given '{unknown.id}' yet{hint}"
            )
            raise self._diagnostic(unknown, message)
        arithmetic, value = self.frame.arithmetic, self.frame.evaluate(node)
        if isinstance(value, ir.Group):
            raise self._diagnostic(
                node, f"'{value.name}' is a group; write '*{value.name}'"
            )
        if isinstance(value, DType) or not arithmetic.default(number(value)).is_int:
            raise self._diagnostic(node, f"expected an integer, not {describe(value)}")
        return self.frame.builder.bind(arithmetic.index(number(value)), name)

    def _unbound(self, node: ast.expr) -> list[ast.Name]:
        scope = self.frame.scope
        return [
            name
            for name in ast.walk(node)
            if isinstance(name, ast.Name)
            and name.id in scope.local
            and name.id not in scope.names
        ]

    def _check_groups(
        self, items: list[ast.expr], is_placed: bool, binds: bool
    ) -> None:
        new = [i for i in items if isinstance(i, ast.Starred) and self._unbound(i)]
        if binds and len(new) > (2 if is_placed else 1):
            message = "nothing says where this group starts; place an axis with '@'"
            raise self._diagnostic(new[-1], message)

    def _group(self, item: ast.Starred) -> ir.Group:
        if unknown := self._unbound(item):
            message = f"no declaration of an argument has given '*{unknown[0].id}' yet"
            raise self._diagnostic(item, message)
        group = self.frame.evaluate(item.value)
        if not isinstance(group, ir.Group):
            raise self._diagnostic(
                item, f"'*' takes a group of axes, not {describe(group)}"
            )
        return group

    def _size(self, item: ast.expr) -> ir.Group | ir.Expr:
        if isinstance(item, ast.Starred):
            return self._group(item)
        size = self._integer(item, f"{self.name}_size")
        self.frame.builder.check(
            build.call(builtins.GREATER_EQUAL, size, _ZERO),
            f"{self.name} would have shape {self._escaped(self.text)}, "
            f"but {self._escaped(ast.unparse(item))} is {{}}",
            size,
        )
        return size

    def _bind(self, item: ast.expr, slot: int, axis: int) -> ir.Group | ir.Expr:
        """Binds the size that an argument's axis is the first to name, or checks it."""
        frame, tensors = self.frame, self.tensors
        given = ir.Read(slot, f"{self.name}_size", DType.i64, ir.Field.SIZE, axis)
        unbound = self._unbound(item)
        match item:
            case ast.Starred(ast.Name(name)) if unbound:
                group = ir.Group(name, len(tensors.groups), ir.Var(name, DType.i64))
                frame.builder.emit(ir.Let(group.count, given))
                tensors.groups.append(group)
                frame.scope.names[name] = group
                return group
            case ast.Starred():
                return self._group(item)
        if len(unbound) > 1:
            raise self._diagnostic(item, "one axis can give only one new size")
        if unbound:
            self._solve(item, given, item, given)
        size = self._integer(item, f"{self.name}_size")
        if not unbound:
            equal = build.call(builtins.EQUAL, given, size)
            self._expect(equal, item, "= {}", size, given)
        return size

    def _solve(
        self, node: ast.expr, value: ir.Expr, item: ast.expr, given: ir.Expr
    ) -> None:
        """Gives the one new name in `node` the value for which `node` is `value`."""
        match node:
            case ast.Name(name):
                if value is not given:
                    natural = build.call(builtins.GREATER_EQUAL, value, _ZERO)
                    self._expect(natural, item, f"and {name} >= 0", given)
                self._name(name, value)
                return
            case ast.BinOp(left, ast.Add() | ast.Mult() as op, right):
                new, old = (left, right) if self._unbound(left) else (right, left)
            case ast.BinOp(new, ast.Sub() as op, old) if self._unbound(new):
                pass
            case _:
                message = "a new size stands alone, or in a form such as '2 * D + 1'"
                raise self._diagnostic(item, message)
        other = self._integer(old, "part")
        if isinstance(op, ast.Mult):
            divides = build.conjunction(
                build.call(builtins.GREATER, other, _ZERO),
                build.call(
                    builtins.EQUAL, build.call(builtins.MODULO, value, other), _ZERO
                ),
            )
            self._expect(divides, item, "divisible by {}", other, given)
        inverse = {ast.Mult: builtins.FLOOR_DIVIDE, ast.Add: builtins.SUBTRACT}
        undo = inverse.get(type(op), builtins.ADD)
        self._solve(new, build.call(undo, value, other), item, given)

    def _name(self, name: str, value: ir.Expr) -> None:
        builder, names = self.frame.builder, self.frame.scope.names
        var = names[name] = self.tensors.sizes[name] = ir.Var(name, DType.i64)
        builder.emit(ir.Let(var, value))

        def equals(choice: object) -> ir.Expr:
            assert isinstance(choice, int)
            return build.call(builtins.EQUAL, var, build.constant(choice, DType.i64))

        for static in (s for s in self.tensors.op.statics if s.name == name):
            if not static.others:
                listed = ", ".join(map(str, static.values))
                message = f"the size {name} of {self.name} must be one of {listed}"
                allowed = build.disjunction(map(equals, static.values))
                builder.check(allowed, message + ", not {}", var)
            if (fixed := self.tensors.fixed.get(name)) is not None:
                builder.emit(ir.Assumption(equals(fixed), "", (), static.others))
                names[name] = build.constant(fixed, DType.i64)

    def _expect(
        self, condition: ir.Expr, item: ast.expr, demand: str, *values: ir.Expr
    ) -> None:
        shape, size = self._escaped(self.text), self._escaped(ast.unparse(item))
        message = f"{self.name} must have shape {shape} with {size} {demand}"
        if isinstance(item, ast.Constant):
            message, values = f"{self.name} must have shape {shape}", values[-1:]
        message += ", but its size there is {}"
        self.frame.builder.check(condition, message, *values)

    @staticmethod
    def _escaped(text: str) -> str:
        return text.replace("{", "{{")

    def _start(self, buffer: ir.Buffer, node: ast.expr) -> ir.Expr | ir.Buffer:
        frame, value = self.frame, self.frame.evaluate(node)
        if not isinstance(value, ir.Buffer):
            first = accesses.element(frame.arithmetic, buffer, value)
            return frame.builder.bind(first, "start")
        if value.groups != buffer.groups:
            message = f"'{value.name}' is declared with other axes than {self.text}"
            raise self._diagnostic(node, message)
        accesses.element(frame.arithmetic, buffer, ir.Undefined(value.type))
        for own, other in zip(buffer.shape, value.shape, strict=True):
            if own is not other:
                frame.builder.check(
                    build.call(builtins.EQUAL, own, other),
                    f"{self.name} starts as {value.name}, "
                    "but has size {} where that has size {}",
                    *(own, other),
                )
        return value


def _size_and_place(item: ast.expr) -> tuple[ast.expr, ast.expr | None]:
    match item:
        case ast.BinOp(size, ast.MatMult(), place):
            return size, place
        case ast.BinOp(left, op, right) if (parts := _size_and_place(right))[1]:
            # Python reads `N + M @ dim` as `N + (M @ dim)`.
            return ast.copy_location(ast.BinOp(left, op, parts[0]), item), parts[1]
    return item, None
