"""Kernel ops on side streams, in CUDA graphs and on huge tensors."""

import pytest
import torch

from support.projects import huge, needs_free_memory
from support.shaped_cases import CASE_OF, assert_matches, assert_right, eighths, oracle

every_op = pytest.mark.parametrize("op", sorted(CASE_OF))
# The second is long enough to be split, and so to need a workspace.
SIZES = [(3, 9, 5), (1, 20_001, 1)]


def overwrite(arguments, sources):
    for argument, source in zip(arguments, sources, strict=True):
        if torch.is_tensor(argument):
            argument.copy_(source)


def sizes_for(op):
    return SIZES[:1] if op == "decay" else SIZES  # Its oracle is a Python loop.


@every_op
def test_every_stage_runs_on_the_current_stream(shaped, cuda, op):
    for sizes in sizes_for(op):
        arguments, fresh = (CASE_OF[op].arguments(cuda, sizes) for _ in range(2))
        getattr(shaped, op)(*arguments)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            # On another stream, a stage would overtake the copies.
            torch.cuda._sleep(20_000_000)
            overwrite(arguments, fresh)
            results = getattr(shaped, op)(*arguments)
        torch.cuda.synchronize()
        shaped.synchronize()
        assert_matches(op, results, oracle(op, *fresh), fresh[0], sizes)


@every_op
def test_a_graph_replays_on_new_data(shaped, cuda, op):
    for sizes in sizes_for(op):
        arguments = CASE_OF[op].arguments(cuda, sizes)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        # Not torch.cuda.graph, which may collect garbage and empties the cache.
        with torch.cuda.stream(stream):
            graph.capture_begin()
            try:
                results = getattr(shaped, op)(*arguments)
            finally:
                graph.capture_end()
        for _ in range(2):
            overwrite(arguments, CASE_OF[op].arguments(cuda, sizes))
            graph.replay()
            shaped.synchronize()
            assert_matches(op, results, oracle(op, *arguments), arguments[0], sizes)


def test_no_call_waits_for_the_device(shaped, cuda):
    calls = [
        (getattr(shaped, op), case.arguments(cuda)) for op, case in CASE_OF.items()
    ]
    for op, arguments in calls:
        op(*arguments)
    torch.cuda._sleep(1_000_000_000)
    for op, arguments in calls:
        op(*arguments)
        assert not torch.cuda.current_stream().query(), op
    shaped.synchronize()


@pytest.mark.parametrize("axis", range(3))
def test_more_than_65535_on_any_axis(shaped, cuda, axis):
    shape = [2, 3, 2]
    shape[axis] = 70_001
    x = eighths(*shape).to(cuda)
    for op in ("transpose", "layer_norm", "spread", "unit_row_sum"):
        assert_right(shaped, op, x)
    for op in ("softmax", "extremes", "reverse"):
        assert_right(shaped, op, x, 1)


@huge
def test_a_copy_of_more_than_two_billion_elements(shaped, cuda):
    needs_free_memory(12)
    side = 46_352  # Its square is just over 2**31.
    x = torch.empty(side, side, dtype=torch.uint8, device=cuda).random_()
    for dim in (0, 1):
        assert torch.equal(shaped.reverse(x, dim), x.flip(dim))
    assert torch.equal(shaped.reverse(x.flatten(), 0), x.flip(0, 1).flatten())


@huge
def test_a_small_view_whose_offsets_pass_two_billion(shaped, cuda):
    needs_free_memory(6)
    storage = torch.empty(2**32 + 64, dtype=torch.uint8, device=cuda)
    x = storage.as_strided((5, 33), (2**30, 1))
    x.copy_(torch.randint(256, x.shape))
    expected = x.cpu().flip(0)
    assert torch.equal(shaped.reverse(x, 0).cpu(), expected)
    assert torch.equal(shaped.reverse_(x, 0).cpu(), expected)


@huge
def test_sums_of_more_than_two_billion_elements(shaped, cuda):
    needs_free_memory(8)
    side = 46_352
    x = torch.zeros(side, side, dtype=torch.bfloat16, device=cuda)
    x[0, 0], x[side // 2, 5], x[-1, -1] = 1, 2, 4
    rows, columns, whole = shaped.margins(x)
    assert (
        rows[[0, side // 2, -1]].tolist() == columns[[0, 5, -1]].tolist() == [1, 2, 4]
    )
    assert rows.count_nonzero() == columns.count_nonzero() == 3
    assert whole.item() == shaped.total(x).item() == 7


def test_an_in_place_op_with_no_hazard_allocates_nothing(shaped, cuda):
    for op in ("rotate", "add_to_odd"):
        arguments = CASE_OF[op].arguments(cuda, (16, 64, 16))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        getattr(shaped, f"{op}_")(*arguments)
        assert torch.cuda.max_memory_allocated() == before
