"""The simulator shows the faults that other tests rely on it to find."""

import subprocess
from pathlib import Path

from opforge.templates.runtime import toolchain

from support.projects import ROOT
from support.simulator import FLAGS, TOOLKIT


def test_a_missing_or_divergent_barrier_shows(tmp_path):
    program = tmp_path / "cases"
    sources = Path(__file__).with_name("simulator_cases.cpp"), TOOLKIT / "threads.cpp"
    compiler = [*toolchain.compiler(), *FLAGS, f"-I{ROOT / 'templates'}"]
    subprocess.run([*compiler, *sources, "-o", program], check=True)

    def output(case):
        return subprocess.check_output([program, case], text=True)

    expected = [str(number) for number in reversed(range(64))]
    assert output("sound").split() == expected
    assert output("racy").split() != expected
    assert "only some of a block's threads" in output("divergent")
