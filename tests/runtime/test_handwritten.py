"""A hand-written kernel runs under the generated checks, forms and autograd."""

import pytest
import torch

MARK = 1000


def test_it_gets_promoted_and_broadcast_tensors(handwritten, device):
    x = torch.tensor([[1.0], [2.0]], device=device)
    y = torch.tensor([2.0, 4.0, 8.0], dtype=torch.float64, device=device)
    assert torch.equal(handwritten.blend(x, y, weight=2), x + 2 * y + MARK)
    assert torch.equal(handwritten.blend(x, 6), x + 3 + MARK)
    assert torch.equal(handwritten.blend(6, x), 6 + x / 2 + MARK)
    assert torch.equal(handwritten.blend(x, torch.tensor(6.0)), x + 3 + MARK)


def test_the_other_forms_run_it_too(handwritten, device):
    x, out = torch.tensor([1.0, 2.0], device=device), torch.empty(0, device=device)
    expected, version = x * 1.5 + MARK, x._version
    assert handwritten.blend(x, x, out=out) is out and torch.equal(out, expected)
    assert handwritten.blend_(x, x) is x and torch.equal(x, expected)
    assert x._version > version


def test_the_other_device_keeps_the_generated_kernel(handwritten, device):
    result = handwritten.row_sums(torch.ones(2, 3, device=device))
    assert result.tolist() == [3 + MARK * (device == "cpu")] * 2


def test_autograd_and_tracing_are_the_generated_ones(handwritten, device):
    x, y = (torch.randn(3, 4, device=device, requires_grad=True) for _ in range(2))
    handwritten.row_sums(handwritten.blend(x, y, weight=3)).sum().backward()
    assert x.grad.unique().tolist() == [1] and y.grad.unique().tolist() == [3]
    overload = torch.ops.handwritten.blend.Tensor
    checks = ("test_schema", "test_faketensor", "test_autograd_registration")
    results = torch.library.opcheck(overload, (x.t(), y[:, 0]), test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ops, x: ops.blend(x, x, weight=-1), "weight must not be negative"),
        (lambda ops, x: ops.blend(x.half(), x.half()), "not implemented for float16"),
        (lambda ops, x: ops.blend(x, x.t()), "must match"),
        (lambda ops, x: ops.row_sums(x[0]), r"self must have shape \[N, D\]"),
        (
            lambda ops, x: ops.row_sums(x, "shape"),
            r"returned float32\[3\] on cpu, but the body declares float32\[2\]",
        ),
    ],
)
def test_arguments_and_results_are_checked(handwritten, call, message):
    with pytest.raises(RuntimeError, match=message):
        call(handwritten, torch.ones(2, 3))


def test_a_result_never_shares_an_inputs_memory(handwritten):
    x = torch.tensor([[1.0], [2.0]])
    handwritten.row_sums(x, "view").zero_()
    assert x.tolist() == [[1], [2]]


@pytest.mark.parametrize("name", ["row_sums", "twice_the_sums"])
def test_its_determinism_is_unknown(handwritten, name):
    found = handwritten.DETERMINISM[name]
    assert (
        found["cpu"]["forward"] == "is unknown, as row_sums has a hand-written kernel"
    )
    assert found["cpu"]["backward"] == found["cuda"]["forward"] == "reproducible"
