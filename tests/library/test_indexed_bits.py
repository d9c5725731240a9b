"""Indexed sums keep their bits, and are right however the indices fall."""

import pytest
import torch

import opforge_ops
from support.indexed_calls import NAMES, calls, even, skewed
from support.projects import assert_identical, huge, needs_free_memory

# Rows, indices and width. Each is enough work for several threads.
SPREADS = {
    "even": ((3000, 12_000, 20), even),
    "hot rows": ((3000, 12_000, 20), skewed),
    "few rows": ((3, 70_000, 3), even),
}
every_spread = pytest.mark.parametrize("spread", SPREADS)


def seeded_calls(device, spread, dtype=torch.float32, index_dtype=torch.int64, seed=0):
    torch.manual_seed(seed)
    sizes, draw = SPREADS[spread]
    return calls(device, dtype, sizes, index_dtype, draw)


def assert_same_bits(actual, expected, name):
    for ours, theirs in zip(actual, expected, strict=True):
        assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8)), name


@every_spread
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_thread_count_changes_no_bit(set_threads, spread, dtype):
    for name, call in seeded_calls("cpu", spread, dtype).items():
        set_threads(1)
        expected = call.with_gradients()
        for count in (2, 5):
            set_threads(count)
            assert_same_bits(call.with_gradients(), expected, name)


@every_spread
def test_the_indexs_dtype_changes_no_bit(device, spread):
    narrow = seeded_calls(device, spread, index_dtype=torch.int32)
    for name, call in seeded_calls(device, spread).items():
        assert_same_bits(narrow[name].with_gradients(), call.with_gradients(), name)


@every_spread
def test_the_order_of_these_sums_does_show_in_their_bits(device, spread):
    table, dim, index, source = seeded_calls(device, spread)["index_add"].arguments
    forward = opforge_ops.index_add(table, dim, index, source)
    backward = opforge_ops.index_add(table, dim, index.flip(0), source.flip(0))
    assert not torch.equal(forward, backward)


@every_spread
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
def test_long_sums_of_whole_numbers_are_exact(device, spread, dtype):
    (rows, count, width), draw = SPREADS[spread]
    index, terms = draw(rows, (count,)), torch.randint(-8, 9, (count, width))
    totals = [[0] * width for _ in range(rows)]
    for row, term in zip(index.tolist(), terms.tolist(), strict=True):
        totals[row] = [a + b for a, b in zip(totals[row], term, strict=True)]
    expected = torch.tensor(totals).to(device, dtype)
    index, terms, zeros = (
        index.to(device),
        terms.to(expected),
        torch.zeros_like(expected),
    )
    expanded = index[:, None].expand_as(terms)
    assert_identical(opforge_ops.index_add(zeros, 0, index, terms), expected)
    assert_identical(opforge_ops.index_add(zeros.T, 1, index, terms.T), expected.T)
    for each in (expanded, expanded.contiguous()):
        assert_identical(opforge_ops.scatter_add(zeros, 0, each, terms), expected)
    column = opforge_ops.bincount(index, terms[:, 0], rows)
    assert_identical(column.to(dtype), expected[:, 0])
    if dtype.is_floating_point:
        opforge_ops.embedding(zeros.requires_grad_(), index).backward(terms)
        assert_identical(zeros.grad, expected)


@every_spread
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_twenty_runs_have_the_same_bits(cuda, spread, dtype):
    for name, call in seeded_calls(cuda, spread, dtype).items():
        expected = call.with_gradients()
        for _ in range(20):
            assert_same_bits(call.with_gradients(), expected, name)


@every_spread
def test_cuda_agrees_with_the_cpu(cuda, spread):
    on_cpu = seeded_calls("cpu", spread, torch.float64)
    for name, call in seeded_calls(cuda, spread, torch.float64).items():
        expected = on_cpu[name].with_gradients()
        torch.testing.assert_close(call.with_gradients(), expected, check_device=False)


