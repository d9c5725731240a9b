"""Times generating, building and importing a temporary copy of the library."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import PROJECT

# A change to one body's arithmetic: digamma's, in a helper that polygamma inlines too.
EDIT = "fma(0.25, q, p)", "(0.25 * q + p)"
TIMED_IMPORT = """
import time, torch
start = time.perf_counter()
import opforge_ops
print(time.perf_counter() - start)
"""


@dataclass(frozen=True)
class Step:
    name: str
    seconds: float
    limit: float


def python(*arguments: str, folder: Path) -> str:
    # A compiler cache would make the cold build warm.
    environment = os.environ | {"CCACHE_DISABLE": "1"}
    command = [sys.executable, *arguments]
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, check=False
    )
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{(done.stdout + done.stderr).decode()}")
    return done.stdout.decode()


def time_opforge(command: str, project: Path) -> float:
    start = time.perf_counter()
    python("-m", "opforge", command, str(project), folder=Path.cwd())
    return time.perf_counter() - start


def steps() -> Iterator[Step]:
    source = (PROJECT / "ops.yaml").read_text()
    if EDIT[0] not in source:
        sys.exit(f"ops.yaml no longer holds '{EDIT[0]}': update EDIT in {__file__}")
    with tempfile.TemporaryDirectory() as name:
        project = Path(name)
        for path in PROJECT.glob("*.yaml"):
            shutil.copy(path, project)
        yield Step("generate", time_opforge("generate", project), 3)
        yield Step("cold build", time_opforge("build", project), 180)
        (project / "ops.yaml").write_text(source.replace(*EDIT))
        yield Step("rebuild after editing a body", time_opforge("build", project), 10)
        folder = project / "generated"
        imports = [float(python("-c", TIMED_IMPORT, folder=folder)) for _ in range(5)]
        yield Step("import, after torch", statistics.median(imports), 0.2)
