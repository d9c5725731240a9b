"""embedding and embedding_bag, with their gradients, against plain loops."""

import random
from itertools import product

import pytest
import torch

import opforge_ops
from support import indexed_oracle as oracle
from support import strided
from support.indexed_oracle import DTYPES, FLOATS, INDEX_DTYPES, whole_numbers
from support.projects import assert_identical

MODES = ["sum", "mean", "max"]
every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
every_mode = pytest.mark.parametrize("mode", MODES)


def assert_close(actual, expected):
    """A quotient rounds, and its terms are as large as 10,000."""
    wide = torch.promote_types(expected.dtype, torch.float32)
    rtol, atol = torch.finfo(expected.dtype).eps, 2e4 * torch.finfo(wide).eps
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol)


def on(device, *lists):
    return [torch.tensor(values, device=device) for values in lists]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("index_dtype", INDEX_DTYPES, ids=str)
def test_embedding_reads_rows(device, dtype, index_dtype):
    for shape, width in product([(), (0,), (7,), (2, 3, 2)], [0, 1, 70]):
        weight = strided.cropped(whole_numbers((5, width), dtype, device))
        indices = strided.transposed(
            torch.randint(5, shape, dtype=index_dtype).to(device)
        )
        expected = oracle.index_select(weight, 0, indices).view(*shape, width)
        assert_identical(opforge_ops.embedding(weight, indices), expected)
        out = weight.new_empty(0)
        assert_identical(opforge_ops.embedding(weight, indices, out=out), expected)


