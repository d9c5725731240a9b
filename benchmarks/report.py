"""Formats measurements as lines of a table."""

import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from benchmarks.building import Step
from benchmarks.measure import Measurement
from opforge.bench.table import duration, ratio, size

CELLS = "{:>11}{:>11}{:>11}{:>10}{:>12}{:>11}{:>10}  {}"
TITLES = "ours", "eager", "compile", "vs eager", "vs compile", "copy rate", "extra"
# A call that takes this many times as long as torch's is a cliff.
CLIFF = 1.5


def outcome(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def verdicts(measurement: Measurement) -> Iterator[str]:
    if target := measurement.row.target:
        speedup = measurement.speedup(target.peer)
        result = "not run" if speedup is None else outcome(speedup >= target.speedup)
        yield f"{ratio(target.speedup)} {target.peer}: {result}"
    if (allowed := measurement.allowed_bytes) is not None:
        yield f"{size(allowed)} extra: {outcome(measurement.extra_bytes <= allowed)}"


@dataclass(frozen=True)
class Table:
    name_width: int

    def header(self, machine: str, copy_rate: float | None) -> str:
        rate = f", copying at {copy_rate / 1e12:.2f} TB/s" if copy_rate else ""
        titles = "work".ljust(self.name_width) + CELLS.format(*TITLES, "targets")
        return f"\n{machine}{rate}\n{titles}"

    def line(self, measurement: Measurement) -> str:
        share = measurement.speedup("copy")
        cells = CELLS.format(
            *(duration(measurement.seconds.get(name)) for name in TITLES[:3]),
            ratio(measurement.speedup("eager")),
            ratio(measurement.speedup("compile")),
            "-" if share is None else f"{share:.0%}",
            size(measurement.extra_bytes),
            "; ".join(verdicts(measurement)),
        )
        return measurement.row.name.ljust(self.name_width) + cells.rstrip()

    def mean(self, measurements: Iterable[Measurement], target: float | None) -> str:
        """Of the rows that are held to the best peer."""
        speedups = [
            each.seconds["best"] / each.seconds["ours"]
            for each in measurements
            if each.row.target and each.row.target.peer == "best"
        ]
        if not speedups:
            return ""
        mean = statistics.geometric_mean(speedups)
        line = f"Geometric mean of {len(speedups)} rows: {ratio(mean)}"
        return f"{line}; {ratio(target)}: {outcome(mean >= target)}" if target else line

    def cliffs(self, measurements: Iterable[Measurement]) -> str:
        def slowdown(measurement: Measurement) -> float:
            return measurement.seconds["ours"] / measurement.seconds["eager"]

        slow = [each for each in measurements if slowdown(each) > CLIFF]
        title = f"\nRows that take over {CLIFF} times torch's time: {len(slow)}"
        slow.sort(key=slowdown, reverse=True)
        return "\n".join([title, *map(self.line, slow)])


def build_line(step: Step) -> str:
    line = f"{step.name:<46}{round(step.figure, 2):>10,} {step.unit:<6}"
    line += " " * 10 if step.seconds is None else f"{step.seconds:>8.1f} s"
    if step.limit is None:
        return line
    return f"{line}  at most {step.limit:g}: {outcome(step.figure <= step.limit)}"
