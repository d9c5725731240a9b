"""Entering and leaving `override()`, and the errors that pass through it."""

import ctypes
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from support.projects import load_library


@pytest.fixture(scope="module")
def calls():
    return load_library("calls")


def allocated_bytes():
    class Statistics(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    statistics = ctypes.CDLL(None).mallinfo2
    statistics.restype = Statistics
    counts = statistics().counts
    return counts[4] + counts[7]  # Mapped, and in the heap.


def test_blocks_leak_nothing(calls):
    def enter(times):
        for _ in range(times):
            with calls.override():
                assert F.gelu(torch.zeros(1)).item() == 100

    enter(100)
    before = allocated_bytes()
    enter(1000)
    assert allocated_bytes() - before < 32_000


def test_a_kernel_that_was_registered_between_blocks_is_fallen_back_to(calls):
    x = torch.zeros(1, dtype=torch.float64)
    with calls.override():
        assert F.gelu(x).item() == 0
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("gelu", lambda x, **_: x + 7, "CPU")
        with calls.override():
            assert F.gelu(x).item() == 7
    with calls.override():
        assert F.gelu(x).item() == 0


def test_the_blocks_of_two_libraries_may_end_in_any_order(calls, handwritten):
    first, second = calls.override(), handwritten.override()
    x = torch.zeros(1)
    first.__enter__()
    with second:
        assert x.tanh().item() == 100
        first.__exit__(None, None, None)
        assert x.tanh().item() == 100
        assert x.double().tanh().item() == 0
    assert x.tanh().item() == 0


def test_an_in_place_call_falls_back_over_a_shape(calls, device):
    x, index = torch.zeros(2, 2, device=device), torch.tensor([[1, 0]], device=device)
    with calls.override():
        x.scatter_reduce_(0, index, x.new_ones(1, 2), "amax")
    assert x.tolist() == [[0, 1], [1, 0]]


def test_an_error_after_the_write_is_raised_and_nothing_is_written_twice(calls):
    def refuse(tensor):
        if tensor.item() > 100:  # Only our result is.
            torch.ops.aten.view(tensor, [5])
        return tensor

    x = torch.full([1], 4.0, requires_grad=True).clone()
    hooks = torch.autograd.graph.saved_tensors_hooks(refuse, lambda tensor: tensor)
    with calls.override(), hooks, pytest.raises(RuntimeError, match="is invalid"):
        x.sqrt_()
    assert x.item() == 102


def test_a_hand_written_kernels_error_is_no_refusal(calls):
    with calls.override():
        assert torch.tensor([4.0]).sqrt().item() == 102
        assert torch.tensor([4.0], dtype=torch.float64).sqrt().item() == 2
        for root in (torch.sqrt, torch.sqrt_):
            with pytest.raises(ValueError, match="a negative number has no root"):
                root(torch.tensor([-1.0]))


def test_a_hand_written_in_place_form_is_not_autocast(calls):
    x = torch.tensor([2.0])
    expected = x.sqrt() + 100
    with torch.autocast("cpu"):
        assert calls.sqrt(x).dtype == torch.bfloat16
        assert torch.equal(calls.sqrt_(x), expected)


@pytest.mark.parametrize("backward", ["inside", "outside"])
@pytest.mark.parametrize("forward", ["inside", "outside", "in the function"])
def test_a_checkpoint_recomputes_with_the_same_ops(calls, device, forward, backward):
    def block(is_wanted):
        return calls.override() if is_wanted else nullcontext()

    def function(x):
        with block(forward == "in the function"):
            return F.leaky_relu(x).square()

    x = torch.ones(1, device=device, requires_grad=True)
    with block(forward == "inside"):
        y = checkpoint(function, x, use_reentrant=False)
    with block(backward == "inside"):
        for _ in range(2):
            (gradient,) = torch.autograd.grad(y, x, retain_graph=True)
            assert gradient.item() == (2 if forward == "outside" else 202)
        assert F.leaky_relu(x).item() == (101 if backward == "inside" else 1)


def bad_call(cuda):
    return F.leaky_relu(torch.full([3], 60.0, device=cuda))


def test_leaving_the_outermost_block_raises_a_cuda_fault(calls, cuda):
    reached = []
    with pytest.raises(RuntimeError, match="input is too large"), calls.override():
        with calls.override():
            bad_call(cuda)
        reached.append("the outer block's end")
    assert reached
    assert bad_call(cuda).tolist() == [60] * 3
    calls.synchronize()


def test_a_cuda_fault_does_not_mask_another_exception(calls, cuda):
    with pytest.raises(KeyError), calls.override():
        bad_call(cuda)
        raise KeyError
    with pytest.raises(RuntimeError, match="input is too large"):
        calls.synchronize()


def test_a_block_may_end_while_a_cuda_graph_is_captured(calls, cuda):
    x, graph = torch.ones(3, device=cuda), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), calls.override():
        y = F.leaky_relu(x)
    graph.replay()
    assert y.tolist() == [101] * 3
