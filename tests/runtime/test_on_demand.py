"""A package that was never built compiles each function at its first call."""

import re
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from opforge.templates.runtime import toolchain
from opforge.templates.runtime.manifest import Manifest
from opforge.templates.runtime.package import Package

from opforge.cli import main
from support.projects import ROOT, private_cache, run_python, write_project

pytestmark = pytest.mark.xdist_group("on demand")

# Each test has ops of its own, so that its calls are the first.
POINTWISE = ["threaded", "raced", "traced", "failing", "late", "captured", "unused"]
OPS = """
library: lazy
ops:
- func: cube(Tensor self) -> Tensor
  types: {T: f32}
  pointwise: return self * self * self
- func: pick(Tensor self, Tensor index) -> Tensor
  types: {T: [f32, f64, i64]}
  kernel: |
    self: T[N]
    index: i64[M]
    result: T[M]
    for m in grid(M):
        result[m] = self[index[m]]
- func: picked_cubes(Tensor self, Tensor index) -> Tensor
  composite: return pick(cube(self), index)
- func: neg(Tensor self) -> Tensor
  types: {T: f32}
  replaces: neg
  pointwise: return -self
""" + "".join(
    f"- {{func: {name}(Tensor self) -> Tensor, types: {{T: i64}}, "
    "pointwise: return self + 1}\n"
    for name in POINTWISE
)
PRELUDE = """
import os, sys, torch
sys.modules["opforge"] = None
{}
import lazy
x = torch.tensor([1, 2], device="{}")
"""


class Installed:
    def __init__(self, folder):
        self.folder = write_project(folder / "project", OPS)
        assert main(["generate", str(self.folder)]) == 0
        self.cache = Path(private_cache(folder / "cache"))

    def run(self, code, device="cpu", before="", **env):
        code = PRELUDE.format(before, device) + textwrap.dedent(code)
        env = {"OPFORGE_CACHE": str(self.cache), "OPFORGE_ON_DEMAND": ""} | env
        return run_python(code, path=[self.folder / "generated"], env=env, timeout=900)

    def functions(self):
        return {path.suffixes[0][1:] for path in self.cache.glob("*/torch-*/*.*.so")}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    installed = Installed(tmp_path_factory.mktemp("on_demand"))
    installed.run("")
    assert not installed.functions()
    return installed


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def test_a_body_and_its_derivatives_compile_what_they_call(installed, device):
    code = """
        values = torch.tensor([1.0, 2, 3], device=x.device, requires_grad=True)
        y = lazy.picked_cubes(values, x)
        [first] = torch.autograd.grad(y.sum(), values)
        cubes = lazy.cube(values).sum()
        [slope] = torch.autograd.grad(cubes, values, create_graph=True)
        [second] = torch.autograd.grad(slope.sum(), values)
        print(y.tolist(), first.tolist(), second.tolist())
        try:
            lazy.pick(values, x + 2)
            lazy.synchronize()
        except RuntimeError as error:
            print("out of range" in str(error))
    """
    expected = "[8.0, 27.0] [0.0, 12.0, 27.0] [6.0, 12.0, 18.0]\nTrue\n"
    assert installed.run(code, device).stdout == expected
    assert {"cube_kernel", "cube_backward", "pick_kernel"} < installed.functions()
    assert "unused_kernel" not in installed.functions()
    again = installed.run(code, device, CXX="no-such-compiler")
    assert again.stdout == expected and "compiling" not in again.stderr


def test_a_kernel_is_compiled_for_the_dtypes_that_it_meets(installed, device):
    code = """
        for dtype in (torch.int64, torch.float64, torch.int64):
            print(lazy.pick(torch.tensor([5, 6, 7]).to(x.device, dtype), x).tolist())
    """
    done = installed.run(code, device)
    assert done.stdout == "[6, 7]\n[6.0, 7.0]\n[6, 7]\n"
    assert done.stderr.count("lazy: compiling") == 2