def test_a_few_hot_rows_of_halves_are_summed_exactly(cuda):
    rows, count, width = 100_000, 2**20, 128
    table = torch.zeros(rows, width, dtype=torch.bfloat16, device=cuda)
    terms, index = table.new_ones(count, width), skewed(rows, (count,))
    expanded = index.to(cuda)[:, None].expand_as(terms)
    totals = index.bincount(minlength=rows).to(table)[:, None].expand_as(table)
    assert_identical(opforge_ops.scatter_add(table, 0, expanded, terms), totals)


def captured(function):
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            return graph, function()
        finally:
            graph.capture_end()


@every_spread
@pytest.mark.parametrize("name", [name for name in NAMES if name != "bincount"])
def test_a_graph_of_both_directions_replays_on_new_data(cuda, name, spread):
    call, fresh = (seeded_calls(cuda, spread, seed=seed)[name] for seed in (0, 1))
    expected = fresh.with_gradients()
    graph, results = captured(call.with_gradients)
    for tensor, source in zip(call.tensors, fresh.tensors, strict=True):
        # An expanded index takes no copy, but its storage does.
        tensor.untyped_storage().copy_(source.untyped_storage())
    graph.replay()
    assert_same_bits(results, expected, name)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_bincount_says_why_it_cannot_be_captured(cuda):
    values = torch.tensor([1, 1], device=cuda)
    with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
        captured(lambda: opforge_ops.bincount(values))
    assert opforge_ops.bincount(values).tolist() == [0, 2]


def test_a_sparse_gradient_with_no_padding_does_not_wait(cuda):
    weight = torch.ones(3, 2, device=cuda, requires_grad=True)
    index = torch.tensor([[2, 0]], device=cuda)
    rows = opforge_ops.embedding(weight, index, sparse=True)
    picked = opforge_ops.gather(weight, 0, index, sparse_grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        gradients = [torch.autograd.grad(y, weight, y)[0] for y in (rows, picked)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [each.to_dense().sum().item() for each in gradients] == [4, 2]


def test_a_bad_row_stays_out_of_a_sparse_gradient(cuda):
    weight = torch.ones(3, 1, device=cuda, requires_grad=True)
    rows = opforge_ops.embedding(weight, torch.tensor([1, 7], device=cuda), sparse=True)
    with pytest.raises(RuntimeError, match="index 7"):
        opforge_ops.synchronize()
    rows.sum().backward()
    assert weight.grad.to_dense().tolist() == [[0], [1], [0]]


@huge
def test_int32_indices_reach_offsets_past_2_to_the_31(cuda):
    needs_free_memory(40)
    rows, width = 2**21 + 8, 1024
    table = torch.zeros(rows, width, dtype=torch.bfloat16, device=cuda)
    index = torch.tensor([rows - 1, 1, rows - 1], dtype=torch.int32, device=cuda)
    terms = torch.tensor([[1], [2], [4]]).to(table).expand(3, width).contiguous()
    expanded, totals = index[:, None].expand_as(terms), [[5], [2], [5]]

    def assert_holds_totals(result):
        assert result[[-1, 1]].tolist() == [[5] * width, [2] * width]
        assert not result[2:-1].any() and not result[0].any()

    assert_holds_totals(opforge_ops.scatter_add(table, 0, expanded, terms))
    assert_holds_totals(opforge_ops.index_add_(table, 0, index, terms))
    table.requires_grad_()
    for read in (
        lambda: opforge_ops.index_select(table, 0, index),
        lambda: opforge_ops.gather(table, 0, expanded),
        lambda: opforge_ops.embedding(table, index),
        lambda: opforge_ops.embedding_bag(table, index[:, None], mode="sum"),
        lambda: opforge_ops.embedding_bag(table, index[:, None], mode="max"),
    ):
        result = read()
        assert result.tolist() == [total * width for total in totals]
        assert_holds_totals(torch.autograd.grad(result, table, terms)[0])


def test_every_op_is_derived_to_be_reproducible():
    assert {"index_add", "embedding_bag"} < set(opforge_ops.DETERMINISM)
    for name, devices in opforge_ops.DETERMINISM.items():
        found = [verdict for passes in devices.values() for verdict in passes.values()]
        assert found == ["reproducible"] * 6, name
