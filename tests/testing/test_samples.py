"""The inputs for an op that states none, and what is expected of them."""

import math

import pytest
import torch

from opforge.testing.generate import samples, search
from opforge.testing.generate.arguments import Profile, Recipe
from opforge.testing.op_under_test import OpUnderTest
from opforge.testing.oracle import composites
from opforge.testing.outcomes import Untested
from support.described import calls, subject

GATHER = """
- func: f(Tensor x, int dim, Tensor index) -> Tensor
  types: {T: i32}
  kernel: |
    x: T[*SA, N @ dim, *SZ]
    index: i64[*A, E @ dim, *Z]
    check(A <= SA and Z <= SZ, "the index is too large")
    result: T[*A, E, *Z]
    for a, e, z in grid(A, E, Z):
        result[a, e, z] = x[a, index[a, e, z], z]
"""


def kernel(folder, func, body, types="i32"):
    lines = "".join(f"    {line.strip()}\n" for line in body.split(";"))
    ops = f"- func: f{func} -> Tensor\n  types: {{T: {types}}}\n  kernel: |\n{lines}"
    return subject(folder, ops, None if types == "i32" else CONSTANT)


CONSTANT = "- {name: f, x: non_differentiable}"


def test_groups_places_and_indices_give_valid_calls_and_torchs_results(tmp_path):
    described = subject(tmp_path, GATHER)
    found = samples.of(described.typings[0]).found
    for sample in found:
        gathered = torch.gather(*sample.arguments.values())
        assert torch.equal(sample.expected.values[0], gathered)
    tensors = [(sample.arguments["x"], sample.arguments["index"]) for sample in found]
    assert any(x.dim() == 0 for x, _ in tensors)
    assert any(index.numel() == 0 for _, index in tensors)
    assert any(max(index.shape, default=0) > 16 for _, index in tensors)
    assert any(x.dim() > 2 and x.shape[0] > index.shape[0] > 0 for x, index in tensors)
    assert {sample.arguments["dim"] < 0 for sample in found} == {True, False}


