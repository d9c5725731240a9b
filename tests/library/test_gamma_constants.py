"""The fitted constants in ops.yaml come from the script that is kept beside them."""

import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).parents[2]


def test_ops_yaml_holds_what_the_fitting_script_prints():
    command = [sys.executable, PROJECT / "tools" / "fit_gamma.py"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "DIGAMMA_P_F32" in printed
    assert printed in (PROJECT / "ops.yaml").read_text()
