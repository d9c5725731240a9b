"""Tapes: buffers that save a value in each iteration, for a later loop to read."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import islice, product
from typing import NamedTuple

from opforge import ir
from opforge.analysis.accesses import Site, sites
from opforge.analysis.dependence import shared_indices
from opforge.analysis.loop_nests import Nest, is_sequential
from opforge.analysis.substitution import from_outside, inline_lets
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir import builtins, trip_counts
from opforge.ir.intrinsics import CLAMP
from opforge.ir.programs import Program
from opforge.loops.materialize import Table
from opforge.lower.segments import holding
from opforge.opt.anf import plain_name
from opforge.spec.dtypes import DType

_MONOTONIC = (builtins.ADD, builtins.SUBTRACT, builtins.MIN, builtins.MAX)
# Each `min` or `max` in a loop's bounds doubles the bounds on its length.
_MAX_BOUNDS = 16


@dataclass(frozen=True)
class Window:
    """The iterations of a loop that a tape has room for at one time."""

    index: ir.Var
    first: ir.Var
    offset: ir.Var
    """Of the index from the first."""
    room: ir.Var
    count: ir.Var
    """The last window may not fill the room."""

    @staticmethod
    def of(loop: ir.For, kind: str) -> Window:
        names = f"{kind}_first", f"in_{kind}", f"{kind}_room", f"{kind}_count"
        return Window(loop.index, *(ir.index(f"{loop.index.name}_{n}") for n in names))

    @property
    def range(self) -> ir.Range:
        return ir.Range(self.offset, ir.ZERO, self.count)

    def place(self, origin: ir.Expr, skipped: ir.Expr, length: ir.Expr) -> list[ir.Let]:
        """Puts it so many iterations into a loop."""
        skipped = ir.Call(CLAMP, (skipped, length))
        count = ir.Call(CLAMP, (self.room, length - skipped))
        return [ir.Let(self.first, origin + skipped), ir.Let(self.count, count)]

    def enter(self) -> ir.Let:
        return ir.Let(self.index, self.first + self.offset)


class Segment(NamedTuple):
    """A loop over the items between two offsets."""

    loop: ir.For
    owner: ir.Var
    """The index that counts the segments."""
    item: ir.Expr
    items: ir.Expr
    """How many there are, in all segments."""
    is_checked: bool
    """Whether the kernel stores there, so that offsets which fall are bad data."""


class Tapes:
    """Allocates tapes. `declared` must run before the code that uses them."""

    def __init__(self, work: ir.Block, source: Program) -> None:
        self._definitions, self._sizes = ir.definitions(*work.statements), source.sizes
        self._groups: dict[ir.Expr, ir.Group] = {
            g.count: g for buffer in source.buffers for g in buffer.groups if g
        }
        self._work = work
        self._windows: Mapping[ir.For, Window] = {}
        self.declared: list[ir.Declare] = []

    def within(self, windows: Mapping[ir.For, Window]) -> Tapes:
        """For tapes that are used again for each window of some loops."""
        own = copy.copy(self)
        own._windows = windows
        return own

    @cached_property
    def _ints(self) -> SymbolicInts:
        return SymbolicInts.of(self._work, self._sizes, wraps=True)

    def trip_count(self, loop: ir.For | ir.Loop) -> ir.Expr | None:
        """The number of iterations, if the host can compute it."""
        if isinstance(loop, ir.Loop):
            return None
        count = self._on_host(trip_counts.trip_count(loop.start, loop.stop))
        return count if count is None or count in self._sizes else ir.maximum(count, 0)

    def is_over_axis(self, loop: ir.For) -> bool:
        return self.trip_count(loop) in self._sizes

    def span(self, loop: ir.For, nest: Nest) -> tuple[ir.Expr, ir.Expr] | None:
        """The lowest index that a loop may have, and how many, as the host has them."""
        if (count := self.trip_count(loop)) and (start := self._on_host(loop.start)):
            return start, count
        if count := self._indexed_axis_size(loop, nest):
            return ir.ZERO, count
        ends = self._triangular_range(loop)
        return ends and (ends[0], ir.maximum(ends[1] - ends[0], 0))

    def table(
        self,
        name: str,
        dtype: DType,
        sizes: Sequence[ir.Expr],
        points: Sequence[ir.For],
    ) -> Table:
        """An array for each point of some fixed grids, at its first element."""
        axes = [(ir.ZERO, size) for size in sizes] + [
            *filter(None, map(self._axis, points))
        ]
        assert len(axes) == len(sizes) + len(points)
        buffer = ir.scratch(name, dtype, (size for _, size in axes))
        self.declared.append(ir.declare(buffer))
        return Table(buffer, tuple(subscript for subscript, _ in axes))

    def _axis(self, loop: ir.For) -> tuple[ir.Expr, ir.Expr] | None:
        """A subscript and a size, of which the first needs no check."""
        if window := self._windows.get(loop):
            return window.offset, window.room
        count = self.trip_count(loop)
        return (loop.index - loop.start, count) if count else None

    def segment(self, nest: Nest) -> Segment | None:
        """The first of these loops whose iterations each have an item of a segment."""
        loops = (s for s in nest if isinstance(s, ir.For) and not self.trip_count(s))
        for loop in loops:
            found = [
                Segment(loop, owner, *walked, self._would_race(site, owner))
                for site in self._sites
                if loop in site.loops
                if all(type(s.statement) is ir.For for s in site.steps_from(loop)[:-1])
                for at, size in zip(
                    site.access.subscripts, site.access.buffer.shape, strict=True
                )
                if (walked := self._walked_axis(loop, at, size))
                for segments in holding(self._ints, site.around[0], site, walked[0])
                for owner in [segments.index]
            ]
            if found:
                return max(found, key=lambda segment: segment.is_checked)
        return None

    def _would_race(self, site: Site, owner: ir.Var) -> bool:
        """Whether it stores where only the offsets keep the segments apart."""
        if not _is_plain_store(site.access):
            return False
        shared = shared_indices(self._ints, site, site, [self._definitions[owner]])
        return shared is not None and owner not in shared

    @cached_property
    def _sites(self) -> list[Site]:
        return list(sites(*self._work.statements))

    def make(
        self,
        var: ir.Var,
        nest: Nest,
        *,
        is_data: bool = False,
        site: Site | None = None,
    ) -> Table | None:
        """A tape for `var` in a nest, or None if the host cannot bound the iterations.

        With `is_data`, the axes follow the nest, and the scheduler vectorizes along
        them as it does along an argument's. Otherwise the sequential loops come first,
        so that neighbouring threads touch neighbouring elements.

        `site` is that of a load which cannot be repeated. Its tape may be far larger
        than what a call uses of it, since there is no other way to have the value.
        """
        is_data &= not self._windows
        role = ir.Role.TEMPORARY if is_data else ir.Role.SCRATCH
        sizes, subscripts = [], []
        segment, owner = self._shared_segment(nest, is_needed=bool(site))
        for loop in nest if is_data else sorted(nest, key=is_sequential, reverse=True):
            if isinstance(loop, ir.Loop):
                return None
            if loop is owner:
                continue
            count: ir.Expr | None
            if axis := self._axis(loop):
                subscripts.append(axis[0])
                count = axis[1]
            elif self._windows:
                return (
                    None  # A checked buffer has a size that the shape function knows.
                )
            elif segment and loop is segment.loop:
                subscripts.append(segment.item)
                count, role = segment.items, ir.Role.TEMPORARY
            elif count := self._indexed_axis_size(loop, nest):
                subscripts.append(loop.index)
                role = ir.Role.TEMPORARY  # Its subscripts are checked.
            elif not is_data and (ends := self._triangular_range(loop)):
                count = ir.maximum(ends[1] - ends[0], 0)
                subscripts.append(loop.index - ends[0])
                role = ir.Role.TEMPORARY
            elif site and (count := self._window_length(loop)):
                subscripts.append(loop.index - loop.start)
                role = ir.Role.TEMPORARY
            elif site and (walked := next(self._walked_axes(loop, site), None)):
                subscripts.append(walked[0])
                count, role = walked[1], ir.Role.TEMPORARY
            else:
                return None
            sizes.append(count)
        groups = tuple(self._groups.get(size) if is_data else None for size in sizes)
        name = f"{plain_name(var)}_{'kept' if is_data else 'tape'}"
        buffer = ir.Buffer(name, role, var.type, var.type, tuple(sizes), groups)
        self.declared.append(ir.declare(buffer))
        return Table(buffer, tuple(subscripts))

    def _shared_segment(
        self, nest: Nest, is_needed: bool
    ) -> tuple[Segment | None, ir.For | None]:
        """Segments can share one tape. If so, it has no axis for the loop over them.

        Points then rely on offsets that do not fall. Unless the kernel does too, that
        is only for a tape which `is_needed`.
        """
        if not (segment := self.segment(nest)):
            return None, None
        counted = (loop for loop in nest if isinstance(loop, ir.For))
        owner = next((loop for loop in counted if loop.index is segment.owner), None)
        is_shared = not owner or (
            not is_sequential(owner) and (is_needed or segment.is_checked)
        )
        return (segment, owner) if is_shared else (None, None)

    def _indexed_axis_size(self, loop: ir.For, nest: Nest) -> ir.Expr | None:
        """The size of an axis that the index subscripts, in a buffer no smaller."""
        indices = {each.index for each in nest if isinstance(each, ir.For)}
        for access in nest[-1].body.statements:
            if isinstance(access, ir.Access) and indices <= set(access.subscripts):
                size = access.buffer.shape[access.subscripts.index(loop.index)]
                return self._on_host(size)
        return None

    def _triangular_range(self, loop: ir.For) -> tuple[ir.Expr, ir.Expr] | None:
        """The widest range of a loop, if other indices move only one of its bounds.

        For a sliding window, whose bounds both move, that would waste most of the tape.
        """
        start, stop = self._bound(loop.start, False), self._bound(loop.stop, True)
        is_anchored = self._on_host(loop.start) or self._on_host(loop.stop)
        return (start, stop) if start and stop and is_anchored else None

    def _window_length(self, loop: ir.For) -> ir.Expr | None:
        """The most iterations of a loop whose ends move together, as on a diagonal."""
        length = inline_lets(loop.stop - loop.start, self._definitions)
        found = {}
        for bound in islice(_relaxed(length, True), _MAX_BOUNDS):
            inner = (var for var in ir.variables(bound) if var in self._definitions)
            fixed = ir.with_values(bound, {v: ir.constant(0, v.type) for v in inner})
            if (value := self._ints.value(bound)) == self._ints.value(fixed):
                found[value] = fixed
        widest = filter(None, [self._bound(length, True)])
        bounds = [*found.values(), *widest]
        return ir.maximum(reduce(ir.minimum, bounds), 0) if bounds else None

    def _walked_axes(
        self, loop: ir.For, site: Site
    ) -> Iterator[tuple[ir.Expr, ir.Expr]]:
        """Subscripts that differ in each iteration, and the sizes that they stay below.

        They are those of the accesses that run whenever the site's does.
        """
        for step in reversed(site.steps_from(loop)[:-1]):
            for access in _unconditional(ir.blocks(step.statement)[step.side]):
                for at, size in zip(
                    access.subscripts, access.buffer.shape, strict=True
                ):
                    yield from filter(None, [self._walked_axis(loop, at, size)])

    def _walked_axis(
        self, loop: ir.For, subscript: ir.Expr, size: ir.Expr
    ) -> tuple[ir.Expr, ir.Expr] | None:
        own = from_outside(subscript, ir.definitions(loop), loop.index)
        if not own or not (known := self._on_host(size)):
            return None
        position, count = _undivided(own, known, self._definitions)
        later = ir.with_values(position, {loop.index: loop.index + 1})
        value = self._ints.value
        return (position, count) if (value(later) - value(position)).constant else None

    def _bound(self, expr: ir.Expr, is_upper: bool) -> ir.Expr | None:
        """An upper or a lower bound, for the host, on an expression of loop indices."""
        if known := self._on_host(expr):
            return known
        match self._definitions.get(expr) if isinstance(expr, ir.Var) else expr:
            case ir.Let(_, value):
                return self._bound(value, is_upper)
            case ir.For(index, start, stop) if index is expr:
                end = self._bound(stop if is_upper else start, is_upper)
                return end and (end - 1 if is_upper else end)
            case ir.Select(_, a, b):
                either = builtins.MAX if is_upper else builtins.MIN
                return self._bound(ir.Call(either, (a, b)), is_upper)
            case ir.Call(trip_counts.TRIP_COUNT, bounds):
                return self._bound(trip_counts.unguarded(*bounds), is_upper)
            case ir.Call(builtin, (a, b)) if builtin in _MONOTONIC:
                first = self._bound(a, is_upper)
                second = self._bound(b, is_upper != (builtin is builtins.SUBTRACT))
                if first and second:
                    return ir.call(builtin, first, second)
                if builtin is (builtins.MIN if is_upper else builtins.MAX):
                    return first or second
        return None

    def _on_host(self, expr: ir.Expr) -> ir.Expr | None:
        """The expression in terms of host values only, if it can be."""
        return from_outside(expr, self._definitions)


def _relaxed(expr: ir.Expr, is_upper: bool) -> Iterator[ir.Expr]:
    """Upper or lower bounds, each with one operand in place of a `min` or a `max`."""
    match expr:
        case ir.Call(trip_counts.TRIP_COUNT, bounds):
            yield from _relaxed(trip_counts.unguarded(*bounds), is_upper)
        case ir.Call(builtins.ADD | builtins.SUBTRACT as builtin, (a, b)):
            others = _relaxed(b, is_upper == (builtin is builtins.ADD))
            for pair in product(_relaxed(a, is_upper), others):
                yield ir.call(builtin, *pair)
        case ir.Call(builtin, operands) if builtin is (
            builtins.MIN if is_upper else builtins.MAX
        ):
            yield from (
                bound for each in operands for bound in _relaxed(each, is_upper)
            )
        case _:
            yield expr


def _is_plain_store(access: ir.Access) -> bool:
    return isinstance(access, ir.Store) and not access.combine


def _unconditional(block: ir.Block) -> Iterator[ir.Access]:
    for each in block.statements:
        if isinstance(each, ir.Access):
            yield each
        elif isinstance(each, ir.For):
            yield from _unconditional(each.body)


def _undivided(
    subscript: ir.Expr, size: ir.Expr, inner: Mapping[ir.Var, ir.Statement]
) -> tuple[ir.Expr, ir.Expr]:
    """If `t // page` is below `size`, then `t` is below `size * page`."""
    match subscript:
        case ir.Call(builtins.FLOOR_DIVIDE, (a, b)) if page := from_outside(b, inner):
            return a, size * ir.maximum(page, 0)
        case ir.Call(builtins.SHIFT_RIGHT, (a, ir.Const() as bits)):
            return a, size << bits
    return subscript, size