def test_samples_are_the_same_every_time(tmp_path):
    first, second = (calls(subject(tmp_path, GATHER)) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_tensor_that_bounds_a_loop_gets_offsets(tmp_path):
    ops = """
    - func: f(Tensor x, Tensor ends) -> Tensor
      types: {T: i32}
      kernel: |
        x: T[N]
        ends: i64[S + 1]
        result: T[S]
        for s in grid(S):
            check(ends[s] <= ends[s + 1], "the ends must not fall")
            result[s] = sum(x[n] for n in range(ends[s], ends[s + 1]))
    """
    found = calls(subject(tmp_path, ops), Profile.ORDINARY)
    assert len(found) == 10
    whole = [c["ends"][[0, -1]].tolist() == [0, len(c["x"])] for c in found]
    assert sum(whole) >= 5


def test_sizes_are_solved_for_and_meet_the_checks(tmp_path):
    body = """x: T[3 * D + 1, W]; y: T[D]; check(W % 32 == 0 and W > 0, "whole");
        check(D % k == 0 and k > 1, "groups"); result: T[D] = y"""
    described = kernel(tmp_path, "(Tensor x, Tensor y, int k)", body)
    for call in calls(described):
        (rows, width), [length] = call["x"].shape, call["y"].shape
        assert rows == 3 * length + 1 and width % 32 == 0 and length % call["k"] == 0


def test_every_static_value_and_optional_argument_gets_a_call(tmp_path):
    ops = """
    - func: f(Tensor x, Tensor? y, str mode) -> Tensor
      types: {T: i32}
      static: {mode: [a, b], K: [7, 11]}
      kernel: |
        x: T[K]
        y: T[K]
        check(y is None or mode == "a", "y needs the mode a")
        result: T[K] = x
    """
    described = subject(tmp_path, ops)
    seen = {(c["y"] is None, c["mode"], len(c["x"])) for c in calls(described)}
    kinds = [(True, "a"), (True, "b"), (False, "a")]
    assert seen == {(*kind, size) for kind in kinds for size in (7, 11)}
    gaps = samples.of(described.typings[0]).gaps()
    assert set(gaps) == {"no valid input was found for 'f' with y present, mode = 'b'"}


@pytest.mark.parametrize(
    ("result", "length"),
    [
        ("T[N]; for i in grid(N): result[i] = x[i]", 1 << 18),
        ("T[N]; for i in grid(N): result[i] = sum(x[j] for j in range(N))", 1 << 12),
        ("T[N]; for i in grid(N): result[i] = sum(x[j] for j in range(i))", 1 << 12),
        ("T[N, N] = 0; for i in grid(N): result[i, i] = x[i]", 1 << 12),
    ],
)
def test_a_large_call_is_sized_by_its_work(tmp_path, monkeypatch, result, length):
    monkeypatch.setattr(OpUnderTest, "call", lambda *_: [])
    described = kernel(tmp_path, "(Tensor x)", f"x: T[N]; result: {result}")
    assert length <= len(samples.large(described.typings[0])["x"]) < length + 4


@pytest.mark.parametrize(
    ("value", "least", "most"),
    [
        ("x.sum() * x", 1 << 17, 1 << 19),
        ("x.reshape(-1, 1) * x.reshape(-1)", 256, 8192),
    ],
)
def test_a_composite_grows_until_its_work_is_large(
    tmp_path, monkeypatch, value, least, most
):
    monkeypatch.setattr(OpUnderTest, "call", composites.run)
    library = torch.library.Library("growing", "DEF")
    library.define("f(Tensor x) -> Tensor")
    ops = f"- func: f(Tensor x) -> Tensor\n  composite: return {value}"
    [typing, *_] = subject(tmp_path, ops, library="growing").typings
    found = samples.large(typing)["x"].numel()
    library._destroy()
    assert least <= found <= most


def pointwise(folder, body, types="f32"):
    lines = "".join(f"    {line}\n" for line in body.split("; "))
    ops = f"- func: f(Tensor x) -> Tensor\n  types: {{T: {types}}}\n  pointwise: |\n"
    return subject(folder, ops + lines, None if types == "i32" else CONSTANT)


def test_a_pointwise_op_gets_special_values_and_its_own_thresholds(tmp_path):
    described = pointwise(tmp_path, "return x if x > 20 else -x")
    seen = [repr(n) for call in calls(described) for n in call["x"].flatten().tolist()]
    largest = torch.finfo(torch.float32).max
    assert {*map(repr, (math.nan, -math.inf, -0.0, 20.0, largest))} <= {*seen}
    assert any((call["x"] > 20).any() for call in calls(described, Profile.ORDINARY))


def test_a_narrow_domain_is_found(tmp_path):
    described = pointwise(tmp_path, 'check(100 < x < 101, "band"); return x')
    assert all(((c["x"] - 100.5).abs() < 0.5).all() for c in calls(described))


def test_no_input_reaches_an_endless_loop(tmp_path):
    body = "while x != 1:;     x = x // 2; return x"
    assert all(
        (call["x"] > 0).all() for call in calls(pointwise(tmp_path, body, "i32"))
    )


def test_an_op_that_takes_nothing_is_reported_with_the_reason(tmp_path):
    described = pointwise(
        tmp_path, 'check(x * x == 1522756, "a secret"); return x', "i32"
    )
    with pytest.raises(Untested, match=r"(?s)no valid input for 'f'.*a secret"):
        calls(described)


def bound(described, x):
    variant = described.typings[0].variants[0]
    return search.evaluated(Recipe(variant, {}), {"x": x}).expected


def test_exact_arithmetic_gets_no_slack_and_maths_a_little(tmp_path):
    x = torch.linspace(0.5, 3, 7)
    exact = bound(pointwise(tmp_path, "return sqrt(x) / 3 + x * x"), x)
    assert torch.equal(exact.values[0], x.sqrt() / 3 + x * x)
    assert not exact.errors[0].any()
    [errors] = bound(pointwise(tmp_path, "return exp(x)"), x).errors
    assert ((errors / x.exp()).log10().round() == -6).all()


def test_the_bound_grows_with_cancellation_and_gives_up_at_a_jump(tmp_path):
    x = torch.tensor([1e-5, 0.5])
    [errors] = bound(pointwise(tmp_path, "return (exp(x) - 1) / x"), x).errors
    assert errors[0] > 0.01 and errors[1] < 1e-5
    [errors] = bound(pointwise(tmp_path, "return 1.0 if cos(x) < 1 else 0.0"), x).errors
    assert errors.tolist() == [math.inf, 0]


def test_a_sum_may_be_rounded_in_any_order(tmp_path):
    body = "x: T[N]; result: T[()]; result[()] = sum(x[n] for n in range(N))"
    x = torch.tensor([1.0] * 63 + [2.0**24])
    found = bound(kernel(tmp_path, "(Tensor x)", body, "f32"), x)
    backward = sum(x.flip(0))
    assert 60 < (found.values[0] - backward).abs() <= found.errors[0] < 400
