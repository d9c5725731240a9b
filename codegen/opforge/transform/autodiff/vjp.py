"""Reverse mode: a forward sweep over a kernel, and then a reverse sweep.

Each block is reversed in the same way. Its values are recomputed, without its stores,
and then each statement, last first, propagates its adjoint to its operands. What cannot
be recomputed comes from a tape: the values that a scan carries, and the loads of
elements that a later store overwrites. See Note [Passes may repeat a variable].
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeAlias

from opforge import ir
from opforge.analysis.accesses import loaded_buffers, stored_buffers
from opforge.analysis.dependence import analyze_aliases
from opforge.analysis.loop_nests import Nest, is_sequential
from opforge.ir import builtins
from opforge.opt.cse import simplify
from opforge.opt.dce import eliminate_dead_stores
from opforge.spec.diagnostics import Diagnostic
from opforge.transform.autodiff import rules, shadows
from opforge.transform.autodiff.normalize import NormalForm
from opforge.transform.autodiff.overwrites import Overwrites, is_same_element
from opforge.transform.autodiff.tape import Tape

_Terms: TypeAlias = dict[ir.Var, list[ir.Expr]]
"""For each variable, what its readers have added to its adjoint."""


def vjp(
    normal: NormalForm,
    seeds: Mapping[ir.Buffer, ir.Buffer],
    gradients: Mapping[ir.Buffer, ir.Declare],
) -> ir.Block:
    """`seeds` has an argument for each output; `gradients`, a result for each input."""
    return _ReverseMode(normal, seeds, gradients).run()


class _ReverseMode:
    def __init__(
        self,
        normal: NormalForm,
        seeds: Mapping[ir.Buffer, ir.Buffer],
        gradients: Mapping[ir.Buffer, ir.Declare],
    ) -> None:
        self._normal, self._active = normal, normal.active()
        may_alias = analyze_aliases(normal.whole, normal.sizes)
        self._overwrites = Overwrites(normal.work, self._active, may_alias)
        self._builder, self._tapes = ir.Builder(), normal.tapes()
        self._gradients = {declared.buffer for declared in gradients.values()}
        self._adjoints, self._cleared = shadows.Shadows(), shadows.Shadows()
        """Where a tensor's adjoint is, and where a store that overwrites clears it."""
        self._copies: set[ir.Statement] = set()
        self._updated: set[ir.Buffer] = set()
        self._load_tapes: dict[ir.Var, Tape] = {}
        self._untapeable: dict[ir.Buffer, ir.Store] = {}
        self._place_adjoints(seeds, dict(gradients))

    def run(self) -> ir.Block:
        forward = self._normal.work.statements
        scans = self._scan_tapes(forward, ())
        first = ir.rewrite(
            ir.Block(self._record_scans(forward, scans)), self._tape_overwritten_load
        )
        self._reverse_statements(forward, defaultdict(list), (), scans)
        work = shadows.sink_declarations(
            *self._tapes.declared,
            *self._adjoints.declared,
            *self._cleared.declared,
            *first.statements,
            *self._builder.statements,
        )
        work = simplify(work, self._gradients)
        for buffer, store in self._untapeable.items():
            if buffer in loaded_buffers(*work.statements):
                assert store.span
                message = (
                    f"this may overwrite an element of '{store.buffer.name}' that was "
                    "read in a loop whose length is not known before the call"
                )
                raise Diagnostic(store.span, message)
        return work

    def _place_adjoints(
        self,
        seeds: Mapping[ir.Buffer, ir.Buffer],
        gradients: dict[ir.Buffer, ir.Declare],
    ) -> None:
        """Chooses each active buffer's adjoint: its seed, a gradient or a temporary."""
        found = self._overwrites
        for root, declared in self._normal.declarations().items():
            if root not in self._active or root in gradients:
                continue
            seed = seeds.get(root)
            replaces = any(
                any(found.killed_stores(store)) for store in found.stores(root)
            )
            copy = found.copy_into(root) if seed and replaces else None
            if seed and copy and (source := copy[0].buffer) not in self._updated:
                gradients[source] = replace(gradients[source], start=seed)
                self._adjoints[root], self._cleared[root] = (
                    seed,
                    gradients[source].buffer,
                )
                self._copies.update(copy)
                self._updated.add(source)
            elif seed and not replaces and not found.loads(root):
                self._adjoints[root] = seed
            else:
                own = shadows.declare_shadow(
                    declared, f"d_{root.name}", ir.Role.TEMPORARY
                )
                self._adjoints.add(root, replace(own, start=seed or own.start))
                self._cleared[root] = own.buffer
        for root, declared in gradients.items():
            self._adjoints.add(root, declared)

    def _tape_overwritten_load(self, load: ir.Statement) -> list[ir.Statement]:
        if not isinstance(load, ir.Load) or load.buffer.is_read_only:
            return [load]
        original = next(
            (s for s in self._overwrites.nests if load.var in ir.defined(s)), None
        )
        if not isinstance(original, ir.Load):
            return [load]
        if not (clobber := self._overwrites.clobbering_store(original)):
            return [load]
        if tape := self._tapes.make(load.var, self._overwrites.nests[original]):
            self._load_tapes[load.var] = tape
            return [load, tape.store(load.var)]
        missing = replace(load.buffer, role=ir.Role.SCRATCH, base=None)
        self._load_tapes[load.var], self._untapeable[missing] = (
            Tape(missing, ()),
            clobber,
        )
        return [load]

    def _recompute(
        self, statements: Iterable[ir.Statement]
    ) -> tuple[ir.Statement, ...]:
        """The statements without their stores. Overwritten values come from tapes."""

        def from_tape(load: ir.Statement) -> list[ir.Statement]:
            if isinstance(load, ir.Load) and load.var in self._load_tapes:
                return [self._load_tapes[load.var].load(load.var)]
            return [load]

        return ir.rewrite(
            ir.Block(ir.without(ir.Store, *statements)), from_tape
        ).statements

    def _scan_tapes(
        self, statements: Iterable[ir.Statement], nest: Nest
    ) -> dict[ir.Var, Tape]:
        """Tapes for the values that the sequential loops among `statements` carry.

        The next iteration of an enclosing sequential loop can reuse them, so they have
        axes only for the parallel loops of `nest`.
        """
        points = tuple(loop for loop in nest if not is_sequential(loop))
        return {
            var: tape
            for loop in statements
            if isinstance(loop, ir.For) and is_sequential(loop)
            for var in loop.carried
            if (tape := self._tapes.make(var, (*points, loop)))
        }

    def _record_scans(
        self, statements: Iterable[ir.Statement], scans: dict[ir.Var, Tape]
    ) -> tuple[ir.Statement, ...]:
        def recording(loop: ir.Statement) -> ir.Statement:
            if not isinstance(loop, ir.For):
                return loop
            kept = (scans[var].store(var) for var in loop.carried if var in scans)
            body = ir.Block((*kept, *loop.body.statements), loop.body.yields)
            return replace(loop, body=body)

        return tuple(map(recording, statements))

    def _reverse_block(
        self, block: ir.Block, seeds: Iterable[ir.Expr | None], nest: Nest
    ) -> tuple[tuple[ir.Statement, ...], dict[ir.Var, ir.Expr]]:
        """The reversed block, and what it adds to the adjoints of outer variables."""
        terms: _Terms = defaultdict(list)
        for value, seed in zip(block.yields, seeds, strict=True):
            self._accumulate(terms, value, seed)
        with self._builder.block() as statements:
            scans = self._scan_tapes(block.statements, nest)
            statements += self._record_scans(self._recompute(block.statements), scans)
            self._reverse_statements(block.statements, terms, nest, scans)
            outer = {var: self._take_adjoint(terms, var) for var in list(terms)}
        return tuple(statements), {var: sum_ for var, sum_ in outer.items() if sum_}

    def _accumulate(self, terms: _Terms, value: ir.Expr, term: ir.Expr | None) -> None:
        if term and isinstance(value, ir.Var) and value in self._active:
            terms[value].append(ir.cast(term, value.type))

    def _take_adjoint(self, terms: _Terms, var: ir.Var) -> ir.Expr | None:
        total = rules.add_up(terms.pop(var, ()))
        return total and self._builder.bind(total, f"d_{var.name}")

    def _reverse_statements(
        self,
        statements: tuple[ir.Statement, ...],
        terms: _Terms,
        nest: Nest,
        scans: dict[ir.Var, Tape],
    ) -> None:
        for statement in reversed(statements):
            seeds = [self._take_adjoint(terms, var) for var in ir.defined(statement)]
            match statement, seeds:
                case _ if statement in self._copies:
                    pass
                case ir.Load(var), [seed] if var in self._active:
                    self._reverse_load(statement, seed)
                case _ if not any(seeds) and self._active.isdisjoint(
                    stored_buffers(statement)
                ):
                    pass
                case ir.Let(_, value), [seed] if seed:
                    for at in rules.differentiable_operands(value):
                        if (operand := ir.operands(value)[at]) in self._active:
                            term = rules.apply_slope(self._builder, statement, at, seed)
                            self._accumulate(terms, operand, term)
                case ir.Store(), _:
                    self._reverse_store(statement, terms, statements)
                case ir.If(), _:
                    self._reverse_if(statement, seeds, terms, nest)
                case ir.For(), _:
                    self._reverse_for(statement, seeds, terms, nest, scans)

    def _reverse_load(self, load: ir.Load, seed: ir.Expr | None) -> None:
        adjoint, subscripts = self._adjoints[load.buffer], load.subscripts
        if load.buffer.root in self._updated:
            self._builder.emit(
                ir.Store(adjoint, subscripts, seed or rules.zero(adjoint.type))
            )
        elif seed:
            self._builder.emit(ir.Store(adjoint, subscripts, seed, builtins.ADD))

    def _reverse_store(
        self, store: ir.Store, terms: _Terms, siblings: tuple[ir.Statement, ...]
    ) -> None:
        buffer, subscripts = store.buffer, store.subscripts
        seed = ir.Var(f"d_{buffer.name}_value", buffer.type)
        self._builder.emit(ir.Load(seed, self._adjoints[buffer], subscripts))
        self._accumulate(terms, store.value, seed)
        if not any(self._overwrites.killed_stores(store)):
            return
        cleared = self._cleared[buffer]
        is_stored_anyway = cleared.root in self._gradients and any(
            isinstance(load, ir.Load)
            and load.var in self._active
            and self._adjoints[load.buffer.root] is cleared.root
            and is_same_element(load, store)
            for load in siblings
        )
        if not is_stored_anyway:
            self._builder.emit(ir.Store(cleared, subscripts, rules.zero(buffer.type)))

    def _reverse_if(
        self, branch: ir.If, seeds: list[ir.Expr | None], terms: _Terms, nest: Nest
    ) -> None:
        sides = [self._reverse_block(side, seeds, nest) for side in ir.blocks(branch)]
        results: dict[ir.Var, ir.Var] = {}
        for var in sides[0][1] | sides[1][1]:
            a, b = (outer.get(var) for _, outer in sides)
            if a is not b or a not in seeds:
                a = results[var] = ir.Var(f"d_{var.name}", var.type)
            self._accumulate(terms, var, a)
        then, otherwise = (
            ir.Block(side, tuple(outer.get(v) or rules.zero(v.type) for v in results))
            for side, outer in sides
        )
        self._builder.emit(
            ir.If(branch.condition, then, otherwise, (*results.values(),))
        )

    def _reverse_for(
        self,
        loop: ir.For,
        seeds: list[ir.Expr | None],
        terms: _Terms,
        nest: Nest,
        scans: dict[ir.Var, Tape],
    ) -> None:
        if not is_sequential(loop):
            statements, outer = self._reverse_block(loop.body, seeds, (*nest, loop))
            return self._emit_parallel(loop, statements, outer, terms, nest)

        active = [var for var in loop.carried if var in self._active]
        later = {var: ir.Var(f"d_{var.name}", var.type) for var in active}
        statements, outer = self._reverse_block(
            loop.body, map(later.get, loop.carried), (*nest, loop)
        )
        statements = (*self._restore_carried(loop, scans), *statements)
        carried: dict[ir.Var, tuple[ir.Expr, ir.Expr]] = {}
        for var, first, seed in zip(loop.carried, loop.initial, seeds, strict=True):
            if var in later:
                nothing = rules.zero(var.type)
                if (earlier := outer.pop(var, nothing)) is later[var]:
                    self._builder.emit(ir.Let(later[var], seed or nothing))
                else:
                    carried[later[var]] = seed or nothing, earlier
                self._accumulate(terms, first, later[var])
        is_summed = stored_buffers(*statements) <= self._gradients
        if is_summed and not carried:
            return self._emit_parallel(loop, statements, outer, terms, nest)
        self._emit_sequential(
            loop, statements, carried | self._carried_sums(outer, terms)
        )

    def _restore_carried(
        self, loop: ir.For, scans: dict[ir.Var, Tape]
    ) -> list[ir.Statement]:
        """The values that an iteration starts with, from a tape or by rerunning."""
        if all(var in scans for var in loop.carried):
            return [scans[var].load(var) for var in loop.carried]
        return [*self._recompute([replace(loop, stop=loop.index)])]

    def _carried_sums(
        self, outer: dict[ir.Var, ir.Expr], terms: _Terms
    ) -> dict[ir.Var, tuple[ir.Expr, ir.Expr]]:
        sums: dict[ir.Var, tuple[ir.Expr, ir.Expr]] = {}
        for var, term in outer.items():
            total = ir.Var(f"d_{var.name}", var.type)
            sums[total] = rules.zero(var.type), ir.Call(builtins.ADD, (total, term))
            self._accumulate(terms, var, total)
        return sums

    def _emit_sequential(
        self,
        loop: ir.For,
        statements: tuple[ir.Statement, ...],
        carried: dict[ir.Var, tuple[ir.Expr, ir.Expr]],
    ) -> None:
        """Runs backward. `carried` has each variable's initial and next value."""
        turn = ir.Var(f"{loop.index.name}_back", loop.index.type)
        index = loop.stop - 1 - (turn - loop.start)
        yields = tuple(value for _, value in carried.values())
        body = ir.Block((ir.Let(loop.index, index), *statements), yields)
        initial = tuple(first for first, _ in carried.values())
        backward = ir.For(turn, loop.start, loop.stop, body)
        self._builder.emit(replace(backward, carried=tuple(carried), initial=initial))

    def _emit_parallel(
        self,
        loop: ir.For,
        statements: tuple[ir.Statement, ...],
        outer: dict[ir.Var, ir.Expr],
        terms: _Terms,
        nest: Nest,
    ) -> None:
        """A reduction for each outer variable, and a grid for the stores."""

        def over(body: ir.Block) -> ir.For:
            return ir.For(loop.index, loop.start, loop.stop, body, ir.Order.ANY)

        def summed(var: ir.Var, body: ir.Block) -> ir.For:
            total = ir.Var(f"d_{var.name}", var.type)
            self._accumulate(terms, var, total)
            return ir.reduction(loop.range, body, [total], builtins.ADD)

        emit = self._builder.emit
        needed = eliminate_dead_stores(ir.Block(statements, tuple(outer.values())), ())
        if not stored_buffers(*needed.statements):
            for var, term in outer.items():
                emit(summed(var, ir.Block(ir.without(ir.Store, *statements), (term,))))
            return emit(over(ir.Block(statements)))

        # The terms rest on the body's own stores, so it runs once and leaves them.
        points = (*(each for each in nest if not is_sequential(each)), loop)
        kept = {v: t for v in outer if (t := self._tapes.make(v, points, is_data=True))}
        if len(kept) < len(outer):
            return self._emit_sequential(
                loop, statements, self._carried_sums(outer, terms)
            )
        stores = (tape.store(outer[var]) for var, tape in kept.items())
        emit(over(ir.Block((*statements, *stores))))
        for var, tape in kept.items():
            term = ir.Var("term", var.type)
            emit(summed(var, ir.Block((tape.load(term),), (term,))))
