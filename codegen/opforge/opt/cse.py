"""Cleans up after the passes that differentiate.

Note [Passes may repeat a variable]
A derivative computes many values again, and does so by emitting the same statements. A
variable then means its nearest definition. `numbered` gives each its own name back, and
computes equal values once; `live` drops the many that nothing reads.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import replace
from itertools import compress

from opforge import ir
from opforge.ir import builder as build

PART = "part"
"""The name of a value that the author gave none."""

_MAX_INLINED = 12


def tidied(block: ir.Block) -> ir.Block:
    return live(numbered(block))


def only_stores(
    statements: Iterable[ir.Statement], keep: Callable[[ir.Store], bool]
) -> tuple[ir.Statement, ...]:
    def kept(statement: ir.Statement) -> list[ir.Statement]:
        is_dropped = isinstance(statement, ir.Store) and not keep(statement)
        return [] if is_dropped else [statement]

    return ir.rewrite(ir.Block(tuple(statements)), kept).statements


def without_stores(statements: Iterable[ir.Statement]) -> tuple[ir.Statement, ...]:
    return only_stores(statements, lambda _: False)


def stored(*statements: ir.Statement) -> set[ir.Buffer]:
    return {s.buffer.root for s in ir.within(*statements) if isinstance(s, ir.Store)}


def loaded(*statements: ir.Statement) -> set[ir.Buffer]:
    return {s.buffer.root for s in ir.within(*statements) if isinstance(s, ir.Load)}


def key(expr: ir.Expr) -> Hashable:
    """Equal for expressions that are spelt alike."""
    match expr:
        case ir.Var():
            return expr
        case ir.Call(builtin, operands):
            return builtin, *map(key, operands)
        case ir.Cast(operand, to):
            return to, key(operand)
        case ir.Select():
            return tuple(map(key, ir.operands(expr)))
    return repr(expr)


def numbered(block: ir.Block) -> ir.Block:
    return _Numbering(set(), {}, {}).block(block)


def renaming(statement: ir.Statement, variables: set[ir.Var]) -> ir.Statement:
    """The statement with new variables in place of these, which nothing then reads."""
    if variables.isdisjoint(ir.defined(statement)):
        return statement
    if isinstance(statement, ir.Let):
        return ir.Let(ir.Var(statement.var.name, statement.var.type), statement.value)
    return (
        _Numbering(set(variables), {}, {}).block(ir.Block((statement,))).statements[0]
    )


class _Numbering:
    """One scope. A variable keeps its identity where it is first defined."""

    def __init__(
        self,
        seen: set[ir.Var],
        meanings: dict[ir.Var, ir.Expr],
        known: dict[Hashable, ir.Var],
    ) -> None:
        self._seen, self._meanings, self._known = seen, meanings, known

    def block(self, block: ir.Block) -> ir.Block:
        statements = [new for s in block.statements if (new := self._statement(s))]
        return ir.Block(tuple(statements), tuple(map(self._expr, block.yields)))

    def _inner(self) -> _Numbering:
        return _Numbering(self._seen, dict(self._meanings), dict(self._known))

    def _expr(self, expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Var):
            return self._meanings.get(expr, expr)
        if isinstance(expr, ir.Select):
            return build.select(*map(self._expr, ir.operands(expr)))
        return ir.map_operands(expr, self._expr)

    def _define(self, var: ir.Var) -> ir.Var:
        own = ir.Var(var.name, var.type) if var in self._seen else var
        self._seen.add(var)
        self._meanings[var] = own
        return own

    def _once(self, var: ir.Var, value: Hashable) -> ir.Var | None:
        """The variable to define, unless another has the value already."""
        if value in self._known:
            self._meanings[var] = self._known[value]
            return None
        self._known[value] = self._define(var)
        return self._known[value]

    def _statement(self, statement: ir.Statement) -> ir.Statement | None:
        if isinstance(statement, ir.For | ir.Loop):
            return self._loop(statement)
        new = ir.map_statement(statement, self._expr, lambda b: self._inner().block(b))
        match new:
            case ir.Let(var, ir.Var() | ir.Const() as value):
                self._meanings[var] = value
                return None
            case ir.Let(var, value):
                own = self._once(var, key(value))
                return ir.Let(own, value) if own else None
            case ir.Load(var, buffer, cell) if buffer.role is ir.Role.ARGUMENT:
                own = self._once(var, (buffer, *map(key, cell)))
                return replace(new, var=own) if own else None
            case ir.Load(var):
                return replace(new, var=self._define(var))
            case ir.If() | ir.Invoke():
                return replace(new, results=tuple(map(self._define, new.results)))
        return new

    def _loop(self, loop: ir.For | ir.Loop) -> ir.Statement:
        initial = tuple(map(self._expr, loop.initial))
        if isinstance(loop, ir.For):
            loop = replace(
                loop, start=self._expr(loop.start), stop=self._expr(loop.stop)
            )
        carried = tuple(map(self._define, loop.carried))
        inner = self._inner()
        if isinstance(loop, ir.For):
            loop = replace(loop, index=inner._define(loop.index))
        else:
            loop = replace(loop, test=inner.block(loop.test))
        body = inner.block(loop.body)
        return replace(loop, carried=carried, initial=initial, body=body)


def live(block: ir.Block, results: Collection[ir.Buffer] | None = None) -> ir.Block:
    """Keeps what the yields and the result tensors depend on.

    A check has passed in the op itself. It stays only where the code around it does,
    for the sake of what a schedule can prove from it.
    """
    if results is None:
        declared = (s.buffer for s in block.statements if isinstance(s, ir.Declare))
        results = [b for b in declared if b.role is ir.Role.RESULT and not b.base]
    liveness = _Liveness({*results})
    while True:
        count = len(liveness.buffers)
        liveness.variables.clear()
        kept = liveness.block(block, [True] * len(block.yields))
        if count == len(liveness.buffers):
            return kept


class _Liveness:
    def __init__(self, buffers: set[ir.Buffer]) -> None:
        self.buffers = buffers
        self.variables: set[ir.Var] = set()

    def block(self, block: ir.Block, keep: list[bool]) -> ir.Block:
        yields = tuple(compress(block.yields, keep))
        self.variables.update(ir.variables(*yields))
        statements = []
        for statement in reversed(block.statements):
            if self._matters(statement):
                statements.append(self._trimmed(statement))
                self.variables.update(ir.variables(*ir.expressions(statements[-1])))
        return ir.Block(tuple(reversed(statements)), yields)

    def _matters(self, statement: ir.Statement) -> bool:
        match statement:
            case ir.Check():
                return True
            case ir.Declare(buffer):
                return buffer in self.buffers
            case ir.Store(buffer):
                return buffer.root in self.buffers
        return any(self._flags(ir.defined(statement))) or any(
            self._matters(inner)
            for block in ir.blocks(statement)
            for inner in ir.walk(block)
            if isinstance(inner, ir.Store)
        )

    def _flags(self, variables: Iterable[ir.Var]) -> list[bool]:
        return [var in self.variables for var in variables]

    def _trimmed(self, statement: ir.Statement) -> ir.Statement:
        match statement:
            case (
                ir.Load(_, buffer)
                | ir.Store(buffer)
                | ir.Declare(start=ir.Buffer() as buffer)
            ):
                self.buffers |= {buffer, buffer.root}
            case ir.If(condition, then, otherwise, results):
                keep = self._flags(results)
                sides = self.block(then, keep), self.block(otherwise, keep)
                return ir.If(condition, *sides, tuple(compress(results, keep)))
            case ir.For() | ir.Loop():
                return self._loop(statement)
        return statement

    def _loop(self, loop: ir.For | ir.Loop) -> ir.Statement:
        while True:
            keep = self._flags(loop.carried)
            kept = replace(loop, body=self.block(loop.body, keep))
            if isinstance(kept, ir.Loop):
                kept = replace(kept, test=self.block(kept.test, [True]))
            if keep == self._flags(loop.carried):
                break
        if isinstance(kept, ir.For) and not any(keep):
            kept = replace(kept, combine=None)
        carried, initial = compress(loop.carried, keep), compress(loop.initial, keep)
        return replace(kept, carried=tuple(carried), initial=tuple(initial))


def in_steps(block: ir.Block) -> ir.Block:
    """Names every float, since a slope is written over operands and a result."""
    builder = build.Builder()

    def operation(expr: ir.Expr) -> ir.Expr:
        return ir.map_operands(expr, named)

    def named(expr: ir.Expr) -> ir.Expr:
        value = operation(expr)
        return builder.bind(value, PART) if value.type.is_float else value

    def steps(inner: ir.Block) -> ir.Block:
        with builder.block() as statements:
            for statement in inner.statements:
                change = operation if isinstance(statement, ir.Let) else named
                builder.emit(ir.map_statement(statement, change, steps))
            yields = tuple(map(named, inner.yields))
        return ir.Block(tuple(statements), yields)

    return numbered(steps(block))


def readable(block: ir.Block) -> ir.Block:
    """Puts each nameless value that is read once back into its reader."""
    uses = Counter(ir.variables(*ir.all_expressions(block)))

    def inlined(inner: ir.Block) -> ir.Block:
        waiting: dict[ir.Var, ir.Let] = {}
        moved: set[ir.Statement] = set()

        def expr(value: ir.Expr) -> ir.Expr:
            if isinstance(value, ir.Var) and value in waiting:
                moved.add(waiting[value])
                return waiting[value].value
            return ir.map_operands(value, expr)

        statements = []
        for statement in inner.statements:
            statements.append(new := ir.map_statement(statement, expr, inlined))
            if (
                isinstance(new, ir.Let)
                and new.var.name.endswith(PART)
                and uses[new.var] == 1
                and len(list(ir.subexpressions(new.value))) <= _MAX_INLINED
            ):
                waiting[new.var] = new
        yields = tuple(map(expr, inner.yields))
        return ir.Block(tuple(s for s in statements if s not in moved), yields)

    return inlined(block)
