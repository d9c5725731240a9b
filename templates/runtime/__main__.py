"""`python -m _runtime [--every-capability]` compiles the package, and prints where.

It runs with the package's own folder on the path, since importing the package would
load its ops.
"""

import os
import sys

from . import loader, toolchain

if __name__ == "__main__":
    every = toolchain.CAPABILITIES if "--every-capability" in sys.argv else None
    try:
        print(loader.build(every).name, flush=True)
    except (toolchain.BuildError, OSError) as error:
        sys.exit(str(error))
    os._exit(0)  # Unloading torch takes half a second.
