"""Time opforge_ops beside torch eager and torch.compile, or time its build."""

import argparse
import os

import torch

from benchmarks import building, report
from benchmarks.measure import measure
from benchmarks.timing import CpuMeter, CudaMeter, Meter


def run_ops(device: str, threads: list[int], only: str, with_compile: bool) -> None:
    # Importing the rows loads the library, which the build timings have no need of.
    from benchmarks import indexed, pointwise, real_ops, upsample, views

    families = (pointwise, upsample, views, indexed, real_ops)
    rows = [row for f in families for row in f.rows(device) if only in row.name]
    if not rows:
        raise SystemExit(f"no row's name holds '{only}'")

    def table(title: str, meter: Meter) -> None:
        copy_rate = meter.copy_rate()
        if copy_rate is not None:
            title += f", copying at {copy_rate / 1e12:.2f} TB/s"
        print(f"\ntorch {torch.__version__}, {title}\n{report.HEADER}")
        for row in rows:
            measurement = measure(row, meter, with_compile=with_compile)
            print(report.line(measurement, copy_rate), flush=True)

    if device == "cuda":
        table(torch.cuda.get_device_name(), CudaMeter())
        return
    for count in threads:
        torch.set_num_threads(count)
        table(
            f"{torch.backends.cpu.get_cpu_capability()}, threads: {count}", CpuMeter()
        )


def run_build() -> None:
    for step in building.steps():
        print(report.build_line(step), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="?", choices=["ops", "build"], default="ops")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, help="CPU threads (default: 1, then 2)")
    parser.add_argument("--only", default="", metavar="SUBSTRING", help="pick rows")
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    if options.threads is not None and options.threads < 1:
        parser.error("--threads must be at least 1")

    # The profiler, which gauges CPU memory, would log each start and stop.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    if options.suite == "build":
        run_build()
    else:
        threads = [options.threads] if options.threads else [1, 2]
        run_ops(options.device, threads, options.only, not options.no_compile)


if __name__ == "__main__":
    main()
