"""What is said of a kernel's rows follows from its plans."""

import pytest

from opforge import project
from opforge.emit import reference, verdicts
from opforge.explain.report import explain
from opforge.properties.determinism import CallGraph, calls
from support.projects import write_project

OPS = """
library: lib
ops:
- func: peaks(Tensor x, Tensor gain) -> Tensor
  types: {T: f32}
  grad_order: 1
  kernel: |
    x: T[*B, N]
    gain: T[N]
    result: T[*B, N]
    for b in grid(B):
        peak = max(x[b, n] for n in range(N))
        for n in grid(N):
            result[b, n] = x[b, n] / peak * gain[n]
- func: sums(Tensor x) -> Tensor
  types: {T: f32}
  kernel: |
    x: T[A, N, Z]
    result: T[A, Z]
    for a, z in grid(A, Z):
        result[a, z] = sum(x[a, n, z] for n in range(N))
- func: mean(Tensor x) -> Tensor
  types: {T: f32}
  grad_order: 0
  kernel: |
    x: T[B]
    result: T[()]
    result[()] = sum(x[b] for b in range(B)) / B
- func: pooled(Tensor x, Tensor index, int K) -> Tensor
  types: {T: f32}
  grad_order: 0
  kernel: |
    x: T[B, N]
    index: i64[B, N]
    result: T[B, K] = 0
    for b, n in grid(B, N):
        result[b, index[b, n]] += x[b, n]
- func: noisy(Tensor x) -> Tensor
  types: {T: f32}
  grad_order: 0
  kernel: |
    x: T[B]
    result: T[B]
    for b in grid(B):
        result[b] = x[b] + rand()
- func: outer(Tensor x, Tensor gain) -> Tensor
  composite: return peaks(x, gain).sum(0)
"""
NONE = verdicts.NO_SIZE


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    folder, derivatives = (
        tmp_path_factory.mktemp("rows"),
        """
    - {name: sums, x: "grad[:, None].expand_as(x).clone()"}
    """,
    )
    library, ops = project.check(write_project(folder, OPS, derivatives))
    return library, ops, CallGraph(calls(ops))


@pytest.mark.parametrize(
    ("name", "which", "on_cpu", "on_cuda"),
    [
        ("peaks", "forward", "along B", "along B"),
        ("peaks", "backward", "along B", "along B"),
        ("sums", "forward", "along A", "along A"),
        ("sums", "backward", NONE, NONE),
        ("mean", "forward", NONE, NONE),
        ("pooled", "forward", "along B", NONE),
        ("noisy", "forward", NONE, NONE),
    ],
)
def test_the_verdict(checked, name, which, on_cpu, on_cuda):
    library, _, graph = checked
    found = verdicts.invariance(graph, *library.overloads[name])
    assert (found["cpu"][which], found["cuda"][which]) == (on_cpu, on_cuda)


def test_a_docstring_promises_only_what_holds(checked):
    def said(name):
        library, _, graph = checked
        return " ".join(reference.description(library.overloads[name], graph).split())

    assert "invariant along B on the CPU and CUDA, forward and back" in said("peaks")
    assert "along B on the CPU, " in said("pooled")
    assert "along A on the CPU and CUDA, in the forward." in said("sums")
    assert "invariant" not in said("mean")


def test_explain_follows_a_composite_to_its_kernels(checked):
    text = explain(*checked[:2], "outer").split("Batch invariance\n")[1]
    assert "  peaks on cuda: along B\n" in text and "torch.sum" in text.split("\n\n")[0]
