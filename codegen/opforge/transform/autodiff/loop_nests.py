"""The loops around a statement, and tensors that hold a value for each pass."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from opforge import ir
from opforge.ir import builder as build
from opforge.ir import builtins
from opforge.ir import trip_counts as counting
from opforge.opt import cse
from opforge.spec.dtypes import DType

Nest: TypeAlias = tuple[ir.For | ir.Loop, ...]
"""Outermost first."""

Meet: TypeAlias = Callable[[ir.Access, ir.Access], bool]
"""Whether two accesses, or two runs of one, may reach the same cell."""

ZERO, ONE = build.constant(0, DType.i64), build.constant(1, DType.i64)
_MONOTONIC = (builtins.ADD, builtins.SUBTRACT, builtins.MIN, builtins.MAX)


def nested(block: ir.Block, nest: Nest = ()) -> Iterator[tuple[ir.Statement, Nest]]:
    for statement in block.statements:
        yield statement, nest
        inside = (*nest, statement) if isinstance(statement, ir.For | ir.Loop) else nest
        for inner in ir.blocks(statement):
            yield from nested(inner, inside)


def is_ordered(loop: ir.For | ir.Loop) -> bool:
    return isinstance(loop, ir.Loop) or loop.order is ir.Order.SEQUENTIAL


def as_scan(loop: ir.For) -> ir.For:
    """A reduction, as a loop that combines each term with what it carries."""
    assert loop.combine
    step = builtins.reducing(loop.combine, loop.carried[0].type)
    total = ir.Call(step, (*loop.carried, *loop.body.yields))
    body = replace(loop.body, yields=(total,))
    return replace(loop, body=body, order=ir.Order.SEQUENTIAL, combine=None)


def perfect(loop: ir.For) -> tuple[ir.For, ...]:
    """A grid loop, and those that are all that it holds."""
    match loop.body.statements:
        case [ir.For(is_grid=True) as inner]:
            return loop, *perfect(inner)
    return (loop,)


def scattered(stage: ir.Statement) -> set[ir.Buffer]:
    """The tensors that are stored into at cells which data may choose."""
    data = _data(stage)
    return {
        store.buffer.root
        for store in ir.within(stage)
        if isinstance(store, ir.Store)
        if not data.isdisjoint(ir.variables(*store.subscripts))
    }


def is_ragged(stage: ir.Statement) -> bool:
    """Whether data bounds a loop that stores, as offsets do a segment's."""
    data = _data(stage)
    return any(
        not data.isdisjoint(ir.variables(loop.start, loop.stop))
        for loop in ir.within(stage)
        if isinstance(loop, ir.For) and cse.stored(loop)
    )


def _data(stage: ir.Statement) -> set[ir.Var]:
    """The values that come from tensors."""
    found: set[ir.Var] = set()
    for statement in ir.within(stage):
        reads = ir.variables(*ir.expressions(statement))
        if cse.loaded(statement) or not found.isdisjoint(reads):
            found.update(ir.defined(statement))
    return found


def column_sums(body: ir.Block) -> dict[ir.Store, ir.For]:
    """The additions to a vector, by a point that reduces and writes a row as long.

    Each comes with the loop along the vector. They can share the rows' pass.
    """
    reduces = any(isinstance(s, ir.For) and s.combine for s in body.statements)
    if not reduces or cse.stored(*body.statements) & cse.loaded(*body.statements):
        return {}
    every = [(s, nest) for s, nest in nested(body) if isinstance(s, ir.Store)]
    along = {
        store: loop
        for store, nest in every
        for loop in nest
        if len(nest) == 1 and isinstance(loop, ir.For) and loop.is_grid
        if store.subscripts[-1:] == (loop.index,)
        and cse.key(loop.start) == cse.key(ZERO)
    }
    rows = {cse.key(loop.stop) for s, loop in along.items() if len(s.subscripts) > 1}
    return {
        store: loop
        for store, loop in along.items()
        if store.combine is builtins.ADD
        and len(store.subscripts) == 1
        and cse.key(loop.stop) in rows
        and sum(other.buffer.root is store.buffer for other, _ in every) == 1
    }


def around(loops: Sequence[ir.For], statements: Sequence[ir.Statement]) -> ir.Statement:
    body = ir.Block(tuple(statements))
    for loop in reversed(loops):
        body = ir.Block((replace(loop, body=body),))
    return body.statements[0]


def everywhere(
    buffer: ir.Buffer, body: Callable[[tuple[ir.Var, ...]], Sequence[ir.Statement]]
) -> Sequence[ir.Statement]:
    """Runs some statements at each cell of a tensor."""
    cell = tuple(ir.Var("cell", DType.i64) for _ in buffer.shape)
    loops = [
        ir.For(index, ZERO, size, ir.Block(), ir.Order.ANY)
        for index, size in zip(cell, buffer.shape, strict=True)
    ]
    return [around(loops, body(cell))] if loops else body(cell)


