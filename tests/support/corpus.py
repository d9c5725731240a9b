"""Writes every project that the tests know into a folder, for `make compare`."""

import shutil
import sys
from pathlib import Path

from support import float_kernels, kernels, scatter_kernels, tap_kernels
from support.projects import FIXTURES, ROOT, copy_project, write_project

RANDOM = {
    "kernel": (kernels.random_kernel, 70),
    "scatter": (scatter_kernels.random_scatter, 40),
    "taps": (tap_kernels.random_taps, 30),
    "gradient": (float_kernels.random_kernel, 60),
}
# Longer random kernels take minutes to plan.
MAX_LENGTH = 900


def write_corpus(folder):
    (folder / "library").mkdir(parents=True)
    for source in ROOT.glob("*.yaml"):
        shutil.copy(source, folder / "library")
    shutil.copytree(ROOT / "library", folder / "library/library")
    for ops in [*FIXTURES.glob("*/ops.yaml"), *ROOT.glob("examples/*/ops.yaml")]:
        (folder / ops.parent.name).mkdir()
        copy_project(ops.parent.name, folder / ops.parent.name)
    for kind, (random_project, count) in RANDOM.items():
        for seed in range(count):
            if len(ops := random_project(seed)) <= MAX_LENGTH:
                write_project(folder / f"random_{kind}_{seed}", ops)


if __name__ == "__main__":
    write_corpus(Path(sys.argv[1]))
