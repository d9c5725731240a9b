"""The benchmarks' rows agree with torch, and saved runs are drawn. Nothing is timed."""

from xml.etree import ElementTree

import pytest

from benchmarks import chart, figures
from benchmarks.measure import compare


@pytest.mark.compiled
def test_the_small_rows_of_the_sweep_agree_with_torch():
    from benchmarks import sweep

    marks = "n=1 ", "1001", "1 element", "(1, 1", "17, 17"
    small = [row for row in sweep.rows("cpu") if any(m in row.name for m in marks)]
    assert small
    for row in small:
        inputs = row.inputs()
        compare(row.ours(*inputs), row.theirs(*inputs))


def test_a_saved_run_is_drawn_with_the_rows_that_have_targets(tmp_path):
    run = [
        figures.Figure("a, b", "aimed", 0.001, 0, "compile", 1.25, 0.9),
        figures.Figure("a, b", "aimless", 0.002, 64, "eager", 3.0, None),
    ]
    figures.save(run, tmp_path / "run.csv")
    assert figures.load(tmp_path / "run.csv") == run
    chart.draw([run], tmp_path / "chart.svg")
    words = set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert "aimed (torch.compile)" in words
    assert "aimless" not in words
