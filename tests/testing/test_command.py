"""`opforge test`, from the command line to its exit status."""

import re
import subprocess
import sys

import pytest

from opforge.testing import command
from support.projects import BUILT, ROOT

pytestmark = pytest.mark.compiled

# The tests of the public ops that call these compare them with torch.
WITHOUT_FLOAT64 = {
    "_bag_members",
    "_int_key",
    "_median_position",
    "_ordinal",
    "_resize_bytes",
    "_split_labels",
}


def opforge_test(folder, words):
    given = [sys.executable, "-m", "opforge", "test", "-k", words]
    return subprocess.run(given, cwd=folder, capture_output=True, text=True)


def test_a_wrong_formula_exits_1_and_names_the_op_and_the_argument(samples):
    done = opforge_test(BUILT / "samples", "(twice or gated) and not opcheck")
    assert done.returncode == 1 and "Traceback" not in done.stdout + done.stderr
    assert re.search(
        r"derivatives.yaml:\d+:11: error: the tangent of 'twice' for 'self' is wrong\n"
        r"  result: 3 \* self_t",
        done.stdout,
    )
    assert "FAILED twice: forward_mode\n1 op passed" in done.stdout


def test_an_op_with_no_input_is_reported_and_not_passed(samples, tmp_path, capfd):
    (tmp_path / "generated").symlink_to(BUILT / "samples" / "generated")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")
    (tmp_path / "ops.yaml").write_text(
        "library: samples\nops:\n- func: square(Tensor self) -> Tensor\n"
        "  types: {T: i32}\n  pointwise: |\n"
        '    check(self * self == -1, "imaginary")\n    return self\n'
    )
    assert command.run(tmp_path, "") == 1
    printed = capfd.readouterr().out
    assert "NOT TESTED square: values" in printed and "0 ops passed" in printed
    assert "ops.yaml:3:9: error: no valid input" in printed and "imaginary" in printed


def test_every_op_of_the_library_passes(capfd):
    """At two dtypes, to save time. `opforge test` at the root takes them all."""
    import opforge_ops  # noqa: F401

    words = "(float64 and not int32 or bincount-int64) and not opcheck"
    assert command.run(ROOT, words) == 0, capfd.readouterr().out
    declared = "".join(path.read_text() for path in ROOT.glob("library/*.yaml"))
    names = re.findall(r"(?m)^[- ] func: (\w+)", declared)
    count = sum(name not in WITHOUT_FLOAT64 for name in names)
    assert f"\n{count} ops passed" in capfd.readouterr().out
