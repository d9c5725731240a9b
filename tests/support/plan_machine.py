"""Runs a final program as a back end may: in any order, in any version, with lanes."""

import copy
import functools
import math
from bisect import bisect_left, bisect_right
from itertools import product

from opforge import ir
from opforge.analysis.accesses import stores
from opforge.ir import intrinsics, kernel_interpreter
from opforge.ir.builtins import Target, identity
from opforge.ir.interpreter import CheckFailed
from opforge.ir.lanes import Varying, is_vector_loop
from opforge.ir.strong_zeros import STRONG
from opforge.loops.updates import apply_update

NARROW_LIMIT = 2**30
MAX_ITERATIONS = 3000

PLAIN = {intrinsics.SPECULATIVE[strong]: plain for plain, strong in STRONG.items()}
COMBINED = {across: combine for combine, across in intrinsics.ACROSS.items()}
ENDS = {intrinsics.FIRST_LANE: 0, intrinsics.LAST_LANE: -1}


class TooLong(Exception):
    """A huge argument has made a loop or a tensor too long to interpret."""


class Bounded(kernel_interpreter.ShapedMachine):
    def __init__(self, arguments, steps=40_000):
        super().__init__(arguments)
        self._steps = steps

    def block(self, block):
        self._steps -= 1
        if self._steps < 0:
            raise TooLong
        return super().block(block)

    def _declare(self, declared):
        sizes = self._integers(declared.sizes[: len(declared.buffer.shape)])
        assert min(sizes, default=0) >= 0, f"{declared.buffer.name} has shape {sizes}"
        if max(sizes, default=0) > MAX_ITERATIONS:
            raise TooLong
        super()._declare(declared)


class Vector(tuple):
    """A value for each lane."""

    def __bool__(self):
        raise AssertionError("a branch or a loop depends on a lane")


class Team:
    """What the threads that share a point have touched since their last barrier."""

    def __init__(self):
        self._uses = {}

    def note(self, element, thread, stored):
        """`stored` is None for a load. Threads may race to store one value."""
        uses = self._uses.setdefault(element, set())
        for other, earlier in uses:
            is_ordered = thread is not None and thread == other
            assert is_ordered or earlier == stored, f"{element[0].name} lacks a barrier"
        uses.add((thread, stored))


