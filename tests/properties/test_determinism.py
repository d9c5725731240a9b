"""What can vary is worked out from the plans, and follows calls."""

import pytest

from opforge import project
from opforge.emit import verdicts
from opforge.properties import determinism
from support.projects import write_project

SUM = """
  kernel: |
    x: T[E]
    index: i64[E]
    result: T[E] = 0
    for e in grid(E):
        {statement}
"""
ADDS = SUM.format(statement="result[index[e]] += x[e]")
KERNELS = {
    "quick": ("f32", True, ADDS),
    "steady": ("f32", False, ADDS),
    "counts": ("i32", True, ADDS),
    "peaks": (
        "f32",
        True,
        SUM.format(statement="result[index[e]] = max(result[index[e]], x[e])"),
    ),
    "picks": ("f32", True, SUM.format(statement="result[e] = x[index[e]]")),
    "picks_again": ("f32", False, SUM.format(statement="result[e] = x[index[e]]")),
}
COMPOSITES = {
    "outer": "inner(x, index) * 2",
    "inner": "through_helper(x, index)",
    "hidden": "quick(x, index)",
    "scans": "x.cumsum(0)",
    "selects": "x.index_select(0, index)",
    "multiplies": "x @ x",
    "both": "quick(x, index).cumsum(0)",
    "wraps": "picks(x, index)",
    "tangential": "x * 2",
}
DERIVATIVES = """
- {name: quick, x: "picks_again(grad, index)"}
- {name: steady, x: "picks(grad, index)"}
- {name: peaks, x: non_differentiable}
- {name: picks, x: "quick(grad, index)"}
- {name: picks_again, x: "grad * 2"}
- {name: hidden, x: grad}
- {name: tangential, x: "grad * 2", index: non_differentiable, result: x_t.cumsum(0)}
"""

FINE, ATOMICS = "reproducible", "varies with the atomics of quick"
SCAN, SELECT = "depends on torch.cumsum", "depends on torch.index_select"


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    signature = "(Tensor x, Tensor index) -> Tensor"
    text = "library: lib\nhelpers: |\n  def through_helper(x, index):\n"
    text += "      return quick(x, index)\nops:\n"
    for name, (dtype, is_atomic, body) in KERNELS.items():
        text += f"- func: {name}{signature}\n  types: {{T: {dtype}}}"
        text += "\n  accumulate: atomic" * is_atomic + body
    for name, value in COMPOSITES.items():
        text += f"- func: {name}{signature}\n  composite: return {value}\n"
    folder = write_project(tmp_path_factory.mktemp("lib"), text, DERIVATIVES)
    library, ops = project.check(folder)
    graph = determinism.CallGraph(determinism.calls(ops))
    return {name: verdicts.of(graph, ops) for name, ops in library.overloads.items()}


@pytest.mark.parametrize(
    ("name", "on_cuda"),
    [
        ("quick", [ATOMICS, FINE, FINE]),
        ("counts", [FINE, FINE, FINE]),
        ("peaks", [FINE, FINE, FINE]),
        ("picks", [FINE, ATOMICS, ATOMICS]),
        ("steady", [FINE, FINE, ATOMICS]),
        ("outer", [ATOMICS, FINE, FINE]),
        ("hidden", [ATOMICS, FINE, FINE]),
        ("wraps", [FINE, ATOMICS, ATOMICS]),
    ],
)
def test_atomics_mark_the_passes_that_run_them(found, name, on_cuda):
    assert list(found[name]["cuda"].values()) == on_cuda
    assert set(found[name]["cpu"].values()) == {FINE}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("scans", [SCAN] * 3),
        ("selects", [FINE, SELECT, SELECT]),
        ("multiplies", ["depends on torch.matmul"] * 3),
        ("tangential", [FINE, FINE, SCAN]),
    ],
)
def test_a_torch_function_is_named(found, name, expected):
    passes = dict(zip(["forward", "backward", "higher"], expected, strict=True))
    assert found[name] == {"cpu": passes, "cuda": passes}


def test_the_paragraph_says_where_and_why(found):
    assert verdicts.paragraph(found["quick"]) == (
        f"Determinism: The forward on CUDA {ATOMICS}. The rest is reproducible."
    )
    assert found["both"]["cuda"]["forward"] == f"{ATOMICS}, and {SCAN}"
    assert "reproducible" not in verdicts.paragraph(found["both"])
