"""Shows each subscript to be in range, or checks it. Drops tests that cannot fail."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, count

from opforge import ir
from opforge.analysis.accesses import entered
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.polynomials import Polynomial
from opforge.analysis.prover import Facts
from opforge.analysis.substitution import inline_lets
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir import builtins

_DIVISIONS = builtins.FLOOR_DIVIDE, builtins.SHIFT_RIGHT


def insert_bounds_checks(body: ir.Block, sizes: frozenset[ir.Var]) -> ir.Block:
    facts = Facts(SymbolicInts.of(body, sizes, wraps=False))
    return _block(body, _Known(facts, facts, {}, is_host=True))


def checks(access: ir.Access) -> Iterator[ir.Check]:
    """A group's index needs none, nor does a tensor that a schedule made for itself."""
    buffer = access.buffer
    for axis, subscript in enumerate(access.subscripts):
        if not buffer.groups[axis] and buffer.role is not ir.Role.SCRATCH:
            yield _check(buffer, axis, subscript)


def _check(buffer: ir.Buffer, axis: int, subscript: ir.Expr) -> ir.Check:
    size = buffer.shape[axis]
    named = size.name if isinstance(size, ir.Var) else "its size"
    message = f"index {{}} is out of range for {buffer.name}, where {named} is {{}}"
    return ir.Check(ir.in_range(subscript, ir.ZERO, size), message, (subscript, size))


@dataclass(frozen=True)
class _Known:
    facts: Facts
    firm: Facts
    """Those that rest on no check in a stage, which a GPU carries on after."""
    loaded: dict[Polynomial, ir.Var]
    is_host: bool

    def inside(self, statement: ir.Statement, side: int) -> _Known:
        conditions = entered(statement, side)
        facts = self.facts.given(*conditions)
        firm = facts if self.firm is self.facts else self.firm.given(*conditions)
        is_host = self.is_host and not isinstance(statement, ir.Stage)
        return _Known(facts, firm, dict(self.loaded), is_host)

    def after(self, condition: ir.Expr) -> _Known:
        facts = self.facts.given(condition)
        return replace(self, facts=facts, firm=facts if self.is_host else self.firm)


def _block(block: ir.Block, known: _Known) -> ir.Block:
    done: list[ir.Statement] = []
    for statement in block.statements:
        needed = checks(statement) if isinstance(statement, ir.Access) else ()
        for check in [statement] if isinstance(statement, ir.Check) else needed:
            if not known.facts.proves(check.condition):
                done.append(check)
                known = known.after(check.condition)
        if not isinstance(statement, ir.Check):
            done += _statement(statement, known)
    return ir.Block(tuple(done), block.yields)


def _statement(statement: ir.Statement, known: _Known) -> list[ir.Statement]:
    match statement:
        case ir.Load(var, buffer) if buffer.is_read_only:
            earlier = known.loaded.setdefault(known.facts.ints.value(var), var)
            return [statement if earlier is var else ir.Let(var, earlier)]
        case ir.Store():
            is_safe = all(known.firm.proves(c.condition) for c in checks(statement))
            return [replace(statement, is_safe=is_safe)]
        case ir.If(condition, then, _, results) if known.firm.proves(condition):
            taken = _block(then, replace(known, loaded=dict(known.loaded)))
            return [*taken.statements, *map(ir.Let, results, taken.yields)]
        case ir.For() if not known.is_host:
            return _loop(statement, known)
    inside = (known.inside(statement, side) for side in count())
    return [ir.map_blocks(statement, lambda inner: _block(inner, next(inside)))]


def _loop(loop: ir.For, known: _Known) -> list[ir.Statement]:
    """Where the index is itself a subscript, checks only its first and last value."""
    inside = known.inside(loop, 0)
    ahead: list[ir.Statement] = []
    for access in loop.body.statements:
        if isinstance(access, ir.Check):
            break
        for check in checks(access) if isinstance(access, ir.Access) else ():
            subscript, size = check.values
            if subscript is loop.index and not inside.facts.proves(check.condition):
                fits = (loop.start > -1) & ~(size < loop.stop)
                holds = ir.select(loop.start < loop.stop, fits, ir.TRUE)
                worst = ir.select(loop.start > -1, loop.stop - 1, loop.start)
                ahead.append(ir.Check(holds, check.message, (worst, size)))
                inside = inside.after(fits)
    return [*ahead, replace(loop, body=_block(loop.body, inside))]


def check_quotients_ahead(stage: ir.Stage) -> list[ir.Statement]:
    """Checks a subscript such as `k // 8` at the ends of its range, as the host can.

    The checks that need no index go along, such as that a divisor is not zero.
    """
    flow = Dataflow(stage)
    moved: dict[ir.Check, list[ir.Check]] = {}

    def visit(block: ir.Block, loops: list[ir.Range]) -> None:
        for each in block.statements:
            if isinstance(each, ir.For) and flow.is_fixed(each.index):
                visit(each.body, [*loops, each.range])
            elif isinstance(each, ir.Check) and (own := _for_host(each, flow)):
                is_skipped = ~ir.has_iterations(loops)
                moved[each] = [
                    replace(c, condition=is_skipped | c.condition) for c in own
                ]

    visit(stage.body, [])
    if all(len(own) == 1 for own in moved.values()):
        return [stage]
    rest = ir.rewrite_each(ir.Check, stage.body, lambda s: [] if s in moved else [s])
    body = ir.Block.of(*chain(*moved.values()), *rest.statements)
    return [replace(stage, body=body)]


def _for_host(check: ir.Check, flow: Dataflow) -> list[ir.Check]:
    """Checks that read no index, and hold if it holds at all of them."""
    if flow.is_host(*ir.expressions(check)):
        return [check]
    match [inline_lets(value, flow.definitions) for value in check.values]:
        case [ir.Call(divide, (ir.Var() as index, by)), size] if divide in _DIVISIONS:
            bounds = ir.in_range(check.values[0], ir.ZERO, size)
            is_bound = ir.structural_key(check.condition) == ir.structural_key(bounds)
            if is_bound and flow.is_fixed(index) and flow.is_host(by, size):
                loop = flow.ranges[index]
                ends = (ir.call(divide, at, by) for at in (loop.start, loop.stop - 1))
                return [
                    ir.Check(
                        ir.in_range(end, ir.ZERO, size), check.message, (end, size)
                    )
                    for end in ends
                ]
    return []
