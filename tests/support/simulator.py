"""Runs a project's CUDA kernels without a GPU.

    ops = load_simulated("scans")  # A fixture, an example, or any project's folder.
    ops.running_sum(torch.randn(3, 100))

The tensors are CPU tensors, but each kernel is the generated .cu file, which g++
compiles with the CUDA runtime at its first call. simulated_cuda/ stands in for the
toolkit. It runs blocks and threads in shuffled orders, raises if a barrier is reached
by only some threads, and stops the process at a misaligned access. A fault raises at
once.

It does not show what inline PTX does, how streams and graphs behave, or any speed.
"""

import fcntl
import hashlib
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

from opforge.templates.runtime import toolchain
from opforge.templates.runtime.package import Package

from support.projects import BUILT, load_on_demand

TOOLKIT = Path(__file__).with_name("simulated_cuda")
FLAGS = (
    *("-std=c++20", "-O1", "-fPIC", "-w", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"),
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", f"-I{TOOLKIT}"),
)
REPLACED = {f"runtime/cuda/{name}" for name in ("faults.cu", "alarm.cu", "launch.cu")}
# Mostly, the syntax that g++ lacks.
REWRITES = {
    r"(\b[\w:]+(?:<[^;{}]*?>)?)\s*<<<(.*?)>>>": (
        # The arguments decide some of a kernel's template parameters.
        r"[&](auto... given) { simulated::launch("
        r"+[](decltype(given)... own) { \1(own...); }, \2)(given...); }"
    ),
    r"extern __shared__ (?:__align__\(\d+\) )?([\w:]+) (\w+)\[\];": (
        r"\1* const \2 = static_cast<\1*>(simulated::shared_memory());"
    ),
    r'asm volatile\("prefetch.*?\);': "",
    # The device is small, so that small tensors have lanes.
    "kFewThreads = 1 << 16": "kFewThreads = 4",
}


def _as_cpp(source):
    text = source.decode()
    for pattern, replacement in REWRITES.items():
        text = re.sub(pattern, replacement, text)
    return text


def _link(folder, sources, *flags):
    """A shared library of the files that are compiled, kept under a digest of all."""
    toolkit = [path.read_text() for path in sorted(TOOLKIT.rglob("*.*"))]
    digest = hashlib.sha256(repr([sources, flags, FLAGS, toolkit]).encode()).hexdigest()
    place = folder / digest[:24]
    place.mkdir(parents=True, exist_ok=True)
    binary = place / "simulated.so"
    with (place / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not binary.exists():
            for name, text in sources.items():
                (place / name).parent.mkdir(parents=True, exist_ok=True)
                (place / name).write_text(text)
            files = [name for name in sources if name.endswith((".cu", ".cpp"))]
            command = [*toolchain.compiler(), *FLAGS, "-I.", "-shared", "-o", binary]
            command += ["-xc++", *files, "-xnone", *flags, "-Wl,-z,defs,-Bsymbolic"]
            done = subprocess.run(command, cwd=place, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr[:8000]
    return binary


def _kernel(package, name, variant):
    """A binary in which the CPU kernel's symbol is the CUDA kernel."""
    sources = {
        path: _as_cpp(text)
        for path, text in package.sources.items()
        if path.startswith(("runtime/core/", "runtime/cuda/", "cuda/"))
    }
    runtime = {
        # A package's name is in each file's banner.
        path: text.partition("\n")[2]
        for path, text in sources.items()
        if path.startswith("runtime/") and path not in REPLACED
    }
    del runtime["runtime/cuda/teardown.cpp"]
    folder = BUILT / "simulated"
    shared = _link(folder, runtime, *map(str, sorted(TOOLKIT.glob("*.cpp"))))

    head = re.compile(rf"void\s+{name}(_part\d+)?\(")
    own = {path: text for path, text in sources.items() if head.search(text)}
    headers = {path: sources[path] for path in package.named("cuda/", ".h")}
    headers |= {p: text for p, text in runtime.items() if p.endswith((".h", ".cuh"))}
    renamed = f"-D{package.name}_cuda={package.name}_cpu"
    return _link(
        folder, own | headers, renamed, f"-DOF_ONLY_VARIANT={variant}", str(shared)
    )


@cache
def load_simulated(source):
    """The package of a fixture's name or a folder, under a library name of its own."""
    module = load_on_demand(source, "_simulated")
    place = Path(module.__file__).parent
    binaries = sys.modules[f"{place.name}._runtime.builder"].Binaries
    compile_function = binaries.function

    def function(self, folder, name, variant, capability):
        if folder == "cpu":
            return _kernel(Package(place), name, variant)
        return compile_function(self, folder, name, variant, capability)

    binaries.function = function
    return module
