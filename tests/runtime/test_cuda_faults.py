"""What bad data on CUDA leaves in tensors, and what it does to the process."""

import textwrap
from math import nan
from pathlib import Path

import pytest
import torch

from conftest import CUDA_SETTINGS, needs_gpu
from support.projects import assert_identical, run_python

BF16 = torch.bfloat16


# The CPU raises in the call, and leaves nothing to look at.
on_cuda = pytest.mark.parametrize(
    "device",
    [pytest.param(name, marks=needs_gpu) for name in CUDA_SETTINGS],
    indirect=True,
)


def after_fault(library, result):
    with pytest.raises(RuntimeError, match=r"out of range|zero"):
        library.synchronize()
    library.synchronize()
    return result


@pytest.mark.parametrize("dtype", [torch.float16, BF16, torch.float32], ids=str)
@on_cuda
def test_a_faulty_float_is_nan_unless_it_is_an_input(checked, device, dtype):
    x = torch.full([5000], 6, dtype=dtype, device=device)
    y = torch.full_like(x, 2)
    y[::3] = 0
    marked, kept = (torch.where(y == 0, value, x / 2) for value in (nan, 6))
    assert_identical(after_fault(checked, checked.ratio(x, y)), marked)
    assert_identical(after_fault(checked, checked.ratio(x, y, out=x + 1)), marked)
    assert_identical(after_fault(checked, checked.ratio_(x.clone(), y)), kept)
    assert_identical(after_fault(checked, checked.ratio_(x.clone(), y.float())), kept)
    assert_identical(after_fault(checked, checked.ratio(x, y, out=x)), kept)


@on_cuda
def test_an_integer_target_of_another_dtype_keeps_its_values(checked, device):
    x = torch.tensor([7, 7], dtype=torch.int32, device=device)
    checked.modulo_(x, torch.tensor([4, 0], device=device))
    assert after_fault(checked, x).tolist() == [3, 7]


@on_cuda
def test_a_faulty_row_is_nan_and_so_is_the_gradient(checked, device):
    x = torch.rand(5, 40, device=device, requires_grad=True)
    index = torch.tensor([1, 9, 4], device=device)
    rows = after_fault(checked, checked.take(x, index))
    expected = x.detach()[index % 5]
    expected[1] = nan
    assert_identical(rows.detach(), expected)
    rows.backward(torch.ones_like(rows))
    assert after_fault(checked, x.grad).isnan().all()


@pytest.mark.parametrize("length", [3, 500, 70_000])
@on_cuda
def test_a_sum_with_a_faulty_term_is_nan_but_in_a_target(checked, device, length):
    x, table = torch.ones(3, device=device), torch.ones(4, device=device)
    index = torch.randint(4, (3, length), device=device)
    index[1, -1] = 4
    found = after_fault(checked, checked.add_picks(x, table, index))
    assert_identical(found, x.new_tensor([length + 1, nan, length + 1]))
    checked.add_picks_(x, table, index)
    assert after_fault(checked, x).tolist() == [length + 1, length, length + 1]


@pytest.mark.parametrize("rows", [3, 20_000])
@on_cuda
def test_a_term_with_no_cell_spoils_all_of_a_new_result(checked, device, rows):
    x, source = (torch.ones(n, 6, dtype=BF16, device=device) for n in (rows, 2))
    bad, good = (torch.tensor([1, last], device=device) for last in (rows, 2))
    assert after_fault(checked, checked.add_rows(x, bad, source)).isnan().all()
    wide = torch.zeros(rows, 12, dtype=BF16, device=device)
    after_fault(checked, checked.add_rows(x, bad, source, out=wide[:, ::2]))
    assert wide[:, ::2].isnan().all() and wide[:, 1::2].eq(0).all()
    assert_identical(checked.add_rows(x, good, source), x.index_add(0, good, source))
    skipping = x.index_add(0, bad[:1], source[:1])
    y = x.clone()
    assert_identical(after_fault(checked, checked.add_rows_(y, bad, source)), skipping)
    assert_identical(
        after_fault(checked, checked.add_rows(x, bad, source, out=x)), skipping
    )


def run(library, code):
    start = """
        import sys, torch
        x = torch.ones(3, 2, dtype=torch.bfloat16, device="cuda")
        good, bad = (torch.tensor([0, 1, last], device="cuda") for last in (2, 9))
        table = x.float()
        # Loading a kernel may wait for the device.
        torch.cuda._sleep(1)
        x.isnan().all().item()
        # After CUDA has started, so that the kernels would be unloaded before it stops.
        import checked
    """
    whole = textwrap.dedent(start) + textwrap.dedent(code)
    path = [Path(library.__file__).parent.parent]
    return run_python(whole, path=path, check=False, timeout=120)


def test_a_graph_that_holds_the_first_call_is_spoilt_only_by_bad_data(checked, cuda):
    code = """
        index, graph = good.clone(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = checked.add_rows(x, index, x)
            checked.synchronize()
        for given in (bad, good):
            index.copy_(given)
            graph.replay()
            try:
                checked.synchronize()
            except RuntimeError:
                print("raised")
            print(y[0, 0].item())
        index.copy_(bad)
        torch.cuda._sleep(200_000_000)
        graph.replay()
    """
    done = run(checked, code)
    assert (done.returncode, done.stdout.split()) == (1, ["raised", "nan", "2.0"])
    assert "never collected: add_rows: index 9" in done.stderr


@pytest.mark.parametrize("stream", ["default_stream", "Stream"])
def test_a_last_call_that_has_not_finished_fails_the_process(checked, cuda, stream):
    code = f"""
        with torch.cuda.stream(torch.cuda.{stream}()):
            checked.take(table, good)
            torch.cuda._sleep(1_400_000_000)
            checked.take(table, bad)
            print(torch.cuda.current_stream().query())
    """
    done = run(checked, code)
    assert (done.returncode, done.stdout) == (1, "False\n")
    assert "never collected: take: index 9" in done.stderr


# It sleeps for minutes, so a process that waited would run out of time.
ENDLESS = "torch.cuda._sleep(1 << 39)"


@pytest.mark.parametrize(
    ("code", "status", "is_unchecked"),
    [
        (ENDLESS, 0, False),
        (f"{ENDLESS}; checked.take(table, good)", 0, True),
        (f"{ENDLESS}; checked.take(table, bad); sys.exit(7)", 7, False),
    ],
    ids=["later work", "earlier work", "a crash"],
)
def test_an_exit_does_not_wait_for_other_work(
    checked, cuda, code, status, is_unchecked
):
    done = run(checked, f"checked.take(table, good); {code}")
    assert (done.returncode, "unchecked" in done.stderr) == (status, is_unchecked)
