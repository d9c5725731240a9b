"""What `opforge explain` says of vmap."""

import pytest

from opforge import project
from opforge.explain.report import explain
from support.projects import FIXTURES


@pytest.fixture(scope="module")
def checked():
    return project.check(FIXTURES / "batches")


@pytest.mark.parametrize(
    ("op", "endings"),
    [
        ("norm", ["adds an axis to each launch"]),
        ("bump", ["adds an axis to each launch"]),
        ("counts", ["once for each member, as a size depends on data"]),
        ("rows", ["adds an axis to each launch", "as a gradient may be sparse"]),
    ],
)
def test_explain_says_how_an_op_is_batched(checked, op, endings):
    section = explain(*checked, op).partition("\nUnder vmap\n")[2].partition("\n\n")[0]
    for line, ending in zip(section.splitlines(), endings, strict=True):
        assert line.endswith(ending)
