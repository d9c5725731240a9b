"""Runs one row: compares the results, then takes the times and the memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.row import Row
from benchmarks.timing import Meter, median_times

# Wide enough for torch's own errors. The tests hold the library to exact values.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float32: 1e-4, torch.float64: 1e-8}


@dataclass(frozen=True)
class Measurement:
    row: Row
    seconds: Mapping[str, float]  # Of "ours", "eager" and, if it ran, "compile".
    moved_bytes: int  # What the op has to read and write.
    extra_bytes: int  # What it allocates beyond its output.

    def speedup(self, peer: str) -> float | None:
        if peer not in self.seconds:
            return None
        return self.seconds[peer] / self.seconds["ours"]


def measure(row: Row, meter: Meter, *, with_compile: bool) -> Measurement:
    torch.manual_seed(0)
    inputs = row.inputs()
    calls = {"ours": partial(row.ours, *inputs), "eager": partial(row.theirs, *inputs)}
    if with_compile and row.compilable:
        torch.compiler.reset()
        compiled = torch.compile(lambda *x: row.theirs(*x), dynamic=False)
        calls["compile"] = partial(compiled, *inputs)

    output = calls["ours"]()
    tolerance = TOLERANCES.get(output.dtype, 0)
    torch.testing.assert_close(
        output,
        (row.reference or row.theirs)(*inputs),
        rtol=tolerance,
        atol=tolerance,
        equal_nan=True,
        msg=lambda details: f"{row.name} differs from torch: {details}",
    )
    return Measurement(
        row,
        median_times(meter, calls),
        moved_bytes=sum(tensor.nbytes for tensor in (*inputs, output)),
        extra_bytes=meter.peak_bytes(calls["ours"]) - output.nbytes,
    )
