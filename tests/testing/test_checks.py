"""Each check passes a right op, and fails one that is not what its YAML says.

The compiled ops are the fixtures'. A test makes one wrong by describing it otherwise.
"""

import os

import pytest
import torch

from opforge import project
from opforge.testing.checks import registry
from opforge.testing.op_under_test import OpUnderTest, ops_under_test
from opforge.testing.outcomes import Failure, Untested
from support.described import run, subject
from support.projects import BUILT

pytestmark = pytest.mark.compiled


@pytest.fixture
def square(tmp_path, samples):
    def describe(body="self * self", more=""):
        ops = f"""
        - func: square(Tensor self) -> Tensor
          types: {{T: [bf16, f32, f64]}}
          autogen: [inplace, out]
          pointwise: return {body}
          {more}
        """
        return subject(tmp_path, ops, "- {name: square, self: grad}", "samples")

    return describe


@pytest.fixture
def place(device, request):
    if "cuda-" in request.node.callspec.id:
        pytest.skip("the check capped_grid makes these settings itself")
    return device


def test_a_right_op_passes_every_check(square, place):
    described = square(more="reference: self ** 2")
    cases = list(registry.cases([described], [place]))
    for case in cases:
        case.run()
    absent = {"draws", "foreach", "batch_invariant"}
    absent.update(["capped_grid"] * (place == "cpu"))
    assert {case.check for case in cases} == set(registry.CHECKS) - absent


@pytest.mark.parametrize("check", ["values", "forms"])
def test_an_error_in_the_last_place_is_seen(square, place, check):
    with pytest.raises(
        Failure, match=r"'square(_|\.out)?' differs from the interpreter"
    ):
        run(square("self * 3 * self / 3"), check, place)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("0 if isnan(self) else self * self", "special inputs.* is nan, not 0"),
        (
            "min(self * self, 1e300) if abs(self) < inf else self * self",
            "extreme inputs",
        ),
    ],
)
def test_an_error_at_a_special_value_is_seen(square, body, words):
    with pytest.raises(Failure, match=words):
        run(square(body), "values")


def patched(monkeypatch, change):
    """Stands in for a faulty kernel."""
    call = OpUnderTest.call
    monkeypatch.setattr(
        OpUnderTest, "call", lambda s, given: change(given["self"], *call(s, given))
    )


@pytest.mark.parametrize(
    ("is_faulty", "words"),
    [
        (lambda x: x.dim() and x.stride(-1) == 2, "strided"),
        (lambda x: x.is_contiguous() and x.storage_offset() and x.dim(), "misaligned"),
        (lambda x: x.numel() == 33, "tail-length"),
        (lambda x: x.dim() == 0, "0-d"),
    ],
)
def test_a_fault_in_one_layout_is_seen(square, monkeypatch, is_faulty, words):
    patched(monkeypatch, lambda x, y: [y + 1 if is_faulty(x) else y])
    with pytest.raises(Failure, match=words):
        run(square(), "values")


def test_a_kernel_that_writes_to_its_argument_is_seen(square, monkeypatch):
    def spoil(x, y):
        x.neg_()
        return [y]

    patched(monkeypatch, spoil)
    with pytest.raises(Failure, match="has changed an argument"):
        run(square(), "values")


@pytest.mark.parametrize(
    ("noise", "words"),
    [
        (lambda: torch.rand(()), "when run again"),
        (torch.get_num_threads, "on 3 threads"),
    ],
)
def test_a_result_that_varies_is_seen(square, monkeypatch, noise, words):
    patched(monkeypatch, lambda x, y: [y + noise()])
    with pytest.raises(Failure, match=words):
        run(square(), "repeatable")


def test_a_fault_under_a_capped_grid_is_seen(square, monkeypatch, place):
    def cut(x, y):
        is_capped = "OPFORGE_CUDA_MAX_BLOCKS" in os.environ
        return [y * 2 if is_capped and x.numel() > 100_000 else y]

    patched(monkeypatch, cut)
    with pytest.raises(Failure, match="with a grid of 3 blocks"):
        run(square(), "capped_grid", place)


def test_a_reference_that_differs_or_never_runs_is_no_pass(square):
    with pytest.raises(Failure, match=r"ops.yaml:7:14: .*differs from its reference"):
        run(square(more="reference: self ** 2 * 1.001"), "reference")
    with pytest.raises(Untested, match="no attribute 'sqare'"):
        run(square(more="reference: torch.sqare(self)"), "reference")


def test_a_reference_may_miss_a_zero_by_its_own_rounding(square):
    keys = "inputs: self = one_of(0, 0, 0, 0, 1)\n          reference: "
    run(square(more=keys + "(self + 0.1) ** 2 - 0.2 * self - 0.01"), "reference")
    with pytest.raises(Failure, match="differs from its reference"):
        run(square(more=keys + "self ** 2 + 1e-12"), "reference")


@pytest.mark.parametrize("check", ["backward", "forward_mode"])
@pytest.mark.parametrize(
    "body", ["self * self * 1.001", "self * self if self < 30 else 900"]
)
def test_a_derivative_that_is_a_little_or_seldom_wrong_is_seen(square, body, check):
    with pytest.raises(Failure, match="of 'square' for 'self' is wrong"):
        run(square(body), check)


