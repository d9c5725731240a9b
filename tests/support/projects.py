"""Writes, generates, builds and runs the projects that tests use."""

import fcntl
import importlib
import os
import re
import shutil
import subprocess
import sys
import textwrap
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
from opforge.templates.runtime import store

from opforge import compiling, project
from opforge.cache import Cache
from support import builtin_cases, float_kernels, tensor_cases

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
# Kept between runs, so that only what has changed is compiled again.
BUILT = ROOT / "tests" / ".built"


def write_project(folder, ops, derivatives=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ops.yaml").write_text(textwrap.dedent(ops).lstrip("\n"))
    if derivatives is not None:
        text = textwrap.dedent(derivatives).lstrip("\n")
        (folder / "derivatives.yaml").write_text(text)
    return folder


def copy_project(name, folder):
    """Writes a fixture or an example, with the computed files that it may include."""
    example = ROOT / "examples" / name  # An absolute path stays as it is.
    sources = (
        example.glob("*.yaml") if example.exists() else (FIXTURES / name).iterdir()
    )
    for source in sources:
        (folder / source.name).write_bytes(source.read_bytes())
    if (example / "library").is_dir():
        shutil.copytree(example / "library", folder / "library", dirs_exist_ok=True)
    (folder / "builtins.yaml").write_text(builtin_cases.helpers_yaml())
    (folder / "tensor_cases.yaml").write_text(tensor_cases.ops_yaml())
    (folder / "float_kernels.yaml").write_text(float_kernels.ops_yaml())


def ops_of(fixture):
    """By name, each op of a fixture as an ops.yaml of its own."""
    text = (FIXTURES / fixture / "ops.yaml").read_text()
    header, *ops = re.split(r"(?m)^(?=- func)", text)
    return {re.match(r"- func: (\w+)", op)[1]: header + op for op in ops}


def without_repeats(real_ops):
    """Leaves out variants that no test calls, which take most of the time to compile.

    Their code is another variant's, for f16, another width or a weight's other dtype.
    """
    for many, few in [
        ("T: floats", "T: [bf16, f32, f64]"),
        ("[T, f32]}\n  static: {K: [2, 3", "[T]}\n  static: {K: [3"),
        ("C: [T, f32]", "C: [T]"),
        ("R: [T, f32]", "R: [T]"),
    ]:
        assert many in real_ops
        real_ops = real_ops.replace(many, few)
    return real_ops


def first_order(ops):
    """Leaves out higher derivatives, which take most of the time to generate."""
    return ops.replace("\nops:", "\ngrad_order: 1\nops:")


def generate_library(name, suffix=""):
    """Generates a fixture or an example, and returns the package's folder.

    With a suffix to the library's name, it can be loaded beside the plain one.
    """
    folder = BUILT / (Path(name).name + suffix)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        copy_project(name, folder)
        ops = folder / "ops.yaml"
        ops.write_text(re.sub(r"(?m)^library: \w+", rf"\g<0>{suffix}", ops.read_text()))
        if name == "real_ops" and not os.environ.get("OPFORGE_TEST_KERNELS"):
            ops.write_text(without_repeats(ops.read_text()))
        if Path(name).name == "workloads":
            ops.write_text(first_order(ops.read_text()))
        package, changes = project.generate(folder, Cache())
        changes.apply()
    return package


@cache
def load_library(name):
    package = generate_library(name)
    with compiling.compiler() as compile_package:
        compile_package(package)
    sys.path.insert(0, str(package.parent))
    return importlib.import_module(package.name)


@cache
def load_on_demand(name, suffix=""):
    """For a large project, of which the tests call few kernels."""
    package = generate_library(name, suffix)
    sys.path.insert(0, str(package.parent))
    with mock.patch.dict(os.environ, OPFORGE_ON_DEMAND="1"):
        return importlib.import_module(package.name)


def load_large(name):
    """On demand, unless there is a GPU: nvcc is too slow for one kernel at a time."""
    return load_library(name) if torch.cuda.is_available() else load_on_demand(name)


def private_cache(folder):
    """A value for OPFORGE_CACHE that has no library, but does have the runtime."""
    objects = store.root() / "objects"
    objects.mkdir(parents=True, exist_ok=True)
    folder.mkdir()
    (folder / "objects").symlink_to(objects)
    return str(folder)


def run_python(code, *, path=(), env=None, check=True, **options):
    """Runs code in a new interpreter, with folders added to its path."""
    folders = [*map(str, path), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(folders), **(env or {})},
        capture_output=True,
        text=True,
        **options,
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def assert_identical(actual, expected):
    """The same values, NaNs and signs of zero."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    if actual.is_floating_point():
        numbers = ~expected.isnan()
        assert torch.equal(actual.signbit()[numbers], expected.signbit()[numbers])


# Keeps such tests in one worker, so that two of them never share the GPU's memory.
huge = pytest.mark.xdist_group("huge")


def needs_free_memory(gibibytes):
    """Skips the test unless the GPU has that much to spare."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes << 30:
        pytest.skip(f"this needs {gibibytes} GiB of free GPU memory")
