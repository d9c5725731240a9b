"""What a build depends on besides its sources: torch, compilers, the processor."""

from __future__ import annotations

import hashlib
import os
import platform
import re
import shlex
import shutil
import sysconfig
from pathlib import Path

import torch

from . import processes

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq")

# From the plainest to the widest, under torch's names for them.
CAPABILITIES: dict[str, tuple[str, ...]] = {
    "DEFAULT": (),
    **({"AVX2": _AVX2, "AVX512": _AVX512} if platform.machine() == "x86_64" else {}),
}

# The variables that choose a compiler or its flags, and so are part of its identity.
HOST_SETTINGS = ("CXX", "CXXFLAGS")
_NVCC_FLAGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_HIPCC_FLAGS = ("HIPCC_COMPILE_FLAGS_APPEND", "HIPCC_LINK_FLAGS_APPEND")

_TORCH = Path(torch.__file__).parent


class BuildError(ImportError):
    """The package cannot be compiled. The message says why."""


class MissingTool(BuildError):
    """This machine has no fit compiler, so binaries from another one must do."""


def capability() -> str:
    """The instruction set that torch chose, which ATEN_CPU_CAPABILITY can lower."""
    chosen = torch.backends.cpu.get_cpu_capability()
    return chosen if chosen in CAPABILITIES else "DEFAULT"


def torch_tag() -> str:
    """Binaries work only with the build of torch that they were compiled against."""
    return f"torch-{torch.__version__}-{platform.machine()}"


def torch_identity() -> str:
    """Tells builds of torch apart, wherever each is installed."""
    size = (_TORCH / "lib/libtorch_cpu.so").stat().st_size
    return digest(torch_tag(), torch.version.git_version, size)


def portable(command: list[str]) -> list[str]:
    """A command without what does not change its output: launcher and torch's place."""
    wrapper = launcher()
    words = command[len(wrapper) :] if command[: len(wrapper)] == wrapper else command
    return [word.replace(str(_TORCH), "torch") for word in words]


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


def why_no_cuda() -> str:
    if is_rocm():
        return "hipcc was not found; install ROCm, or set ROCM_HOME"
    return "nvcc was not found; install the CUDA toolkit, or set CUDA_HOME"


def device_settings() -> tuple[str, ...]:
    return _HIPCC_FLAGS if is_rocm() else _NVCC_FLAGS


def architectures() -> str:
    """The GPUs that the user has listed, if any."""
    variable = "PYTORCH_ROCM_ARCH" if is_rocm() else "TORCH_CUDA_ARCH_LIST"
    return os.environ.get(variable, "")


def host_identity() -> str:
    """Changes with the C++ compiler and the user's flags. It starts no process."""
    return digest(*map(_program, _words("CXX") or ["c++"]), _words("CXXFLAGS"))


def device_identity() -> str:
    """The same for nvcc or hipcc."""
    programs = [find_hipcc()] if is_rocm() else [find_nvcc(), _nvcc_host()]
    flags = map(_words, device_settings())
    return digest(*(_program(program or "") for program in programs), *flags)


def fault_identity() -> str:
    """Changes with what may mend an nvcc that was at fault, the machine included."""
    driver = Path("/proc/driver/nvidia")
    files = [*driver.glob("version"), *sorted(driver.glob("gpus/*/information"))]
    machine = [path.read_bytes().splitlines()[:1] for path in files]
    return digest(device_identity(), architectures(), machine)


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


def _program(word: str) -> object:
    """What tells one release of a program from the next, or the word if it is none."""
    if not (found := shutil.which(word)):
        return word
    status = os.stat(found)
    # An image keeps only the whole seconds.
    return os.path.realpath(found), status.st_size, int(status.st_mtime)


def _words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise BuildError(f"{variable} cannot be split into words: {error}") from None


def _anchored(word: str) -> str:
    """Builds run in another folder, from which `./my-g++` would not be found."""
    return os.path.abspath(word) if "/" in word and shutil.which(word) else word


def compiler() -> list[str]:
    command = [*map(_anchored, _words("CXX") or ["c++"])]
    if not shutil.which(command[0]):
        raise MissingTool(
            f"the C++ compiler '{command[0]}' was not found; install g++ 12 or newer "
            "(on Debian and Ubuntu: apt install g++), or name a compiler in CXX"
        )
    return command


def host_compiler() -> list[str]:
    """With its launcher and flags."""
    return [*launcher(), *compiler(), *host_flags()]


def environment() -> dict[str, str]:
    """nvcc's variables go on its command line instead, where ccache sees them."""
    return {name: text for name, text in os.environ.items() if name not in _NVCC_FLAGS}


def ninja() -> str:
    try:
        from ninja import BIN_DIR
    except ImportError:
        BIN_DIR = ""
    found = shutil.which("ninja", path=BIN_DIR) or shutil.which("ninja")
    if not found:
        raise MissingTool("ninja was not found; install it with: pip install ninja")
    return found


