"""Loads the projects whose ops are timed."""

import importlib
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

from opforge import project


@cache
def library(folder: Path) -> ModuleType:
    """Only a row that runs pays for the build."""
    package, changes = project.generate(folder)
    changes.apply()
    sys.path.insert(0, str(package.parent))
    return importlib.import_module(package.name)
