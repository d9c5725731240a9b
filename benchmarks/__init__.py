"""Times opforge_ops beside torch: `python -m benchmarks --help`."""

import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]

# Time this checkout's library, even where another copy is installed.
sys.path.insert(0, str(PROJECT / "generated"))
