"""The in-place and out= forms of kernel ops."""

import pytest
import torch

from support import strided
from support.projects import assert_identical
from support.shaped_cases import (
    CASE_OF,
    as_tuple,
    assert_matches,
    cases_of,
    eighths,
    oracle,
)

OVERLAP = "single memory location|overlap"
IN_PLACE = cases_of(
    "softmax", "center", "running_sum", "rotate", "reverse", "add_to_odd"
)
OUT = cases_of(
    *("softmax", "extremes", "matmul", "collatz", "silu_and_mul", "reverse"),
    *("transpose", "take", "add_to_odd", "margins"),
)


def call_with_out(shaped, op, arguments, targets):
    out = targets[0] if len(targets) == 1 else tuple(targets)
    return as_tuple(getattr(shaped, op)(*arguments, out=out))


@pytest.mark.parametrize("case", IN_PLACE, ids=str)
def test_in_place_gives_the_same_values_in_any_layout(shaped, device, case):
    for sizes in ((3, 9, 5), (2, 1025, 3), (0, 3, 2)):
        first, *rest = case.arguments(device, sizes)
        expected = oracle(case.op, first, *rest)
        for arrange in (torch.clone, *strided.WRITABLE):
            target = arrange(first)
            version = target._version
            assert getattr(shaped, f"{case.op}_")(target, *rest) is target
            assert target._version == version + 1
            assert_matches(case.op, target, expected, first, arrange.__name__)
            if target.numel():
                strided.assert_surroundings_untouched(target)


@pytest.mark.parametrize("case", OUT, ids=str)
def test_out_is_overwritten_in_any_layout(shaped, device, case):
    arguments = case.arguments(device, (3, 35, 9))
    first, expected = arguments[0], oracle(case.op, *arguments)
    for arrange in (torch.clone, *strided.WRITABLE):
        targets = [arrange(first.new_full(exact.shape, 55)) for exact in expected]
        strides = [target.stride() for target in targets]
        returned = call_with_out(shaped, case.op, arguments, targets)
        assert list(map(id, returned)) == list(map(id, targets))
        assert [target.stride() for target in targets] == strides
        assert_matches(case.op, targets, expected, first, arrange.__name__)
        for target in targets:
            strided.assert_surroundings_untouched(target)


@pytest.mark.parametrize("case", OUT, ids=str)
def test_an_empty_out_is_resized(shaped, device, case):
    arguments = case.arguments(device)
    expected = oracle(case.op, *arguments)
    targets = [arguments[0].new_empty(0) for _ in expected]
    call_with_out(shaped, case.op, arguments, targets)
    assert_matches(case.op, targets, expected, arguments[0])


def test_resizing_a_filled_out_warns(shaped, device):
    x = eighths(3, 5).to(device)
    with pytest.warns(UserWarning, match="was resized"):
        assert_identical(shaped.transpose(x, out=x.new_empty(3, 5)), x.t())


def test_a_float_result_cannot_go_into_integers(shaped, device):
    x = eighths(3, 3).to(device)
    with pytest.raises(RuntimeError, match=r"cast|dtype"):
        shaped.transpose(x, out=x.long())


def test_an_input_is_never_resized(shaped, device):
    x = eighths(3, 8).to(device)
    with pytest.raises(RuntimeError):
        shaped.silu_and_mul(x, out=x)
    assert x.shape == (3, 8)


def test_partial_overlap_is_refused(shaped, device):
    x = eighths(12).to(device)
    before, half = x.clone(), x.new_empty(4)
    for write in (
        lambda: shaped.reverse_(x.expand(2, 12), 1),
        lambda: shaped.reverse(before.expand(2, 12), 1, out=x.expand(2, 12)),
        lambda: shaped.add_to_odd_(x, x[:6]),
        lambda: shaped.extremes(x.view(3, 4), 0, out=(half, half)),
    ):
        with pytest.raises(RuntimeError, match=OVERLAP):
            write()
    assert_identical(x, before)


@pytest.mark.parametrize("op", ["reverse", "softmax", "transpose", "matmul"])
def test_an_out_that_is_the_input_goes_through_a_temporary(shaped, device, op):
    x = CASE_OF[op].maker()(130, 130).to(device)
    rest = {"transpose": (), "matmul": (x,)}.get(op, (0,))
    before, expected = x.clone(), oracle(op, x, *rest)
    assert_matches(op, getattr(shaped, op)(x, *rest, out=x), expected, before)


@pytest.mark.parametrize("shift", [1, -1, 500])
def test_an_out_that_overlaps_an_input_in_part_gets_its_old_values(
    shaped, device, shift
):
    x = eighths(3000).to(device)
    source, out = x[600:2400], x[600 + shift : 2400 + shift]
    expected = x.clone()
    expected[600 + shift : 2400 + shift] = source.flip(0)
    assert shaped.reverse(source, 0, out=out) is out
    assert_identical(x, expected)


def test_several_outs_may_overlap_an_input(shaped, device):
    x = eighths(5, 7).to(device)
    expected = shaped.extremes(x.clone(), 0)
    shaped.extremes(x, 0, out=(x[1], x[3]))
    assert_identical(x[1], expected[0])
    assert_identical(x[3], expected[1])


def test_overlap_that_torch_cannot_see_reads_the_old_values(shaped, device):
    x = eighths(300, 80).to(device)
    expected = oracle("add_to_odd", x, x[:, :40])
    assert_matches("add_to_odd", shaped.add_to_odd_(x, x[:, :40]), expected, x)


def test_out_refuses_what_needs_a_gradient(shaped, device):
    x = torch.rand(3, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        shaped.softmax(x, out=torch.empty_like(x))


def test_overwriting_a_saved_tensor_is_caught(shaped, device):
    y = shaped.softmax(torch.rand(3, device=device).double().requires_grad_())
    shaped.running_sum_(y, 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
