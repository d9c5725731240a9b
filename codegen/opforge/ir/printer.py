"""Prints the IR as text for people to read. Nothing parses it.

    argument x: T[M, N]
    M: i64 = x.size(0)
    N: i64 = x.size(1)
    result y: T[M]
    for m in grid(0, M):
        for n in grid(0, N) reducing(+, total: f32 = 0.0):
            x_value: f32 = x[m, n]
            yield x_value * x_value
        y[m] = sqrt(total)

A loop over `range` is sequential, one over `grid` runs in any order, and one over
`lanes` is vectorized. Variables and buffers that share a name are numbered in the order
in which they appear (`total`, `total.1`), so equal IR always gives equal text.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import assert_never

from opforge import ir
from opforge.ir import builtins
from opforge.ir.builtins import Builtin
from opforge.ir.programs import Program
from opforge.spec.dtypes import DType

_INDENT = "    "
_LOOPS = {ir.Order.SEQUENTIAL: "range", ir.Order.ANY: "grid", ir.Order.LANES: "lanes"}


def to_text(code: Program | ir.Function | ir.Block) -> str:
    return "\n".join(Printer().lines(code))


class Printer:
    """Gives a variable or a buffer the same name in everything that it prints."""

    def __init__(self) -> None:
        self._names: dict[ir.Var | ir.Buffer, str] = {}
        self._counts: Counter[str] = Counter()
        self._slots: dict[int, ir.Buffer] = {}

    def name(self, named: ir.Var | ir.Buffer) -> str:
        if named not in self._names:
            count = self._counts[named.name]
            self._counts[named.name] += 1
            self._names[named] = f"{named.name}.{count}" if count else named.name
        return self._names[named]

    def lines(self, code: Program | ir.Function | ir.Block) -> list[str]:
        if isinstance(code, ir.Function):
            inputs = self._typed(*code.inputs.values())
            header = f"def element[{code.dtype}]({inputs})"
            return list(self._suite(header, code.body))
        return list(self._block(code.body if isinstance(code, Program) else code))

    def statement(self, statement: ir.Statement) -> Iterator[str]:
        match statement:
            case ir.Let(var, value):
                yield f"{self._typed(var)} = {self.expr(value)}"
            case ir.Assumption(condition):
                yield f"assume({self.expr(condition)})"
            case ir.Check(condition, message, values):
                items = self.expr(condition), repr(message), *map(self.expr, values)
                yield f"check({', '.join(items)})"
            case ir.If(condition, then, otherwise, results):
                header = f"{self._assigning(results)}if {self.expr(condition)}"
                yield from self._suite(header, then)
                if otherwise.statements or otherwise.yields:
                    yield from self._suite("else", otherwise)
            case ir.Loop(test=test, body=body):
                yield from self._suite(f"while{self._carried(statement)}", test)
                yield from self._suite("do", body)
            case ir.For(index, start, stop, body, order):
                is_scan = statement.is_scan and order is ir.Order.SEQUENTIAL
                kind = "scan" if is_scan else _LOOPS[order]
                kind = (kind, "rising_lanes", "falling_lanes")[statement.sweep]
                header = f"for {self._index(index)} in {kind}"
                header += f"({self._list(start, stop)}){self._carried(statement)}"
                if statement.specialization is not ir.Specialization.NONE:
                    header += f" specialized({statement.specialization.name.lower()})"
                yield from self._suite(header, body)
            case ir.Invoke(op, dtype, operands, results, _, where):
                call = f"{op.name}[{dtype}]({', '.join(map(self._operand, operands))})"
                yield f"{self._assigning(results)}invoke {call}{self._where(where)}"
            case ir.Declare():
                yield self._declare(statement)
            case ir.Load(var, _, _, where):
                element = self._element(statement)
                yield f"{self._typed(var)} = {element}{self._where(where)}"
            case ir.Store():
                yield self._store(statement)
            case ir.Stage():
                yield from self._stage(statement)
            case ir.Invert(inverses):
                for inverse in inverses:
                    tables = f"{self.name(inverse.starts)}, {self.name(inverse.order)}"
                    yield f"{tables} = invert({self.name(inverse.keys)})"
            case ir.Routine(name, buffers, values):
                items = *map(self.name, buffers), *map(self.expr, values)
                yield f"runtime.{name}({', '.join(items)})"
            case ir.Allocate(buffer, sizes, home):
                space = buffer.space.name.lower()
                text = f"allocate {space} {self.name(buffer)}: {buffer.element}"
                text += f" for {self.name(home)}" if home else f"[{self._list(*sizes)}]"
                yield text
            case ir.Prefetch(_, _, index, stop):
                at = index and f" at {self.name(index)} + 1 < {self._nested(stop)}"
                yield f"prefetch {self._element(statement)}{at or ''}"
            case ir.LookAhead(var):
                yield f"{self._typed(var)} = look_ahead({self._element(statement)})"
            case ir.ForEachLane(body, results):
                yield from self._suite(f"{self._assigning(results)}for each lane", body)
            case ir.Speculate(body):
                yield from self._suite("speculate", body)
            case ir.Prefix(var, first, way, _, term, scale, resets):
                parts = {"first": first, "term": term, "scale": scale, "resets": resets}
                given = (f"{name}={self.expr(x)}" for name, x in parts.items() if x)
                yield f"{self._typed(var)} = prefix({way}, {', '.join(given)})"
            case ir.Relay(results, first, body):
                header = f"{self._assigning(results)}relay({self._list(*first)})"
                yield from self._suite(header, body)
            case ir.Barrier():
                yield "barrier"
            case _:
                assert_never(statement)

    def expr(self, expr: ir.Expr) -> str:
        match expr:
            case ir.Var():
                return self.name(expr)
            case ir.Const(value):
                return repr(value)
            case ir.Undefined():
                return "undefined"
            case ir.Read():
                return self._read(expr)
            case ir.Call(builtins.INVERT, (operand,)) if expr.type is DType.bool:
                return f"not {self._nested(operand)}"
            case ir.Call(builtin, (operand,)) if _is_operator(builtin):
                return f"{builtin.name}{self._nested(operand)}"
            case ir.Call(builtin, operands) if _is_operator(builtin):
                return f" {builtin.name} ".join(map(self._nested, operands))
            case ir.Call(builtin, operands):
                return f"{builtin.name}({self._list(*operands)})"
            case ir.Cast(operand, to):
                return f"{to}({self.expr(operand)})"
            case ir.Select(condition, then, otherwise):
                return f"select({self._list(condition, then, otherwise)})"
            case _:
                assert_never(expr)

    def _block(self, block: ir.Block) -> Iterator[str]:
        for statement in block.statements:
            yield from self.statement(statement)
        if block.yields:
            yield f"yield {self._list(*block.yields)}"

    def _suite(self, header: str, block: ir.Block) -> Iterator[str]:
        yield f"{header}:"
        yield from (_INDENT + line for line in list(self._block(block)) or ["pass"])

    def _nested(self, expr: ir.Expr) -> str:
        """An operator's operand. Parentheses show the order in which floats round."""
        text = self.expr(expr)
        is_compound = isinstance(expr, ir.Call) and _is_operator(expr.builtin)
        return f"({text})" if is_compound or text.startswith("-") else text

    def _list(self, *values: ir.Expr) -> str:
        return ", ".join(map(self.expr, values))

    def _typed(self, *variables: ir.Var) -> str:
        return ", ".join(f"{self.name(var)}: {var.type}" for var in variables)

    def _index(self, index: ir.Var) -> str:
        return self.name(index) if index.type is DType.i64 else self._typed(index)

    def _assigning(self, results: tuple[ir.Var, ...]) -> str:
        return f"{self._typed(*results)} = " if results else ""

    def _where(self, condition: ir.Expr) -> str:
        is_always = isinstance(condition, ir.Const) and condition.value
        return "" if is_always else f" where {self.expr(condition)}"

    def _carried(self, loop: ir.For | ir.Loop) -> str:
        pairs = zip(loop.carried, loop.initial, strict=False)
        carried = [f"{self._typed(v)} = {self.expr(e)}" for v, e in pairs]
        if isinstance(loop, ir.For) and loop.combine:
            each = map("{}, {}".format, loop.combine, carried)
            return f" reducing({'; '.join(each)})"
        return f" carrying({', '.join(carried)})" if carried else ""

    def _read(self, read: ir.Read) -> str:
        argument = f"args[{read.position}]"
        match read.field:
            case ir.Field.SIZE | ir.Field.STRIDE:
                buffer = self._slots.get(read.position)
                tensor = self.name(buffer) if buffer else argument
                return f"{tensor}.{read.field.name.lower()}({read.detail})"
            case ir.Field.NARROW:
                return f"is_narrow({argument})"
            case ir.Field.ITEM:
                return f"{argument}[{read.detail}]"
            case ir.Field.EQUALS:
                return f"equals({argument}, {read.detail!r})"
        return f"args.{read.name}"

    def _operand(self, operand: ir.Operand) -> str:
        if isinstance(operand, ir.Forwarded):
            return f"args[{operand.position}]"
        if isinstance(operand, tuple):
            return f"[{self._list(*operand)}]"
        return self.expr(operand) if isinstance(operand, ir.Expr) else repr(operand)

    def _declare(self, declare: ir.Declare) -> str:
        buffer, start = declare.buffer, declare.start
        self._slots[buffer.slot] = buffer
        kind = "subview" if buffer.base else buffer.role.name.lower()
        name = self.name(buffer)
        axes = [
            ("*" if group else "") + self.expr(size)
            for size, group in zip(buffer.shape, buffer.groups, strict=False)
        ]
        for axis, place in enumerate(declare.places[: len(axes)]):
            axes[axis] += f" @ {self._nested(place)}" if place else ""
        text = f"{kind} {name}: {buffer.element}[{', '.join(axes)}]"
        if buffer.base:
            text += f" of {self.name(buffer.base)}"
        if buffer.limit:
            text += f" up to {self.expr(buffer.limit)}"
        if isinstance(start, ir.Buffer):
            return f"{text} = {self.name(start)}"
        return f"{text} = {self.expr(start)}" if start else text

    def _element(self, access: ir.Access | ir.Prefetch | ir.LookAhead) -> str:
        return f"{self.name(access.buffer)}[{self._list(*access.subscripts)}]"

    def _store(self, store: ir.Store) -> str:
        operator = f"{store.combine.name}=" if store.combine else "="
        text = f"{self._element(store)} {operator} {self.expr(store.value)}"
        notes = ["atomic"] if store.is_atomic else []
        notes += ["watched"] if store.is_watched else []
        if store.collides:
            indices = sorted(map(self.name, store.collides))
            notes.append(f"collides along {', '.join(indices)}")
        comment = f"  # {'; '.join(notes)}" if notes else ""
        return text + self._where(store.where) + comment

    def _stage(self, stage: ir.Stage) -> Iterator[str]:
        """Once it has versions, those stand for its body."""
        header = f"stage({self._grid(stage)})"
        if stage.schedule:
            header += f" schedule({', '.join(self._schedule(stage.schedule))})"
        if stage.launch:
            header += f" launch(cost={stage.launch.cost})"
        if not stage.versions:
            yield from self._suite(header, stage.body)
            return
        yield f"{header}:"
        for version in stage.versions:
            axis = "" if version.axis is None else f" {version.axis}"
            title = f"version {version.kind.name.lower()}{axis}({self._grid(version)})"
            if version.condition is not ir.TRUE:
                title += f" if {self.expr(version.condition)}"
            if version.raw:
                title += f" raw({len(version.raw)})"
            lines = *self._block(version.prologue), *self._suite(title, version.body)
            yield from (_INDENT + line for line in lines)

    def _grid(self, grid: ir.Stage | ir.Version) -> str:
        pairs = zip(grid.indices, grid.extents, strict=False)
        return ", ".join(f"{self._index(i)} < {self._nested(n)}" for i, n in pairs)

    def _schedule(self, schedule: ir.Schedule) -> Iterator[str]:
        if schedule.vector_axes:
            yield f"vector_axes=[{self._list(*schedule.vector_axes)}]"
        if schedule.takes_rows:
            yield f"takes_rows={self.expr(schedule.takes_rows)}"
        for name in ("inner_length", "row_stride", "repeats"):
            if not ir.is_number(value := getattr(schedule, name), 1):
                yield f"{name}={self.expr(value)}"


def _is_operator(builtin: Builtin) -> bool:
    return not builtin.name.isidentifier()
