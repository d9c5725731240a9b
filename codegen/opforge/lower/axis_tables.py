"""Computes what depends on one axis alone once for each place on it, into tables.

A resampling works out its taps and their weights from one index each, and would do so
again for every row and channel. An axis gets tables if a subscript or a loop's bound is
dear to compute from it, or if a gather reaches it through a table of its own.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse
from typing import NamedTuple, TypeAlias

from opforge import ir
from opforge.analysis.accesses import Site, can_fail, checked, sites, stores
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.prover import Facts
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir import builtins
from opforge.ir.remarks import remark
from opforge.loops.fuse import fuse_launches
from opforge.loops.materialize import WORTH_STORING
from opforge.lower import bounds
from opforge.lower.dynamic_shapes import LateCheck
from opforge.opt.cse import number_values
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import clone, clone_stage

# A loop of no more iterations runs over taps, and multiplies the length of a table.
_FEW_TAPS = 8
# Once an axis has tables, a value that costs this much is worth one more.
_WORTH_LOADING = 6

_Groups: TypeAlias = dict[tuple[ir.Range, ...], list[tuple[ir.Expr, ir.Load]]]
"""For some loops, the values that depend on them, and the load that replaces each."""


def tabulate_axes(
    body: ir.Block, sizes: frozenset[ir.Var], *, keeps_values: bool
) -> ir.Block:
    """With `keeps_values`, a fault must leave the tensors that are written alone."""
    ints = SymbolicInts.of(body, sizes, wraps=False)
    everywhere = list(sites(*body.statements))

    def change(stage: ir.Stage) -> list[ir.Statement]:
        own = [site for site in everywhere if stage in site.around]
        if not stores(stage) or not (axes := _Axes(ints, stage, own)).dear:
            return [stage]
        is_float = all(store.buffer.type.is_float for store in stores(stage))
        checks_ahead = is_float and not keeps_values and not can_fail(stage)
        return _Tables(ints, stage, own, axes, checks_ahead).launches()

    return ir.map_stages(body, change)


class _Measure(NamedTuple):
    axes: frozenset[ir.Var] | None
    """What a value is computed from. None if it needs more than those."""
    cost: int = 0
    is_dear: bool = False
    """Whether it takes a rounding to an integer, an integer division or a loop."""


class _Axes:
    """A stage's integers whose range the host knows, and what follows from each."""

    def __init__(self, ints: SymbolicInts, stage: ir.Stage, own: list[Site]) -> None:
        self._ints, self.flow = ints, Dataflow(stage)
        self._lengths = {ints.value(n) for s in own for n in s.access.buffer.shape}
        self._measures: dict[ir.Expr, _Measure] = {}
        self._guarded = ir.definitions(*ir.find(ir.If, stage))
        self.ranges = {r.index: r for r in self._ranges()}
        self.taps = {index for index, r in self.ranges.items() if _is_short(r)}
        subscripts = (s for site in own for s in site.access.subscripts)
        places = list(filterfalse(self._is_group, subscripts))
        places += (end for r in self.flow.ranges.values() for end in (r.start, r.stop))
        self.dear = self._dear(*places)
        if reached := {i for i in self.ranges if not self.flow.is_fixed(i)}:
            every = ir.subexpressions(*ir.all_expressions(stage.body))
            self.dear |= reached & self._dear(*every)
        if len(self.flow.ranges.keys() - self.taps) < 2:
            self.dear = set()  # Nothing would be used twice.

    def _is_group(self, subscript: ir.Expr) -> bool:
        """A sum's `k // group`, which its lanes share. See `target/packed.py`."""
        match self._ints.resolved(subscript):
            case ir.Call(builtins.FLOOR_DIVIDE, (ir.Var() as index, ir.Var() as group)):
                loop = self.flow.definitions.get(index)
                return bool(getattr(loop, "combine", ())) and self.flow.is_host(group)
        return False

    def _ranges(self) -> Iterator[ir.Range]:
        for var, source in self.flow.definitions.items():
            if isinstance(source, ir.Load) and source.buffer.limit:
                yield ir.Range(var, ir.ZERO, source.buffer.limit + 1)
            elif self.flow.is_fixed(var):
                # A branch may be all that keeps a loop with a huge bound from running.
                loop = self.flow.ranges[var]
                if var not in self._guarded or not self.may_be_huge(loop):
                    yield loop
            elif var in self.flow.ranges and (stop := self._bound(var)):
                yield ir.Range(var, ir.ZERO, stop)

    def may_be_huge(self, loop: ir.Range) -> bool:
        """Whether its length is an argument's choice, and not that of a tensor."""
        is_axis = self._ints.value(loop.stop) in self._lengths
        return self.flow.is_fixed(loop.index) and not (is_axis or _is_short(loop))

    def _bound(self, index: ir.Var) -> ir.Expr | None:
        """The length of a tensor's axis, if the index's loop is clipped to that."""
        loop = self.flow.ranges[index]
        starts = self._candidates(loop.start, builtins.MAX)
        stops = filter(self.flow.is_host, self._candidates(loop.stop, builtins.MIN))
        found = (stop for stop in stops if self._ints.value(stop) in self._lengths)
        return next(found, None) if any(ir.is_number(s, 0) for s in starts) else None

    def _candidates(self, value: ir.Expr, extreme: builtins.Builtin) -> list[ir.Expr]:
        match self._ints.resolved(value):
            case ir.Call(builtin, operands) if builtin is extreme:
                return [value, *operands]
        return [value]

    def _dear(self, *values: ir.Expr) -> set[ir.Var]:
        found = (self.axis(value) for value in values if self.measure(value).is_dear)
        return set(filter(None, found))

    def axis(self, value: ir.Expr) -> ir.Var | None:
        """The one that a value depends on, besides taps."""
        match list((self.measure(value).axes or frozenset()) - self.taps):
            case [axis]:
                return axis
        return None

    def measure(self, value: ir.Expr) -> _Measure:
        if value not in self._measures:
            self._measures[value] = self._measure(value)
        return self._measures[value]

    def _measure(self, value: ir.Expr) -> _Measure:
        if not isinstance(value, ir.Var):
            parts = ir.operands(value)
            cost = value.builtin.cost if isinstance(value, ir.Call) else len(parts[:1])
            rounds = isinstance(value, ir.Cast) and value.operand.type.is_float
            is_dear = value.type.is_int and (rounds or cost >= WORTH_STORING)
            return self._joined(parts, cost, is_dear)
        match self.flow.definitions.get(value):
            case None:
                return _Measure(frozenset())
            case _ if value in self.ranges:
                return _Measure(frozenset([value]))
            case ir.Let(_, given):
                return self.measure(given)
            case ir.If(condition) as branch:
                return self._joined((condition, *ir.incoming(branch, value)), 1, False)
            case ir.For(combine=[_, *_]) as loop if value in loop.carried:
                if all(map(self._may_run_anywhere, ir.within(loop))):
                    return self._joined(tuple(ir.free_variables(loop)), 0, True)
        return _Measure(None)

    def _may_run_anywhere(self, statement: ir.Statement) -> bool:
        if isinstance(statement, ir.For):
            return _is_short(statement.range) or bool(self._bound(statement.index))
        return isinstance(statement, ir.Let | ir.If)

    def _joined(self, parts: tuple[ir.Expr, ...], cost: int, is_dear: bool) -> _Measure:
        axes, cost = frozenset[ir.Var](), WORTH_STORING if is_dear else cost
        for part in map(self.measure, parts):
            if part.axes is None:
                return part
            axes, cost = axes | part.axes, min(cost + part.cost, WORTH_STORING)
            is_dear |= part.is_dear
        return _Measure(axes, cost, is_dear)


