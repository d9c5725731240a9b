"""Streams, graphs, huge tensors and bad data on CUDA."""

import pytest
import torch

import opforge_ops
from support.projects import ROOT, assert_identical, huge, needs_free_memory, run_python

FAULT = r"remainder: ZeroDivisionError.*\(self = 7, other = 0\)"
FAULTY_CALL = """
import torch, opforge_ops
x = torch.tensor([7], device="cuda")
opforge_ops.remainder(x, x - 7)
print("returned")
"""


def test_a_call_runs_on_the_current_stream(cuda):
    x = torch.zeros(1 << 20, device=cuda)
    expected = opforge_ops.digamma(x + 2)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(
            100_000_000
        )  # On another stream, the op would overtake the fill.
        actual = opforge_ops.digamma(x.fill_(2))
    torch.cuda.synchronize()
    assert_identical(actual, expected)


def test_a_graph_replays_on_new_data_even_if_it_holds_the_first_call(cuda):
    code = """
        import torch, opforge_ops
        a, b = torch.arange(1, 9, device="cuda"), torch.full([8], 3, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = opforge_ops.remainder(opforge_ops.remainder(a, b), 2)
        for divisor in (5, 0, 0):
            b.fill_(divisor)
            graph.replay()
            try:
                opforge_ops.synchronize()
                print(y.tolist())
            except RuntimeError as error:
                print("ZeroDivisionError" in str(error))
    """
    printed = run_python(code, path=[ROOT / "generated"]).stdout.splitlines()
    assert printed == [str([n % 5 % 2 for n in range(1, 9)]), "True", "True"]


def test_a_faulty_element_is_skipped_and_reported_once(cuda):
    a, b = torch.full([5000], 7, device=cuda), torch.full([5000], 4, device=cuda)
    b[::3] = 0
    fresh = opforge_ops.remainder(a, b)
    with pytest.raises(RuntimeError, match=FAULT):
        opforge_ops.synchronize()
    opforge_ops.remainder_(a, b)
    torch.cuda.synchronize()
    with pytest.raises(RuntimeError, match=FAULT):
        opforge_ops.digamma(torch.ones(1))
    opforge_ops.synchronize()
    assert_identical(fresh, torch.where(b == 0, 0, 3))
    assert_identical(a, torch.where(b == 0, 7, 3))


def test_a_call_that_can_fail_does_not_wait_for_the_device(cuda):
    a = torch.ones(9, dtype=torch.int64, device=cuda)
    opforge_ops.remainder(a, a)
    torch.cuda._sleep(1_000_000_000)
    opforge_ops.remainder(a, a)
    assert not torch.cuda.current_stream().query()
    opforge_ops.synchronize()


def test_blocking_launches_raise_in_the_call(cuda):
    env = {"CUDA_LAUNCH_BLOCKING": "1"}
    done = run_python(FAULTY_CALL, path=[ROOT / "generated"], env=env, check=False)
    assert (
        "returned" not in done.stdout and "RuntimeError: remainder: Zero" in done.stderr
    )


def test_a_fault_that_nobody_collected_fails_the_process(cuda):
    done = run_python(FAULTY_CALL, path=[ROOT / "generated"], check=False)
    assert (done.returncode, done.stdout) == (1, "returned\n")
    assert "never collected: remainder: Zero" in done.stderr


@pytest.mark.parametrize("arrange", ["flat", "misaligned", "by a row", "transposed"])
@huge
def test_more_than_two_billion_elements_are_all_right(cuda, arrange):
    needs_free_memory(16)
    side = 46_352  # Its square is just over 2**31.
    a, b = (
        torch.empty(side, side, dtype=torch.uint8, device=cuda).random_(1, 256)
        for _ in "ab"
    )
    a, b = {
        "flat": (a, b),
        "misaligned": (a.flatten()[1:], b.flatten()[:-1]),
        "by a row": (a, b[0]),
        "transposed": (a, b.t()),
    }[arrange]
    assert torch.equal(opforge_ops.remainder(a, b), a % b)


def test_only_the_result_is_allocated(cuda):
    a, b = torch.rand(2, 512, 512, device=cuda)
    for other in (b, b.t(), b[0], 2.5, torch.tensor(2.5)):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        size = opforge_ops.remainder(a, other).nbytes
        assert torch.cuda.max_memory_allocated() - before == size