class VersionMachine(Bounded):
    """Runs one point of a version, with each statement taking all lanes together."""

    def __init__(self, arguments, draw, steps):
        super().__init__(arguments, steps)
        self._draw, self._varying, self._width = draw, Varying(), 1
        self._lane = None  # That of the expression being evaluated.
        self._existing = None  # In a vector loop, the lanes that have elements.
        self._is_speculating = self._has_stored_nan = False

    def _point(self, body):
        self.block(body)
        for each in body.statements:
            if isinstance(each, ir.Allocate) and each.home:
                own = self._arrays.pop(each.buffer)
                self._arrays[each.home].elements.update(own.elements)

    def _statement(self, statement):
        match statement:
            case ir.Let():
                super()._statement(statement)
            case ir.Load(var) if self._varying.varies(var):
                values = dict.fromkeys(
                    range(self._width), 0.0 if var.type.is_float else 0
                )
                for lane in self._lanes(self._existing):
                    super()._statement(statement)
                    values[lane] = self._values[var]
                self._values[var] = Vector(values.values())
            case ir.Store():
                for _ in self._lanes(self._existing or [0]):
                    super()._statement(statement)
                    if statement.is_watched and self._evaluate(statement.where):
                        self._has_stored_nan |= math.isnan(
                            self._evaluate(statement.value)
                        )
            case ir.Check():
                for _ in self._lanes(range(self._width)):
                    super()._statement(statement)
            case ir.For() if is_vector_loop(statement):
                self._vector_loop(statement)
            case ir.Prefix() | ir.Relay():
                self._hand_over(statement)
            case ir.ForEachLane(body, results):
                self.block(body)
                for let in body.statements:
                    if let.var not in results:
                        del self._values[let.var]
            case ir.Speculate(body):
                self._is_speculating, self._has_stored_nan = True, False
                self.block(body)
                self._is_speculating = False
                if self._has_stored_nan:
                    self.block(body)
            case ir.Allocate(buffer, _, home) if home:
                self._arrays[buffer] = kernel_interpreter.Array(
                    self._arrays[home].shape
                )
            case ir.LookAhead(var):
                self._values[var] = -1  # A guess may be wrong.
            case ir.Prefetch():
                pass
            case _:
                super()._statement(statement)

    def _lanes(self, lanes):
        """Makes each in turn the one that expressions are evaluated for."""
        outer = self._lane
        for self._lane in lanes:
            yield self._lane
        self._lane = outer

    def _vector_loop(self, loop):
        start, stop = self._integers((loop.start, loop.stop))
        self._assign(loop.carried, [self._evaluate(each) for each in loop.initial])
        firsts, self._sweep = range(start, stop, self._width), loop.sweep
        for first in firsts[:: loop.sweep] if loop.sweep else self._shuffled(firsts):
            self._values[loop.index] = first
            self._existing = range(min(self._width, stop - first))
            self._assign(loop.carried, self.block(loop.body))
        self._existing = None

    def _hand_over(self, statement):
        """The lanes that do not exist get the first one's values."""
        variables = ir.defined(statement)
        if isinstance(statement, ir.Prefix):
            parts = statement.term, statement.scale, statement.resets
            new = apply_update(statement.way, statement.var, *parts)
            first, step = [statement.first], ir.Block.of(yields=[new])
        else:
            first, step = statement.first, statement.body
        values = [self._evaluate(each) for each in first]
        starts = [values] * self._width
        for lane in self._lanes(self._existing[:: self._sweep]):
            self._assign(variables, values)
            starts[lane], values = values, list(self.block(step))
        self._assign(variables, [Vector(own) for own in zip(*starts, strict=True)])

    def _shuffled(self, indices):
        is_long = indices[MAX_ITERATIONS:]
        return indices if is_long else self._draw.sample(indices, len(indices))

    def _iterations(self, loop):
        indices = super()._iterations(loop)
        return indices if loop.order is ir.Order.SEQUENTIAL else self._shuffled(indices)

    def _in_each_lane(self, expr):
        return Vector([self._evaluate(expr) for _ in self._lanes(range(self._width))])

    def _evaluate(self, expr):
        if self._lane is None:
            if self._varying.varies(expr):
                return self._in_each_lane(expr)
            [value] = [self._evaluate(expr) for _ in self._lanes([0])]
            return value
        if type(expr) is ir.Var:
            value = self._values[expr]
            assert type(value) is not Vector or expr in self._varying.variables
            return value[self._lane] if type(value) is Vector else value
        if type(expr) is ir.Call and expr.builtin is intrinsics.ANY:
            return any(self._in_each_lane(*expr.operands))
        if type(expr) is ir.Call and expr.builtin in ENDS:
            return self._in_each_lane(*expr.operands)[
                self._existing[ENDS[expr.builtin]]
            ]
        if type(expr) is ir.Call and expr.builtin in COMBINED:
            combine, terms = COMBINED[expr.builtin], self._in_each_lane(*expr.operands)
            return functools.reduce(
                lambda *two: combine.evaluate(two, expr.type), terms
            )
        return super()._evaluate(expr)

    def _apply(self, builtin, values, dtype):
        match builtin:
            case intrinsics.INDICES | intrinsics.DENSE | intrinsics.UNIT:
                return values[0] + self._lane
            case intrinsics.RAMP:
                return values[0] + values[1] * self._lane
            case intrinsics.LAST_INDEX:
                return values[0] + self._width - 1
            case intrinsics.TAIL:
                return self._lane in self._existing
        if self._is_speculating:
            builtin = PLAIN.get(builtin, builtin)
        return super()._apply(builtin, values, dtype)


