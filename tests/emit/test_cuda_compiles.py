"""nvcc compiles every kernel, which needs neither a GPU nor a CUDA build of torch.

Most stop at unoptimized PTX, which takes a third of the time, and the library's are
compiled for one dtype each. With OPFORGE_TEST_KERNELS set, all become machine code.
"""

import os
import re
import subprocess

import pytest
from opforge.templates.runtime import toolchain

from opforge import project
from support.joined import join_kernels
from support.projects import ROOT, generate_library, write_project

pytestmark = [
    pytest.mark.compiled,
    pytest.mark.skipif(not toolchain.find_nvcc(), reason="there is no nvcc"),
    pytest.mark.skipif(
        toolchain.can_build_cuda(), reason="building has compiled them all"
    ),
]


@pytest.mark.parametrize(
    "library",
    [
        "opforge_ops",
        "samples",
        "scalar_code",
        "shaped",
        "scans",
        "draws",
        "scatters",
        "sized",
        "integers",
        "numbers",
        "tiles",
        "written",
        "adamw",
    ],
)
def test_every_kernel_compiles_without_a_warning(library, tmp_path):
    package = (
        ROOT / "generated" / library
        if library == "opforge_ops"
        else generate_library(library)
    )
    kernels = package.glob("csrc/cuda/*.cu")
    sources = join_kernels(package, kernels, tmp_path)
    assert_compile(sources, tmp_path, is_whole=library == "scalar_code")


def test_the_runtime_compiles_without_a_warning(tmp_path):
    (tmp_path / "runtime").symlink_to(ROOT / "templates/runtime")
    assert_compile([*tmp_path.glob("runtime/cuda/*.cu")], tmp_path, is_whole=True)


def test_derived_kernels_compile_without_a_warning(tmp_path):
    """Every dtype and order takes many minutes, so that is done only on request."""
    ops = (ROOT / "examples/real_ops/ops.yaml").read_text()
    patterns = ["*.cu"]
    if not os.environ.get("OPFORGE_TEST_KERNELS"):
        ops = ops.replace("T: floats", "T: bf16").replace("[T, f32]", "f32")
        ops = re.sub(r"(?s)- func: causal_conv1d.*?\n\n", "", ops)
        patterns = ["*_backward.cu", "_lif_*_hessian.cu"]
    package, changes = project.generate(write_project(tmp_path / "project", ops))
    changes.apply()
    kernels = [path for each in patterns for path in package.glob(f"csrc/cuda/{each}")]
    assert_compile(join_kernels(package, kernels, tmp_path), tmp_path)


SCALED_BY_BLOCKS = """
library: blocks
grad_order: 0
ops:
- func: swept(Tensor x, Tensor s) -> Tensor
  types: {T: f32}
  kernel: |
    x: T[B, L]
    s: T[(L + 63) // 64]
    result: T[B, L]
    for b in grid(B):
        h = 0.0
        for t in scan(L):
            h += x[b, t] * s[t // 64]
            result[b, t] = h
- func: kept(Tensor x, Tensor s) -> Tensor
  types: {T: bf16}
  kernel: |
    x: T[B, L]
    s: T[(L + 63) // 64]
    result: T[B, L]
    for b in grid(B):
        m = sum((x[b, t] * s[t // 64]) ** 2 for t in range(L))
        for t in grid(L):
            result[b, t] = x[b, t] * s[t // 64] * rsqrt(m)
"""


def test_sweeps_and_kept_rows_compile_with_a_scale_for_each_block(tmp_path):
    folder = write_project(tmp_path / "project", SCALED_BY_BLOCKS)
    package, changes = project.generate(folder)
    changes.apply()
    kernels = package.glob("csrc/cuda/*.cu")
    assert_compile(join_kernels(package, kernels, tmp_path), tmp_path, is_whole=True)


def assert_compile(sources, folder, is_whole=False):
    """-O is for the host's code. The device's is optimised whatever it says."""
    is_whole = is_whole or bool(os.environ.get("OPFORGE_TEST_KERNELS"))
    flags = [flag for flag in toolchain.device_flags() if not flag.startswith("-O")]
    flags += ["-I.", "-arch=sm_90", "-Werror=all-warnings"]
    flags += ["-c"] if is_whole else ["-ptx", "-Ofc=max"]
    subprocess.run([*toolchain.nvcc(), *flags, *sources], cwd=folder, check=True)
    assert len(list(folder.glob("*.o" if is_whole else "*.ptx"))) == len(sources) > 0
