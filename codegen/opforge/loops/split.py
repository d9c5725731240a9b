"""Loop splitting: cuts a loop's iterations into consecutive chunks.

    for n in range(0, N)  ->  for chunk in range(0, chunks):
                                  n_start = chunk * size
                                  for n in range(n_start, min(n_start + size, N))

The caller decides what the loop over chunks becomes. Mostly it is an axis of a stage.
"""

from __future__ import annotations

from opforge import ir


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
