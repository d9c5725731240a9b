"""Draws saved runs: each row's speedup over its peer, beside its target."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import matplotlib.figure
from matplotlib.axes import Axes

from benchmarks.figures import Figure

PEERS = {"eager": "", "best": "", "compile": " (torch.compile)", "copy": " (a copy)"}
TICKS = (0.25, 0.5, 1, 2, 4, 8, 16, 32, 64)
ROW_INCHES = 0.17
# The lines that a panel's legend and ticks take.
MARGIN = 4


def label(figure: Figure) -> str:
    return figure.work + PEERS[figure.peer]


def draw_panel(axes: Axes, run: Sequence[Figure]) -> None:
    targets = {label(figure): figure.target or 0 for figure in run}
    places = {name: place for place, name in enumerate(targets)}
    machines = itertools.groupby(run, key=lambda figure: figure.machine)
    for (machine, group), marker in zip(machines, itertools.cycle("oDs^")):
        speedups = {places[label(figure)]: figure.speedup for figure in group}
        axes.plot([*speedups.values()], [*speedups], marker, ms=4.5, label=machine)
    axes.plot([*targets.values()], range(len(places)), "k|", ms=9, label="target")
    axes.axvline(1, color="0.6", linewidth=1, zorder=1)
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick:g}x" for tick in TICKS])
    axes.set_yticks(range(len(places)), places)
    axes.set_ylim(len(places) - 0.5, -0.5)
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.grid(color="0.92")
    axes.set_frame_on(False)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False)


def draw(runs: Sequence[Sequence[Figure]], path: Path) -> None:
    panels = [[figure for figure in run if figure.target] for run in runs]
    if not all(panels):
        raise SystemExit("each run needs a row that has a target")
    heights = [len({*map(label, panel)}) for panel in panels]
    inches = 8, ROW_INCHES * (sum(heights) + MARGIN * len(panels) + 1)
    # Text stays text, and the same figures give the same bytes.
    matplotlib.rcParams["svg.fonttype"] = "none"
    matplotlib.rcParams["svg.hashsalt"] = "opforge"
    matplotlib.rcParams["font.sans-serif"] = ["DejaVu Sans"]
    matplotlib.rcParams["font.size"] = 8
    page = matplotlib.figure.Figure(inches, layout="constrained")
    grid = page.subplots(len(panels), squeeze=False, height_ratios=heights)
    speedups = [x for p in panels for f in p for x in (f.speedup, f.target or 1)]
    for axes, panel in zip(grid.flat, panels, strict=True):
        draw_panel(axes, panel)
        axes.set_xlim(min(speedups) / 1.2, max(speedups) * 1.2)
    axes.set_xlabel("Speedup over torch eager, or over the peer in brackets")
    page.savefig(path, format="svg", metadata={"Date": None, "Creator": None})
    # Groups that have only a name and long coordinates are much of the file.
    text = re.sub(r'<g id="[^"]*">', "<g>", path.read_text())
    path.write_text(re.sub(r"(?m)(?<=\.\d\d)\d{3,}|^ +| +$", "", text))
