"""The README's example works as it is written."""

import re

import pytest

from opforge.cli import main
from support.projects import ROOT, run_python, write_project


@pytest.mark.compiled
def test_the_ten_line_op_builds_and_runs(tmp_path):
    readme = (ROOT / "README.md").read_text()
    ops, derivatives, *_ = re.findall(r"```yaml\n(.*?)```", readme, re.S)
    [program] = re.findall(r"```python\n(.*?)```", readme, re.S)
    assert main(["build", str(write_project(tmp_path, ops, derivatives))]) == 0
    done = run_python(program, path=[tmp_path / "generated"], check=False)
    assert done.returncode == 0 and "compiling" not in done.stderr, done.stderr
