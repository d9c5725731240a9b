"""Reverse mode: a forward sweep over a kernel, and then a reverse sweep.

Each block is reversed in the same way. Its values are recomputed, without its stores,
and then each statement, last first, propagates its adjoint to its operands. What cannot
be recomputed comes from a tape: the values that a scan carries, and the loads of
elements that a later store overwrites. Where tapes would be large, `strips.py` bounds
them. See Note [Passes may repeat a variable].
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from opforge import ir
from opforge.analysis.accesses import loaded_buffers, loads, stored_buffers
from opforge.analysis.loop_nests import Nest, is_sequential, perfect_nest
from opforge.ir import builtins
from opforge.loops.materialize import Table
from opforge.opt.anf import plain_name
from opforge.opt.cse import simplify
from opforge.opt.dce import eliminate_dead_stores
from opforge.spec.diagnostics import Diagnostic
from opforge.transform.autodiff import rules, shadows
from opforge.transform.autodiff.activity import Active
from opforge.transform.autodiff.carried import STACK_DEPTH, bisect, load_from_result
from opforge.transform.autodiff.normalize import NormalForm
from opforge.transform.autodiff.overwrites import Copy, Overwrites
from opforge.transform.autodiff.scan_sums import recurrences
from opforge.transform.autodiff.shadows import Shadows
from opforge.transform.autodiff.strips import Strips, choose_strips

_Seeds: TypeAlias = Sequence[ir.Expr | None]
_Outer: TypeAlias = dict[ir.Var, ir.Expr]
"""What a reversed block adds to the adjoints of the variables around it."""
_Carried: TypeAlias = dict[ir.Var, tuple[ir.Expr, ir.Expr]]
"""For each variable of a loop, its initial value and its next."""


def vjp(
    code: NormalForm, seeds: Mapping[ir.Buffer, ir.Buffer], gradients: Shadows
) -> ir.Block:
    """`seeds` has an argument for each output; `gradients`, a result for each input."""
    active = code.active()
    overwrites = Overwrites(code, active)
    before = dict(gradients), list(gradients.declared)

    def attempt(*chosen: tuple[Sequence[ir.For], ir.For]) -> _ReverseMode:
        gradients.clear()
        gradients.update(before[0])
        gradients.declared = list(before[1])
        return _ReverseMode(code, active, overwrites, seeds, gradients, chosen)

    # Only the finished code shows which tapes are needed.
    work = (whole := attempt()).run()
    read = loaded_buffers(*work.statements)
    needed = {v: tape.buffer for v, tape in whole.tapes.items() if tape.buffer in read}
    if chosen := list(choose_strips(code, overwrites, needed)):
        with suppress(Diagnostic):
            return attempt(*chosen).run()
    return work


@dataclass
class _Scope:
    """A block that is being reversed."""

    nest: Nest
    scans: dict[ir.Var, Table] = field(default_factory=dict)
    """The tapes of what its sequential loops carry."""
    stored: dict[ir.Var, ir.Statement] = field(default_factory=dict)
    """For the carried values that need none, what loads them from a result."""
    terms: dict[ir.Var, list[ir.Expr]] = field(default_factory=dict)
    """For each variable, what its readers have added to its adjoint."""

    @property
    def points(self) -> Nest:
        """The axes of its tapes, which each iteration of a sequential loop reuses."""
        return tuple(loop for loop in self.nest if not is_sequential(loop))


class _ReverseMode:
    def __init__(
        self,
        code: NormalForm,
        active: Active,
        overwrites: Overwrites,
        seeds: Mapping[ir.Buffer, ir.Buffer],
        gradients: Shadows,
        in_strips: Iterable[tuple[Sequence[ir.For], ir.For]],
    ) -> None:
        self._code, self._active, self._overwrites = code, active, overwrites
        self._builder, self._tapes = ir.Builder(), code.tapes()
        self.tapes: dict[ir.Var, Table] = {}
        """By the variable that a loop carries, or that a load defines."""
        self._strips = {
            loop.index: Strips(self._tapes, overwrites, nest, loop)
            for nest, loop in in_strips
        }
        self._rerun = {
            load.var: own
            for own in self._strips.values()
            for load in loads(own.loop)
            if load.buffer in own.state
        }
        """The loads that are made again from a checkpoint."""
        self._in_order: set[ir.For | ir.Loop] = set()
        """Grids whose points take turns with one stack of checkpoints."""
        self._gradients = set(gradients.values())
        self._adjoints, self._cleared = gradients, Shadows()
        """Where a tensor's adjoint is, and where a store that overwrites clears it."""
        self._copies: dict[ir.Buffer, Copy] = {}
        """By the argument that is copied."""
        self._load_tapes: dict[ir.Var, Table] = {}
        self._untapeable: dict[ir.Buffer, ir.Store] = {}
        for root, declared in code.declarations().items():
            if root in self._active and root not in code.inputs:
                self._place_adjoint(declared, seeds.get(root))

    def run(self) -> ir.Block:
        forward, scope = self._code.work.statements, _Scope(())
        self._tape_scans(forward, scope)
        first = ir.Block.of(*(self._record_scan(each, scope) for each in forward))
        first = ir.rewrite(first, self._in_first_sweep)
        copies = [copy.loop for copy in self._copies.values()]
        self._reverse_statements([s for s in forward if s not in copies], scope)
        made = self._tapes.declared + self._adjoints.declared + self._cleared.declared
        sweeps = *first.statements, *self._builder.statements
        work = simplify(shadows.sink_declarations(*made, *sweeps), self._gradients)
        sizes = (
            s for own in self._strips.values() for s in own.sizes(self._code, work)
        )
        work = ir.Block.of(*sizes, *work.statements)
        read = loaded_buffers(*work.statements)
        for store in (s for missing, s in self._untapeable.items() if missing in read):
            assert store.span
            message = (
                f"this may overwrite an element of '{store.buffer.name}' that was "
                "read in a loop whose length is not known before the call"
            )
            raise Diagnostic(store.span, message)
        return work

    def _place_adjoint(self, declared: ir.Declare, seed: ir.Buffer | None) -> None:
        """An active buffer's adjoint is its seed, if that need not be written."""
        found, root = self._overwrites, declared.buffer
        replaces = any(any(found.killed_stores(store)) for store in found.stores(root))
        copy = found.copy_into(root) if seed and replaces else None
        if seed and copy and copy.source in self._adjoints.keys() - self._copies:
            gradient = self._cleared[root] = self._adjoints[copy.source]
            self._adjoints.declared = [
                replace(each, start=seed) if each.buffer is gradient else each
                for each in self._adjoints.declared
            ]
            self._adjoints[root], self._copies[copy.source] = seed, copy
        elif seed and not replaces and not found.loads(root):
            self._adjoints[root] = seed
        else:
            own = shadows.declare_shadow(declared, f"d_{root.name}", ir.Role.TEMPORARY)
            self._adjoints.add(root, replace(own, start=seed or own.start))
            self._cleared[root] = own.buffer

    def _in_first_sweep(self, each: ir.Statement) -> list[ir.Statement]:
        match each:
            case ir.Load(var):
                taped = self._tape_if_overwritten(each)
                return [each] if var in self._rerun else taped
            case ir.For(index) if index in self._strips:
                return self._strips[index].in_first_sweep(each)
            case ir.Declare(buffer, start=None) if any(
                buffer in own.state for own in self._strips.values()
            ):
                # A checkpoint copies all of a slice, whatever the kernel has filled.
                return [replace(each, start=rules.zero(buffer))]
        return [each]

    def _tape_if_overwritten(self, load: ir.Load) -> list[ir.Statement]:
        if not (clobber := self._overwrites.clobbering_store(load)):
            return [load]
        site, own = self._overwrites.sites[load], self._rerun.get(load.var)
        if tape := (own.tapes if own else self._tapes).make(
            load.var, site.loops, site=site
        ):
            self._load_tapes[load.var] = self.tapes[load.var] = tape
            return [load, tape.store(load.var)]
        # That is an error only if the gradient turns out to need the value.
        missing = replace(load.buffer, role=ir.Role.SCRATCH, base=None)
        self._load_tapes[load.var] = Table(missing, ())
        self._untapeable[missing] = clobber
        return [load]

    def _recompute(self, *statements: ir.Statement) -> tuple[ir.Statement, ...]:
        """The statements without their stores. Overwritten values come from tapes."""

        def change(each: ir.Statement) -> list[ir.Statement]:
            if isinstance(each, ir.Load) and each.var in self._load_tapes:
                return [self._load_tapes[each.var].load(each.var)]
            if isinstance(each, ir.For) and each.index in self._strips:
                return self._strips[each.index].final_values()
            return [] if isinstance(each, ir.Store) else [each]

        return ir.rewrite(ir.Block(statements), change).statements

    def _run_again(self, strips: Strips, *, is_taped: bool) -> ir.Block:
        """The loop's body, with only the stores to its state."""

        def change(each: ir.Statement) -> Sequence[ir.Statement]:
            if not isinstance(each, ir.Access):
                return [each]
            if each.buffer not in strips.state:
                return self._recompute(each)
            tape = is_taped and isinstance(each, ir.Load) and self.tapes.get(each.var)
            return [each, tape.store(*ir.defined(each))] if tape else [each]

        return ir.rewrite(strips.loop.body, change)

    def _tape_scans(self, statements: Iterable[ir.Statement], scope: _Scope) -> None:
        for loop in statements:
            if not isinstance(loop, ir.For) or not is_sequential(loop):
                continue
            nest, own = (*scope.points, loop), self._strips.get(loop.index)
            # A tape also shows the scheduler that the segments' gradients are apart.
            is_packed = loop.carried and self._tapes.segment(nest)
            for var in loop.carried:
                load = load_from_result(self._code, self._overwrites, loop, var)
                tapes = own.tapes if own else self._tapes
                if (is_packed or not load) and (tape := tapes.make(var, nest)):
                    scope.scans[var] = self.tapes[var] = tape
                elif load:
                    scope.stored[var] = load

    def _record_scan(self, loop: ir.Statement, scope: _Scope) -> ir.Statement:
        if not isinstance(loop, ir.For) or loop.index in self._strips:
            return loop
        return replace(loop, body=_with_tapes(loop, loop.body, scope))

    def _reverse_block(
        self, block: ir.Block, seeds: _Seeds, nest: Nest
    ) -> tuple[list[ir.Statement], _Outer]:
        scope = _Scope(nest)
        for value, seed in zip(block.yields, seeds, strict=True):
            self._accumulate(scope, value, seed)
        with self._builder.block() as statements:
            self._tape_scans(block.statements, scope)
            recomputed = self._recompute(*block.statements)
            statements += (self._record_scan(each, scope) for each in recomputed)
            self._reverse_statements(block.statements, scope)
            outer = {var: self._take_adjoint(scope, var) for var in list(scope.terms)}
        return statements, {var: total for var, total in outer.items() if total}

    def _accumulate(self, scope: _Scope, value: ir.Expr, term: ir.Expr | None) -> None:
        if term and isinstance(value, ir.Var) and value in self._active:
            scope.terms.setdefault(value, []).append(ir.cast(term, value.type))

    def _new_adjoint(self, scope: _Scope, var: ir.Var) -> ir.Var:
        """A variable for a branch's or a loop's share of an adjoint."""
        self._accumulate(scope, var, share := rules.derivative_of(var))
        return share

    def _take_adjoint(self, scope: _Scope, var: ir.Var) -> ir.Expr | None:
        if terms := scope.terms.pop(var, None):
            return self._builder.bind(rules.add_up(terms), f"d_{var.name}")
        return None

    def _reverse_statements(
        self, statements: Sequence[ir.Statement], scope: _Scope
    ) -> None:
        for statement in reversed(statements):
            seeds = [self._take_adjoint(scope, var) for var in ir.defined(statement)]
            writes = not self._active.isdisjoint(stored_buffers(statement))
            match statement, seeds:
                case ir.Load(var), [seed] if var in self._active:
                    self._reverse_load(statement, seed)
                case ir.Let(_, value), [seed] if seed:
                    for at in rules.differentiable_operands(value):
                        if (operand := ir.operands(value)[at]) in self._active:
                            term = rules.apply_slope(self._builder, statement, at, seed)
                            self._accumulate(scope, operand, term)
                case ir.Store(), _ if writes:
                    self._reverse_store(statement, scope)
                case ir.If(), _ if writes or any(seeds):
                    self._reverse_if(statement, seeds, scope)
                case ir.For(), _ if writes or any(seeds):
                    self._reverse_for(statement, seeds, scope)

    def _reverse_load(self, load: ir.Load, seed: ir.Expr | None) -> None:
        adjoint, at = self._adjoints[load.buffer], load.subscripts
        if load.buffer.root in self._copies:
            self._builder.emit(ir.Store(adjoint, at, seed or rules.zero(adjoint)))
        elif seed:
            self._builder.emit(ir.Store(adjoint, at, seed, builtins.ADD))

    def _reverse_store(self, store: ir.Store, scope: _Scope) -> None:
        buffer, at = store.buffer, store.subscripts
        seed = ir.Load.of(self._adjoints[buffer], at, f"d_{buffer.name}_value")
        self._builder.emit(seed)
        self._accumulate(scope, store.value, seed.var)
        is_stored_anyway = any(store in copy.rereads for copy in self._copies.values())
        if any(self._overwrites.killed_stores(store)) and not is_stored_anyway:
            self._builder.emit(ir.Store(self._cleared[buffer], at, rules.zero(buffer)))

    def _reverse_if(self, branch: ir.If, seeds: _Seeds, scope: _Scope) -> None:
        sides = [self._reverse_block(b, seeds, scope.nest) for b in ir.blocks(branch)]
        results: dict[ir.Var, ir.Var] = {}
        for var in sides[0][1] | sides[1][1]:
            a, b = (outer.get(var) for _, outer in sides)
            if a is b and a in seeds:
                self._accumulate(scope, var, a)
            else:
                results[var] = self._new_adjoint(scope, var)
        then, otherwise = (
            ir.Block.of(*side, yields=(outer.get(v) or rules.zero(v) for v in results))
            for side, outer in sides
        )
        shares = tuple(results.values())
        self._builder.emit(ir.If(branch.condition, then, otherwise, shares))

    def _reverse_for(self, loop: ir.For, seeds: _Seeds, scope: _Scope) -> None:
        nest = (*scope.nest, loop)
        is_top = not scope.nest and recurrences(loop)
        if is_top and all(map(self._tapes.trip_count, perfect_nest(loop))):
            return self._reverse_rows(perfect_nest(loop), scope)
        for strips in (s for s in self._strips.values() if s.nest[:1] == (loop,)):
            return self._reverse_rows(strips.nest, scope)
        if not is_sequential(loop):
            body, outer = self._reverse_block(loop.body, seeds, nest)
            return self._emit_parallel(loop, body, outer, scope)

        later = {v: rules.derivative_of(v) for v in loop.carried if v in self._active}
        incoming = [later.get(var) for var in loop.carried]
        body, outer = self._reverse_block(loop.body, incoming, nest)
        carried = self._restore_carried(loop, body, outer, scope)
        for var, first, seed in zip(loop.carried, loop.initial, seeds, strict=True):
            if var in later:
                nothing = rules.zero(var)
                if (earlier := outer.pop(var, nothing)) is later[var]:
                    self._builder.emit(ir.Let(later[var], seed or nothing))
                else:
                    carried[later[var]] = seed or nothing, earlier
                self._accumulate(scope, first, later[var])
        is_ordered = carried or loop.index in self._strips
        if not is_ordered and stored_buffers(*body) <= self._gradients:
            return self._emit_parallel(loop, body, outer, scope)
        self._emit_sequential(loop, body, outer, scope, carried)

    def _restore_carried(
        self, loop: ir.For, body: list[ir.Statement], outer: _Outer, scope: _Scope
    ) -> _Carried:
        """Starts a reversed body with the values that its iteration started with."""
        known = scope.stored | {v: tape.load(v) for v, tape in scope.scans.items()}
        terms = ir.Block.of(*body, yields=outer.values())
        if not known.keys() >= set(loop.carried):
            needed = ir.free_variables(
                eliminate_dead_stores(terms, stored_buffers(*body))
            )
            if any(var in needed and var not in known for var in loop.carried):
                return self._bisect(loop, body, scope)
        unused = {var: ir.Let(var, rules.zero(var)) for var in loop.carried}
        body[:0] = [known.get(var, unused[var]) for var in loop.carried]
        return {}

    def _bisect(
        self, loop: ir.For, body: list[ir.Statement], scope: _Scope
    ) -> _Carried:
        counted = (each for each in scope.points if isinstance(each, ir.For))
        points = [each for each in counted if self._tapes.trip_count(each)]
        self._in_order |= set(scope.points) - set(points)
        room, depth = [ir.integer(STACK_DEPTH)], ir.index("depth")
        tables = [
            self._tapes.table(f"{plain_name(var)}_stack", var.type, room, points)
            for var in (loop.index, *loop.carried)
        ]
        step = replace(loop.body, statements=self._recompute(*loop.body.statements))
        before, body[:0], after = bisect(loop, step, tables, depth)
        self._builder.statements += before
        return {depth: (ir.ZERO, after)}

    def _reverse_rows(self, nest: tuple[ir.For, ...], scope: _Scope) -> None:
        """Reverses the grids around a recurrence, which is too dear to run twice.

        So each point leaves its terms for the variables outside, to be summed later.
        """
        whole = self._tapes
        strips = next((s for s in self._strips.values() if s.nest == nest), None)
        self._tapes = strips.tapes if strips else whole
        body, outer = self._reverse_block(nest[-1].body, (), nest)
        self._tapes = whole
        kept = [whole.table(f"d_{plain_name(v)}_kept", v.type, (), nest) for v in outer]
        body += map(Table.store, kept, outer.values())
        self._builder.statements += (
            strips.launches(body, self._adjoints.values())
            if strips
            else ir.nest([grid.range for grid in nest], *body)
        )
        totals = tuple(ir.Var("term", var.type) for var in outer)
        terms = ir.Block.of(*map(Table.load, kept, totals), yields=totals)
        for loop in reversed(nest[1:]):
            totals, ways = tuple(map(replace, totals)), [builtins.ADD] * len(totals)
            terms = ir.Block((ir.reduction(loop.range, terms, totals, *ways),), totals)
        self._emit_sums(nest[0], terms, outer, scope)

    def _emit_sequential(
        self,
        loop: ir.For,
        body: list[ir.Statement],
        outer: _Outer,
        scope: _Scope,
        carried: _Carried,
    ) -> None:
        """Runs backward, and also carries a sum for each outer variable."""
        for var, term in outer.items():
            total = self._new_adjoint(scope, var)
            carried[total] = rules.zero(var), total + term
        turn = ir.Var(f"{loop.index.name}_back", loop.index.type)
        initial = tuple(first for first, _ in carried.values())

        def backward(over: ir.Range, *lets: ir.Let) -> ir.For:
            index = ir.Let(over.index, over.stop - 1 - (turn - over.start))
            later = (new for _, new in carried.values())
            block = ir.Block.of(index, *lets, *body, yields=later)
            own = ir.For(turn, over.start, over.stop, block, is_scan=loop.is_scan)
            return replace(own, carried=tuple(carried), initial=initial)

        if not (strips := self._strips.get(loop.index)):
            return self._builder.emit(backward(loop.range))
        plain, taped = (self._run_again(strips, is_taped=t) for t in (False, True))
        taped = _with_tapes(loop, taped, scope)
        self._builder.statements += strips.reverse(plain, taped, backward)

    def _emit_parallel(
        self, loop: ir.For, body: list[ir.Statement], outer: _Outer, scope: _Scope
    ) -> None:
        """A reduction for the outer variables, and a grid for the stores."""
        if loop in self._in_order:
            return self._emit_sequential(loop, body, outer, scope, {})
        terms = ir.Block.of(*body, yields=outer.values())
        if not stored_buffers(*eliminate_dead_stores(terms, ()).statements):
            terms = replace(terms, statements=ir.without(ir.Store, *body))
            self._emit_sums(loop, terms, outer, scope)
            return self._builder.emit(loop.range.loop(*body, order=ir.Order.ANY))

        # The terms rest on the body's own stores, so it runs once and leaves them.
        nest = (*scope.points, loop)
        kept = {v: t for v in outer if (t := self._tapes.make(v, nest, is_data=True))}
        if len(kept) < len(outer):
            return self._emit_sequential(loop, body, outer, scope, {})
        body += (tape.store(outer[var]) for var, tape in kept.items())
        self._builder.emit(loop.range.loop(*body, order=ir.Order.ANY))
        loads = [tape.load(ir.Var("term", var.type)) for var, tape in kept.items()]
        terms = ir.Block.of(*loads, yields=(load.var for load in loads))
        self._emit_sums(loop, terms, outer, scope)

    def _emit_sums(
        self, loop: ir.For, terms: ir.Block, outer: _Outer, scope: _Scope
    ) -> None:
        if totals := [self._new_adjoint(scope, var) for var in outer]:
            ways = [builtins.ADD] * len(totals)
            self._builder.emit(ir.reduction(loop.range, terms, totals, *ways))


def _with_tapes(loop: ir.For, body: ir.Block, scope: _Scope) -> ir.Block:
    kept = (scope.scans[var].store(var) for var in loop.carried if var in scope.scans)
    return ir.Block.of(*kept, *body.statements, yields=body.yields)
