"""Times generating and building, in temporary projects with a cache of their own.

The unit is the time to compile an empty file that includes `torch/extension.h`, which
is the least that an extension written by hand takes.
"""

import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks import PROJECT
from templates.runtime import toolchain

# A step that may hang is stopped after so many seconds, and counts as endless.
PATIENCE = 120

NORM = """
- func: norm_{number}(Tensor x, Tensor weight) -> Tensor
  types: {{T: f32}}
  kernel: |
    x: T[B, D]
    weight: T[D]
    result: T[B, D]
    for b in grid(B):
        scale = rsqrt(sum(x[b, d] ** 2 for d in range(D)) + {number}.5)
        for d in grid(D):
            result[b, d] = x[b, d] * scale * weight[d]
"""
STENCIL = """
- func: stencil(Tensor x, Tensor weight, Tensor bias, int step, int pad) -> Tensor
  types: {T: f32}
  static: {K: [3, 7]}
  layout: {result: x}
  kernel: |
    x: T[N, C, H, W]
    weight: T[C, 1, K, K]
    bias: T[C]
    OH, OW = (H + 2 * pad - K) // step + 1, (W + 2 * pad - K) // step + 1
    result: T[N, C, OH, OW]
    for n, c, i, j in grid(N, C, OH, OW):
        top, left = i * step - pad, j * step - pad
        result[n, c, i, j] = bias[c] + sum(
            weight[c, 0, u, v] * x[n, c, top + u, left + v]
            for u in range(K) for v in range(K)
            if 0 <= top + u < H and 0 <= left + v < W)
"""
STORES = """
- func: spread(Tensor x) -> Tensor
  types: {{T: f32}}
  kernel: |
    x: T[B]
    result: T[B, {count}]
    for b in grid(B):
"""
FIRST_CALL = """
import torch, opforge_ops
opforge_ops.embedding_bag(torch.ones(4, 3), torch.tensor([0, 2]), torch.tensor([0]))
"""
TIMED_IMPORT = """
import time, torch
start = time.perf_counter()
import opforge_ops
print(time.perf_counter() - start)
"""


@dataclass(frozen=True)
class Step:
    name: str
    figure: float
    limit: float | None
    unit: str = "units"
    seconds: float | None = None


