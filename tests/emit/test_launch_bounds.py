"""A kernel asks for no more resident threads than there are, and has no fence."""

import re
import subprocess

import pytest
from opforge.templates.runtime import toolchain

from support.projects import ROOT

pytestmark = [
    pytest.mark.compiled,
    pytest.mark.skipif(not toolchain.find_nvcc(), reason="there is no nvcc"),
]

# The lightest stage asks for the most.
SOURCE = """
#include "runtime/cuda/stage.cuh"

void run(const of::Call& call, float* data) {
  using Tile = of::Tile<of::f32, /*cost=*/1, /*values=*/1>;
  const of::Stage<1, Tile> stage(call, {1}, /*inner_length=*/1, /*can_fail=*/false);
  using Point = of::Point<1, Tile, 0>;
  stage.run<0>([=] __device__(const Point& point) {
    point.require(data[point[0]] >= 0, "negative");
    data[point[0]] = 1;
  });
}
"""


@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 100, 120])
def test_launch_bounds_fit(tmp_path, architecture):
    known = subprocess.check_output([*toolchain.nvcc(), "--list-gpu-code"], text=True)
    if f"sm_{architecture}" not in known.split():
        pytest.skip("this nvcc is too old")
    (tmp_path / "light.cu").write_text(SOURCE)
    # ptxas knows each architecture's limit, and warns of bounds beyond it.
    flags = [
        f"-arch=sm_{architecture}",
        "-Xptxas=--warning-as-error",
        "-cubin",
        "-keep",
    ]
    command = [*toolchain.nvcc(), *toolchain.device_flags(), *flags, "light.cu"]
    subprocess.run([*command, f"-I{ROOT / 'templates'}"], cwd=tmp_path, check=True)
    ptx = (tmp_path / "light.ptx").read_text()
    blocks = re.findall(r"\.minnctapersm (\d+)", ptx)
    assert blocks == ["4" if architecture == 75 else "6"]
    # With one, a check would make each of the kernel's atomics wait for its result.
    assert "st.release.sys" in ptx and not re.search("membar|fence", ptx)
