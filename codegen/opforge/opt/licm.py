"""Splits a body into a prologue, which the host runs once, and what each element runs.

The prologue has every check that depends on scalars alone, so such a check raises in
the call itself on any device. It also has what is uniform and safe to compute early.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import compress

from opforge import ir
from opforge.analysis.uniformity import Uniformity
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import repeat


def hoist_uniform_code(
    block: ir.Block, inputs: Iterable[ir.Var]
) -> tuple[ir.Block, ir.Block]:
    """The prologue, and the body that reads its variables and the host's others."""
    body = eliminate_dead_code(block)
    varying = {*inputs, *(s.var for s in ir.walk(body) if isinstance(s, ir.Load))}
    uniformity = _on_host(body, varying)
    given = set(ir.free_variables(body)) - varying
    speculation = _Hoister(_uniform_part(body, uniformity), given)
    rest = [
        _varying_part(statement, uniformity, is_top=True)
        for statement in body.statements
    ]
    body = eliminate_dead_code(ir.Block(tuple(filter(None, rest)), body.yields))
    body = speculation.block(body)
    captured = [var for var in ir.free_variables(body) if var in speculation.hoisted]
    prologue = eliminate_dead_code(
        ir.Block(tuple(speculation.prologue), tuple(captured))
    )
    pairs = zip(captured, prologue.yields, strict=True)
    renamed = {var: value for var, value in pairs if value is not var}
    # What is uniform inside a branch is also computed by the body's side of it.
    own = (
        ir.map_blocks(s, repeat) if isinstance(s, ir.If) else s
        for s in prologue.statements
    )
    return ir.Block(tuple(own)), ir.substitute(body, renamed)


def _on_host(body: ir.Block, varying: set[ir.Var]) -> Uniformity:
    """Uniformity in which nothing that the kernel's own loops carry is uniform."""
    uniformity = Uniformity(body, varying)
    carried = {
        var
        for loop in ir.walk(body)
        if isinstance(loop, ir.Loop | ir.For) and not _is_uniform(loop, uniformity)
        for var in ir.introduced(loop)
    }
    return uniformity if carried <= varying else _on_host(body, varying | carried)


def _is_uniform(statement: ir.Statement, uniformity: Uniformity) -> bool:
    return not (
        any(map(uniformity.varies, ir.defined(statement)))
        or any(isinstance(inner, ir.Access) for inner in ir.within(statement))
        or any(map(uniformity.varies, ir.all_expressions(ir.Block((statement,)))))
    )


def _slice(
    statement: ir.If, keep: list[bool], part: Callable[[ir.Block], list[ir.Statement]]
) -> ir.If:
    then, otherwise = (
        ir.Block(tuple(part(side)), tuple(compress(side.yields, keep)))
        for side in ir.blocks(statement)
    )
    results = tuple(compress(statement.results, keep))
    return ir.If(statement.condition, then, otherwise, results)


def _uniform_part(block: ir.Block, uniformity: Uniformity) -> list[ir.Statement]:
    found: list[ir.Statement] = []
    for statement in block.statements:
        if _is_uniform(statement, uniformity):
            found.append(statement)
        elif isinstance(statement, ir.If) and not uniformity.varies(
            statement.condition
        ):
            keep = [not uniformity.varies(result) for result in statement.results]
            found.append(
                _slice(statement, keep, lambda b: _uniform_part(b, uniformity))
            )
    return found


def _varying_part(
    statement: ir.Statement, uniformity: Uniformity, is_top: bool
) -> ir.Statement | None:
    """A statement without the prologue's work. Only top-level values carry over."""
    if _is_uniform(statement, uniformity) and (
        is_top or isinstance(statement, ir.Check)
    ):
        return None
    if not isinstance(statement, ir.If) or uniformity.varies(statement.condition):
        return statement

    def part(block: ir.Block) -> list[ir.Statement]:
        parts = (_varying_part(inner, uniformity, False) for inner in block.statements)
        return list(filter(None, parts))

    keep = [uniformity.varies(result) or not is_top for result in statement.results]
    return _slice(statement, keep, part)


class _Hoister:
    """Moves to the prologue each expression, at any depth, that reads only from it."""

    def __init__(self, prologue: list[ir.Statement], given: set[ir.Var]) -> None:
        self.prologue = prologue
        self.hoisted = given.union(*map(ir.defined, prologue))
        self._named: dict[str, ir.Var] = {}

    def block(self, block: ir.Block) -> ir.Block:
        statements = []
        for statement in block.statements:
            if isinstance(statement, ir.Let) and self._is_ready(statement.value):
                self.prologue.append(statement)
                self.hoisted.add(statement.var)
            else:
                statements.append(ir.map_statement(statement, self._expr, self.block))
        return ir.Block(tuple(statements), tuple(map(self._expr, block.yields)))

    def _is_ready(self, expr: ir.Expr) -> bool:
        return self.hoisted.issuperset(ir.variables(expr))

    def _expr(self, expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Var | ir.Const | ir.Undefined):
            return expr
        if not self._is_ready(expr):
            return ir.map_operands(expr, self._expr)
        key = f"{expr!r} {list(map(id, ir.variables(expr)))}"
        if key not in self._named:
            name = expr.name if isinstance(expr, ir.Read) else "uniform"
            self._named[key] = var = ir.Var(name, expr.type)
            self.prologue.append(ir.Let(var, expr))
            self.hoisted.add(var)
        return self._named[key]
