"""Nearest upsampling past CUDA's grid limits and past 32-bit offsets."""

import pytest
import torch

from support.projects import huge, needs_free_memory
from support.upsample_oracle import gradient, upsample

pytestmark = huge

CHUNK = 2**26
FIRST, LAST = "channels first", "channels last"


def whole_numbers(shape, layout, device):
    options = {"dtype": torch.bfloat16, "device": device}
    if layout == FIRST:
        return torch.empty(shape, **options).random_(256)
    return (
        torch.empty(shape[0], *shape[2:], shape[1], **options)
        .random_(256)
        .movedim(-1, 1)
    )


def chunks(x, y):
    """Ranges of the input's longest axis, each with the outputs that read it.

    Yields the axis, both ranges as a start and a length, and for each axis that changes
    its length, the source within the chunk of each output.
    """
    axis = x.shape.index(max(x.shape))
    length, new_length = x.shape[axis], y.shape[axis]
    step = max(1, length * CHUNK // max(x.numel(), y.numel()))
    for start in range(0, length, step):
        stop = min(start + step, length)
        first, last = (-(-i * new_length // length) for i in (start, stop))
        tables = {}
        for a, (old, new) in enumerate(zip(x.shape, y.shape, strict=True)):
            if old != new:
                begin, end, origin = (first, last, start) if a == axis else (0, new, 0)
                tables[a] = (
                    torch.arange(begin, end, device=x.device) * old // new - origin
                )
        yield axis, (start, stop - start), (first, last - first), tables


def assert_both_ways_right(shape, size, layout, device):
    x = whole_numbers(shape, layout, device)
    y = upsample(x, size)
    assert y.shape == (*shape[:2], *size)
    for axis, inputs, outputs, tables in chunks(x, y):
        expected = x.narrow(axis, *inputs).contiguous()
        for a, table in tables.items():
            expected = expected.index_select(a, table)
        assert torch.equal(y.narrow(axis, *outputs), expected), outputs

    upstream = y.random_(256)
    actual = gradient(x, upstream)
    for axis, inputs, outputs, tables in chunks(x, y):
        part = actual.narrow(axis, *inputs)
        total = upstream.narrow(axis, *outputs).float().contiguous()
        for a, table in tables.items():
            sizes = (*total.shape[:a], part.shape[a], *total.shape[a + 1 :])
            total = total.new_zeros(sizes).index_add_(a, table, total)
        assert torch.equal(part, total.bfloat16()), inputs


@pytest.mark.parametrize("layout", [FIRST, LAST])
@pytest.mark.parametrize(
    "shape",
    [(70_000, 1, 1, 1), (1, 1, 2**22, 1), (1, 3, 2**22, 1), (1, 3, 1, 2**22)],
    ids=str,
)
def test_one_axis_past_the_grid_limits(cuda, shape, layout):
    assert_both_ways_right(shape, [2 * n for n in shape[2:]], layout, cuda)


# The shape, the new size and the layout. One side or both pass 2**31 elements.
HUGE = [
    ((33, 64, 512, 512), (1024, 1024), LAST),
    ((33, 64, 512, 512), (1024, 1024), FIRST),
    ((33, 63, 1025, 1027), (701, 1539), LAST),
    ((33, 63, 1025, 1027), (701, 1539), FIRST),
    ((1, 1, 30_001, 30_011), (46_349, 46_351), FIRST),
    ((1, 3, 601, 600, 599), (901, 900, 899), LAST),
    ((1, 1, 2**30 + 7), (2**31 + 33,), FIRST),
    ((1, 1, 2**31 + 101), (2**31 + 33,), FIRST),
]


@pytest.mark.parametrize(("shape", "size", "layout"), HUGE, ids=str)
def test_more_than_two_billion_elements(cuda, shape, size, layout):
    # An axis this long may come with a table of as many 64-bit positions.
    needs_free_memory(66 if max(size) > 2**31 else 24)
    assert_both_ways_right(shape, size, layout, cuda)