@every_float
@pytest.mark.parametrize("by_frequency", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
def test_embeddings_gradient_agrees_with_a_plain_loop(
    device, dtype, by_frequency, sparse
):
    draw = random.Random(0)
    for shape, width, padding in product(
        [(), (0,), (40,), (2, 3)], [0, 1, 35], [-1, 2]
    ):
        weight = whole_numbers((4, width), dtype, device).requires_grad_()
        indices = torch.randint(4, shape, dtype=draw.choice(INDEX_DTYPES)).to(device)
        upstream = strided.transposed(whole_numbers((*shape, width), dtype, device))
        result = opforge_ops.embedding(weight, indices, padding, by_frequency, sparse)
        [actual] = torch.autograd.grad(result, weight, upstream)
        expected = oracle.embedding_gradient(
            upstream, indices, 4, padding, by_frequency
        )
        assert (actual.is_sparse, actual.dtype) == (sparse, dtype)
        if not sparse:
            assert_close(actual, expected)
            continue
        assert padding not in actual._indices()
        # Each of its terms has been rounded.
        slack = 100 * torch.finfo(dtype).eps * (4 if by_frequency else 16)
        torch.testing.assert_close(
            actual.double().to_dense(), expected.double(), rtol=0, atol=slack
        )


def test_the_padding_row_is_read_but_gets_no_gradient(device):
    weight = torch.tensor([[1.0], [2.0]], device=device, requires_grad=True)
    result = opforge_ops.embedding(weight, *on(device, [0, 1]), padding_idx=1)
    result.backward(*on(device, [[3.0], [torch.nan]]))
    assert (result.tolist(), weight.grad.tolist()) == ([[1], [2]], [[3], [0]])


@pytest.mark.parametrize("by_frequency", [False, True])
def test_a_hot_rows_gradient_is_summed_in_float32(device, by_frequency):
    weight = torch.zeros(2, 3, dtype=torch.bfloat16, device=device, requires_grad=True)
    indices = torch.ones(4096, dtype=torch.int64, device=device)
    opforge_ops.embedding(weight, indices, -1, by_frequency).sum().backward()
    assert weight.grad.tolist() == [[0] * 3, [1 if by_frequency else 4096] * 3]


@pytest.mark.parametrize("bad", [3, -1])
@pytest.mark.parametrize("mode", [None, *MODES])
def test_a_bad_row_is_named(device, mode, bad):
    weight, [indices] = torch.ones(3, 2, device=device), on(device, [[0, bad]])
    with pytest.raises(RuntimeError, match=f"embedding.*index {bad} is out of range"):
        if mode:
            opforge_ops.embedding_bag(weight, indices, mode=mode, padding_idx=-1)
        else:
            opforge_ops.embedding(weight, indices)
        opforge_ops.synchronize()


def random_bags(draw, mode, dtype, device):
    rows, width = draw.choice([1, 3, 9]), draw.choice([0, 1, 3, 37, 149])
    shape, offsets, is_closed = (
        [draw.choice([0, 1, 6, 6, 25])],
        None,
        draw.random() < 0.5,
    )
    if draw.random() < 0.3:
        shape.insert(0, draw.randrange(4))
    else:
        inner = sorted(draw.choices(range(shape[0] + 1), k=draw.randrange(5)))
        listed = [] if not is_closed and draw.random() < 0.1 else [0, *inner]
        offsets = torch.tensor(listed, dtype=draw.choice(INDEX_DTYPES), device=device)
        offsets = strided.stepped(offsets)
    indices = torch.randint(rows, shape, dtype=draw.choice(INDEX_DTYPES)).to(device)
    arrange = draw.choice([torch.clone, *strided.WRITABLE])
    # Few values, so that the largest is often tied.
    weight = arrange(whole_numbers((rows, width), dtype, device) // 40).requires_grad_()
    factors = None
    if mode == "sum" and draw.random() < 0.5:
        factors = arrange(whole_numbers(shape, dtype, device) // 9).requires_grad_()
    padding = draw.choice([None, draw.randrange(-rows, rows)])
    by_frequency = mode != "max" and draw.random() < 0.3
    return (
        weight,
        arrange(indices),
        offsets,
        mode,
        factors,
        is_closed,
        padding,
        by_frequency,
    )


@every_mode
@every_float
def test_bags_and_their_gradients_agree_with_plain_loops(device, mode, dtype):
    draw = random.Random(f"{mode} {dtype}")
    for _ in range(60):
        arguments = random_bags(draw, mode, dtype, device)
        weight, factors = arguments[0], arguments[4]
        expected, upstream, by_row, by_factor = oracle.embedding_bag(
            lambda shape: whole_numbers(shape, dtype, device), *arguments
        )
        result = opforge_ops.embedding_bag(*arguments)
        result.backward(upstream)
        assert_close(result, expected)
        assert_close(weight.grad, by_row)
        if factors is not None:
            assert_close(factors.grad, by_factor)


@every_mode
def test_an_empty_bag_gives_zeros(device, mode):
    given = on(device, [[2.0], [4.0], [30.0]], [0, 1], [0, 1, 1, 2])
    assert opforge_ops.embedding_bag(*given, mode).tolist() == [[2], [0], [4], [0]]


@every_mode
def test_a_table_with_no_rows_goes_both_ways(device, mode):
    weight = torch.ones(0, 2, device=device, requires_grad=True)
    indices = torch.ones(3, 0, dtype=torch.int64, device=device)
    result = opforge_ops.embedding_bag(weight, indices, mode=mode)
    result.sum().backward()
    opforge_ops.synchronize()
    assert (result.tolist(), weight.grad.shape) == ([[0, 0]] * 3, (0, 2))


def test_max_propagates_nan_and_the_first_winner_gets_the_gradient(device):
    rows = [[torch.nan], [1.0], [torch.nan], [1.0], [-torch.inf]]
    weight, indices = on(device, rows, [[0, 1], [1, 0], [2, 0], [3, 1], [4, 4]])
    result = opforge_ops.embedding_bag(weight.requires_grad_(), indices, mode="max")
    assert_identical(result.detach(), weight.detach()[[0, 0, 2, 3, 4]])
    result.backward(*on(device, [[1.0], [2.0], [4.0], [8.0], [16.0]]))
    assert weight.grad.flatten().tolist() == [3, 0, 4, 8, 16]


@every_mode
def test_padding_keeps_nan_out_of_a_bag_and_its_gradient(device, mode):
    weight, indices = on(device, [[torch.nan], [1.0]], [[0, 1], [0, 0]])
    result = opforge_ops.embedding_bag(
        weight.requires_grad_(), indices, None, mode, padding_idx=0
    )
    result.backward(*on(device, [[2.0], [torch.nan]]))
    assert (result.tolist(), weight.grad.tolist()) == ([[1], [0]], [[0], [2]])


@every_mode
def test_the_table_may_change_before_the_backward(device, mode):
    weight = torch.ones(2, 1, device=device, requires_grad=True)
    result = opforge_ops.embedding_bag(weight, *on(device, [[1]]), mode=mode)
    with torch.no_grad():
        weight.zero_()
    result.backward()
    assert weight.grad.tolist() == [[0], [1]]


@every_mode
@pytest.mark.parametrize("width", [0, 2])
@pytest.mark.parametrize(
    ("offsets", "cause"),
    [
        ([0, 2, 1], "must not decrease"),
        ([0, -1], "must not decrease"),
        ([1, 2], "must start at 0"),
        ([0, 4], "must not pass the number of indices"),
        ([0, 2**62], "must not pass the number of indices"),
    ],
)
def test_malformed_offsets_are_errors(device, mode, width, offsets, cause):
    weight = torch.ones(3, width, device=device)
    for is_closed in (False, True):
        with pytest.raises(RuntimeError, match=f"embedding_bag.*offsets {cause}"):
            given = on(device, [0, 1, 2], offsets)
            opforge_ops.embedding_bag(weight, *given, mode, None, is_closed)
            opforge_ops.synchronize()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mode": "min"}, "sum, mean or max, not min"),
        ({"weight": torch.ones(3)}, "weight must be 2-D"),
        ({"weight": torch.ones(3, 2).long()}, "int64"),
        ({"indices": torch.ones(2)}, "indices must be int32 or int64"),
        ({"indices": torch.ones(2, 2).long()}, "with offsets, indices must be 1-D"),
        ({"offsets": None}, "without offsets, indices must be 2-D"),
        ({"offsets": torch.zeros(1)}, "offsets must be int32 or int64"),
        ({"offsets": torch.tensor(0)}, "offsets must be 1-D"),
        (
            {"offsets": torch.ones(0).long(), "include_last_offset": True},
            "not be empty",
        ),
        ({"padding_idx": 3}, "padding_idx 3 is out of range"),
        ({"padding_idx": -4}, "padding_idx -4 is out of range"),
        ({"per_sample_weights": torch.ones(2), "mode": "mean"}, "needs the mode sum"),
        ({"per_sample_weights": torch.ones(3)}, "must have the shape of indices"),
        (
            {"per_sample_weights": torch.ones(2).double()},
            "per_sample_weights of float64",
        ),
        ({"scale_grad_by_freq": True, "mode": "max"}, "does not go with the mode max"),
    ],
)
def test_bad_arguments_of_a_bag_are_refused_by_their_cause(change, cause):
    indices, offsets = on("cpu", [0, 1], [0])
    usual = {"weight": torch.ones(3, 2), "indices": indices, "offsets": offsets}
    with pytest.raises(RuntimeError, match=cause):
        opforge_ops.embedding_bag(**usual | {"mode": "sum"} | change)
