"""Packages the generator and its library, opforge_ops.

A build that can import torch (`pip install --no-build-isolation .`) puts binaries for
every instruction set into the wheel. An isolated one ships sources, which the first
import compiles.
"""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py

LIBRARY = "opforge_ops"
HAS_TORCH = importlib.util.find_spec("torch") is not None

# Importing the package itself would load its ops, so only its builder is imported.
COMPILE = """
from _runtime import loader, toolchain
print(loader.build(toolchain.CAPABILITIES))
"""


class BuildWithBinaries(build_py):
    def run(self) -> None:
        super().run()
        if HAS_TORCH and not self.editable_mode:
            source = Path("generated", LIBRARY)
            command = [sys.executable, "-c", COMPILE]
            built = Path(
                subprocess.check_output(command, cwd=source, text=True).strip()
            )
            target = Path(self.build_lib, LIBRARY, "_build")
            shutil.rmtree(target, ignore_errors=True)
            leftovers = shutil.ignore_patterns("work", "lock")
            shutil.copytree(built, target / built.name, ignore=leftovers)


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return HAS_TORCH


setup(
    package_dir={
        "opforge": "codegen/opforge",
        "opforge.templates": "templates",
        LIBRARY: f"generated/{LIBRARY}",
    },
    packages=[
        *find_packages("codegen"),
        "opforge.templates",
        LIBRARY,
        f"{LIBRARY}._runtime",
    ],
    package_data={
        "opforge": ["py.typed"],
        "opforge.lang": ["*.txt"],
        "opforge.templates": ["*/*.jinja", "runtime/*.py", "runtime/**/*"],
        LIBRARY: ["py.typed", "REFERENCE.md", "csrc/*/*"],
        f"{LIBRARY}._runtime": ["**/*"],
    },
    exclude_package_data={"": ["*.pyc"]},
    include_package_data=False,
    cmdclass={"build_py": BuildWithBinaries},
    distclass=PlatformDistribution,
)
