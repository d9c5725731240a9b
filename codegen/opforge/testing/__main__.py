"""Runs pytest on a built project. Neither the project's settings nor plugins apply."""

import gc
import os
import sys
from pathlib import Path

import pytest

from opforge.testing.plugin import Summary


def main(folder: Path, progress: Path, options: list[str]) -> int:
    gc.set_threshold(100_000)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for variable in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(variable, None)
    os.chdir(folder)
    fixed = [
        *("ops.yaml", "-c", os.devnull, "--rootdir=.", "--noconftest"),
        *("-p", "no:cacheprovider", "-p", "no:python", "-q", "--tb=no", "-rN"),
        "--disable-warnings",
        *("-W", "ignore", "-W", "always::opforge.testing.outcomes.Gap"),
    ]
    summary = Summary(progress)
    status = pytest.main([*fixed, *options], plugins=[summary])
    return int(status != pytest.ExitCode.OK or not summary.passed)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