def test_threads_that_make_the_first_call_at_once_compile_once(installed, device):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        print(*(y.tolist() for y in ThreadPoolExecutor(3).map(lazy.threaded, [x] * 3)))
    """
    done = installed.run(code, device)
    assert done.stdout == "[2, 3] [2, 3] [2, 3]\n"
    [line] = (line for line in done.stderr.splitlines() if line.startswith("lazy: "))
    assert line.startswith("lazy: compiling threaded")


def test_so_do_processes(installed):
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(installed.run, ["print(lazy.raced(x).tolist())"] * 2))
    assert [done.stdout for done in runs] == ["[2, 3]\n"] * 2
    assert sum(done.stderr.count("lazy: compiling") for done in runs) == 1


def test_torch_compile_does_not_trace_the_build(installed):
    code = """
        from torch._dynamo.utils import get_compilation_metrics

        def late(x):  # It runs eagerly, while torch.compile watches for new frames.
            return torch.ops.lazy.late.default.op(x)

        late = torch.compiler.disable(late, recursive=False)
        both = torch.compile(lambda x: late(lazy.traced(x)), backend="aot_eager")
        print(both(x).tolist())
        print(*(frame.co_filename for frame in get_compilation_metrics()))
    """
    result, traced = installed.run(code).stdout.splitlines()
    assert result == "[3, 4]" and "<string>" in traced and "_runtime" not in traced


def test_a_failure_is_an_error_that_the_next_call_can_mend(installed, tmp_path):
    broken = tmp_path / "broken"
    broken.write_text(
        '#!/bin/sh\ncase "$*" in *" -c "*) echo No space; exit 1; esac\nexec c++ "$@"'
    )
    broken.chmod(0o755)
    code = f"""
        import shutil
        before = os.environ.get("CXX", "")
        for compiler in ("no-such-compiler", {str(broken)!r}):
            os.environ["CXX"] = compiler
            try:
                lazy.failing(x)
            except RuntimeError as error:
                print(error)
        try:
            with lazy.override():
                torch.neg(x.float())
        except RuntimeError as error:
            print(error)
        os.environ["CXX"] = before
        shutil.rmtree(lazy._library._binaries.folder)
        print(lazy.failing(x).tolist())
    """
    output = installed.run(code).stdout
    start = "lazy: cannot compile failing_kernel for its first call: "
    assert f"{start}the C++ compiler 'no-such-compiler' was not found" in output
    assert f"{start}compiling lazy failed" in output and "No space" in output
    assert "cannot compile neg_kernel" in output and output.endswith("[2, 3]\n")


def test_a_first_call_can_be_captured_in_a_graph(installed, cuda):
    code = """
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = lazy.captured(x)
        x += 10
        graph.replay()
        print(y.tolist())
    """
    assert installed.run(code, cuda).stdout == "[12, 13]\n"


@pytest.mark.skipif(not toolchain.find_nvcc(), reason="there is no nvcc")
@pytest.mark.skipif(toolchain.can_build_cuda(), reason="other tests run such kernels")
def test_a_cuda_kernel_links_with_the_glue_and_loads(installed):
    code = """
        import ctypes
        binary = lazy._library._binaries.function("cuda", "pick_kernel", 1, "DEFAULT")
        kernel = ctypes.CDLL(binary)._ZN9lazy_cuda11pick_kernelERKN2of4CallE
        print(bool(kernel), b".nv_fatbin" in binary.read_bytes())
    """
    done = installed.run(code, before="torch.version.cuda = '13.0'")
    assert done.stdout == "True True\n"


def test_every_function_of_the_library_has_its_sources():
    package = Package(ROOT / "generated/opforge_ops")
    manifest = Manifest(package, is_on_demand=True)
    named = re.findall(
        r'\{\s*"(\w+)",\s*(cuda|formulas)::\1\s*\}',
        package.sources["torch/library.cpp"].decode(),
    )
    found = [
        unit.source
        for name, space in set(named)
        for unit in manifest.function(
            "", "cpu" if space == "cuda" else "torch", name, 0, "DEFAULT"
        ).units
    ]
    formulas = {name for name, space in named if space == "formulas"}
    assert sum(source.startswith("torch/") for source in found) == len(formulas) > 0
    kernels = sorted(source for source in found if source.startswith("cpu/"))
    assert kernels == sorted(package.named("cpu/", ".cpp"))
