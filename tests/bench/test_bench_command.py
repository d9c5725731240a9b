"""`opforge bench`. The clock is replaced, so nothing here depends on a time."""

import re

import pytest
import torch

from opforge import project
from opforge.bench import calls, contest
from opforge.cli import main
from opforge.frontend import inputs
from opforge.spec.diagnostics import UserError
from opforge.spec.text import Text
from opforge.testing.op_under_test import ops_under_test
from support.examples import marks
from support.projects import BUILT, FIXTURES, load_library, write_project

pytestmark = marks("timed")

SECONDS = {"ours": 1e-3, "eager": 3e-3, "compiled": 2e-3, "copy": 5e-4}


@pytest.fixture
def bench(monkeypatch, capsys):
    def times(meter, sides, effort):
        for call in sides.values():
            call()
        return {name: SECONDS[name] for name in sides}

    def run(*words):
        status = main(["bench", "--device", "cpu", *map(str, words)])
        return status, *capsys.readouterr()

    load_library("timed")
    monkeypatch.setattr(contest, "median_times", times)
    monkeypatch.chdir(BUILT / "timed")
    return run


def test_each_stated_call_is_timed_forward_and_backward(bench):
    status, out, _ = bench("--no-compile")
    assert status == 0
    assert re.findall(r"^\w+\(.*", out, re.M) == [
        "cube(self=float32[64, 33], factor=2.0)",
        "cube(self=float64[100], factor=3)",
    ]
    rows = [line.split("  ")[1] for line in out.splitlines() if "3.00x" in line]
    assert rows == ["forward", "with backward"] * 2
    # The result is all that the forward allocates, and torch makes two such tensors.
    assert re.search(
        r"forward +1.000 ms +3.000 ms +- +3.00x +- +50% +8448 B +16\d+ B", out
    )


def test_the_best_peer_decides_whether_a_ratio_is_met(bench, monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **k: compile_(f, backend="eager", **k)
    )
    status, out, _ = bench("cube", "shape=5", "--at-least", 2)
    assert status == 0 and "float32[5]" in out and "2.00x" in out
    status, _, error = bench("cube", "--at-least", 2.5, ".", "shape=5")
    assert status == 1 and "cube: 'forward' is at 2.00x, under 2.5x" in error


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("miscubed shape=50 in_value=True", "result 0 differs .* in 50 of 50 elements"),
        ("miscubed shape=50 in_value=False", "the gradient of self differs"),
        ("tally", "needs a value for (N, bins|bins, N); give the op a key 'bench'"),
        ("tally M=5", "the command line:1:1: error: 'tally' has no argument or size"),
        ("cube T=f16", "'T' is one of f32, f64"),
        ("cube shape=1.5", "error: 1.5 is no shape"),
        ("tally N=5 bins=3 index=between(7,9)", "out of range"),
        ("tally N=5 bins=3 --at-least 1", "needs a key 'reference'"),
        ("cube shape=2**58", "does not fit in memory"),
        ("cub", "did you mean 'cube'"),
    ],
)
def test_a_call_that_cannot_be_timed_is_an_error(bench, words, message):
    status, _, error = bench("--no-compile", *words.split())
    assert status == 1 and re.search(message, error)


def test_an_op_with_no_reference_is_timed_alone(bench, monkeypatch):
    monkeypatch.chdir(BUILT)
    status, out, _ = bench("tally", "timed", "N=9", "bins=3")
    assert status == 0 and re.search(r"forward +1.000 ms( +-){4} +50%", out)


def test_the_arguments_are_as_they_were_stated():
    library, ops = project.check(FIXTURES / "timed")
    subjects = {each.op.name: each for each in ops_under_test(library, ops)}

    def drawn(name, text):
        rules = inputs.read_sizes(subjects[name].op, Text.standalone("sizes", text))
        return calls.draw(subjects[name], rules)[1]

    given = drawn("tally", "N = 1000; bins = 7")
    assert given["start"] is None and set(given["index"].tolist()) == set(range(7))
    assert drawn("tally", "N = 4; bins = 7; start = between(0, 1)")["start"].shape == (
        7,
    )
    assert drawn("cube", "self = torch.ones(3, 5).t()")["self"].stride() == (1, 5)


def test_a_mistake_in_the_key_is_found_while_generating(tmp_path):
    ops = """
    library: lib
    ops:
    - func: twice(Tensor self) -> Tensor
      bench: shap = 4096
      pointwise: return 2 * self
    """
    with pytest.raises(UserError, match=r"ops.yaml:4:10: .* did you mean 'shape'"):
        project.check(write_project(tmp_path, ops))