class Bench:
    """A machine on which nothing has been built yet."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # A compiler cache would make a cold build warm.
        self.env = os.environ | {"CCACHE_DISABLE": "1", "OPFORGE_ON_DEMAND": ""}
        self.empty_the_cache()
        (folder / "empty.cpp").write_text("#include <torch/extension.h>\n")
        flags = toolchain.extension_flags("cpu", ".cpp")
        command = [*toolchain.compiler(), "-std=c++20", "-O2", *flags]
        self.unit = self.time(*command, "-c", "empty.cpp")

    def empty_the_cache(self) -> None:
        self.env["OPFORGE_CACHE"] = tempfile.mkdtemp(dir=self.folder)

    def run(self, *command: str | Path) -> str:
        """Its output, or none if `timeout` has stopped it."""
        done = subprocess.run(
            command, cwd=self.folder, env=self.env, capture_output=True, text=True
        )
        if done.returncode not in (0, 124):
            sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def time(self, *command: str | Path, is_patient: bool = True) -> float:
        start = time.perf_counter()
        self.run(*([] if is_patient else ["timeout", str(PATIENCE)]), *command)
        seconds = time.perf_counter() - start
        return seconds if is_patient or seconds < PATIENCE else math.inf

    def opforge(self, command: str, project: Path, is_patient: bool = True) -> float:
        words = sys.executable, "-m", "opforge", command, project
        return self.time(*words, is_patient=is_patient)

    def project(self, name: str, ops: str) -> Path:
        (self.folder / name).mkdir(exist_ok=True)
        (self.folder / name / "ops.yaml").write_text(f"library: {name}\nops:{ops}")
        return self.folder / name

    def clone(self, name: str) -> Path:
        """The library as it is committed, first on the path, and an empty cache."""
        ignored = shutil.ignore_patterns(".*", "_build", "build", "tests")
        clone = shutil.copytree(PROJECT, self.folder / name, ignore=ignored)
        self.env["PYTHONPATH"] = str(clone / "generated")
        self.empty_the_cache()
        return clone

    def step(self, name: str, seconds: float, limit: float | None) -> Step:
        return Step(name, seconds / self.unit, limit, seconds=seconds)


def scaffold(bench: Bench) -> Iterator[Step]:
    for name, limit in (("first", 1.15), ("further", 0.25)):
        bench.opforge("init", project := bench.folder / name)
        yield bench.step(f"a {name} project", bench.opforge("build", project), limit)


def edit(bench: Bench) -> Iterator[Step]:
    ops = "".join(NORM.format(number=number) for number in range(13))
    bench.opforge("build", bench.project("norms", ops))
    edited = bench.project("norms", ops.replace("+ 7.5", "+ 0.25"))
    yield bench.step("editing one of 13 kernels", bench.opforge("build", edited), 0.15)


def stencil(bench: Bench) -> Iterator[Step]:
    bench.opforge("generate", project := bench.project("stencils", STENCIL))
    package = project / "generated/stencils"
    (bench.folder / "src").mkdir()
    (bench.folder / "src/runtime").symlink_to(package / "_runtime")
    vectors = toolchain.capability_flags(toolchain.capability())
    compilers = {"cpu": [*toolchain.host_compiler(), *vectors]}
    if toolchain.find_nvcc():
        flags = *toolchain.device_flags(), "-arch=sm_90", "-Isrc"
        compilers["cuda"] = toolchain.nvcc(*flags)

    def time_file(path: Path) -> float:
        command = [*compilers[path.parent.name], "-o", f"{path}.o", "-c"]
        return bench.time(*command, path, is_patient=False)

    def size(path: Path) -> int:
        """With that of the header in which a kernel of several files has its code."""
        stages = path.parent.glob(f"{path.stem}-stages.h")
        return sum(each.stat().st_size for each in (path, *stages))

    for device in compilers:
        largest = sorted(package.glob(f"csrc/{device}/*.c*"), key=size)[-2:]
        with ThreadPoolExecutor() as pool:
            seconds = max(pool.map(time_file, largest))
        yield bench.step(
            f"a static 7 x 7 stencil's slowest file, {device}", seconds, 1.5
        )


def stores(bench: Bench) -> Iterator[Step]:
    seconds = {}
    for count in (250, 1000):
        lines = (f"        result[b, {at}] = x[b] + {at}\n" for at in range(count))
        ops = STORES.format(count=count) + "".join(lines)
        project = bench.project(f"stores{count}", ops)
        seconds[count] = bench.opforge("generate", project, is_patient=False)
    yield bench.step("generating 1,000 stores", seconds[1000], None)
    yield Step("the same, over 250 stores", seconds[1000] / seconds[250], 4, "times")


def install(bench: Bench) -> Iterator[Step]:
    bench.clone("installed")
    seconds = bench.time(sys.executable, "-c", FIRST_CALL)
    yield bench.step("the first import and call, from sources", seconds, 2.2)
    imports = [float(bench.run(sys.executable, "-c", TIMED_IMPORT)) for _ in range(3)]
    yield Step("a later import, after torch's", statistics.median(imports), 0.2, "s")


def lines(bench: Bench) -> Iterator[Step]:
    names = bench.run("git", "-C", PROJECT, "ls-files", "generated").splitlines()
    count = sum((PROJECT / name).read_bytes().count(b"\n") for name in names)
    yield Step("generated/", count, 120_000, "lines")


def demo(bench: Bench) -> Iterator[Step]:
    clone = bench.clone("demo")
    seconds = bench.time(sys.executable, clone / "examples/demo.py")
    yield bench.step("make demo, once pip has installed", seconds, 5.8)


ROWS: dict[str, Callable[[Bench], Iterator[Step]]] = {
    row.__name__: row for row in (scaffold, edit, stencil, stores, install, lines, demo)
}


def steps(only: Sequence[str]) -> Iterator[Step]:
    """Of the rows whose names hold one of the words. The slow `demo` must be named."""
    chosen = [
        row
        for name, row in ROWS.items()
        if any(word in name and (word or row is not demo) for word in only)
    ]
    if not chosen:
        sys.exit(f"no row's name holds any of {only}; there are {', '.join(ROWS)}")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        yield bench.step("the unit", bench.unit, None)
        for row in chosen:
            yield from row(bench)
