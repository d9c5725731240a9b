"""Compiled nests agree with plain torch, and a row has the same bits in any batch."""

import pytest
import torch

from opforge import project
from opforge.testing.checks.repeats import threads
from opforge.testing.op_under_test import OpUnderTest, ops_under_test
from opforge.testing.outcomes import Failure
from support import nest_cases as cases
from support.described import run
from support.projects import FIXTURES, assert_identical, load_library, ops_of
from support.simulator import load_simulated


@pytest.fixture(scope="module")
def nests():
    return load_library("nests")


@pytest.fixture(scope="module")
def simulated():
    return load_simulated("nests")


def assert_agrees(library, name, given, device="cpu", has_gradients=True):
    def outcome(function, device, dtype):
        def moved(x):
            if not torch.is_tensor(x):
                return x
            if not x.is_floating_point():
                return x.to(device)
            return x.detach().to(device, dtype).requires_grad_(has_gradients)

        own = list(map(moved, given))
        found = [result := function(*own)]
        if result.requires_grad:
            inputs = [x for x in own if torch.is_tensor(x) and x.requires_grad]
            seed = torch.arange(result.numel()).cos().view(result.shape)
            seed = torch.empty_like(result).copy_(seed)
            found += torch.autograd.grad(result, inputs, seed)
        return [each.detach().cpu().double() for each in found]

    expected = outcome(getattr(cases, name), "cpu", torch.float64)
    actual = outcome(getattr(library, name), device, torch.float32)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("size", [3, 70])
@pytest.mark.parametrize("name", ops_of("nests"))
def test_values_and_gradients(nests, device, name, size):
    given = cases.arguments(name, size)
    assert_agrees(nests, name, given, device, name != "masked_softmax")


@pytest.mark.parametrize("layout", ["contiguous", "channels-last", "cropped"])
@pytest.mark.parametrize("side", [5, 150])
def test_images_in_any_layout(nests, device, layout, side):
    x = torch.randn(2, 6, side, side + 1)
    if layout == "channels-last":
        x = x.contiguous(memory_format=torch.channels_last)
    x = x[..., 1:] if layout == "cropped" else x
    assert_agrees(nests, "group_norm", (x, 2, torch.randn(6)), device)
    assert_agrees(nests, "instance_norm", (x, torch.randn(6)), device)
    for size, stride in (3, 1), (4, 3), (2, 3):
        given = x, torch.randn(6, size, size), stride, 1
        assert_agrees(nests, "depthwise", given, device)


def assert_is_batch_invariant(library, rows, length, device="cpu"):
    x = torch.randn(rows, length).to(device)
    keep = torch.ones(rows, dtype=torch.bool, device=device)
    alone = library.masked_softmax(x[1:2].clone(), keep[:1])
    assert_identical(library.masked_softmax(x, keep)[1:2], alone)
    torch.testing.assert_close(alone, x[1:2].softmax(-1))


@pytest.mark.parametrize(("rows", "length"), [(9000, 768), (3, 1001), (40, 131_072)])
def test_a_row_has_the_same_bits_alone(nests, device, rows, length):
    with threads(3):
        assert_is_batch_invariant(nests, rows, length, device)


@pytest.mark.parametrize(("rows", "length"), [(1100, 768), (3, 1001), (512, 33_000)])
def test_a_simulated_row_has_the_same_bits_alone(simulated, rows, length):
    assert_is_batch_invariant(simulated, rows, length)


@pytest.mark.parametrize("size", [9, 300])
@pytest.mark.parametrize("name", ["align", "farthest"])
def test_simulated_teams_wait_for_each_other(simulated, name, size):
    assert_agrees(simulated, name, cases.arguments(name, size))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("side", [3, 40])
def test_simulated_groups_in_either_layout(simulated, layout, side):
    x = torch.randn(2, 12, side, side + 1).contiguous(memory_format=layout)
    assert_agrees(simulated, "group_norm", (x, 2, torch.randn(12)))


@pytest.fixture(scope="module")
def described(nests):
    return {s.op.name: s for s in ops_under_test(*project.check(FIXTURES / "nests"))}


@pytest.mark.parametrize("name", ["instance_norm", "masked_softmax", "chain"])
def test_the_check_passes_an_invariant_op(described, name):
    run(described[name], "batch_invariant")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda x, y: y * (1 + 1e-7 * (len(x) > 1000)), "batch of N.*result 0"),
        (lambda x, y: y + (x - x.detach()) * len(x), "the gradient of x"),
    ],
)
def test_the_check_sees_a_batch_that_matters(described, monkeypatch, spoil, words):
    call = OpUnderTest.call
    monkeypatch.setattr(
        OpUnderTest, "call", lambda s, given: [spoil(given["x"], *call(s, given))]
    )
    with pytest.raises(Failure, match=f"(?s){words}"):
        run(described["instance_norm"], "batch_invariant")