def launcher() -> list[str]:
    """A program that wraps each compiler run, such as ccache."""
    command = [*map(_anchored, _words("OPFORGE_COMPILER_LAUNCHER"))]
    if command and not shutil.which(command[0]):
        raise MissingTool(f"OPFORGE_COMPILER_LAUNCHER, '{command[0]}', was not found")
    return command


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
        *_words("CXXFLAGS"),
    ]


def capability_flags(name: str) -> list[str]:
    return [f"-DCPU_CAPABILITY={name}", f"-DCPU_CAPABILITY_{name}", *CAPABILITIES[name]]


def device_flags() -> list[str]:
    """nvcc's flags, without the architectures."""
    return [
        *("-std=c++17", "-O2", "-fmad=false", "--extended-lambda"),
        # One body serves signed and unsigned types, and may ask if either is negative.
        "-diag-suppress=186",
        "-Xcompiler=-fPIC,-fno-semantic-interposition,-ffp-contract=off,-fwrapv",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
    ]


def hipcc() -> list[str]:
    """With its flags. Left to itself, it picks NVIDIA's GPUs if it finds nvcc."""
    listed = os.environ.get("PYTORCH_ROCM_ARCH", "").replace(";", " ").split()
    return [
        *("env", "HIP_PLATFORM=amd", find_hipcc() or "hipcc"),
        *("-std=c++17", "-O2", "-fPIC"),
        *("-ffp-contract=off", "-fwrapv", "-Wno-cuda-compat", "-Wno-unused-result"),
        # A body may test `x != x` in a dtype that has no NaN.
        "-Wno-tautological-compare",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"--offload-arch={architecture}" for architecture in listed),
    ]


def device_compiler() -> list[str]:
    if is_rocm():
        return hipcc()
    return [*launcher(), *nvcc(*device_flags(), *architecture_flags())]


def extension_flags(device: str, suffix: str) -> list[str]:
    """What a hand-written source needs besides, to include any of torch's headers."""
    include = _TORCH / "include"
    folders = [
        include,
        include / "torch/csrc/api/include",
        sysconfig.get_path("include"),
    ]
    if device == "cuda":
        # Naming this folder again would put it ahead of the C++ library's.
        folders += {_toolkit() / "include"} - {Path("/usr/include")}
    flags = [word for folder in folders for word in ("-isystem", str(folder))]
    if device == "cuda" and is_rocm():
        flags += ["-D__HIP_PLATFORM_AMD__=1", "-DUSE_ROCM=1", "-DHIPBLAS_V2"]
        if suffix == ".cu":
            flags += [
                "-D__HIP_NO_HALF_OPERATORS__=1",
                "-D__HIP_NO_HALF_CONVERSIONS__=1",
            ]
            flags += ["-DCUDA_HAS_FP16=1", "-DHIP_ENABLE_WARP_SYNC_BUILTINS=1"]
            flags += ["-std=c++20"]
    elif suffix == ".cu":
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


def torch_cuda_libraries() -> list[str]:
    kind = "hip" if is_rocm() else "cuda"
    return [f"-lc10_{kind}", f"-ltorch_{kind}"]


def nvcc(*flags: str) -> list[str]:
    before, after = map(_words, _NVCC_FLAGS)
    own = ("-ccbin", "--compiler-bindir")
    is_chosen = any(word.startswith(own) for word in before + after)
    host = [] if is_chosen else [f"-ccbin={_nvcc_host()}"]
    return [_anchored(find_nvcc() or "nvcc"), *before, *host, *flags, *after]


def _nvcc_host() -> str:
    """nvcc takes one program, which in `CXX="ccache g++ -m64"` is g++."""
    programs = ["c++", *filter(shutil.which, _words("CXX"))]
    return _anchored(os.environ.get("NVCC_CCBIN") or programs[-1])


def _toolkit() -> Path:
    """The folder of CUDA or ROCm. nvcc is asked, since it may be a wrapper."""
    if is_rocm():
        return Path(find_hipcc() or "").resolve().parent.parent
    command = nvcc("--dryrun", "-c", "any.cu")
    _, output = processes.run(command, Path("/"), environment())
    here = re.search(r"^#\$ _HERE_=(.*)", output, re.MULTILINE)
    return Path(here[1] if here else Path(command[0]).parent).resolve().parent


def linker(cuda: bool) -> list[str]:
    """nvcc links CUDA's runtime in, so that its version need not be that of torch's."""
    if not cuda:
        return [*compiler(), "-shared", "-fopenmp", "-Wl,--no-undefined"]
    # nvcc looks in lib64 by itself, but the wheels of cuda-toolkit have only lib.
    libraries = f"-L{_toolkit() / 'lib'}"
    if is_rocm():
        return [*linker(cuda=False), libraries, "-Wl,--no-as-needed,-lamdhip64"]
    linking = "-Xlinker=--no-undefined,--exclude-libs,ALL"
    return nvcc(
        "-shared", "--no-device-link", "-Xcompiler=-fopenmp", linking, libraries
    )
