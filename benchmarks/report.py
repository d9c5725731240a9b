"""Formats measurements as lines of a table."""

from benchmarks.building import Step
from benchmarks.measure import Measurement

LINE = "{:<29}{:>11}{:>11}{:>11}{:>10}{:>12}{:>11}{:>12}  {}"
HEADER = LINE.format(
    "work",
    "ours",
    "eager",
    "compile",
    "vs eager",
    "vs compile",
    "copy rate",
    "extra",
    "target",
)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e6:.2f} us" if seconds < 1e-4 else f"{seconds * 1e3:.3f} ms"


def ratio(speedup: float | None) -> str:
    return "-" if speedup is None else f"{speedup:.2f}x"


def verdict(measurement: Measurement, share: float | None) -> str:
    target = measurement.row.target
    if target is None:
        return ""
    goal = f"{ratio(target.speedup)} {target.peer}"
    speedup = share if target.peer == "copy" else measurement.speedup(target.peer)
    if speedup is None:
        return f"{goal}: not run"
    return f"{goal}: {'met' if speedup >= target.speedup else 'MISSED'}"


def line(measurement: Measurement, copy_rate: float | None) -> str:
    rate = measurement.moved_bytes / measurement.seconds["ours"]
    share = None if copy_rate is None else rate / copy_rate
    return LINE.format(
        measurement.row.name,
        *(duration(measurement.seconds.get(n)) for n in ("ours", "eager", "compile")),
        ratio(measurement.speedup("eager")),
        ratio(measurement.speedup("compile")),
        "-" if share is None else f"{share:.0%}",
        f"{measurement.extra_bytes} B",
        verdict(measurement, share),
    ).rstrip()


def build_line(step: Step) -> str:
    outcome = "met" if step.seconds <= step.limit else "MISSED"
    return f"{step.name:<30}{step.seconds:>8.2f} s  at most {step.limit:g} s: {outcome}"
