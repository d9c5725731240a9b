"""Runs one row: compares the results, then takes the times and the memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.row import Row
from benchmarks.timing import Effort, Meter, median_times

# Wide enough for torch's own errors. The tests hold the library to exact values.
TOLERANCES = {
    torch.bfloat16: 2e-2,
    torch.float16: 4e-3,
    torch.float32: 1e-4,
    torch.float64: 1e-8,
}
# Comparing takes several copies of what is compared, so it goes in pieces of this size.
PIECE = 2**27


@dataclass(frozen=True)
class Measurement:
    row: Row
    # Of "ours" and "eager". If they apply: of "compile", and of a "copy" of as many
    # bytes as the op has to read and write.
    seconds: Mapping[str, float]
    extra_bytes: int  # What it allocates beyond its output.
    allowed_bytes: int | None

    def speedup(self, peer: str) -> float | None:
        if peer not in self.seconds:
            return None
        return self.seconds[peer] / self.seconds["ours"]


def compare(ours: torch.Tensor, expected: torch.Tensor) -> None:
    tolerance, count = TOLERANCES.get(ours.dtype, 0), ours.numel() // PIECE + 1
    pieces = (x.chunk(count) if count > 1 else [x] for x in (ours, expected))
    for piece, wanted in zip(*pieces, strict=True):
        torch.testing.assert_close(
            piece, wanted, rtol=tolerance, atol=tolerance, equal_nan=True
        )


def measure(
    row: Row, meter: Meter, effort: Effort, copy_rate: float | None, with_compile: bool
) -> Measurement:
    torch.manual_seed(0)
    inputs = row.inputs()
    calls = {"ours": partial(row.ours, *inputs), "eager": partial(row.theirs, *inputs)}
    if with_compile and row.compilable:
        torch.compiler.reset()
        compiled = torch.compile(lambda *x: row.theirs(*x), dynamic=False)
        calls["compile"] = partial(row.compile() if row.compile else compiled, *inputs)

    output = calls["ours"]()
    compare(output, (row.reference or row.theirs)(*inputs))
    seconds = median_times(meter, calls, effort)
    if copy_rate is not None:
        seconds["copy"] = sum(tensor.nbytes for tensor in (*inputs, output)) / copy_rate

    allowed = row.workspace
    if row.peak_over_eager is not None:
        peak = row.peak_over_eager * meter.peak_bytes(calls["eager"])
        allowed = int(peak) - output.nbytes
    # An in-place op allocates no output.
    extra = max(meter.peak_bytes(calls["ours"]) - output.nbytes, 0)
    return Measurement(row, seconds, extra, allowed)
