"""Skips, at run time, the work and the memory of the gradients that are not wanted.

Such a result is empty. The loop nests keep their structure, which the scheduler needs:
only their innermost statements go under a branch, and an unwanted reduction has no
iterations.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby, repeat
from typing import TypeAlias

from opforge import ir
from opforge.analysis.accesses import stored_buffers, stores
from opforge.analysis.loop_nests import is_ragged, scattered_buffers
from opforge.opt.cse import number_values
from opforge.transform.autodiff import rules, shadows

_Needs: TypeAlias = frozenset[ir.Buffer]
"""The results for which something is computed."""
_ByYield: TypeAlias = Iterable[_Needs]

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
        indices = {loop.index for loop in ir.find(ir.For, *work.statements)}
        self._indexed_axes = {
            (store.buffer.root, axis)
            for store in stores(*work.statements)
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
            work = self._block(self._work, self._all)
            if before == self._buffers:
                return self._shrink_unwanted(number_values(work))

    def _wants(self, needs: _Needs) -> ir.Expr:
        return ir.disjunction(f for b, f in self._flags.items() if b in needs)

    def _demand(self, needs: _Needs, *values: ir.Expr) -> None:
        for var in ir.variables(*values):
            self._variables[var] |= needs

    def _block(self, block: ir.Block, known: _Needs, wanted: _ByYield = ()) -> ir.Block:
        """One of `known` is wanted wherever the block runs."""
        for value, needs in zip(block.yields, wanted, strict=False):
            self._demand(needs, value)
        marked = [self._statement(s, known) for s in reversed(block.statements)]
        statements: list[ir.Statement] = []
        later = set(ir.variables(*block.yields))
        for needs, run in groupby(marked, key=lambda pair: pair[1]):
            own = ir.Block(tuple(statement for statement, _ in run)[::-1])
            if needs == known or _is_cheap(own.statements):
                statements += reversed(own.statements)
            else:
                used = [v for s in own.statements for v in ir.defined(s) if v in later]
                taken = ir.Block.of(*own.statements, yields=used)
                skipped = ir.Block.of(yields=map(rules.zero, used))
                statements.append(ir.If(self._wants(needs), taken, skipped, (*used,)))
            later.update(ir.free_variables(own))
        return ir.Block(tuple(reversed(statements)), block.yields)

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
        needs, defined = self._needs(statement, known), ir.defined(statement)
        is_forced = any(map(self._is_always_written, stored_buffers(statement)))
        runs = known if is_forced else needs
        wanted = [self._variables[var] & needs for var in defined]
        match statement:
            case ir.Store(_, subscripts, value):
                self._demand(needs, value)
                self._demand(runs, *subscripts)
                return statement, runs
            case ir.Load(_, buffer):
                self._buffers[buffer.root] |= needs
            case ir.If():
                runs = known if ir.contains(ir.For, statement) else runs
                pairs = zip(defined, wanted, strict=True)
                wanted = [own if var.type.is_float else runs for var, own in pairs]
                inside = partial(self._block, known=runs, wanted=wanted)
                statement = ir.map_blocks(statement, inside)
            case ir.For(start=start, stop=stop, combine=combine) if combine:
                are_apart = all(var.type.is_float for var in defined)
                wanted = [own if own and are_apart else needs for own in wanted]
                body = self._block(statement.body, needs, wanted)
                if needs != known:
                    stop = ir.select(self._wants(needs), stop, start)
                statement, runs = replace(statement, stop=stop, body=body), known
            case ir.For(body=body, is_grid=True) if statement in self._skipped:
                statement = replace(statement, body=self._block(body, runs))
            case ir.For(body=body) if not statement.carried:
                has_loops = any(isinstance(s, ir.For) for s in body.statements)
                body = self._block(body, known if has_loops else runs)
                if not has_loops and runs != known:
                    body = ir.Block.of(*ir.when(self._wants(runs), *body.statements))
                statement, runs = replace(statement, body=body), known
            case ir.For() | ir.Loop():
                inside = partial(self._block, known=known, wanted=repeat(known))
                statement, runs = ir.map_blocks(statement, inside), known
        self._demand(runs, *ir.expressions(statement))
        return statement, runs

    def _is_always_written(self, buffer: ir.Buffer) -> bool:
        """One store to each element costs less than zeros and then additions."""
        return buffer in self._flags and self._axis_to_shrink(buffer) is None

    def _axis_to_shrink(self, root: ir.Buffer) -> int | None:
        """The axis whose size becomes zero, which the prover can then no longer use.

        It is one that data subscripts, or else the last, so that a batch can be cut.
        """
        plain = [axis for axis, group in enumerate(root.groups) if not group]
        if plain:
            return min(reversed(plain), key=lambda at: (root, at) in self._indexed_axes)
        has_subviews = any(declared.buffer.base is root for declared in self._declared)
        return len(root.shape) - 1 if root.shape and not has_subviews else None

    def _shrink_unwanted(self, work: ir.Block) -> ir.Block:
        """Gives a buffer no elements in the calls that do not need it."""
        sizes: dict[ir.Buffer, tuple[int, ir.Let]] = {}

        def shrunk(buffer: ir.Buffer) -> ir.Buffer:
            needs, axis = self._buffers[buffer], self._axis_to_shrink(buffer)
            is_optional = needs and needs != self._all and not buffer.is_read_only
            if buffer.base in sizes:
                axis, let = sizes[buffer.root]
            elif is_optional and axis is not None:
                size = buffer.shape[axis]
                var = ir.Var(getattr(size, "name", "size"), size.type)
                let = ir.Let(var, ir.Select(self._wants(needs), size, ir.ZERO))
            else:
                return buffer
            shape = (*buffer.shape[:axis], let.var, *buffer.shape[axis + 1 :])
            sizes[new := replace(buffer, shape=shape)] = axis, let
            return new

        def declare(declared: ir.Declare) -> list[ir.Statement]:
            if (buffer := declared.buffer).base or buffer not in sizes:
                return [declared]
            _, let = sizes[buffer]
            shape = tuple(let.value if n is let.var else n for n in buffer.shape)
            return [let, replace(declared, sizes=shape)]

        return ir.rewrite_each(ir.Declare, shadows.map_buffers(work, shrunk), declare)


def _is_cheap(statements: tuple[ir.Statement, ...]) -> bool:
    values = [s.value for s in statements if isinstance(s, ir.Let)]
    return len(values) == len(statements) and ir.cost(*values) < _CHEAP