class PlanMachine(VersionMachine):
    """With no target, the bodies of the CPU's stages run instead of their versions.

    A GPU's stages carry on after a fault.
    """

    def __init__(
        self, plan, arguments, draw, target=None, in_place=False, steps=400_000
    ):
        super().__init__(copy.deepcopy(arguments), draw, steps)
        self._plan, self._target = plan, target
        self._launches = plan.launches[target or Target.SIMD]
        self._in_place, self._launch, self._fault = in_place, None, None
        self._limits, self._is_alarmed = {}, False
        self._adjoining = (
            set()
        )  # The axes whose subscripts may run on into the next row.
        self._team = None
        declared = ir.find(ir.Declare, *plan.shapes.statements)
        self._writes = any(each.buffer.is_written for each in declared)
        self._in_place &= not self._writes

    def run(self):
        self.block(self._plan.shapes)
        if self._in_place and self._launches.can_overwrite:
            results = (b for b in self._arrays if b.role is ir.Role.RESULT)
            [result] = (b for b in results if not b.is_residual)
            self._arrays[result] = self._arguments[0]
        self.block(self._launches.host)
        if self._is_alarmed and not self._in_place:
            for buffer, array in self._arrays.items():
                if buffer.role is ir.Role.RESULT and buffer.type.is_float:
                    fill(array, math.nan)
        if self._fault:
            raise self._fault
        return self.results()

    def _statement(self, statement):
        if isinstance(statement, ir.Stage):
            self._stage(statement)
        elif isinstance(statement, ir.Load) and self._fault and not self._launch:
            raise self._fault
        elif isinstance(statement, ir.Barrier):
            assert self._existing is None, "only some threads reach a barrier"
            self._team = Team()
        elif isinstance(statement, ir.Invert):
            for inverse in statement.inverses:
                self._invert(inverse)
        elif isinstance(statement, ir.Routine):
            arrays = (self._arrays[buffer] for buffer in statement.buffers)
            ROUTINES[statement.name](*arrays, *map(self._evaluate, statement.values))
        elif isinstance(statement, ir.Allocate) and not statement.home:
            self._declare(ir.Declare(statement.buffer, statement.sizes))
        elif (
            isinstance(statement, ir.Check)
            and self._launch
            and self._target is Target.CUDA
        ):
            try:
                super()._statement(statement)
            except CheckFailed as fault:
                self._fault, self._lane = fault, None
                self._is_alarmed |= self._launch.raises_alarm
        else:
            super()._statement(statement)

    def _position(self, access):
        position = list(self._integers(access.subscripts))
        shape = self._arrays[access.buffer.root].shape
        for axis in reversed(range(1, len(shape))):
            if (access.buffer.slot, axis) in self._adjoining and position[axis] > 0:
                carry, position[axis] = divmod(position[axis], shape[axis])
                position[axis - 1] += carry
        if not all(0 <= at < size for at, size in zip(position, shape, strict=True)):
            raise kernel_interpreter.OutOfRange(f"{access.buffer.name}{position}")
        if self._team:
            element = access.buffer.root, *position
            self._team.note(element, self._thread(access), self._stored(access))
        return tuple(position)

    def _stored(self, access):
        if isinstance(access, ir.Load):
            return None
        return "atomic" if access.is_atomic else repr(self._evaluate(access.value))

    def _thread(self, access):
        """A lane stands for a thread. None means that all of them make the access."""
        if isinstance(access, ir.Store) or self._varying.varies(access.var):
            return self._lane
        # Only the thread that adds to an element uses what it held.
        return 0 if access.var.name == f"old_{access.buffer.name}" else None

    def _load(self, access):
        try:
            value = super()._load(access)
        except kernel_interpreter.Unwritten:
            if not self._fault:
                raise
            return self._draw.choice([-7, 0, 1, 99])
        if access.buffer.limit:
            assert 0 <= value <= self._limits[access.buffer]
        return value

    def _declare(self, declared):
        # After a fetch, the host declares again what the shape function has declared.
        made = self._arrays.get(declared.buffer) if declared.is_authored else None
        if made is None or made.shape != self._integers(declared.sizes):
            super()._declare(declared)
        if declared.buffer.limit:
            self._limits[declared.buffer] = self._evaluate(declared.sizes[-1])

    def _stage(self, stage):
        extents = self._integers(stage.extents)
        if min(extents, default=1) <= 0:
            return
        if max(extents, default=0) > MAX_ITERATIONS:
            raise TooLong
        if stage.schedule.is_binned:
            [store] = stores(stage)
            nothing = identity(store.combine, store.buffer.type)
            fill(self._arrays[store.buffer], nothing)
        version = self._choose_version(stage)
        self.block(version.prologue)
        ranges = [range(1 if at == version.axis else n) for at, n in enumerate(extents)]
        if (axis := version.jammed_axis) is not None:
            ranges[axis] = ranges[axis][:: version.jammed_points]
        points = list(product(*ranges))
        self._draw.shuffle(points)
        if ordered := stage.schedule.ordered_axes:
            points.sort(key=lambda point: point[-ordered:])
        self._launch, self._varying = stage.launch, Varying(version.vectors)
        self._width = self._draw.choice([2, 3]) if version.vectors else 1
        host, is_rows = self._values, version.kind is ir.VersionKind.ROWS
        has_teams = is_rows and self._target is Target.CUDA
        for point in points:
            self._values = host | dict(zip(version.indices, point, strict=True))
            self._team = Team() if has_teams else None
            self._point(version.body)
        self._launch, self._values, self._width, self._team = None, host, 1, None

    def _choose_version(self, stage):
        if not self._target:
            scalar = ir.VersionKind.SCALAR
            return ir.Version(scalar, stage.indices, stage.extents, stage.body)
        *vectorized, fallback = (
            v for v in stage.versions if self._evaluate(v.condition)
        )
        bound = sum(map(abs, self._integers(stage.schedule.index_bound)))
        if stage.schedule.has_barriers:
            vectorized += [v for v in vectorized if v.kind is ir.VersionKind.ROWS]
        return self._draw.choice([fallback, *vectorized * 3 * (bound < NARROW_LIMIT)])

    def _invert(self, inverse):
        keys = self._arrays[inverse.keys].flat()
        starts, order = self._arrays[inverse.starts], self._arrays[inverse.order]
        elements = starts.size - 2
        listed = sorted((k, at) for at, k in enumerate(keys) if 0 <= k < elements)
        for element in range(elements + 1):
            starts.elements[element,] = sum(key < element for key, _ in listed)
        positions = [at for _, at in listed]
        is_shuffled = positions != list(range(len(keys)))
        starts.elements[elements + 1,] = int(is_shuffled)
        if is_shuffled:
            order.elements = {(rank,): at for rank, at in enumerate(positions)}

    def _evaluate(self, expr):
        match expr:
            case ir.Call(intrinsics.SCAN_CHUNKS):
                return self._draw.choice([1, 2, 3])
            case ir.Call(intrinsics.SPREADS_CHUNKS):
                return self._draw.random() < 0.6
            case ir.Call(intrinsics.ADJOINS, (_, inner, length)):
                if adjoins := self._draw.random() < 0.8 and self._evaluate(length) > 1:
                    self._adjoining.add((inner.position, inner.detail))
                return adjoins
            case ir.Call(intrinsics.CHUNKS):
                return self._draw.choice([1, 2, 3, 7])
            case ir.Call(intrinsics.STRIPS):
                return self._draw.choice([1, 2, 3])
            case ir.Call(intrinsics.SHARES, (_, most, _)):
                return max(min(self._draw.choice([1, 2, 3]), self._evaluate(most)), 1)
            case ir.Call(intrinsics.BIN_CHUNKS, (_, elements, _)):
                return self._draw.choice([0, 0, 0, 1, 2]) * (
                    self._evaluate(elements) > 0
                )
            case ir.Call(intrinsics.ROW_BIN_CHUNKS, (_, _, elements, _)):
                return self._draw.choice([0, 1, 2]) * (self._evaluate(elements) > 0)
            case ir.Call(intrinsics.TAKES_TURNS):
                return self._draw.random() < 0.25
            case ir.Call(intrinsics.TERMS_IN_TURN):
                return self._draw.choice([0, 0, 1])
            case ir.Call(intrinsics.OWNER_LISTS, (keys, row, _, _)):
                owners = min(self._draw.choice([0, 0, 2, 3]), self._evaluate(keys))
                return owners * (self._evaluate(row) > 0)
            case ir.Call(intrinsics.LEVELS):
                return self._draw.choice([0, 1, 2, 2, 3])
            case ir.Call(intrinsics.KEEPS, (failed,)):
                is_kept = self._read(self._launch.keeps_target)
                return is_kept and self._evaluate(failed)
        return super()._evaluate(expr)

    def _read(self, read):
        if read.field is ir.Field.OVERWRITTEN:
            return self._in_place and self._launches.can_overwrite
        if read.field is ir.Field.NARROW:
            return self._draw.random() < 0.5
        if read.field is ir.Field.UNKNOWN:
            return 0
        if read.field is ir.Field.SETTING:
            known = {"is_fresh": not self._in_place, "is_in_place": self._in_place}
            known["is_in_place"] |= self._writes
            known["is_saving"] = self.is_saving
            return known.get(read.name, self._draw.random() < 0.5)
        if read.field is ir.Field.STRIDE:
            return int(not self._is_expanded(read.position, read.detail))
        return super()._read(read)

    def _is_expanded(self, slot, axis):
        """An argument that does not change along an axis may have stride 0 there."""
        if slot >= len(self._arguments):
            return False
        elements = self._arguments[slot].elements
        return all(
            v == elements[(*c[:axis], 0, *c[axis + 1 :])] for c, v in elements.items()
        )


def fill(array, value=0):
    array.elements = kernel_interpreter.Array.of(
        array.shape, [value] * array.size
    ).elements


def sort_runs(keys, order, firsts, lasts, elements):
    pairs = sorted(zip(keys.flat(), order.flat(), strict=True), key=lambda p: p[0])
    ranked = [key for key, _ in pairs]
    keys.elements = {(rank,): key for rank, key in enumerate(ranked)}
    order.elements = {(rank,): position for rank, (_, position) in enumerate(pairs)}
    for run in range(firsts.size):
        key = run if elements <= len(ranked) else ranked[run]
        first, last = bisect_left(ranked, key), bisect_right(ranked, key)
        is_own = elements <= len(ranked) or (first == run and key < elements)
        firsts.elements[run,], lasts.elements[run,] = first, last if is_own else first


def flag_last(keys, wins, elements):
    last = {key: position for position, key in enumerate(keys.flat())}
    for position, key in enumerate(keys.flat()):
        wins.elements[position,] = key < elements and last[key] == position


def copy_cells(array, source):
    array.elements = dict(source.elements)


ROUTINES = {
    "clear": fill,
    "fill": fill,
    "copy": copy_cells,
    "sort_runs": sort_runs,
    "flag_last": flag_last,
}
