"""Runs a shaped plan as a back end may: in any order, in any form, with one lane."""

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
from opforge.loops.unroll_and_jam import COPIES
from opforge.target.fault_attribution import Untraced
from opforge.target.vectorize import forms

NARROW_LIMIT = 2**30
MAX_PASSES = 3000

cached_forms = functools.lru_cache(maxsize=64)(forms)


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
        if max(sizes, default=0) > MAX_PASSES:
            raise TooLong
        super()._declare(declared)


class PlanMachine(Bounded):
    """With no target, the CPU's stages run as they are. A GPU's survive a fault."""

    def __init__(
        self, plan, arguments, draw, target=None, in_place=False, steps=400_000
    ):
        super().__init__(copy.deepcopy(arguments), steps)
        self._plan, self._draw, self._target = plan, draw, target
        self._launches = plan.launches[target or Target.SIMD]
        self._in_place, self._in_stage, self._fault = in_place, False, None
        self._limits, self._is_alarmed = {}, False

    def run(self):
        self.block(self._plan.shapes)
        if self._in_place and self._launches.can_overwrite:
            [result] = (b for b in self._arrays if b.role is ir.Role.RESULT)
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
        elif isinstance(statement, ir.Load) and self._fault and not self._in_stage:
            raise self._fault
        elif isinstance(statement, ir.Invert):
            for inverse in statement.inverses:
                self._invert(inverse)
        elif isinstance(statement, ir.Routine):
            arrays = (self._arrays[buffer] for buffer in statement.buffers)
            ROUTINES[statement.name](*arrays, *map(self._evaluate, statement.values))
        elif (
            isinstance(statement, ir.Check)
            and self._in_stage
            and self._target is Target.CUDA
        ):
            try:
                super()._statement(statement)
            except CheckFailed as fault:
                self._fault = fault
                self._is_alarmed |= isinstance(statement, Untraced)
        else:
            super()._statement(statement)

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
        if max(extents, default=0) > MAX_PASSES:
            raise TooLong
        if stage.survey.is_binned:
            [store] = stores(stage)
            nothing = identity(store.combine, store.buffer.type)
            fill(self._arrays[store.buffer], nothing)
        indices, body, axis, jammed = stage.indices, stage.body, None, None
        if self._target:
            found = cached_forms(stage, self._target, self._launches.stakes)
            offers = [found.scalar]
            if sum(map(abs, self._integers(stage.hints[3:]))) < NARROW_LIMIT:
                offers += [*found.along, *filter(None, [found.rows])] * 3
            form = self._draw.choice(offers)
            self.block(form.prologue)
            indices, body, axis = form.indices, form.body, form.axis
            jammed = form.jammed
        ranges = [
            range(0, 1 if at == axis else n, COPIES if at == jammed else 1)
            for at, n in enumerate(extents)
        ]
        points = list(product(*ranges))
        self._draw.shuffle(points)
        self._in_stage, host = True, self._values
        for point in points:
            self._values = host | dict(zip(indices, point, strict=True))
            self.block(body)
        self._in_stage, self._values = False, host

    def _passes(self, loop):
        passes = super()._passes(loop)
        if loop.order is ir.Order.SEQUENTIAL or passes[MAX_PASSES:]:
            return passes
        return self._draw.sample(passes, len(passes))

    def _invert(self, inverse):
        keys = self._arrays[inverse.keys].flat()
        starts, order = self._arrays[inverse.starts], self._arrays[inverse.order]
        cells = starts.size - 2
        listed = sorted((k, at) for at, k in enumerate(keys) if 0 <= k < cells)
        for cell in range(cells + 1):
            starts.cells[cell,] = sum(key < cell for key, _ in listed)
        positions = [at for _, at in listed]
        is_shuffled = positions != list(range(len(keys)))
        starts.cells[cells + 1,] = int(is_shuffled)
        if is_shuffled:
            order.cells = {(rank,): at for rank, at in enumerate(positions)}

    def _evaluate(self, expr):
        match expr:
            case ir.Call(intrinsics.CHUNKS | intrinsics.STRIPS):
                return self._draw.choice([1, 2, 3])
            case ir.Call(intrinsics.SHARES, (_, most, _)):
                return max(min(self._draw.choice([1, 2, 3]), self._evaluate(most)), 1)
            case ir.Call(intrinsics.BIN_CHUNKS, (_, cells, _)):
                return self._draw.choice([0, 0, 0, 1, 2]) * (self._evaluate(cells) > 0)
            case ir.Call(intrinsics.LEVELS):
                return self._draw.choice([0, 1, 2, 2, 3])
            case ir.Call(intrinsics.KEEPS, (failed,)):
                is_kept = self._read(self._launches.stakes.is_kept)
                return is_kept and self._evaluate(failed)
        return super()._evaluate(expr)

    def _read(self, read):
        if read.field is ir.Field.OVERWRITTEN:
            return self._in_place and self._launches.can_overwrite
        if read.field is ir.Field.UNKNOWN:
            return 0
        if read.field is ir.Field.SETTING:
            known = {"is_fresh": not self._in_place, "is_in_place": self._in_place}
            return known.get(read.name, self._draw.random() < 0.5)
        if read.field is ir.Field.STRIDE:
            return int(not self._is_expanded(read.position, read.detail))
        return super()._read(read)

    def _is_expanded(self, slot, axis):
        """An argument that does not change along an axis may have stride 0 there."""
        if slot >= len(self._arguments):
            return False
        cells = self._arguments[slot].cells
        return all(v == cells[(*c[:axis], 0, *c[axis + 1 :])] for c, v in cells.items())


def fill(array, value=0):
    array.cells = kernel_interpreter.Array.of(array.shape, [value] * array.size).cells


def sort_runs(keys, order, firsts, lasts, cells):
    pairs = sorted(zip(keys.flat(), order.flat(), strict=True), key=lambda p: p[0])
    ranked = [key for key, _ in pairs]
    keys.cells = {(rank,): key for rank, key in enumerate(ranked)}
    order.cells = {(rank,): position for rank, (_, position) in enumerate(pairs)}
    for run in range(firsts.size):
        key = run if cells <= len(ranked) else ranked[run]
        first, last = bisect_left(ranked, key), bisect_right(ranked, key)
        is_own = cells <= len(ranked) or (first == run and key < cells)
        firsts.cells[run,], lasts.cells[run,] = first, last if is_own else first


def copy_cells(array, source):
    array.cells = dict(source.cells)


ROUTINES = {"clear": fill, "fill": fill, "copy": copy_cells, "sort_runs": sort_runs}
