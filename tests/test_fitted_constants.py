"""Fitted constants come from the scripts in tools/."""

import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("script", "holder", "name"),
    [
        ("fit_gamma.py", "library/gamma.yaml", "DIGAMMA_P_F32"),
        ("fit_erf.py", "templates/runtime/cpu/elementary.h", "kErfFar"),
    ],
)
def test_the_source_holds_what_its_script_prints(script, holder, name):
    command = [sys.executable, PROJECT / "tools" / script]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert name in printed
    assert "".join(printed.split()) in "".join((PROJECT / holder).read_text().split())
