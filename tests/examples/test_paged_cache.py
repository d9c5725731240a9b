"""examples/paged_cache agrees with an indexed assignment."""

import pytest
import torch

from opforge.bench.timing import CpuMeter
from support.examples import marks
from support.projects import assert_identical, load_library

pytestmark = marks("paged_cache")

PAGES, PAGE, HEADS, WIDTH = 64, 16, 3, 40


def tokens(count, device, dtype=torch.float32):
    """Keys and values that are slices of one projection, as a model's are."""
    return torch.randn(count, 3, HEADS, WIDTH).to(device, dtype).unbind(1)[1:]


def empty_cache(device, dtype=torch.float32):
    return torch.zeros(2, PAGES, PAGE, HEADS, WIDTH, device=device, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_tokens_go_to_their_slots_and_padding_nowhere(device, dtype):
    key, value = tokens(37, device, dtype)
    slots = torch.randperm(PAGES * PAGE)[:37].to(device)
    slots[::5] = -1
    cache, expected = empty_cache(device, dtype), empty_cache(device, dtype)
    load_library("paged_cache").write(key, value, *cache, slots)
    kept = slots >= 0
    expected.flatten(1, 2)[:, slots[kept]] = torch.stack([key, value])[:, kept]
    assert_identical(cache, expected)


def test_the_last_token_of_a_slot_wins(device):
    (key, value), cache = tokens(3, device), empty_cache(device)
    slots = torch.tensor([PAGE + 2] * 3, device=device)
    load_library("paged_cache").write(key, value, *cache, slots)
    assert_identical(cache[:, 1, 2], torch.stack([key[2], value[2]]))


def test_a_slot_past_the_cache_writes_nothing():
    cache, slots = empty_cache("cpu"), torch.tensor([0, PAGES * PAGE])
    with pytest.raises(RuntimeError, match=f"where Pages is {PAGES}"):
        load_library("paged_cache").write(*tokens(2, "cpu"), *cache, slots)
    assert not cache.any()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_nothing_of_the_size_of_the_cache_is_allocated(is_compiled):
    write = load_library("paged_cache").write
    if is_compiled:
        write = torch.compile(write, fullgraph=True)
    (key, value), slots = tokens(4, "cpu"), torch.arange(4)
    keys, values = (half.clone() for half in empty_cache("cpu"))
    write(key, value, keys, values, slots + PAGE)
    peak = CpuMeter().peak_bytes(lambda: write(key, value, keys, values, slots))
    assert peak < keys.nbytes / 100
    assert_identical(keys[0, :4], key)
