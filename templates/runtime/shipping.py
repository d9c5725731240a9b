"""What a setup.py needs to package this library. It runs without torch or opforge.

A build that can import torch (`pip wheel --no-build-isolation .`) puts binaries for
every instruction set into the wheel. An isolated one ships sources, which are compiled
as they are needed.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from setuptools import Distribution
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

_PACKAGE = Path(__file__).resolve().parent.parent
_HAS_TORCH = importlib.util.find_spec("torch") is not None


class _BuildWithBinaries(build_py):
    def run(self) -> None:
        target = Path(self.build_lib, _PACKAGE.name)
        # What an earlier build has left there may no longer be generated.
        shutil.rmtree(target, ignore_errors=True)
        super().run()
        if _HAS_TORCH and not self.editable_mode:
            command = [sys.executable, "-m", "_runtime", "--wheel"]
            tag = subprocess.check_output(command, cwd=_PACKAGE, text=True).strip()
            built = Path("_build", tag)
            leftovers = shutil.ignore_patterns("work", "lock")
            shutil.copytree(_PACKAGE / built, target / built, ignore=leftovers)


class _Wheel(bdist_wheel):
    has_binaries = False

    def run(self) -> None:
        """An editable install does not come here, and takes any torch."""
        self.has_binaries = _HAS_TORCH
        super().run()

    def write_wheelfile(self, wheelfile_base: str, *rest: Any, **options: Any) -> None:
        """Adds that the binaries require the very torch that they were built for."""
        super().write_wheelfile(wheelfile_base, *rest, **options)
        if self.has_binaries:
            metadata = Path(wheelfile_base, "METADATA")
            headers, _, description = metadata.read_text("utf-8").partition("\n\n")
            pin = f"Requires-Dist: torch=={importlib.metadata.version('torch')}"
            metadata.write_text(f"{headers.rstrip()}\n{pin}\n\n{description}", "utf-8")

    def get_tag(self) -> tuple[str, str, str]:
        """The binaries are loaded with ctypes, so they suit any version of Python."""
        return "py3", "none", super().get_tag()[2]


class _Distribution(Distribution):
    def has_ext_modules(self) -> bool:
        return _HAS_TORCH


def arguments() -> dict[str, Any]:
    """The keywords for `setuptools.setup`. Projects call this, so it must stay."""
    name = _PACKAGE.name
    return {
        "packages": [name, f"{name}._runtime"],
        "package_dir": {name: os.path.relpath(_PACKAGE)},
        "package_data": {
            name: ["py.typed", "REFERENCE.md", "csrc/**/*"],
            f"{name}._runtime": ["**/*"],
        },
        "exclude_package_data": {"": ["*.pyc"]},
        "include_package_data": False,
        "cmdclass": {"build_py": _BuildWithBinaries, "bdist_wheel": _Wheel},
        "distclass": _Distribution,
    }