def test_only_the_wrong_argument_is_named(tmp_path, samples, place):
    ops = """
    - func: blend(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
      types: {T: f32}
      pointwise: return self * other - alpha * other
    """
    entry = "- name: blend\n  self: grad\n  other: grad * (self + alpha)"
    with pytest.raises(Failure) as raised:
        run(subject(tmp_path, ops, entry, "samples"), "backward", place)
    assert str(raised.value).startswith("derivatives.yaml:3:10: error: the gradient of")
    assert "for 'other'" in str(raised.value) and "for 'self'" not in str(raised.value)


def test_a_kink_or_a_pole_counts_neither_way(tmp_path, samples):
    ops = """
    - func: safe_root(Tensor self) -> Tensor
      types: {T: f64}
      inputs: self = one_of(%s)
      pointwise: return sqrt(self) if self > 0 else 0
    """
    entry = "- {name: safe_root, self: grad}"
    run(subject(tmp_path, ops % "between(-1, 1), 1e-3", entry, "samples"), "backward")
    with pytest.raises(Untested, match="smooth in 'self'"):
        run(subject(tmp_path, ops % "0", entry, "samples"), "backward")


CLIP = """
- func: clip(float[] bounds, Tensor self, str side="both") -> Tensor
  types: {T: f64}
  inputs: |
    bounds = [0.0, 0.0]
    self = one_of(0, between(-1, 1))
    side = "both"
  pointwise: return %s
"""


@pytest.mark.parametrize(
    "body",
    ["0 * self", "min(max(self, 0), 0)", "0 if self < 0 else 0 if self > 0 else self"],
)
def test_a_tie_is_no_excuse_where_the_body_is_smooth(tmp_path, samples, body):
    """Every body here is flat, and the compiled gradient is not 0 at 0."""
    with pytest.raises(Failure, match="is wrong"):
        run(subject(tmp_path, CLIP % body, None, "samples"), "backward")


ROUNDED = """
- func: rounded(Tensor self) -> Tensor
  types: {T: [f32, f64]}
  %s
"""


@pytest.mark.parametrize(
    ("keys", "source"),
    [
        ("pointwise: return grad_as(round(self), %d * self)", "the interpreter"),
        (
            "composite: return self.round()\n"
            "  reference: self.round() + %d * (self - self.detach())",
            "autograd of its reference",
        ),
    ],
)
def test_a_gradient_may_be_deliberately_untrue(tmp_path, composites, keys, source):
    def described(slope):
        entry = "- {name: rounded, self: grad * 5}"
        return subject(tmp_path, ROUNDED % (keys % slope), entry, "composites")

    run(described(5), "backward")
    run(described(5), "forward_mode")
    with pytest.raises(Failure, match=f"by {source}"):
        run(described(4), "backward")


def test_a_true_gradient_is_wrong_where_the_reference_has_another(square):
    with pytest.raises(Failure, match="by autograd of its reference"):
        run(square(more="reference: self * self.detach()"), "backward")


def test_a_composite_is_held_to_its_body_as_python(tmp_path, composites, place):
    ops = """
    - func: joined(Tensor[] tensors, int dim) -> Tensor
      types: {T: [f32, i64]}
      composite: return torch.cat(%s, dim)
    """
    run(subject(tmp_path, ops % "tensors", None, "composites"), "values", place)
    with pytest.raises(Failure, match="differs from its body, run as Python"):
        run(
            subject(tmp_path, ops % "tensors[::-1]", None, "composites"),
            "values",
            place,
        )


@pytest.mark.parametrize("check", ["backward", "forward_mode", "gradcheck"])
def test_a_composite_is_not_blamed_for_what_torch_lacks(composites, check):
    """torch cannot differentiate its `//`, and only some results need a gradient."""
    found = ops_under_test(*project.check(BUILT / "composites"))
    [described] = [each for each in found if each.op.name == "operators"]
    registry.Case(described.typings[0], "cpu", check).run()


PADDING = """
- func: reflect_pad(Tensor self, int pad) -> Tensor
  types: {T: f64}
  kernel: |
    self: T[*B, L]
    check(0 <= pad < L, "too much padding")
    result: T[*B, L + 2 * pad]
    for b, i in grid(B, L + 2 * pad):
        result[b, i] = self[b, L - 1 - abs(L - 1 - abs(i - pad))]
- func: _reflect_pad_backward(Tensor upstream, SymInt length, int pad) -> Tensor
  types: {T: f64}
  kernel: |
    upstream: T[*B, P]
    result: T[*B, length] = 0
    for b, i in grid(B, P):
        result[b, length - 1 - abs(length - 1 - abs(i - pad))] += upstream[b, i]
"""


def test_a_private_ops_formula_need_hold_only_for_its_callers(tmp_path, shaped, place):
    def described(formula):
        entries = (
            f"- name: reflect_pad\n  self: {formula}\n"
            "- name: _reflect_pad_backward\n  upstream: reflect_pad(grad, pad)"
        )
        return subject(tmp_path, PADDING, entries, "shaped", "_reflect_pad_backward")

    run(
        described("_reflect_pad_backward(grad, self.shape[-1], pad)"), "backward", place
    )
    with pytest.raises(Failure, match="raises on a valid call"):
        run(described("non_differentiable"), "backward", place)