def minus(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return a if cse.key(b) == cse.key(ZERO) else build.call(builtins.SUBTRACT, a, b)


@dataclass(frozen=True)
class Tape:
    buffer: ir.Buffer
    cell: tuple[ir.Expr, ...]

    def store(self, value: ir.Expr) -> ir.Store:
        return ir.Store(self.buffer, self.cell, value)

    def load(self, var: ir.Var) -> ir.Load:
        return ir.Load(var, self.buffer, self.cell)


class Tapes:
    """Makes the tensors. `declared` must run ahead of the code that uses them."""

    def __init__(
        self, work: ir.Block, groups: Sequence[ir.Group], sizes: Collection[ir.Var]
    ) -> None:
        self._definitions = {v: s for s in ir.walk(work) for v in ir.introduced(s)}
        self._sizes = sizes
        self._groups = {group.count: group for group in groups}
        self.declared: list[ir.Declare] = []

    def passes(self, loop: ir.For | ir.Loop) -> ir.Expr | None:
        """How often a loop runs, if the host knows."""
        if isinstance(loop, ir.Loop):
            return None
        count = self._on_host(counting.passes(loop.start, loop.stop))
        if count is None or count in self._sizes:
            return count
        return build.call(builtins.MAX, count, ZERO)

    def is_over_axis(self, loop: ir.For) -> bool:
        return self.passes(loop) in self._sizes

    def make(self, var: ir.Var, nest: Nest, *, is_data: bool = False) -> Tape | None:
        """None if nothing bounds the passes.

        A schedule lays its lanes along a tensor that `is_data`, as along an argument.
        The others have their ordered loops first, so that neighbouring points touch
        neighbouring cells.
        """
        sizes, cell, role = [], [], ir.Role.TEMPORARY if is_data else ir.Role.SCRATCH
        for loop in nest if is_data else sorted(nest, key=is_ordered, reverse=True):
            if isinstance(loop, ir.Loop):
                return None
            if count := self.passes(loop):
                cell.append(minus(loop.index, loop.start))
            elif count := self._axis_walked(loop, nest):
                cell.append(loop.index)
                role = ir.Role.TEMPORARY  # Its subscripts are checked.
            elif not is_data and (ends := self._triangle(loop)):
                count = build.call(builtins.MAX, minus(ends[1], ends[0]), ZERO)
                cell.append(minus(loop.index, ends[0]))
                role = ir.Role.TEMPORARY
            else:
                return None
            sizes.append(count)
        groups = tuple(
            self._groups.get(size) if is_data and isinstance(size, ir.Var) else None
            for size in sizes
        )
        name = f"{var.name}_{'kept' if is_data else 'tape'}"
        buffer = ir.Buffer(name, role, var.type, var.type, tuple(sizes), groups)
        self.declared.append(ir.Declare(buffer, buffer.shape))
        return Tape(buffer, tuple(cell))

    def _axis_walked(self, loop: ir.For, nest: Nest) -> ir.Expr | None:
        """The length of an axis that bounds an index, in a tensor no smaller."""
        indices = {each.index for each in nest if isinstance(each, ir.For)}
        for access in ir.within(
            *(s for s in nest[-1].body.statements if not ir.blocks(s))
        ):
            if isinstance(access, ir.Access) and indices <= set(access.subscripts):
                size = access.buffer.shape[access.subscripts.index(loop.index)]
                return self._on_host(size)
        return None

    def _triangle(self, loop: ir.For) -> tuple[ir.Expr, ir.Expr] | None:
        """The widest range of a loop, if other indices move only one of its ends.

        For a window, whose ends both move, that would be far more than a pass needs.
        """
        start, stop = self._bound(loop.start, False), self._bound(loop.stop, True)
        is_anchored = self._on_host(loop.start) or self._on_host(loop.stop)
        return (start, stop) if start and stop and is_anchored else None

    def _bound(self, expr: ir.Expr, is_upper: bool) -> ir.Expr | None:
        """What the host can say of an integer that the indices of loops decide."""
        if known := self._on_host(expr):
            return known
        match self._definitions.get(expr) if isinstance(expr, ir.Var) else expr:
            case ir.Let(_, value):
                return self._bound(value, is_upper)
            case ir.For(index, start, stop) if index is expr:
                end = self._bound(stop if is_upper else start, is_upper)
                return end and (minus(end, ONE) if is_upper else end)
            case ir.Select(_, a, b):
                either = builtins.MAX if is_upper else builtins.MIN
                return self._bound(ir.Call(either, (a, b)), is_upper)
            case ir.Call(counting.PASSES, bounds):
                return self._bound(counting.unguarded(*bounds), is_upper)
            case ir.Call(builtin, (a, b)) if builtin in _MONOTONIC:
                first = self._bound(a, is_upper)
                second = self._bound(b, is_upper != (builtin is builtins.SUBTRACT))
                if first and second:
                    return build.call(builtin, first, second)
                if builtin is (builtins.MIN if is_upper else builtins.MAX):
                    return first or second
        return None

    def _on_host(self, expr: ir.Expr) -> ir.Expr | None:
        values: dict[ir.Var, ir.Expr] = {}
        for var in ir.variables(expr):
            match self._definitions.get(var):
                case None:
                    pass
                case ir.Let(_, value) if found := self._on_host(value):
                    values[var] = found
                case _:
                    return None
        return ir.substitute(ir.Block((), (expr,)), values).yields[0]
