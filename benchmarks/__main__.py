"""Time generated ops beside torch, sweep them for cliffs, or time their build."""

import argparse
import importlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

import torch

from benchmarks import building, figures, report
from benchmarks.measure import Measurement, measure
from benchmarks.row import Row
from opforge.bench.timing import BRIEF, CAREFUL, CpuMeter, CudaMeter, Meter


def families(suite: str) -> Sequence[ModuleType]:
    """Importing most of them loads the library, which the others have no need of."""
    targeted = "pointwise", "upsample", "views", "indexed", "real_ops", "recipes"
    names = targeted if suite == "ops" else [suite]
    return [importlib.import_module(f"benchmarks.{name}") for name in names]


def chosen_rows(options: argparse.Namespace) -> list[Row]:
    rows = [
        row
        for family in families(options.suite)
        for row in family.rows(options.device)
        if any(part in row.name for part in options.only)
        and (row.target or not options.targets)
    ]
    if not rows:
        raise SystemExit(f"no row's name holds any of {options.only}")
    return rows


def machines(options: argparse.Namespace) -> Iterator[tuple[str, Meter]]:
    if options.device == "cuda":
        yield torch.cuda.get_device_name(), CudaMeter(options.with_host)
        return
    capability = torch.backends.cpu.get_cpu_capability()
    # Otherwise the cache hands back code that was compiled for another instruction set.
    torch.compiler.config.cache_key_tag = capability
    for count in [options.threads] if options.threads else [1, 2]:
        torch.set_num_threads(count)
        yield f"{capability}, threads: {count}", CpuMeter()


def run_rows(options: argparse.Namespace) -> None:
    rows, is_sweep = chosen_rows(options), options.suite == "sweep"
    effort = BRIEF if is_sweep else CAREFUL
    with_compile = not (is_sweep or options.no_compile)
    table = report.Table(max(len(row.name) for row in rows))
    saved: list[figures.Figure] = []
    failures = []
    for name, meter in machines(options):
        machine, copy_rate = f"torch {torch.__version__}, {name}", meter.copy_rate()
        print(table.header(machine, copy_rate))
        done: list[Measurement] = []
        for row in rows:
            try:
                measurement = measure(row, meter, effort, copy_rate, with_compile)
            except Exception as error:
                failures.append(row.name)
                print(f"{row.name} FAILED: {type(error).__name__}: {error}", flush=True)
                continue
            done.append(measurement)
            print(table.line(measurement), flush=True)
            if options.save:
                # At each row, so that an interrupted run keeps what it has.
                saved.append(figures.of(machine, measurement))
                figures.save(saved, options.save)
        if is_sweep:
            print(table.cliffs(done))
        if options.suite in ("workloads", "replaced"):
            [family] = families(options.suite)
            print(table.mean(done, family.MEAN_TARGETS.get(options.device)))
    if failures:
        raise SystemExit("\n  ".join(["These rows failed:", *failures]))


def run_build(only: list[str]) -> None:
    for step in building.steps(only):
        print(report.build_line(step), flush=True)


def run_chart(runs: list[Path], target: Path) -> None:
    from benchmarks import chart  # Nothing else needs matplotlib.

    chart.draw([figures.load(run) for run in runs], target)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    suites = "ops", "workloads", "replaced", "sweep", "build", "chart"
    add("suite", nargs="?", choices=suites, default="ops")
    add("runs", nargs="*", type=Path, help="for chart: saved runs, one a panel")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--threads", type=int, help="CPU threads (default: 1, then 2)")
    add("--only", nargs="+", default=[""], metavar="SUBSTRING", help="pick rows")
    add("--targets", action="store_true", help="skip the rows that have no target")
    add("--no-compile", action="store_true", help="skip torch.compile")
    add("--with-host", action="store_true", help="on CUDA, count the host's time too")
    add("--save", type=Path, metavar="FILE", help="the figures' CSV, or chart's SVG")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    if options.threads is not None and options.threads < 1:
        parser.error("--threads must be at least 1")
    if options.suite == "chart" and not (options.runs and options.save):
        parser.error("chart needs saved runs, and --save")
    return options


def main() -> None:
    options = parse()
    # The profiler, which gauges CPU memory, would log each start and stop.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    if options.suite == "build":
        run_build(options.only)
    elif options.suite == "chart":
        run_chart(options.runs, options.save)
    else:
        run_rows(options)


if __name__ == "__main__":
    main()
