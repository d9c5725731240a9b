"""What every strategy gives: launches that take over some of a stage's stores."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from opforge import ir
from opforge.opt.dce import eliminate_dead_code


@dataclass(frozen=True)
class Replacement:
    instead: Mapping[ir.Store, Sequence[ir.Statement]]
    """What the stage itself does in place of each store."""
    ahead: Sequence[ir.Statement] = ()
    after: Sequence[ir.Statement] = ()
    spills: Sequence[ir.Store] = ()
    """The values that the stage must leave in tensors, for the launches after it."""
    checks: Collection[ir.Check] = ()
    """Those of the stage that the launches make too, at every point."""


@dataclass(frozen=True)
class Shortcut:
    """Launches that take over all of a stage, in the calls whose sizes suit them."""

    applies: ir.Expr
    launches: list[ir.Statement]

    def or_else(self, *others: ir.Statement) -> ir.If:
        sides = ir.Block.of(*self.launches), ir.Block.of(*others)
        return ir.If(self.applies, *sides, ())


def replace_stores(stage: ir.Stage, *taken: Replacement) -> ir.Stage:
    instead = {store: new for each in taken for store, new in each.instead.items()}
    spills = [store for each in taken for store in each.spills]

    def change(statement: ir.Statement) -> Sequence[ir.Statement]:
        if isinstance(statement, ir.Store):
            return instead.get(statement, [statement])
        own = [store for store in spills if store.value in ir.defined(statement)]
        if not isinstance(statement, ir.For):
            return [statement, *own]
        # A carried value may be wanted as each iteration finds it.
        inside = [s for s in own if statement.index in ir.variables(*s.subscripts)]
        body = ir.Block((*inside, *statement.body.statements), statement.body.yields)
        return [replace(statement, body=body), *(s for s in own if s not in inside)]

    return replace(stage, body=eliminate_dead_code(ir.rewrite(stage.body, change)))


def surround(rest: Sequence[ir.Statement], *taken: Replacement) -> list[ir.Statement]:
    """All the launches, given what is left of the stage."""
    ahead: list[ir.Statement] = []
    for each in taken:
        ahead += [*each.ahead, *(ir.declare(store.buffer) for store in each.spills)]
    return [*ahead, *rest, *(statement for each in taken for statement in each.after)]
