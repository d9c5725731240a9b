"""Lists with a stated length take a number or a lone item, as in ATen."""

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from support.diagnostics import diagnostics, one_op
from support.projects import load_library


@pytest.fixture(scope="module")
def calls():
    return load_library("calls")


@pytest.fixture
def x(device):
    return torch.randn(2, 7, 9, dtype=torch.float64, device=device, requires_grad=True)


def assert_same_with_gradient(actual, expected, x):
    assert_close(actual, expected)
    seed = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(y, x, seed) for y in (actual, expected)))


@pytest.mark.parametrize(
    ("arguments", "added"),
    [
        (([1, 2], [0.25, 0.5], [True, False], [1, 3]), 50 + 1.25 + 1 + 700),
        (([2], [0.25], [True], [1]), 60 + 0.75 + 3 + 300),
        ((2, 0.25, True, 1), 60 + 0.75 + 3 + 300),
        ((numpy.int64(2), 1, False, 0), 60 + 3),
        ((torch.Size([2]), (0.5,), False, 0), 60 + 1.5),
    ],
    ids=str,
)
def test_a_pointwise_op_takes_each_kind_of_item(calls, x, arguments, added):
    assert_same_with_gradient(calls.digits(x, *arguments), x + added, x)


@pytest.mark.parametrize("op", ["pool", "unfolded_pool"])
@pytest.mark.parametrize("sizes", [(3, 2), ([3], [2]), ([3, 2], [1])], ids=str)
def test_a_window_is_given_as_torchs_is(calls, x, op, sizes):
    assert_same_with_gradient(getattr(calls, op)(x, *sizes), F.avg_pool2d(x, *sizes), x)


@pytest.mark.parametrize("op", ["pool", "unfolded_pool"])
def test_torch_ops_repeats_a_lone_item_for_every_kind_of_tensor(calls, x, op):
    function, size = getattr(torch.ops.calls, op), [3]
    expected = F.avg_pool2d(x, 3, 2)
    assert_close(
        torch.func.vmap(lambda x: function(x, size, [2]))(x[None])[0], expected
    )
    with torch.inference_mode():
        assert_close(function(x, size, [2]), expected)
    with FakeTensorMode() as mode:
        assert function(mode.from_tensor(x), size, [2]).shape == expected.shape
    assert size == [3]


def test_a_symbolic_number_stands_for_a_list(calls):
    def pooled(x):
        return calls.pool(x, x.size(0), 1), calls.tiled(x[0], x.size(0))

    compiled = torch.compile(pooled, fullgraph=True, dynamic=True, backend="aot_eager")
    for n in (2, 3):
        x = torch.randn(n, 7, 9, dtype=torch.float64)
        assert_close(compiled(x), (F.avg_pool2d(x, n, 1), x[0].repeat(n, n)))


def test_one_of_several_overloads_takes_a_number(calls):
    x = torch.arange(3.0)
    assert_close(calls.tiled(x, 2), x.repeat(2, 2))
    assert_close(calls.tiled(x, times=2), x.repeat(2, 2))
    assert_close(calls.tiled(x, torch.empty(1, 2)), x.repeat(1, 2))


def test_a_composite_takes_an_empty_list(calls, x):
    assert_same_with_gradient(
        calls.unfolded_pool(x, [3, 2]), F.avg_pool2d(x, [3, 2]), x
    )


def test_a_composite_takes_any_number_of_items_where_one_is_stated(calls, x):
    assert_close(calls.total(x), x.sum([-2, -1]))
    for dim in (1, [1], [0, 2], []):
        assert_close(calls.total(x, dim), x.sum(dim))


def test_a_default_that_torch_cannot_read_is_a_mistake(tmp_path):
    ops = one_op("return x", "f(Tensor x, int[2]? size=1) -> Tensor")
    [(_, _, underlined, message)] = diagnostics(tmp_path, ops)
    assert underlined == "int[2]? size=1" and "torch reads only None" in message


@pytest.mark.parametrize("op", ["weigh", "pool", "unfolded_pool"])
def test_any_other_length_is_refused(calls, x, op):
    with pytest.raises(RuntimeError, match="stride must have 2 items"):
        getattr(calls, op)(x, 2, [1, 1, 1])


@pytest.mark.parametrize("stride", [(), ([],)], ids=["default", "given"])
def test_a_kernel_takes_an_empty_list(calls, x, stride):
    expected = F.avg_pool2d(x, [3, 2])
    assert_same_with_gradient(calls.pool(x, [3, 2], *stride), expected, x)
    assert_close(torch.ops.calls.pool(x, [3, 2], *stride), expected)
    with FakeTensorMode() as mode:
        assert calls.pool(mode.from_tensor(x), [3, 2], *stride).shape == expected.shape
    assert torch.autograd.gradgradcheck(lambda x: calls.pool(x, 3, *stride), x[:1, :4])


def test_a_pointwise_op_takes_an_empty_list(calls, x):
    assert_same_with_gradient(calls.weigh(x, [2, 3]), x * 6, x)
    assert_same_with_gradient(calls.weigh(x, [2, 3], 5), x * 25, x)
    assert_close(torch.func.grad(lambda x: calls.weigh(x, 3).sum())(x), 9 + 0 * x)


def test_a_list_that_the_body_does_not_test_cannot_be_empty(calls, x):
    with pytest.raises(RuntimeError, match="size must have 2 items"):
        calls.weigh(x, [])


def test_a_formula_need_not_read_a_list_that_is_none(calls, x):
    assert_same_with_gradient(calls.digits(x, 2), x + 61.5, x)
