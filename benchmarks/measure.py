"""Runs one row: compares the results, then takes the times and the memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.row import Results, Row, as_tuple
from opforge.bench.contest import TOLERANCES
from opforge.bench.timing import Effort, Meter, median_times

# Comparing takes several copies of what is compared, so it goes in pieces of this size.
PIECE = 2**27


@dataclass(frozen=True)
class Measurement:
    row: Row
    # Of "ours", "eager" and the "best" peer. If they apply: of "compile", and of a
    # "copy" of as many bytes as the op has to read and write.
    seconds: Mapping[str, float]
    extra_bytes: int  # What it allocates beyond its output.
    allowed_bytes: int | None

    def speedup(self, peer: str) -> float | None:
        if peer not in self.seconds:
            return None
        return self.seconds[peer] / self.seconds["ours"]


def compare(
    ours: torch.Tensor | Results, expected: torch.Tensor | Results, noisy: bool = False
) -> None:
    for own, wanted in zip(as_tuple(ours), as_tuple(expected), strict=True):
        (_compare_noisy if noisy else _compare_closely)(own.detach(), wanted.detach())


def _compare_noisy(ours: torch.Tensor, expected: torch.Tensor) -> None:
    assert ours.shape == expected.shape
    allowed = TOLERANCES.get(ours.dtype, 0) * expected.abs().max()
    wrong = int((~((ours - expected).abs_() <= allowed)).count_nonzero())
    assert wrong <= ours.numel() // 10_000, f"{wrong} of {ours.numel()} elements differ"


def _compare_closely(ours: torch.Tensor, expected: torch.Tensor) -> None:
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

    outputs = as_tuple(calls["ours"]())
    compare(outputs, (row.reference or row.theirs)(*inputs), row.is_noisy)
    seconds = median_times(meter, calls, effort)
    seconds["best"] = min(time for name, time in seconds.items() if name != "ours")
    written = sum(output.nbytes for output in outputs)
    if copy_rate is not None:
        read = sum(x.nbytes for x in inputs if isinstance(x, torch.Tensor))
        seconds["copy"] = (row.traffic or read + written) / copy_rate

    allowed = row.workspace
    if row.peak_over_eager is not None:
        peak = row.peak_over_eager * meter.peak_bytes(calls["eager"])
        allowed = int(peak) - written
    if row.peak_over_result is not None:
        allowed = int((1 + row.peak_over_result) * outputs[0].nbytes) - written
    # An in-place op allocates no output.
    extra = max(meter.peak_bytes(calls["ours"]) - written, 0)
    return Measurement(row, seconds, extra, allowed)
