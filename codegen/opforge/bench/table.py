"""Formats times, ratios and sizes."""

from __future__ import annotations

from opforge.bench.contest import Outcome

_CELLS = "  {:<14}{:>11}{:>11}{:>11}{:>10}{:>13}{:>11}{:>10}{:>12}"
HEADER = _CELLS.format(
    *("", "ours", "eager", "compiled", "vs eager", "vs compiled"),
    *("copy rate", "peak", "eager peak"),
)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e6:.2f} us" if seconds < 1e-4 else f"{seconds * 1e3:.3f} ms"


def ratio(speedup: float | None) -> str:
    return "-" if speedup is None else f"{speedup:.2f}x"


def size(count: int | None) -> str:
    if count is None:
        return "-"
    return f"{count} B" if count < 10**5 else f"{count / 1e6:.1f} MB"


def line(outcome: Outcome) -> str:
    cells = _CELLS.format(
        outcome.title,
        *(duration(outcome.seconds.get(n)) for n in ("ours", "eager", "compiled")),
        *(ratio(outcome.speedup(peer)) for peer in ("eager", "compiled")),
        f"{outcome.speedup('copy'):.0%}",
        *(size(outcome.peaks.get(name)) for name in ("ours", "eager")),
    )
    return "\n".join([cells, *(f"    note: {note}" for note in outcome.notes)])
