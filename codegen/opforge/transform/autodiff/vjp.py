"""Reverse mode: runs a kernel again, and then takes its statements backward.

Each block is reversed in the same way. Its values are computed again, without its
stores, and then each statement, last first, hands its adjoint to its operands. What
cannot be computed again comes from a tape: the values that a scan carries, and reads of
cells that a later store has changed. See Note [Passes may repeat a variable].
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeAlias

from opforge import ir
from opforge.analysis.aliasing import MayAlias
from opforge.analysis.effects import loaded_buffers, stored_buffers
from opforge.analysis.loop_nests import Nest, is_sequential
from opforge.ir import builder as build
from opforge.ir import builtins
from opforge.ir.index_math import ONE, subtract
from opforge.opt.cse import simplify
from opforge.opt.dead_stores import eliminate_dead_stores, remove_stores
from opforge.spec.diagnostics import Diagnostic
from opforge.transform.autodiff import rules, shadows
from opforge.transform.autodiff.normalize import Normal
from opforge.transform.autodiff.overwrites import Overwrites, is_same_cell
from opforge.transform.autodiff.tape import Tape

_Terms: TypeAlias = dict[ir.Var, list[ir.Expr]]
"""For each variable, what its readers have added to its adjoint."""


def reversed_work(
    normal: Normal,
    meet: MayAlias,
    seeds: Mapping[ir.Buffer, ir.Buffer],
    gradients: Mapping[ir.Buffer, ir.Declare],
) -> ir.Block:
    """`seeds` has an argument for each output; `gradients`, a result for each input."""
    return _Reversal(normal, meet, seeds, gradients).work()


class _Reversal:
    def __init__(
        self,
        normal: Normal,
        meet: MayAlias,
        seeds: Mapping[ir.Buffer, ir.Buffer],
        gradients: Mapping[ir.Buffer, ir.Declare],
    ) -> None:
        self._normal, self._active = normal, normal.active()
        self._overwrites = Overwrites(normal.work, self._active, meet)
        self._builder, self._tapes = build.Builder(), normal.tapes()
        self._gradients = {declared.buffer for declared in gradients.values()}
        self._adjoints, self._cleared = shadows.Twins(), shadows.Twins()
        """Where a tensor's adjoint is, and where a store that overwrites clears it."""
        self._copies: set[ir.Statement] = set()
        self._updated: set[ir.Buffer] = set()
        self._reads: dict[ir.Var, Tape] = {}
        self._lost: dict[ir.Buffer, ir.Store] = {}
        self._place_adjoints(seeds, dict(gradients))

    def work(self) -> ir.Block:
        forward = self._normal.work.statements
        scans = self._scan_tapes(forward, ())
        first = ir.rewrite(ir.Block(self._recording(forward, scans)), self._taping)
        self._backward(forward, defaultdict(list), (), scans)
        work = shadows.declared_first(
            *self._tapes.declared,
            *self._adjoints.declared,
            *self._cleared.declared,
            *first.statements,
            *self._builder.statements,
        )
        work = simplify(work, self._gradients)
        for buffer, store in self._lost.items():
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
        found = self._overwrites
        for root, declared in self._normal.declarations().items():
            if root not in self._active or root in gradients:
                continue
            seed = seeds.get(root)
            replaces = any(any(found.replaced(store)) for store in found.stores(root))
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
                own = shadows.like(declared, f"d_{root.name}", ir.Role.TEMPORARY)
                self._adjoints.add(root, replace(own, start=seed or own.start))
                self._cleared[root] = own.buffer
        for root, declared in gradients.items():
            self._adjoints.add(root, declared)

    def _taping(self, load: ir.Statement) -> list[ir.Statement]:
        if not isinstance(load, ir.Load) or load.buffer.is_read_only:
            return [load]
        original = next(
            (s for s in self._overwrites.nests if load.var in ir.defined(s)), None
        )
        if not isinstance(original, ir.Load):
            return [load]
        if not (spoiler := self._overwrites.spoiler(original)):
            return [load]
        if tape := self._tapes.make(load.var, self._overwrites.nests[original]):
            self._reads[load.var] = tape
            return [load, tape.store(load.var)]
        missing = replace(load.buffer, role=ir.Role.SCRATCH, base=None)
        self._reads[load.var], self._lost[missing] = Tape(missing, ()), spoiler
        return [load]

    def _again(self, statements: Iterable[ir.Statement]) -> tuple[ir.Statement, ...]:
        def recalled(load: ir.Statement) -> list[ir.Statement]:
            if isinstance(load, ir.Load) and load.var in self._reads:
                return [self._reads[load.var].load(load.var)]
            return [load]

        return ir.rewrite(ir.Block(remove_stores(statements)), recalled).statements

    def _scan_tapes(
        self, statements: Iterable[ir.Statement], nest: Nest
    ) -> dict[ir.Var, Tape]:
        """A tape is read before the next pass of an ordered loop around it."""
        points = tuple(loop for loop in nest if not is_sequential(loop))
        return {
            var: tape
            for loop in statements
            if isinstance(loop, ir.For) and is_sequential(loop)
            for var in loop.carried
            if (tape := self._tapes.make(var, (*points, loop)))
        }

    def _recording(
        self, statements: Iterable[ir.Statement], scans: dict[ir.Var, Tape]
    ) -> tuple[ir.Statement, ...]:
        def recording(loop: ir.Statement) -> ir.Statement:
            if not isinstance(loop, ir.For):
                return loop
            kept = (scans[var].store(var) for var in loop.carried if var in scans)
            body = ir.Block((*kept, *loop.body.statements), loop.body.yields)
            return replace(loop, body=body)

        return tuple(map(recording, statements))

    def _block(
        self, block: ir.Block, seeds: Iterable[ir.Expr | None], nest: Nest
    ) -> tuple[tuple[ir.Statement, ...], dict[ir.Var, ir.Expr]]:
        """The reversed block, and what it adds to the adjoints of outer variables."""
        terms: _Terms = defaultdict(list)
        for value, seed in zip(block.yields, seeds, strict=True):
            self._add(terms, value, seed)
        with self._builder.block() as statements:
            scans = self._scan_tapes(block.statements, nest)
            statements += self._recording(self._again(block.statements), scans)
            self._backward(block.statements, terms, nest, scans)
            outer = {var: self._adjoint(terms, var) for var in list(terms)}
        return tuple(statements), {var: sum_ for var, sum_ in outer.items() if sum_}

    def _add(self, terms: _Terms, value: ir.Expr, term: ir.Expr | None) -> None:
        if term and isinstance(value, ir.Var) and value in self._active:
            terms[value].append(build.cast(term, value.type))

    def _adjoint(self, terms: _Terms, var: ir.Var) -> ir.Expr | None:
        total = rules.total(terms.pop(var, ()))
        return total and self._builder.bind(total, f"d_{var.name}")

    def _backward(
        self,
        statements: tuple[ir.Statement, ...],
        terms: _Terms,
        nest: Nest,
        scans: dict[ir.Var, Tape],
    ) -> None:
        for statement in reversed(statements):
            seeds = [self._adjoint(terms, var) for var in ir.defined(statement)]
            match statement, seeds:
                case _ if statement in self._copies:
                    pass
                case ir.Load(var), [seed] if var in self._active:
                    self._load(statement, seed)
                case _ if not any(seeds) and self._active.isdisjoint(
                    stored_buffers(statement)
                ):
                    pass
                case ir.Let(_, value), [seed] if seed:
                    for at in rules.sloping(value):
                        if (operand := ir.operands(value)[at]) in self._active:
                            term = rules.scaled(self._builder, statement, at, seed)
                            self._add(terms, operand, term)
                case ir.Store(), _:
                    self._store(statement, terms, statements)
                case ir.If(), _:
                    self._if(statement, seeds, terms, nest)
                case ir.For(), _:
                    self._for(statement, seeds, terms, nest, scans)

    def _load(self, load: ir.Load, seed: ir.Expr | None) -> None:
        adjoint, cell = self._adjoints[load.buffer], load.subscripts
        if load.buffer.root in self._updated:
            self._builder.emit(
                ir.Store(adjoint, cell, seed or rules.zero(adjoint.type))
            )
        elif seed:
            self._builder.emit(ir.Store(adjoint, cell, seed, builtins.ADD))

    def _store(
        self, store: ir.Store, terms: _Terms, beside: tuple[ir.Statement, ...]
    ) -> None:
        buffer, cell = store.buffer, store.subscripts
        seed = ir.Var(f"d_{buffer.name}_value", buffer.type)
        self._builder.emit(ir.Load(seed, self._adjoints[buffer], cell))
        self._add(terms, store.value, seed)
        if not any(self._overwrites.replaced(store)):
            return
        cleared = self._cleared[buffer]
        is_stored_anyway = cleared.root in self._gradients and any(
            isinstance(load, ir.Load)
            and load.var in self._active
            and self._adjoints[load.buffer.root] is cleared.root
            and is_same_cell(load, store)
            for load in beside
        )
        if not is_stored_anyway:
            self._builder.emit(ir.Store(cleared, cell, rules.zero(buffer.type)))

    def _if(
        self, branch: ir.If, seeds: list[ir.Expr | None], terms: _Terms, nest: Nest
    ) -> None:
        sides = [self._block(side, seeds, nest) for side in ir.blocks(branch)]
        results: dict[ir.Var, ir.Var] = {}
        for var in sides[0][1] | sides[1][1]:
            a, b = (outer.get(var) for _, outer in sides)
            if a is not b or a not in seeds:
                a = results[var] = ir.Var(f"d_{var.name}", var.type)
            self._add(terms, var, a)
        then, otherwise = (
            ir.Block(side, tuple(outer.get(v) or rules.zero(v.type) for v in results))
            for side, outer in sides
        )
        self._builder.emit(
            ir.If(branch.condition, then, otherwise, (*results.values(),))
        )

    def _for(
        self,
        loop: ir.For,
        seeds: list[ir.Expr | None],
        terms: _Terms,
        nest: Nest,
        scans: dict[ir.Var, Tape],
    ) -> None:
        if not is_sequential(loop):
            statements, outer = self._block(loop.body, seeds, (*nest, loop))
            return self._in_any_order(loop, statements, outer, terms, nest)

        active = [var for var in loop.carried if var in self._active]
        later = {var: ir.Var(f"d_{var.name}", var.type) for var in active}
        statements, outer = self._block(
            loop.body, map(later.get, loop.carried), (*nest, loop)
        )
        statements = (*self._carried_into(loop, scans), *statements)
        carried: dict[ir.Var, tuple[ir.Expr, ir.Expr]] = {}
        for var, first, seed in zip(loop.carried, loop.initial, seeds, strict=True):
            if var in later:
                nothing = rules.zero(var.type)
                if (earlier := outer.pop(var, nothing)) is later[var]:
                    self._builder.emit(ir.Let(later[var], seed or nothing))
                else:
                    carried[later[var]] = seed or nothing, earlier
                self._add(terms, first, later[var])
        is_summed = stored_buffers(*statements) <= self._gradients
        if is_summed and not carried:
            return self._in_any_order(loop, statements, outer, terms, nest)
        self._in_order(loop, statements, carried | self._sums(outer, terms))

    def _carried_into(
        self, loop: ir.For, scans: dict[ir.Var, Tape]
    ) -> list[ir.Statement]:
        """The values that a pass starts with. With no tape, the loop runs up to it."""
        if all(var in scans for var in loop.carried):
            return [scans[var].load(var) for var in loop.carried]
        return [*self._again([replace(loop, stop=loop.index)])]

    def _sums(
        self, outer: dict[ir.Var, ir.Expr], terms: _Terms
    ) -> dict[ir.Var, tuple[ir.Expr, ir.Expr]]:
        sums: dict[ir.Var, tuple[ir.Expr, ir.Expr]] = {}
        for var, term in outer.items():
            total = ir.Var(f"d_{var.name}", var.type)
            sums[total] = rules.zero(var.type), ir.Call(builtins.ADD, (total, term))
            self._add(terms, var, total)
        return sums

    def _in_order(
        self,
        loop: ir.For,
        statements: tuple[ir.Statement, ...],
        carried: dict[ir.Var, tuple[ir.Expr, ir.Expr]],
    ) -> None:
        """`carried` has each variable's first value, and what a pass makes of it."""
        turn = ir.Var(f"{loop.index.name}_back", loop.index.type)
        index = subtract(subtract(loop.stop, ONE), subtract(turn, loop.start))
        yields = tuple(value for _, value in carried.values())
        body = ir.Block((ir.Let(loop.index, index), *statements), yields)
        initial = tuple(first for first, _ in carried.values())
        backward = ir.For(turn, loop.start, loop.stop, body)
        self._builder.emit(replace(backward, carried=tuple(carried), initial=initial))

    def _in_any_order(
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
            total, first = ir.Var(f"d_{var.name}", var.type), rules.zero(var.type)
            self._add(terms, var, total)
            reduction = replace(over(body), combine=builtins.ADD)
            return replace(reduction, carried=(total,), initial=(first,))

        emit = self._builder.emit
        needed = eliminate_dead_stores(ir.Block(statements, tuple(outer.values())), ())
        if not stored_buffers(*needed.statements):
            for var, term in outer.items():
                emit(summed(var, ir.Block(remove_stores(statements), (term,))))
            return emit(over(ir.Block(statements)))

        # The terms rest on the body's own stores, so it runs once and leaves them.
        points = (*(each for each in nest if not is_sequential(each)), loop)
        kept = {v: t for v in outer if (t := self._tapes.make(v, points, is_data=True))}
        if len(kept) < len(outer):
            return self._in_order(loop, statements, self._sums(outer, terms))
        stores = (tape.store(outer[var]) for var, tape in kept.items())
        emit(over(ir.Block((*statements, *stores))))
        for var, tape in kept.items():
            term = ir.Var("term", var.type)
            emit(summed(var, ir.Block((tape.load(term),), (term,))))
