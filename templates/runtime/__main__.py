"""`python -m _runtime [--wheel]` compiles the package, and prints where.

It runs with the package's own folder on the path, since importing the package would
load its ops.
"""

import os
import sys
from pathlib import Path

from . import finder, toolchain
from .package import Package

if __name__ == "__main__":
    package, is_wheel = (
        Package(Path(__file__).resolve().parents[1]),
        "--wheel" in sys.argv,
    )
    capabilities = [*toolchain.CAPABILITIES] if is_wheel else [toolchain.capability()]
    try:
        print(finder.build(package, capabilities, is_wheel).folder.name, flush=True)
    except (toolchain.BuildError, OSError) as error:
        sys.exit(str(error))
    os._exit(0)  # Unloading torch takes half a second.
