"""A generated package builds itself at import, and recovers from what can go wrong."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import pytest
import torch

from opforge.cli import main
from support.projects import private_cache, run_python, write_project

pytestmark = [pytest.mark.compiled, pytest.mark.xdist_group("building")]

OPS = """
library: tiny
ops:
- func: bump(Tensor self) -> Tensor
  types: {T: i32}
  pointwise: return self + 1
"""
CALL = """
import sys
sys.modules["opforge"] = None  # A generated package must not need it.
import tiny, torch
print(tiny.bump(torch.tensor([1], dtype=torch.int32, device="{}")).item())
"""


class Project:
    def __init__(self, folder):
        self.folder = write_project(folder / "a $project", OPS)
        self.env = {
            "OPFORGE_CACHE": private_cache(folder / "a cache"),
            "CUDA_HOME": str(folder / "none"),
        }
        assert main(["generate", str(self.folder)]) == 0

    def call(self, device="cpu", check=True, **env):
        path = [self.folder / "generated"]
        return run_python(
            CALL.format(device), path=path, env=self.env | env, check=check
        )


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    """A project whose first import was killed, and then two imports at once."""
    project = Project(tmp_path_factory.mktemp("building"))
    with subprocess.Popen(
        [sys.executable, "-c", "import tiny"],
        cwd=project.folder / "generated",
        env=os.environ | project.env,
        stderr=subprocess.PIPE,
        start_new_session=True,
        text=True,
    ) as first:
        assert any("compiled [1/" in line for line in first.stderr)
        os.killpg(first.pid, signal.SIGKILL)
    with ThreadPoolExecutor() as pool:
        return project, list(pool.map(lambda _: project.call(), range(2)))


@pytest.fixture
def built(interrupted):
    return interrupted[0]


def test_two_imports_after_a_killed_build_both_work_and_compile_once(interrupted):
    imports = interrupted[1]
    assert [done.stdout for done in imports] == ["2\n", "2\n"]
    assert sorted("tiny: compiling" in done.stderr for done in imports) == [False, True]


def test_a_built_package_needs_no_compiler(built):
    done = built.call(CXX="no-such-compiler")
    assert done.stdout == "2\n" and "compiling" not in done.stderr


def test_without_a_compiler_the_message_says_what_to_install(tmp_path):
    done = Project(tmp_path).call(CXX="no-such-compiler", check=False)
    assert "'no-such-compiler' was not found; install g++" in done.stderr


def test_an_edited_body_recompiles_only_its_kernel_whatever_the_files_time(built):
    try:
        write_project(built.folder, OPS.replace("+ 1", "+ 5"))
        main(["generate", str(built.folder)])
        os.utime(built.folder / "generated/tiny/csrc/cpu/bump.cpp", (0, 0))
        done = built.call()
    finally:
        write_project(built.folder, OPS)
        main(["generate", str(built.folder)])
        built.call()
    assert done.stdout == "6\n"
    assert [word for word in done.stderr.split() if word.endswith(".cpp")] == [
        "cpu/bump.cpp"
    ]


def test_the_baseline_instruction_set_is_built_when_torch_picks_it(built):
    assert built.call(ATEN_CPU_CAPABILITY="default").stdout == "2\n"
    assert "compiling" not in built.call().stderr


def test_a_binary_that_is_cut_short_is_mended_or_named(built):
    for binary in built.folder.parent.glob("a cache/*/*/libtiny*.so"):
        os.truncate(binary, binary.stat().st_size // 2)
    message = built.call(CXX="no-such-compiler", check=False).stderr.splitlines()[-1]
    assert "are damaged" in message and "Install tiny again" in message
    assert built.call().stdout == "2\n"


def test_the_nvcc_of_the_cuda_toolkit_wheels_builds_a_library_that_loads(built):
    try:
        wheel = metadata.distribution("nvidia-cuda-nvcc")
    except metadata.PackageNotFoundError:
        pytest.skip("the wheels of cuda-toolkit are not installed")
    [nvcc] = [file.locate() for file in wheel.files if file.name == "nvcc"]
    code = "import torch; torch.version.cuda = '13.0'" + CALL.format("cpu")
    code += "print(tiny._library._glue._name)"
    env = built.env | {"CUDA_HOME": str(nvcc.parents[1])}
    done = run_python(code, path=[built.folder / "generated"], env=env)
    result, glue = done.stdout.splitlines()
    binary = Path(glue).read_bytes()
    for stamp in built.folder.parent.glob("a cache/*/*/stamp.json"):
        stamp.unlink()  # The other tests want no CUDA kernels.
    assert result == "2" and b".nv_fatbin" in binary, done.stderr


def test_with_a_faulty_nvcc_the_cpu_works_and_a_cuda_call_says_why(built, cuda):
    env = {"CUDA_HOME": os.environ.get("CUDA_HOME", ""), "NVCC_CCBIN": "/no/such/g++"}
    assert built.call(**env).stdout == "2\n"
    message = built.call(cuda, check=False, **env).stderr
    for stamp in built.folder.parent.glob("a cache/*/*/stamp.json"):
        stamp.unlink()
    assert "without CUDA kernels, as nvcc" in message and "/no/such" in message


def test_without_nvcc_a_cuda_call_says_what_is_missing(built, cuda):
    assert "nvcc was not found" in built.call(cuda, check=False).stderr


def test_a_binary_for_another_gpu_names_both_architectures(built, cuda):
    major, minor = torch.cuda.get_device_capability()
    other = "9.0" if major == 8 else "8.0"
    env = {"CUDA_HOME": os.environ.get("CUDA_HOME", ""), "TORCH_CUDA_ARCH_LIST": other}
    expected = (
        f"this GPU is sm_{major}{minor}, but the library was built for sm_{other[0]}0"
    )
    assert expected in built.call(cuda, check=False, **env).stderr