def _is_short(loop: ir.Range) -> bool:
    count = ir.trip_count(loop)
    return isinstance(count, ir.Const) and 0 < count.value <= _FEW_TAPS


@dataclass(frozen=True)
class _Position:
    """A value that is a subscript or bounds one, and so can be stored in 32 bits."""

    name: str
    limit: ir.Expr | None
    check: ir.Check | None = None
    """What the table's stage must check, unless the limit has been proved."""
    is_used: ir.Expr = ir.TRUE


class _Tables:
    def __init__(
        self,
        ints: SymbolicInts,
        stage: ir.Stage,
        own: list[Site],
        axes: _Axes,
        checks_ahead: bool,
    ) -> None:
        """`checks_ahead` allows a GPU to make every result NaN for a bad subscript."""
        self._stage, self._axes = stage, axes
        path = own[0].path[: own[0].around.index(stage) + 1]
        on_host = (condition for step in path[:-1] for condition in step.conditions)
        self._facts = Facts(ints).given(*on_host, *checked(*path[-1].before))
        self._positions: dict[ir.Expr, _Position] = {}
        self._loads: dict[Hashable, tuple[ir.Expr, ir.Load]] = {}
        self._clipped: dict[ir.Var, tuple[ir.Expr, ir.Expr]] = {}
        for site in own:
            for check in bounds.checks(site.access):
                self._note_subscript(site, check, checks_ahead)

    def _note_subscript(self, site: Site, check: ir.Check, checks_ahead: bool) -> None:
        (subscript, size), access = check.values, site.access
        if loop := self._axes.flow.ranges.get(subscript):  # type: ignore[arg-type]
            self._clip(loop, size)
        known = self._positions.get(subscript)
        if not self._is_tabulated(subscript) or (known and known.limit):
            return
        name = f"{access.buffer.name}_at_{self._loops(subscript)[-1].index.name}"
        steps = site.steps_from(self._stage)
        around = [r for step in steps for r in ir.ranges(step.statement)]
        is_always_read = isinstance(access, ir.Load) and all(
            isinstance(s, ir.For) and _is_short(s.range)
            for s in (step.statement for step in steps[1:-1])
        )
        if self._proves(subscript, check.condition):
            self._positions[subscript] = _Position(name, size - 1)
        elif checks_ahead and is_always_read and self._loops(subscript)[-1] in around:
            is_used = ir.has_iterations(around)
            self._positions[subscript] = _Position(name, size - 1, check, is_used)

    def _clip(self, loop: ir.Range, size: ir.Expr) -> None:
        """A window within an axis keeps its items when its ends are clipped to it."""
        start, stop, name = loop.start, loop.stop, loop.index.name
        if (
            loop.index not in self._clipped
            and all(map(self._is_tabulated, (start, stop)))
            and self._proves(start, start >= 0)
            and self._proves(stop, size >= stop)
        ):
            ends = ir.minimum(start, size), ir.maximum(stop, 0)
            self._clipped[loop.index] = ends
            for end, word in zip(ends, ("start", "stop"), strict=True):
                self._positions[end] = _Position(f"{name}_{word}", size)

    def _proves(self, value: ir.Expr, condition: ir.Expr) -> bool:
        """Wherever a table of the value has an entry."""
        loops = self._loops(value)
        inside = (ir.in_range(r.index, r.start, r.stop) for r in loops)
        is_fixed = all(self._axes.flow.is_fixed(r.index) for r in loops)
        facts = self._facts.given(*(r.start < r.stop for r in loops), *inside)
        return is_fixed and facts.proves(condition)

    def _loops(self, value: ir.Expr) -> list[ir.Range]:
        """Those that a value depends on. The taps come first."""
        axes, used = self._axes, self._axes.measure(value).axes or ()
        own = (loop for index, loop in axes.ranges.items() if index in used)
        return sorted(own, key=lambda loop: loop.index not in axes.taps)

    def _entries(self, loops: Sequence[ir.Range]) -> ir.Expr:
        """A stage with no point needs no table, however long that would be."""
        count = ir.product(map(ir.trip_count, loops))
        if not any(map(self._axes.may_be_huge, loops)):
            return count
        return ir.select(ir.has_iterations(ir.ranges(self._stage)), count, ir.ZERO)

    def _is_tabulated(self, value: ir.Expr) -> bool:
        """A condition is not, since the prover could then no longer use it."""
        axes, is_number = self._axes, value.type.is_int or value.type.is_float
        is_costly = axes.measure(value).cost >= _WORTH_LOADING
        return is_number and is_costly and axes.axis(value) in axes.dear

    def _is_one_step(self, value: ir.Expr) -> bool:
        """Whether it is one instruction from a value that is loaded, as `1 - w` is."""
        flow = self._axes.flow
        let = flow.definitions.get(value) if isinstance(value, ir.Var) else None
        given = let.value if isinstance(let, ir.Let) else value
        match [var for var in ir.variables(given) if not flow.is_host(var)]:
            case [source] if ir.cost(given) == 1 and value not in self._positions:
                return self._is_tabulated(source) and not self._is_one_step(source)
        return False

    def _loaded(self, value: ir.Expr) -> ir.Expr:
        if not self._is_tabulated(value) or self._is_one_step(value):
            return ir.map_operands(value, self._loaded)
        position = self._positions.get(value)
        if (key := value if position else ir.structural_key(value)) not in self._loads:
            loops, name = self._loops(value), getattr(value, "name", "tabled")
            counts = list(map(ir.trip_count, loops))
            table = ir.scratch(
                position.name if position else f"{name}_at_{loops[-1].index.name}",
                value.type,
                [self._entries(loops)],
                position.limit if position else None,
            )
            entry = ir.linearize((r.index - r.start for r in loops), counts)
            self._loads[key] = value, ir.Load.of(table, [entry], name)
        return self._loads[key][1].var

    def launches(self) -> list[ir.Statement]:
        def clip(loop: ir.For) -> list[ir.Statement]:
            start, stop = self._clipped.get(loop.index, (loop.start, loop.stop))
            return [replace(loop, start=start, stop=stop)]

        body = ir.rewrite_each(ir.For, self._stage.body, clip)
        stage = replace(self._stage, body=ir.map_expressions(body, self._loaded))
        [reading] = eliminate_dead_code(self._with_loads(stage)).statements
        used = ir.definitions(reading)
        groups: _Groups = {}
        for value, load in self._loads.values():
            if load.var in used:
                groups.setdefault(tuple(self._loops(value)), []).append((value, load))
        if not groups:
            return [self._stage]
        axes = ", ".join(dict.fromkeys(loops[-1].index.name for loops in groups))
        remark(f"computes what depends on one axis ahead, in tables along {axes}")
        entries = [entry for group in groups.values() for entry in group]
        return [
            *dict.fromkeys(self._checks_on_host(entries)),
            *(ir.declare(load.buffer) for _, load in entries),
            *self._fills(groups),
            reading,
        ]

    def _checks_on_host(
        self, entries: list[tuple[ir.Expr, ir.Load]]
    ) -> Iterator[ir.Statement]:
        """A GPU carries on with the nearest element, so there must be one."""
        for value, _ in entries:
            if (position := self._positions.get(value)) and position.check:
                size = position.check.values[1]
                message = position.check.message.replace("index {}", "every index")
                yield LateCheck(~position.is_used | (size > 0), message, (size,))

    def _fills(self, groups: _Groups) -> list[ir.Stage]:
        """The checks come last, since a GPU's thread stores nothing after a fault."""
        filling, checking = [], []
        for loops, entries in groups.items():
            writes: list[ir.Statement] = []
            checks: list[ir.Statement] = []
            for value, load in entries:
                if (position := self._positions.get(value)) and position.check:
                    checks += ir.when(position.is_used, position.check)
                    last = position.check.values[1] - 1
                    value = ir.maximum(ir.minimum(value, last), 0)
                writes.append(ir.Store(load.buffer, load.subscripts, value))
            filling.append(self._over(loops, writes))
            checking += [self._over(loops, checks)] if checks else []
        return fuse_launches([*filling, *checking])

    def _over(self, loops: Sequence[ir.Range], work: list[ir.Statement]) -> ir.Stage:
        """A stage of one axis that does some work in each iteration of the loops."""
        definitions, needed = self._axes.flow.definitions, set[ir.Statement]()
        pending = ir.free_variables(ir.Block.of(*work))
        while pending:
            source = definitions.get(var := pending.pop())
            if source and source not in needed and var not in self._axes.ranges:
                needed.add(source)
                pending += ir.free_variables(source)
        ahead = ir.without(
            ir.Effect, *filter(needed.__contains__, ir.within(self._stage))
        )
        # A value in a branch may be wanted beside the branch's own.
        body = eliminate_dead_code(number_values(ir.Block.of(*ahead, *work)))
        entry, count = replace(loops[-1].index), self._entries(loops)
        return ir.Stage((entry,), (count,), clone(body, ir.delinearize(entry, loops)))

    def _with_loads(self, stage: ir.Stage) -> ir.Block:
        """Each comes as soon as its indices have their values."""
        order = list(self._axes.ranges)
        after: dict[ir.Var, list[ir.Load]] = {}
        for value, load in self._loads.values():
            last = max((loop.index for loop in self._loops(value)), key=order.index)
            after.setdefault(last, []).append(load)

        def insert(s: ir.Statement) -> list[ir.Statement]:
            own = [load for var in ir.introduced(s) for load in after.get(var, ())]
            if not own or not isinstance(s, ir.Stage | ir.For):
                return [s, *own]
            body = ir.Block((*own, *s.body.statements), s.body.yields)
            return [replace(s, body=body)]

        return ir.rewrite(ir.Block.of(stage), insert)


def separate_checks(stage: ir.Stage) -> list[ir.Statement]:
    """A stage that only checks its indices takes each of its axes apart, if it can."""
    if len(stage.indices) < 2 or ir.contains(ir.Access | ir.For | ir.Loop, stage):
        return [stage]
    flow = Dataflow(stage)
    groups: dict[frozenset[ir.Var], list[ir.Statement]] = {}
    for each in filter(can_fail, stage.body.statements):
        groups.setdefault(flow.sources(*ir.free_variables(each)), []).append(each)
    if frozenset(stage.indices) in groups:
        return [stage]
    parts = []
    for used, own in groups.items():
        kept = (
            ir.Block.of(s) if s in own else ir.Block(ir.without(ir.Check, s))
            for s in stage.body.statements
        )
        body = ir.Block(tuple(s for block in kept for s in block.statements))
        axes = [axis for axis in ir.ranges(stage) if axis.index in used]
        parts.append(clone_stage(ir.Stage.over(axes, eliminate_dead_code(body))))
    lines = fuse_launches([part for part in parts if len(part.indices) == 1])
    others = (part for part in parts if len(part.indices) != 1)
    return ir.when(ir.has_iterations(ir.ranges(stage)), *others, *lines)
