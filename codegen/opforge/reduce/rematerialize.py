"""Computes the terms of an accumulation again, in a stage that sums them by element.

That takes a copy of the code that leads to the store. What would be slow or impossible
to recompute, the original stage spills to a tensor.
"""

from __future__ import annotations

from collections.abc import Sequence

from opforge import ir
from opforge.analysis.accesses import has_loop, loaded_buffers, stored_buffers
from opforge.analysis.cost import block_cost
from opforge.analysis.dataflow import Dataflow
from opforge.loops.materialize import WORTH_STORING, Table, follows_one_index
from opforge.opt.cse import rename_definitions
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import clone
from opforge.reduce.paths import Guard, Layer, reduce_over
from opforge.reduce.preimage import Preimage


class Terms:
    def __init__(self, stage: ir.Stage) -> None:
        self.flow, self._written = Dataflow(stage), stored_buffers(stage)
        self._tables: dict[tuple[ir.Var, int], Table] = {}

    def total(self, store: ir.Store, path: Sequence[Layer], at: Preimage) -> ir.Block:
        """The code that yields all that a store adds at some of its points."""
        assert store.combine
        layers = list(at.layers)
        loops = [layer for layer in path if isinstance(layer, ir.Range)]
        around: list[ir.Range] = []
        for layer in path:
            if isinstance(layer, ir.Range):
                around.append(layer)
                if layer.index in at.unchecked:
                    inside = ir.in_range(layer.index, layer.start, layer.stop)
                    layers.append(Guard(inside))
                elif layer.index not in at.solved:
                    layers.append(layer)
                layers += self._reload(self.flow.definitions[layer.index], around)
            elif isinstance(layer, Guard):
                layers.append(layer)
            elif self._recomputes(layer, around, loops):
                # What a loop carries is known only once it has ended.
                carried = layer.carried if isinstance(layer, ir.For | ir.Loop) else ()
                layers.append(rename_definitions(layer, at.known.keys() & carried))
            else:
                layers += self._reload(layer, around)
        code = reduce_over(layers, store.value, store.combine)
        return clone(eliminate_dead_code(ir.substitute(code, at.known)))

    def spills(self, *statements: ir.Statement) -> list[ir.Store] | None:
        """Those that some code reads, or None if the host cannot size one of them."""
        read, tables = loaded_buffers(*statements), self._tables.items()
        found = [table.store(var) for (var, _), table in tables if table.buffer in read]
        return found if all(self.flow.is_host(*s.buffer.shape) for s in found) else None

    def _recomputes(
        self, statement: ir.Statement, around: list[ir.Range], loops: list[ir.Range]
    ) -> bool:
        """Not what the stage overwrites, nor much that several terms would repeat."""
        is_sized = all(self.flow.is_fixed(loop.index) for loop in around)
        is_slow = has_loop(statement) or self._refines_spill(statement, around)
        is_slow = is_slow and around != loops and is_sized
        is_slow = is_slow and not follows_one_index(self.flow, statement)
        return not is_slow and self._written.isdisjoint(loaded_buffers(statement))

    def _refines_spill(self, statement: ir.Statement, around: list[ir.Range]) -> bool:
        """Whether it is a costly function of a spilled value, and no more numerous."""
        used = self.flow.sources(*ir.free_variables(statement))
        is_costly = block_cost(ir.Block.of(statement)) >= WORTH_STORING
        return is_costly and any((var, len(around)) in self._tables for var in used)

    def _reload(self, statement: ir.Statement, around: list[ir.Range]) -> list[ir.Load]:
        """Loads what a statement defines, which for a loop is what it carries."""
        found = []
        for var in ir.defined(statement):
            table = Table.over(around, f"{var.name}_spilled", var.type)
            found.append(self._tables.setdefault((var, len(around)), table).load(var))
        return found
