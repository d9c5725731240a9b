"""Tries the compilers before a build, so as to name what is wrong with them."""

from __future__ import annotations

import ctypes
import os
import re
import shlex
from pathlib import Path

import torch

from . import processes, toolchain
from .toolchain import BuildError, MissingTool

_OLDEST_GCC = 12

# Each would change results: NaNs, signed zeros, subnormals, rounding or overflow.
_UNSAFE_FLAGS = (
    # g++, clang and hipcc.
    "Ofast|f?fast-math|ffinite-math-only|funsafe-math-optimizations",
    "fassociative-math|freciprocal-math|fno-signed-zeros|fsingle-precision-constant",
    r"ffp-contract=(?!off)[\w-]+|ffp-model=(?:fast|aggressive|precise)",
    r"fno-wrapv|ftrapv|fstrict-overflow|mfpmath=(?:\S*387|both)|mdaz-ftz",
    "fapprox-func|fno-honor-(?:nans|infinities)|menable-no-(?:nans|infs)",
    "fdenormal-fp-math=(?:preserve-sign|positive-zero)|munsafe-fp-atomics",
    "f(?:gpu|cuda)-(?:flush-denormals-to-zero|approx-transcendentals)",
    "fno-hip-fp32-correctly-rounded-divide-sqrt",
    # nvcc, and the programs that it runs.
    "use_fast_math|(?:ftz|fmad)[= ](?:true|1)|prec[-_](?:div|sqrt)[= ](?:false|0)",
)
_UNSAFE = rf"(?<![\w/.-])--?(?:{'|'.join(_UNSAFE_FLAGS)})(?![\w-])"

_TRIAL = """
#include <functional>
#if defined(__HIPCC__)
#include <hip/hip_runtime.h>
#else
#include <cuda_fp16.h>
#endif
__global__ void kernel() {}
void launch() { kernel<<<1, 1>>>(); }
"""


def check_host(work: Path) -> None:
    """Raises unless the C++ compiler and its flags will give right results."""
    compiler, macros = toolchain.compiler(), ["-dM", "-E", "-xc++", os.devnull]
    name = shlex.join(compiler)
    _refuse_unsafe_settings(toolchain.HOST_SETTINGS)
    status, output = processes.run([*compiler, *macros], work)
    if status:
        raise MissingTool(f"the C++ compiler '{name}' does not work:\n{output}")
    gcc = re.search(r"#define __GNUC__ (\d+)", output)
    if gcc and "__clang__" not in output and int(gcc[1]) < _OLDEST_GCC:
        raise MissingTool(
            f"'{name}' is g++ {gcc[1]}, which is too old; install g++ {_OLDEST_GCC} "
            f"or newer and name it in CXX, as in CXX=g++-{_OLDEST_GCC}"
        )
    # The driver says what it has been told, even by a wrapper or in an @file.
    _, output = processes.run([*toolchain.host_compiler(), "-v", *macros], work)
    _refuse_unsafe(output, f"what '{name}' is run with")


def cuda_fault(work: Path) -> str:
    """Why nvcc or hipcc cannot build kernels that run here, or nothing if it can."""
    _refuse_unsafe_settings(toolchain.device_settings())
    if toolchain.is_rocm():
        return _try(f"hipcc ({toolchain.find_hipcc()})", "-###", work)
    _, output = processes.run([toolchain.find_nvcc() or "nvcc", "--version"], work)
    release = re.search(r"release ((\d+)\.\d+)", output)
    name = f"nvcc {release[1] if release else ''} ({toolchain.find_nvcc()})"
    # Within one major version, newer machine code runs on an older driver.
    if release and torch.cuda.is_available():
        major, minor = driver_version()
        if int(release[2]) > major:
            return (
                f"{name} is too new for the driver, which supports CUDA "
                f"{major}.{minor}; point CUDA_HOME at a CUDA {major} toolkit, "
                "or update the driver"
            )
    return _try(name, "--dryrun", work)


def driver_version() -> tuple[int, int]:
    """The newest CUDA that NVIDIA's driver supports."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def _try(name: str, dry_run: str, work: Path) -> str:
    """Compiles and links an empty kernel, unless these very commands have done so."""
    try:
        compiling = [*toolchain.device_compiler(), "-c", "trial.cu", "-o", "trial.o"]
    except ValueError as error:
        return f"torch cannot choose the GPUs to compile for: {error}"
    passed, attempt = work / "trial.passed", f"{toolchain.device_identity()}{compiling}"
    if passed.exists() and passed.read_bytes() == attempt.encode():
        return ""
    (work / "trial.cu").write_text(_TRIAL)
    env = toolchain.environment()
    _, output = processes.run([*compiling, dry_run], work, env)
    _refuse_unsafe(output, f"what {name} is run with")
    linking = [*toolchain.linker(cuda=True), "trial.o", "-o", "trial.so"]
    for command in (compiling, linking):
        status, output = processes.run(command, work, env)
        if status:
            return _diagnosis(name, output)
    passed.write_bytes(attempt.encode())
    return ""


def _diagnosis(name: str, output: str) -> str:
    if gpu := re.search(r"Unsupported gpu architecture '\w+?_(\w+)'", output):
        return (
            f"{name} is too old or too new for the GPU, sm_{gpu[1]}; point CUDA_HOME "
            "at a toolkit that supports it, or name others in TORCH_CUDA_ARCH_LIST"
        )
    if limit := re.search(r"unsupported (?:GNU|clang) version! ([^!\n]*)", output):
        return (
            f"{name} is too old for the C++ compiler: {limit[1]}; name an older "
            "compiler in NVCC_CCBIN, or point CUDA_HOME at a newer toolkit"
        )
    return f"{name} cannot build an empty kernel:\n{output.strip()[:2000]}"


def _refuse_unsafe_settings(variables: tuple[str, ...]) -> None:
    for variable in variables:
        _refuse_unsafe(os.environ.get(variable, ""), variable)


def _refuse_unsafe(flags: str, origin: str) -> None:
    if unsafe := re.search(_UNSAFE, flags):
        raise BuildError(
            f"{unsafe[0]} would change the ops' results; remove it from {origin}"
        )
