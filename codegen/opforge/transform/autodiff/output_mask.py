"""Skips, at run time, the work and the memory of the gradients that are not wanted.

Such a result is empty. The loop nests keep their structure, which the scheduler needs:
only their innermost statements go under a branch, and an unwanted reduction has no
iterations.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from typing import TypeAlias

from opforge import ir
from opforge.analysis.accesses import stored_buffers
from opforge.analysis.loop_nests import is_ragged, scattered_buffers
from opforge.opt.cse import number_values
from opforge.transform.autodiff import rules

_Needs: TypeAlias = frozenset[ir.Buffer]
"""The results for which something is computed."""

# Below this cost, arithmetic is not worth a branch.
_CHEAP = 8


def apply_output_mask(work: ir.Block, flags: Mapping[ir.Buffer, ir.Expr]) -> ir.Block:
    """`flags` says whether each result is wanted. At least one is."""
    return _OutputMask(work, flags).run() if len(flags) > 1 else work


class _OutputMask:
    def __init__(self, work: ir.Block, flags: Mapping[ir.Buffer, ir.Expr]) -> None:
        self._work, self._flags, self._all = work, flags, frozenset(flags)
        self._buffers: dict[ir.Buffer, _Needs] = defaultdict(frozenset)
        self._variables: dict[ir.Var, _Needs] = defaultdict(frozenset)
        self._declared = [s for s in work.statements if isinstance(s, ir.Declare)]
        self._skipped = {
            s
            for s in work.statements
            if scattered_buffers(s)
            or is_ragged(s)
            or stored_buffers(s).isdisjoint(flags)
        }
        """The host skips these whole. The others can fuse with their zero fills."""
        indices = {s.index for s in ir.walk(work) if isinstance(s, ir.For)}
        self._indexed_axes = {
            (store.buffer.root, axis)
            for store in ir.walk(work)
            if isinstance(store, ir.Store)
            for axis, subscript in enumerate(store.subscripts)
            if subscript in indices
        }
        for declared in self._declared:
            if declared.buffer in flags:
                self._buffers[declared.buffer] = frozenset([declared.buffer])
            elif declared.is_authored:  # Definite initialization must still hold.
                self._buffers[declared.buffer] = self._all

    def run(self) -> ir.Block:
        while True:
            before = dict(self._buffers)
            self._variables.clear()
            work = self._block(self._work, self._all, [])
            if before == self._buffers:
                return self._shrink_unwanted(number_values(work))

    def _wants(self, needs: _Needs) -> ir.Expr:
        return ir.disjunction(f for b, f in self._flags.items() if b in needs)

    def _demand(self, needs: _Needs, *values: ir.Expr) -> None:
        for var in ir.variables(*values):
            self._variables[var] |= needs

    def _block(self, block: ir.Block, known: _Needs, wanted: list[_Needs]) -> ir.Block:
        """One of `known` is wanted wherever the block runs. `wanted` is by yield."""
        for value, needs in zip(block.yields, wanted, strict=True):
            self._demand(needs, value)
        marked = [self._statement(s, known) for s in reversed(block.statements)][::-1]
        statements: list[ir.Statement] = []
        position = 0
        for needs, run in groupby(marked, key=lambda pair: pair[1]):
            own = tuple(statement for statement, _ in run)
            position += len(own)
            if needs == known or _is_cheap(own):
                statements += own
                continue
            rest = ir.Block(tuple(s for s, _ in marked[position:]), block.yields)
            later = set(ir.free_variables(rest))
            results = tuple(v for s in own for v in ir.defined(s) if v in later)
            nothing = ir.Block((), tuple(rules.zero(var.type) for var in results))
            taken = ir.Block(own, results)
            statements.append(ir.If(self._wants(needs), taken, nothing, results))
        return ir.Block(tuple(statements), block.yields)

    def _needs(self, statement: ir.Statement, known: _Needs) -> _Needs:
        """Subscripts and conditions are always computed, to keep accesses in range."""
        defined = ir.defined(statement)
        if not all(var.type.is_float for var in defined):
            return known
        needs = frozenset[ir.Buffer]().union(
            *(self._variables[var] for var in defined),
            *(self._buffers[buffer] for buffer in stored_buffers(statement)),
        )
        return needs & known or known

    def _statement(
        self, statement: ir.Statement, known: _Needs
    ) -> tuple[ir.Statement, _Needs]:
        """The statement, and the results for which it runs."""
        needs = self._needs(statement, known)
        wanted = [self._variables[var] & needs for var in ir.defined(statement)]
        if any(map(self._is_always_written, stored_buffers(statement))):
            runs = known
        else:
            runs = needs
        match statement:
            case ir.Store(_, subscripts, value):
                self._demand(needs, value)
                self._demand(runs, *subscripts)
                return statement, runs
            case ir.Load(_, buffer):
                self._buffers[buffer.root] |= needs
            case ir.If():
                if any(isinstance(s, ir.For) for s in ir.within(statement)):
                    runs = known
                wanted = [
                    w if v.type.is_float else runs
                    for v, w in zip(statement.results, wanted, strict=True)
                ]
                statement = ir.map_blocks(
                    statement, lambda b: self._block(b, runs, wanted)
                )
            case ir.For(start=start, stop=stop, combine=combine) if combine:
                body = self._block(statement.body, needs, [needs] * len(combine))
                if needs != known:
                    stop = ir.select(self._wants(needs), stop, start)
                statement, runs = replace(statement, stop=stop, body=body), known
            case ir.For(body=body, is_grid=True) if statement in self._skipped:
                statement = replace(statement, body=self._block(body, runs, []))
            case ir.For(body=body) if not statement.carried:
                has_loops = any(isinstance(s, ir.For) for s in body.statements)
                inside = known if has_loops else runs
                body = self._block(body, inside, [])
                if inside != known:
                    body = ir.Block((ir.If(self._wants(runs), body, ir.Block(), ()),))
                statement, runs = replace(statement, body=body), known
            case ir.For() | ir.Loop():
                statement = ir.map_blocks(
                    statement, lambda b: self._block(b, known, [known] * len(b.yields))
                )
                runs = known
        self._demand(runs, *ir.expressions(statement))
        return statement, runs

    def _is_always_written(self, buffer: ir.Buffer) -> bool:
        """One store to each element costs less than zeros and then additions."""
        return buffer in self._flags and self._axis_to_shrink(buffer) is None

    def _axis_to_shrink(self, root: ir.Buffer) -> int | None:
        """The axis whose size becomes zero, which the prover can then no longer use.

        It is one that data subscripts, or else the last, so that a batch can be
        sharded.
        """
        plain = [axis for axis, group in enumerate(root.groups) if not group]
        if plain:
            return min(
                reversed(plain), key=lambda axis: (root, axis) in self._indexed_axes
            )
        has_subviews = any(declared.buffer.base is root for declared in self._declared)
        return len(root.shape) - 1 if root.shape and not has_subviews else None

    def _shrink_unwanted(self, work: ir.Block) -> ir.Block:
        """Gives a buffer no elements in the calls that do not need it."""
        new: dict[ir.Buffer, ir.Buffer] = {}
        sizes: dict[ir.Buffer, ir.Let] = {}
        for declared in self._declared:
            buffer, root = declared.buffer, declared.buffer.root
            needs, axis = self._buffers[root], self._axis_to_shrink(root)
            if (
                needs in (self._all, frozenset())
                or axis is None
                or root.role is ir.Role.ARGUMENT
            ):
                continue
            if not buffer.base:
                size = buffer.shape[axis]
                name = size.name if isinstance(size, ir.Var) else "size"
                chosen = ir.Select(self._wants(needs), size, ir.ZERO)
                sizes[root] = ir.Let(ir.Var(name, size.type), chosen)
            shape = (*buffer.shape[:axis], sizes[root].var, *buffer.shape[axis + 1 :])
            new[buffer] = replace(buffer, shape=shape, base=new.get(root))

        def change(statement: ir.Statement) -> list[ir.Statement]:
            if not isinstance(statement, ir.Access | ir.Declare):
                return [statement]
            if not (buffer := new.get(statement.buffer)):
                return [statement]
            if isinstance(statement, ir.Declare) and not buffer.base:
                let = sizes[statement.buffer]
                shape = tuple(let.value if n is let.var else n for n in buffer.shape)
                return [let, replace(statement, buffer=buffer, sizes=shape)]
            return [replace(statement, buffer=buffer)]

        return ir.rewrite(work, change)


def _is_cheap(statements: tuple[ir.Statement, ...]) -> bool:
    values = [s.value for s in statements if isinstance(s, ir.Let)]
    return len(values) == len(statements) and ir.cost(*values) < _CHEAP
