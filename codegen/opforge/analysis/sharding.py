"""Finds the sizes along which a kernel can be cut, and each part be run on its own.

That needs a size to be nothing but the length of some axes and of the loops over them,
and those loops' indices to be nothing but subscripts of those axes.
"""

from __future__ import annotations

from collections.abc import Iterator

from opforge import ir
from opforge.analysis.accesses import accesses, stores
from opforge.ir import builtins
from opforge.ir.plans import Cut, Uncut
from opforge.ir.programs import Program, ShapedKernel


def cuts(kernel: ShapedKernel) -> list[Cut]:
    """Those that hold in every variant, whichever optional tensors it has."""
    programs = dict.fromkeys(variant.program for variant in kernel.variants)
    each = {program: list(_cuts(program)) for program in programs}
    fullest = max(programs, key=lambda program: len(_slots(program)))
    return [
        cut
        for cut in each[fullest]
        if all(
            {slot: cut.get(slot) for slot in _slots(program)} in found
            for program, found in each.items()
        )
    ]


def _slots(program: Program) -> dict[int, ir.Buffer]:
    roles = (ir.Role.ARGUMENT, ir.Role.RESULT)
    return {b.slot: b for b in program.buffers if b.role in roles and not b.base}


def _cuts(program: Program) -> Iterator[Cut]:
    given = (b for b in program.buffers if b.role is ir.Role.ARGUMENT)
    for size in dict.fromkeys(size for buffer in given for size in buffer.shape):
        if isinstance(size, ir.Var) and size in program.sizes:
            yield from _Size(program, size).cut()


class _Size:
    def __init__(self, program: Program, size: ir.Var) -> None:
        self._program, self._size = program, size
        self._inner = list(ir.walk(program.body))
        self._loops = [
            loop
            for loop in self._inner
            if isinstance(loop, ir.For) and loop.stop is size
            if ir.is_number(loop.start, 0) and not loop.carried
        ]
        sized = (buffer for buffer in program.buffers if size in buffer.shape)
        self._axes = {buffer: buffer.shape.index(size) for buffer in sized}

    def cut(self) -> Iterator[Cut]:
        looped = {store for loop in self._loops for store in stores(loop)}
        summed = {store.buffer for store in looped if store.buffer not in self._axes}
        if self._is_only_a_length() and all(self._is_sum(b, looped) for b in summed):
            yield {
                slot: self._axes.get(b, Uncut.SUMMED if b in summed else Uncut.WHOLE)
                for slot, b in _slots(self._program).items()
            }

    def _is_only_a_length(self) -> bool:
        size, buffers = self._size, self._program.buffers
        numbers = {g.number for b in buffers for g in b.groups if g and g.count is size}
        used = list(ir.subexpressions(*self._other_uses()))
        compared = (
            group
            for read in used
            if isinstance(read, ir.Read) and read.field is ir.Field.WITHIN
            for group in (read.position, read.detail)
        )
        return (
            all(b.shape.count(size) <= 1 for b in buffers)
            and not any(b.base and {b, b.base} & self._axes.keys() for b in buffers)
            and not any(s in self._loops for o in self._loops for s in ir.walk(o.body))
            and {size, *(loop.index for loop in self._loops)}.isdisjoint(used)
            and numbers.isdisjoint(compared)
            and all(
                any(access.subscripts[axis] is loop.index for loop in self._loops)
                for access in accesses(*self._program.body.statements)
                if (axis := self._axes.get(access.buffer)) is not None
            )
        )

    def _other_uses(self) -> Iterator[ir.Expr]:
        """Every expression but the axes' lengths, their loops' and their subscripts."""
        for statement in self._inner:
            own = list(ir.expressions(statement))
            if isinstance(statement, ir.Check):
                own = [] if self._is_declaring(statement) else [statement.condition]
            elif statement in self._loops or isinstance(statement, ir.Declare):
                own = [expr for expr in own if expr is not self._size]
                if isinstance(statement, ir.Declare):
                    own += ir.expressions((statement.places, statement.start))
            elif isinstance(statement, ir.Access) and statement.buffer in self._axes:
                del own[self._axes[statement.buffer]]
            yield from own
            for block in ir.blocks(statement):
                yield from block.yields

    def _is_declaring(self, check: ir.Check) -> bool:
        match check.condition:
            case ir.Call(builtins.EQUAL, (ir.Read(field=ir.Field.SIZE), size)):
                return size is self._size
            case ir.Call(builtins.GREATER_EQUAL, (size, least)):
                return size is self._size and ir.is_number(least, 0)
        return False

    def _is_sum(self, buffer: ir.Buffer, looped: set[ir.Store]) -> bool:
        """Whether a result starts at zero, and only the loops add to it."""
        declared = ir.find(ir.Declare, *self._program.body.statements)
        starts = (s.start for s in declared if s.buffer is buffer)
        own = accesses(*self._program.body.statements)
        return (
            buffer.role is ir.Role.RESULT
            and all(isinstance(s, ir.Const) and s.value == 0 for s in starts)
            and all(
                isinstance(a, ir.Store) and a in looped and a.combine is builtins.ADD
                for a in own
                if a.buffer.root is buffer.root
            )
            and not buffer.base
        )
