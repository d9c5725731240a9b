"""hipcc compiles the kernels for an AMD GPU, which needs no such GPU."""

import subprocess

import pytest

from opforge_ops._runtime import toolchain
from support.projects import ROOT, generate_library

pytestmark = [
    pytest.mark.compiled,
    pytest.mark.skipif(not toolchain.find_hipcc(), reason="there is no hipcc"),
]
HOST_ONLY = {"faults", "launch"}


def compile_all(package, folder, kernels, *options):
    (folder / "runtime").symlink_to(package / "_runtime")
    flags = ["-c", "-I.", "--offload-arch=gfx90a", "-Werror", *options]
    assert kernels
    subprocess.run([*toolchain.hipcc(), *flags, *kernels], cwd=folder, check=True)


# Between them, these have every built-in, reduction and way to accumulate.
@pytest.mark.parametrize("library", ["scalar_code", "scatters"])
def test_kernels_become_machine_code(library, tmp_path):
    package = generate_library(library)
    kernels = [*package.glob("csrc/cuda/*.cu"), *package.glob("_runtime/cuda/*.cu")]
    compile_all(package, tmp_path, kernels)
    objects = list(tmp_path.glob("*.o"))
    assert len(objects) == len(kernels)
    compiled = {p.stem for p in objects if b"gfx90a" in p.read_bytes()}
    assert compiled == {kernel.stem for kernel in kernels} - HOST_ONLY


def test_the_librarys_kernels_are_valid(tmp_path):
    package = ROOT / "generated" / "opforge_ops"
    kernels = list(package.glob("csrc/cuda/*.cu"))
    options = "--cuda-device-only", "-fsyntax-only", "-Wno-unused-command-line-argument"
    compile_all(package, tmp_path, kernels, *options)
