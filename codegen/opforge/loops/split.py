"""Loop splitting: cuts a loop's iterations into consecutive chunks.

    for n in range(0, N)  ->  for chunk in range(0, chunks):
                                  n_start = chunk * size
                                  for n in range(n_start, min(n_start + size, N))

The caller decides what the loop over chunks becomes. Mostly it is an axis of a stage.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from opforge import ir
from opforge.ir.intrinsics import CHUNK_START


def chunk_size(loop: ir.Range, chunks: ir.Expr, multiple: ir.Expr = ir.ONE) -> ir.Expr:
    """The least size at which so many chunks cover the loop."""
    return ir.ceil_divide(ir.trip_count(loop), chunks * multiple) * multiple


def split(
    builder: ir.Builder, loop: ir.Range, chunk: ir.Expr, size: ir.Expr
) -> ir.Range:
    """The iterations of one chunk. The last chunks may be short, or empty."""
    start, stop = (ir.index(f"{loop.index.name}_{end}") for end in ("start", "stop"))
    skipped, end = chunk * size, ir.minimum(start + size, loop.stop)
    if not ir.is_number(loop.start, 0):
        # The loop may end near the highest i64, so nothing may pass its end.
        skipped = ir.minimum(skipped, ir.trip_count(loop))
        left = ir.trip_count(ir.Range(loop.index, start, loop.stop))
        end = start + ir.minimum(size, left)
    builder.statements += ir.Let(start, loop.start + skipped), ir.Let(stop, end)
    return ir.Range(loop.index, start, stop)


class ChunkedNest:
    """Cuts a nest into chunks, whose number has a digit for each of its loops.

    A loop is cut only once those outside it are down to one iteration. The loops in
    `steps` come last, and are cut at multiples of their step.
    """

    def __init__(
        self,
        host: ir.Builder,
        nest: Sequence[ir.For],
        chunks: ir.Expr,
        steps: Mapping[ir.Var, ir.Expr],
    ) -> None:
        self._nest, self._chunks = nest, chunks
        self._loops = sorted(nest, key=lambda loop: loop.index in steps)
        self._counts: list[ir.Expr] = []
        self._sizes: list[ir.Expr] = []
        for loop in self._loops:
            name, step = loop.index.name, steps.get(loop.index, ir.ONE)
            size = chunk_size(loop.range, chunks, step)
            self._sizes.append(host.bind(size, f"{name}_share"))
            count = ir.minimum(ir.maximum(ir.trip_count(loop), 1), chunks)
            self._counts.append(host.bind(count, f"{name}_chunks"))
            chunks = chunks // self._counts[-1]

    def chunk(self, number: ir.Expr) -> ir.Block:
        """The bounds of one chunk, which may be empty, and then the nest."""
        builder, ranges = ir.Builder(), {}
        digits = self._digits(builder, number)
        for loop, digit, size in zip(self._loops, digits, self._sizes, strict=True):
            ranges[loop] = [
                builder.bind(
                    loop.start + ir.Call(CHUNK_START, (at, size, ir.trip_count(loop))),
                    f"{loop.index.name}_{end}",
                )
                for at, end in ((digit, "start"), (digit + 1, "stop"))
            ]
        inner: tuple[ir.Statement, ...] = ()
        for loop in reversed(self._nest):
            kept = loop.body.statements[: -1 if inner else None]
            body, (start, stop) = ir.Block(kept + inner, loop.body.yields), ranges[loop]
            inner = (replace(loop, start=start, stop=stop, body=body),)
        return ir.Block.of(*builder.statements, *inner)

    def _digits(self, builder: ir.Builder, number: ir.Expr) -> Sequence[ir.Expr]:
        if len(self._loops) == 1:
            return [number]
        axes = [
            ir.Range(ir.index(f"{loop.index.name}_chunk"), ir.ZERO, count)
            for loop, count in zip(self._loops, self._counts, strict=True)
        ]
        place = ir.delinearize(number, axes)
        digits = tuple(axis.index for axis in axes)
        # A short nest has one chunk, and would feel the divisions.
        divided = ir.Block.of(yields=map(place.__getitem__, digits))
        whole = ir.Block((), (ir.ZERO,) * len(digits))
        builder.emit(ir.If(self._chunks > 1, divided, whole, digits))
        return digits
