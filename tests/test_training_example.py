"""Plain torch models train to the same weights twice under `override()`."""

import subprocess
import sys

import pytest
import torch

import opforge_ops  # noqa: F401  (built once, ahead of the example)
from support.projects import ROOT


@pytest.mark.compiled
def test_two_runs_give_the_same_bits_and_torchs_loss():
    options = [] if torch.cuda.is_available() else ["--device=cpu", "--small"]
    command = [sys.executable, ROOT / "examples/training/train.py", *options]
    table = subprocess.check_output(command, text=True).splitlines()[2:]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table]
    assert len(rows) == 15
    for torchs, ours in zip(rows[0::3], rows[2::3], strict=True):
        assert ours[1:3] == ["opforge_ops.override()", "the same bits"]
        assert float(ours[3]) == pytest.approx(float(torchs[3]), rel=0.02)
