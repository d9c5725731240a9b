"""The CPU kernels compile for processors other than this one."""

import platform
import shutil
import subprocess

import pytest
from opforge.templates.runtime import toolchain

from support.joined import join_kernels
from support.projects import ROOT, generate_library

pytestmark = [
    pytest.mark.compiled,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="this is not x86"),
]
AARCH64 = "aarch64-linux-gnu-g++"
needs_aarch64 = pytest.mark.skipif(not shutil.which(AARCH64), reason=f"no {AARCH64}")
LIBRARY = ROOT / "generated" / "opforge_ops"


def compile_kernels(package, folder, compiler, capability, *options):
    kernels = package.glob("csrc/cpu/*.cpp")
    sources = join_kernels(package, kernels, folder)
    sources.append(folder / "runtime.cpp")
    runtime = sorted(package.glob("_runtime/cpu/*.cpp"))
    sources[-1].write_text("".join(f'#include "{path}"\n' for path in runtime))
    flags = [*toolchain.host_flags(), *toolchain.capability_flags(capability), "-I."]
    subprocess.run([*compiler, *flags, *options, *sources], cwd=folder, check=True)
    return sources


@needs_aarch64
def test_kernels_become_machine_code_for_aarch64(tmp_path):
    """This library has every built-in."""
    package = generate_library("scalar_code")
    for source in compile_kernels(package, tmp_path, [AARCH64], "DEFAULT", "-c"):
        machine = source.with_suffix(".o").read_bytes()[18:20]
        assert int.from_bytes(machine, "little") == 183  # ELF's EM_AARCH64.


@pytest.mark.parametrize(
    "target",
    [pytest.param("aarch64", marks=needs_aarch64)]
    + [name for name in toolchain.CAPABILITIES if name != toolchain.capability()],
)
def test_the_librarys_kernels_are_valid(target, tmp_path):
    is_cross = target == "aarch64"
    compiler = [AARCH64] if is_cross else toolchain.compiler()
    capability = "DEFAULT" if is_cross else target
    compile_kernels(LIBRARY, tmp_path, compiler, capability, "-fsyntax-only")
