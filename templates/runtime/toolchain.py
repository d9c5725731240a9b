"""What a build depends on besides its sources: torch, compilers, the processor."""

from __future__ import annotations

import os
import platform
import shlex
import shutil
import sysconfig
from pathlib import Path

import torch

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq")

# From the plainest to the widest, under torch's names for them.
CAPABILITIES: dict[str, tuple[str, ...]] = {
    "DEFAULT": (),
    **({"AVX2": _AVX2, "AVX512": _AVX512} if platform.machine() == "x86_64" else {}),
}

TORCH_CUDA_LIBRARIES = ("-lc10_cuda", "-ltorch_cuda")

_TORCH = Path(torch.__file__).parent


class BuildError(ImportError):
    """The package cannot be compiled. The message says why."""


def capability() -> str:
    """The instruction set that torch chose, which ATEN_CPU_CAPABILITY can lower."""
    chosen = torch.backends.cpu.get_cpu_capability()
    return chosen if chosen in CAPABILITIES else "DEFAULT"


def torch_tag() -> str:
    """Binaries work only with the build of torch that they were compiled against."""
    return f"torch-{torch.__version__}-{platform.machine()}"


def find_nvcc() -> str | None:
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return shutil.which("nvcc", path=Path(home, "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def find_hipcc() -> str | None:
    home = os.environ.get("ROCM_HOME") or os.environ.get("ROCM_PATH")
    return shutil.which("hipcc", path=Path(home, "bin") if home else None)


def is_rocm() -> bool:
    return torch.version.hip is not None


def can_build_cuda() -> bool:
    if is_rocm():
        return find_hipcc() is not None
    return torch.version.cuda is not None and find_nvcc() is not None


def compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise BuildError(
            f"the C++ compiler '{command[0]}' was not found; install g++ 12 or newer "
            "(on Debian and Ubuntu: apt install g++), or name a compiler in CXX"
        )
    return command


def ninja() -> str:
    try:
        from ninja import BIN_DIR
    except ImportError:
        BIN_DIR = ""
    found = shutil.which("ninja", path=BIN_DIR) or shutil.which("ninja")
    if not found:
        raise BuildError("ninja was not found; install it with: pip install ninja")
    return found


def launcher() -> list[str]:
    """A program that wraps each compiler run, such as ccache."""
    return shlex.split(os.environ.get("OPFORGE_COMPILER_LAUNCHER", ""))


def host_flags() -> list[str]:
    return [
        *("-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden", "-DNDEBUG"),
        # Results must not depend on what the compiler fuses, nor overflow be undefined.
        *("-ffp-contract=off", "-fwrapv", "-fno-math-errno"),
        # The code is vectorised already, and this pass crashes g++ 12 on AVX-512.
        "-fno-tree-slp-vectorize",
        # Without this, at::parallel_for is serial.
        "-fopenmp",
        # Vectors cross only inlined calls, whose ABI does not matter.
        "-Wno-psabi",
        *("-DAT_PER_OPERATOR_HEADERS", "-Isrc", "-isystem", str(_TORCH / "include")),
        *("-idirafter", "src/runtime/torch"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *shlex.split(os.environ.get("CXXFLAGS", "")),
    ]


def capability_flags(name: str) -> list[str]:
    return [f"-DCPU_CAPABILITY={name}", f"-DCPU_CAPABILITY_{name}", *CAPABILITIES[name]]


def device_flags() -> list[str]:
    """nvcc's flags, without the architectures."""
    return [
        *("-std=c++17", "-O2", "-fmad=false", "--extended-lambda"),
        # One body serves signed and unsigned types, and may ask if either is negative.
        "-diag-suppress=186",
        "-Xcompiler=-fPIC,-fvisibility=hidden,-ffp-contract=off,-fwrapv",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
    ]


def hipcc() -> list[str]:
    """With its flags. Left to itself, it picks NVIDIA's GPUs if it finds nvcc."""
    listed = os.environ.get("PYTORCH_ROCM_ARCH", "").replace(";", " ").split()
    return [
        *("env", "HIP_PLATFORM=amd", find_hipcc() or "hipcc"),
        *("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden"),
        *("-ffp-contract=off", "-fwrapv", "-Wno-cuda-compat", "-Wno-unused-result"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"--offload-arch={architecture}" for architecture in listed),
    ]


def device_compiler() -> list[str]:
    if is_rocm():
        return hipcc()
    return [*launcher(), *nvcc(), *device_flags(), *architecture_flags()]


def extension_flags(device: str, suffix: str) -> list[str]:
    """What a hand-written source needs besides, to include any of torch's headers."""
    include = _TORCH / "include"
    folders = [
        include,
        include / "torch/csrc/api/include",
        sysconfig.get_path("include"),
    ]
    if device == "cuda":
        folders.append(Path(find_nvcc() or "").resolve().parent.parent / "include")
    flags = [word for folder in folders for word in ("-isystem", str(folder))]
    if suffix == ".cu":
        halves = ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS")
        flags += [f"-D__CUDA_NO_{name}__" for name in (*halves, "HALF2_OPERATORS")]
        flags += ["-std=c++20", "--expt-relaxed-constexpr"]
    return flags


def architecture_flags() -> list[str]:
    """For TORCH_CUDA_ARCH_LIST, or the visible GPUs, or else most GPUs through PTX."""
    if not os.environ.get("TORCH_CUDA_ARCH_LIST") and not torch.cuda.is_available():
        return ["-gencode=arch=compute_75,code=[sm_75,compute_75]"]
    from torch.utils import cpp_extension  # Slow to import, so only for a build.

    return cpp_extension._get_cuda_arch_flags()


def torch_libraries() -> list[str]:
    return [f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]


def nvcc() -> list[str]:
    return [find_nvcc() or "nvcc", f"-ccbin={compiler()[0]}"]


def linker(cuda: bool) -> list[str]:
    """nvcc links CUDA's runtime in, so that its version need not be that of torch's."""
    if cuda and is_rocm():
        libraries = Path(find_hipcc() or "").resolve().parent.parent / "lib"
        return [*linker(cuda=False), f"-L{libraries}", "-Wl,--no-as-needed,-lamdhip64"]
    if cuda:
        linking = "-Xlinker=--no-undefined,--exclude-libs,ALL"
        return [*nvcc(), "-shared", "--no-device-link", "-Xcompiler=-fopenmp", linking]
    return [*compiler(), "-shared", "-fopenmp", "-Wl,--no-undefined"]
