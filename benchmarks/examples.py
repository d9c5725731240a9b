"""Loads the projects of examples/."""

import importlib
import sys
from functools import cache
from types import ModuleType

from benchmarks import PROJECT
from opforge import project


@cache
def example(name: str) -> ModuleType:
    """Only a row that runs pays for the build."""
    package, changes = project.generate(PROJECT / "examples" / name)
    changes.apply()
    sys.path.insert(0, str(package.parent))
    return importlib.import_module(package.name)
