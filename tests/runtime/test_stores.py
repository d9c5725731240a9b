"""Where indices repeat, the last store in loop order wins, on every device."""

import pytest
import torch

from support.projects import assert_identical, load_library
from support.simulator import load_simulated

# Targets, stores and row length: long runs, keys that a GPU hashes, and many keys.
SIZES = [(3, 70, 1), (5000, 500, 3), (700, 5000, 67), (1, 1, 1), (4, 0, 2)]


@pytest.fixture(scope="module")
def stores():
    return load_library("stores")


def called(library, op, device, *arguments):
    moved = (a.to(device) if torch.is_tensor(a) else a for a in arguments)
    results = getattr(library, op)(*moved)
    library.synchronize()
    return [r.cpu() for r in (results if isinstance(results, tuple) else [results])]


def offsets_of(count, segments):
    inner = torch.randint(count + 1, (segments - 1,)).sort().values
    return torch.cat([torch.tensor([0]), inner, torch.tensor([count])])


def check_rows_of_two_tensors(stores, device, size, count, width):
    caches = torch.randn(2, size, 2, width).bfloat16()
    rows = torch.randn(2, count, 2, width).bfloat16()
    slots = torch.randint(-1, size, (count,))
    actual = called(stores, "write_rows", device, *caches, *rows, slots)
    for n, slot in enumerate(slots.tolist()):
        if slot >= 0:
            caches[:, slot] = rows[:, n]
    assert_identical(torch.stack(actual), caches)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("threads", [1, 3])
def test_rows_of_two_tensors(stores, device, set_threads, threads, sizes):
    set_threads(threads)
    check_rows_of_two_tensors(stores, device, *sizes)


@pytest.mark.parametrize("has_wide_slots", ["0", "1"])
def test_the_same_on_the_simulator(monkeypatch, has_wide_slots):
    monkeypatch.setenv("OPFORGE_CUDA_FORCE_64BIT", has_wide_slots)
    for size, count, width in SIZES:
        simulated = load_simulated("stores")
        check_rows_of_two_tensors(simulated, "cpu", size, count, min(width, 5))


# A GPU applies the first few in turn, and lists the keys of the others.
@pytest.mark.parametrize(
    ("size", "count", "width"), [*SIZES, (700, 9000, 67), (90_000, 5000, 1)]
)
def test_only_a_winner_has_a_gradient(stores, device, size, count, width):
    x, source = torch.randn(size, width), torch.randn(count, width)
    index = torch.randint(size, (count, width))
    turns = torch.arange(count)[:, None].expand(count, width) + size
    last = torch.arange(size)[:, None].repeat(1, width)
    last.scatter_reduce_(0, index, turns, "amax")
    inputs, seed = (x.requires_grad_(), source.requires_grad_()), torch.randn_like(x)

    expected = torch.cat(inputs).gather(0, last)
    [actual] = called(stores, "put", device, x, index.int(), source)
    assert_identical(actual, expected)
    gradients = (torch.autograd.grad(y, inputs, seed) for y in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize(("size", "count", "width"), SIZES)
def test_pages_of_ragged_sequences(stores, device, size, count, width):
    cache, source = torch.randn(size, 4, width), torch.randn(count, width)
    table, offsets = torch.randint(size, (5, count // 4 + 1)), offsets_of(count, 5)
    [actual] = called(stores, "write_pages", device, cache, table, offsets, source)
    for pages, rows in zip(table, source.split(offsets.diff().tolist()), strict=True):
        for at, row in enumerate(rows):
            cache[pages[at // 4], at % 4] = row
    assert_identical(actual, cache)


@pytest.mark.parametrize("count", [0, 5, 20_000])
def test_one_constant(stores, device, count):
    x, index = torch.randn(count), torch.randint(9000, (count,))
    seen, any_large = called(stores, "mark", device, x, index, 9000)
    assert torch.equal(seen, index.bincount(minlength=9000) > 0)
    assert any_large.item() == (x > 3).any().item()


def test_segments(stores, device):
    x, offsets = torch.randn(300, 19), offsets_of(300, 40)
    [actual] = called(stores, "running_sums", device, x, offsets)
    expected = [part.cumsum(0) for part in x.split(offsets.diff().tolist())]
    torch.testing.assert_close(actual, torch.cat(expected))
    with pytest.raises(RuntimeError, match="offsets must not fall, but 2 follows 5"):
        called(stores, "running_sums", device, x, torch.tensor([0, 5, 2, 9]))


def test_a_bad_index_is_an_error(stores, device):
    x, source = torch.zeros(4, 2), torch.ones(3, 2)
    index = torch.tensor([[0, 1], [2, 4], [0, 0]], dtype=torch.int32)
    with pytest.raises(RuntimeError, match="index 4 is out of range for result"):
        called(stores, "put", device, x, index, source)
    with pytest.raises(RuntimeError, match="index 4 is out of range for result"):
        stores.put_(x, index, source)
    assert not x.any()
