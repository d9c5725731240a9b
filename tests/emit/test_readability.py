"""Generated kernels say what they run, and keep the author's names."""

import re

import pytest

from opforge import project
from support.projects import write_project

OPS = """
library: lib
ops:
- func: f(Tensor x) -> Tensor
  types: {T: f32}
  kernel: |
    x: T[M, N]
    result: T[M, N]
    for m in grid(M):
        peak = max(x[m, n] for n in range(N))
        for n in grid(N):
            result[m, n] = x[m, n] - peak
- func: g(Tensor x) -> Tensor
  types: {T: f32}
  pointwise: |
    total = x * x
    first = total + 1
    total = total * first
    total = total * x
    kept = total
    total = total + 2
    return total * kept
- func: h(Tensor x, int n) -> Tensor
  types: {T: f32}
  pointwise: |
    a, b = x * x, x + 1
    for _ in range(n):
        kept = a
        a = a + b
        b = kept
    return a * b
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    derivatives = "\n".join(f"- {{name: {n}, x: non_differentiable}}" for n in "fgh")
    folder = write_project(tmp_path_factory.mktemp("readable"), OPS, derivatives)
    return project.render(folder)[1]


@pytest.mark.parametrize("path", ["csrc/cpu/f.cpp", "csrc/cuda/f.cu"])
def test_each_stage_and_version_has_a_comment(files, path):
    text = files[path]
    assert re.search(r"// For each .*m < M.*: loops over .*n; writes .*result", text)
    stages = re.findall(r"// (?:For each|Once)", text)
    versions = re.findall(r"// (?:Vectorized along \w|One point at a time)", text)
    assert len(stages) == text.count("of::Stage<")
    assert len(versions) == text.count("stage.template run<") > len(stages)


def test_sibling_loops_and_versions_reuse_names(files):
    assert not re.findall(r"\b(?:[mnMN]|peak|x_value)_\d\b", files["csrc/cpu/f.cpp"])


def test_a_variable_is_assigned_again_only_once_its_value_is_dead(files):
    lines = re.findall(r"^ +(.*total.*);", files["csrc/cuda/g.cu"], re.M)
    assert lines == [
        "T total = x * x",
        "const T first = total + 1.0f",
        "total = total * first",
        "total = total * x",
        "const T total_2 = total + 2.0f",
        "result = total_2 * total",
    ]


def test_a_loop_updates_its_variables_without_losing_one(files):
    text = files["csrc/cuda/h.cu"]
    step = re.search(r"(?s)while \(.*?\{(.*?)\}\n", text)[1]
    values = {"a": 2, "b": 3}
    for name, value in re.findall(r"(\w+) = ([\w +]+);", step):
        values[name] = sum(values[term] for term in value.split(" + "))
    assert (values["a"], values["b"]) == (5, 2)
