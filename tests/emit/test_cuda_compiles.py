"""nvcc compiles every kernel, which needs neither a GPU nor a CUDA build of torch."""

import subprocess

import pytest

from opforge_ops._runtime import toolchain
from support import ROOT, generate_library

pytestmark = [
    pytest.mark.compiled,
    pytest.mark.skipif(not toolchain.find_nvcc(), reason="there is no nvcc"),
    pytest.mark.skipif(
        toolchain.can_build_cuda(), reason="building has compiled them all"
    ),
]


@pytest.mark.parametrize(
    "library", ["opforge_ops", "samples", "scalar_code", "shaped", "scatters", "sized"]
)
def test_every_kernel_compiles_without_a_warning(library, tmp_path):
    package = (
        ROOT / "generated" / library
        if library == "opforge_ops"
        else generate_library(library)
    )
    (tmp_path / "runtime").symlink_to(package / "_runtime")
    kernels = [*package.glob("csrc/cuda/*.cu"), *package.glob("_runtime/cuda/*.cu")]
    flags = [*toolchain.device_flags(), "-I.", "-arch=sm_90", "-Werror=all-warnings"]
    subprocess.run(
        [*toolchain.nvcc(), *flags, "-c", *kernels], cwd=tmp_path, check=True
    )
    assert len(list(tmp_path.glob("*.o"))) == len(kernels) > 1
