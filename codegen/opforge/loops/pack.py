"""Makes one table of many that are alike, such as the tapes of a state of 16 numbers.

Each table is an allocation, and takes a pointer and strides of a GPU's parameters.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from itertools import islice

from opforge import ir
from opforge.analysis.accesses import accesses

_MANY = 6


def private_tables(host: ir.Block) -> list[ir.Declare]:
    """The scratch that only the stages' loads and stores know the layout of."""
    outside = ir.map_stages(host, lambda _: []).statements
    stages = ir.find(ir.Stage, *host.statements)
    kept = {access.buffer for access in accesses(*outside)}
    kept.update(b for s in ir.find(ir.Routine, *outside) for b in s.buffers)
    kept.update(i.keys for s in ir.find(ir.Invert, *outside) for i in s.inverses)
    kept.update(b for s in stages if s.schedule for b in s.schedule.private)
    return [
        each
        for each in ir.find(ir.Declare, *outside)
        if each.buffer.role is ir.Role.SCRATCH
        if each.buffer not in kept and not each.buffer.limit
    ]


def pack_tables(host: ir.Block) -> ir.Block | None:
    """Such tables have one shape, and the same stages read and write them."""
    if len(made := private_tables(host)) < _MANY:
        return None
    uses = defaultdict(set)
    for stage in ir.find(ir.Stage, *host.statements):
        for access in accesses(stage):
            uses[access.buffer].add((stage, type(access)))
    alike: dict[Hashable, list[ir.Buffer]] = defaultdict(list)
    for each in made:
        shape = tuple(map(ir.structural_key, each.sizes))
        alike[shape, each.buffer.type, frozenset(uses[each.buffer])].append(each.buffer)

    places: dict[ir.Buffer, tuple[ir.Buffer, int]] = {}
    for tables in (own for own in alike.values() if len(own) >= _MANY):
        first, count = tables[0], ir.integer(len(tables))
        words = ([w for w in t.name.split("_") if not w.isdigit()] for t in tables)
        name = "_and_".join(islice(dict.fromkeys(map("_".join, words)), 2))
        whole = ir.scratch(name, first.type, (count, *first.shape))
        places |= {table: (whole, at) for at, table in enumerate(tables)}

    def change(each: ir.Statement) -> list[ir.Statement]:
        if not isinstance(each, ir.Declare | ir.Access) or each.buffer not in places:
            return [each]
        whole, at = places[each.buffer]
        if isinstance(each, ir.Declare):
            return [] if at else [ir.Declare(whole, (whole.shape[0], *each.sizes))]
        return [
            replace(each, buffer=whole, subscripts=(ir.integer(at), *each.subscripts))
        ]

    return ir.rewrite(host, change) if places else None
