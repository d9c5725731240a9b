"""Takes accumulations out of a sequential loop's body, and leaves it their terms."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from opforge import ir
from opforge.analysis.accesses import Site, sites
from opforge.analysis.steps import Steps
from opforge.ir import builtins


def accumulated(loop: ir.For) -> Iterator[list[Site]]:
    """The stores to each buffer that is only accumulated into, and in no inner loop."""
    own: dict[ir.Buffer, list[Site]] = defaultdict(list)
    for site in sites(*loop.body.statements):
        own[site.access.buffer.root].append(site)
    for found in own.values():
        ways = {getattr(site.access, "combine", None) for site in found}
        if len(ways) == 1 and None not in ways and not any(s.loops for s in found):
            yield found


def take_terms(
    block: ir.Block, taken: Collection[ir.Access]
) -> tuple[ir.Block, dict[ir.Store, ir.Expr]]:
    """The block without them, and each one's term, or the identity if it has none."""
    kept, terms = [], dict[ir.Store, ir.Expr]()
    for each in block.statements:
        if isinstance(each, ir.Store) and each in taken:
            terms[each] = each.value
            continue
        if isinstance(each, ir.If):
            sides = [take_terms(side, taken) for side in ir.blocks(each)]
            new = {s: ir.Var("term", s.value.type) for _, own in sides for s in own}
            then, otherwise = (
                replace(b, yields=(*b.yields, *(own.get(s, _identity(s)) for s in new)))
                for b, own in sides
            )
            each = ir.If(
                each.condition, then, otherwise, (*each.results, *new.values())
            )
            terms.update(new)
        kept.append(each)
    return ir.Block(tuple(kept), block.yields), terms


def _identity(store: ir.Store) -> ir.Expr:
    assert store.combine
    return ir.identity(store.combine, store.value.type)


def _carry_totals(
    loop: ir.For, taken: Sequence[ir.Store]
) -> tuple[ir.For, dict[ir.Store, ir.Var]]:
    """The loop with a variable in place of each store, which ends as its total."""
    body, terms = take_terms(loop.body, taken)
    totals = {s: ir.Var(f"{s.buffer.name}_part", s.value.type) for s in taken}
    added = (ir.Call(s.combine, (totals[s], terms[s])) for s in taken if s.combine)
    body = replace(body, yields=(*body.yields, *added))
    carried, initial = (*loop.carried, *totals.values()), (
        *loop.initial,
        *map(_identity, taken),
    )
    return replace(loop, body=body, carried=carried, initial=initial), totals


def carry_accumulations(loop: ir.For) -> tuple[ir.For, list[ir.Statement]]:
    """Keeps `total[d] += x` in a variable. Gives the loop, and what must follow it."""
    steps, elements, guards = Steps(loop), {}, {}
    for found in accumulated(loop):
        if all(steps.outside(at) for site in found for at in site.access.subscripts):
            for store, site in zip(
                ir.find(ir.Store, *(s.access for s in found)), found, strict=True
            ):
                elements[store] = tuple(
                    filter(None, map(steps.outside, store.subscripts))
                )
                guards[store] = steps.outside(ir.every(_guards(site)))
    # Where only some iterations accumulate, a flag tells whether any has.
    flags = {
        s: ir.Store(replace(s.buffer, name="any"), (), ir.TRUE, builtins.MAX)
        for s, guard in guards.items()
        if not guard
    }
    body = ir.rewrite(loop.body, lambda s: [s, flags[s]] if s in flags else [s])
    loop, totals = _carry_totals(replace(loop, body=body), [*elements, *flags.values()])
    after: list[ir.Statement] = []
    for store, element in elements.items():
        guard = guards[store]
        has_terms = (loop.start < loop.stop) & guard if guard else totals[flags[store]]
        after += ir.when(
            has_terms, replace(store, subscripts=element, value=totals[store])
        )
    return loop, after


def _guards(site: Site) -> Iterator[ir.Expr]:
    for step in site.path:
        if isinstance(branch := step.statement, ir.If):
            yield ~branch.condition if step.side else branch.condition
