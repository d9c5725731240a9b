"""Splits a body into a prologue, which the host runs once, and what each element runs.

The prologue has every check that depends on scalars alone, so such a check raises in
the call itself on any device. It also has what is uniform and safe to compute early.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from itertools import compress

from opforge import ir
from opforge.analysis.uniformity import Uniformity
from opforge.ir.naming import describe
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import clone


def hoist_uniform_code(
    block: ir.Block, inputs: Iterable[ir.Var]
) -> tuple[ir.Block, ir.Block]:
    """The prologue, and the body that reads its variables and the host's others."""
    body = eliminate_dead_code(block)
    varying = {*inputs, *(load.var for load in ir.find(ir.Load, *body.statements))}
    uniformity = _on_host(body, varying)
    given = set(ir.free_variables(body)) - varying
    hoister = _Hoister(_uniform_part(uniformity, body), given)
    rest = _varying_part(uniformity, body, is_top=True)
    body = hoister.block(eliminate_dead_code(ir.Block.of(*rest, yields=body.yields)))
    captured = [var for var in ir.free_variables(body) if var in hoister.hoisted]
    prologue = eliminate_dead_code(ir.Block.of(*hoister.prologue, yields=captured))
    pairs = zip(captured, prologue.yields, strict=True)
    renamed = {var: value for var, value in pairs if value is not var}
    # What is uniform inside a branch is also computed by the body's side of it.
    own = (
        ir.map_blocks(s, clone) if type(s) is ir.If else s for s in prologue.statements
    )
    return ir.Block.of(*own), ir.substitute(body, renamed)


def _on_host(body: ir.Block, varying: set[ir.Var]) -> Uniformity:
    """Uniformity in which nothing that the kernel's own loops carry is uniform."""
    uniformity = Uniformity(body, varying)
    carried = {
        var
        for loop in ir.walk(body)
        if isinstance(loop, ir.Loop | ir.For) and not _is_uniform(uniformity, loop)
        for var in ir.introduced(loop)
    }
    return uniformity if carried <= varying else _on_host(body, varying | carried)


def _is_uniform(uniformity: Uniformity, statement: ir.Statement) -> bool:
    return not (
        any(map(uniformity.varies, ir.defined(statement)))
        or ir.contains(ir.Access, statement)
        or any(map(uniformity.varies, ir.all_expressions(ir.Block.of(statement))))
    )


def _slice(
    branch: ir.If, keep: list[bool], part: Callable[[ir.Block], list[ir.Statement]]
) -> ir.If:
    sides = ir.blocks(branch)
    a, b = (ir.Block.of(*part(s), yields=compress(s.yields, keep)) for s in sides)
    return ir.If(branch.condition, a, b, tuple(compress(branch.results, keep)))


def _uniform_part(uniformity: Uniformity, block: ir.Block) -> list[ir.Statement]:
    found: list[ir.Statement] = []
    for each in block.statements:
        if _is_uniform(uniformity, each):
            found.append(each)
        elif isinstance(each, ir.If) and not uniformity.varies(each.condition):
            keep = [not uniformity.varies(result) for result in each.results]
            found.append(_slice(each, keep, partial(_uniform_part, uniformity)))
    return found


def _varying_part(
    uniformity: Uniformity, block: ir.Block, is_top: bool = False
) -> list[ir.Statement]:
    """The block without the prologue's work. Only top-level values carry over."""
    found: list[ir.Statement] = []
    for each in block.statements:
        if (is_top or isinstance(each, ir.Check)) and _is_uniform(uniformity, each):
            continue
        if isinstance(each, ir.If) and not uniformity.varies(each.condition):
            keep = [uniformity.varies(result) or not is_top for result in each.results]
            each = _slice(each, keep, partial(_varying_part, uniformity))
        found.append(each)
    return found


class _Hoister:
    """Moves to the prologue each expression, at any depth, that reads only from it."""

    def __init__(self, prologue: list[ir.Statement], given: set[ir.Var]) -> None:
        self.prologue = prologue
        self.hoisted = given.union(*map(ir.defined, prologue))
        self._named: dict[Hashable, ir.Var] = {}

    def block(self, block: ir.Block) -> ir.Block:
        statements = []
        for each in block.statements:
            if isinstance(each, ir.Let) and self._is_ready(each.value):
                self.prologue.append(each)
                self.hoisted.add(each.var)
            else:
                user = each.var.name if isinstance(each, ir.Let) else ""
                change = partial(self._expr, user=user)
                statements.append(ir.map_statement(each, change, self.block))
        return ir.Block.of(*statements, yields=map(self._expr, block.yields))

    def _is_ready(self, expr: ir.Expr) -> bool:
        return self.hoisted.issuperset(ir.variables(expr))

    def _expr(self, expr: ir.Expr, user: str = "") -> ir.Expr:
        if isinstance(expr, ir.Var | ir.Const | ir.Undefined):
            return expr
        if not self._is_ready(expr):
            return ir.map_operands(expr, partial(self._expr, user=user))
        if (key := ir.structural_key(expr)) not in self._named:
            self._named[key] = var = ir.Var(describe(expr, user), expr.type)
            self.prologue.append(ir.Let(var, expr))
            self.hoisted.add(var)
        return self._named[key]
