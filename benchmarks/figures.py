"""A run's figures, and the CSV file that holds them."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import Measurement


class Figure(NamedTuple):
    machine: str
    work: str
    seconds: float
    extra_bytes: int
    peer: str
    speedup: float  # Over the peer.
    target: float | None


def of(machine: str, measurement: Measurement) -> Figure:
    """A row whose target's peer did not run is held to eager, with no target."""
    row, seconds = measurement.row, measurement.seconds
    peer, target = "eager", None
    if row.target and row.target.peer in seconds:
        peer, target = row.target.peer, row.target.speedup
    ours, extra = seconds["ours"], measurement.extra_bytes
    return Figure(machine, row.name, ours, extra, peer, seconds[peer] / ours, target)


def save(figures: Iterable[Figure], path: Path) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(Figure._fields)
        for figure in figures:
            writer.writerow(f"{x:.3g}" if isinstance(x, float) else x for x in figure)


def load(path: Path) -> list[Figure]:
    def parse(machine: str, work: str, *cells: str) -> Figure:
        seconds, extra, peer, speedup, target = cells
        goal = float(target) if target else None
        return Figure(
            machine, work, float(seconds), int(extra), peer, float(speedup), goal
        )

    _, *lines = csv.reader(path.read_text().splitlines())
    return [parse(*line) for line in lines]
