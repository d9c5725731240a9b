"""A few terms in a large table of halves are summed as many are, but cost less."""

import pytest
import torch

import opforge_ops
from opforge.bench.timing import CpuMeter

ROWS = 3000
pytestmark = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def few(*shape):
    """They repeat, and include both ends of the table."""
    keys = torch.tensor([0, 1, 2, 77, 1500, ROWS - 1])
    return keys[torch.randint(len(keys), shape)]


def assert_rounded_once(op, *arguments):
    """In float32, the same terms are added in the same order."""
    wide = [
        a.float() if getattr(a, "is_floating_point", bool)() else a for a in arguments
    ]
    expected = op(*wide).to(arguments[0].dtype)
    assert torch.equal(op(*arguments), expected)


@pytest.mark.parametrize("op", [opforge_ops.index_add, opforge_ops.index_add_])
@pytest.mark.parametrize("dim", range(3))
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 0, 2)], ids=str)
def test_slices_along_any_axis(dtype, op, dim, order):
    def drawn(length):
        shape = [2, 37]
        shape.insert(dim, length)
        stored = torch.randn([shape[axis] for axis in order]).to(dtype)
        return stored.movedim((0, 1, 2), order)

    for index in (few(20)[::2], few(10).int(), few(1).expand(10), few(0)):
        assert_rounded_once(op, drawn(ROWS), dim, index, drawn(len(index)))


@pytest.mark.parametrize("op", [opforge_ops.scatter_add, opforge_ops.scatter_add_])
def test_an_index_may_be_expanded_or_cover_a_corner(dtype, op):
    for index in (few(9, 1).expand(9, 40), few(3, 17), few(5, 2).t()):
        table, source = (torch.randn(n, 40).to(dtype) for n in (ROWS, 9))
        assert_rounded_once(op, table, 0, index, source)


@pytest.mark.parametrize("padding", [0, 1, 77])
def test_keys_that_have_another_use_keep_their_values(dtype, padding):
    backward = torch.ops.opforge_ops._embedding_backward
    assert_rounded_once(backward, torch.randn(30, 40).to(dtype), few(30), ROWS, padding)


@pytest.mark.parametrize("bad", [-1, ROWS])
def test_a_bad_index_is_named_and_changes_nothing(dtype, bad):
    table, source = torch.zeros(ROWS, 40, dtype=dtype), torch.ones(2, 40, dtype=dtype)
    for op in (opforge_ops.index_add, opforge_ops.index_add_):
        with pytest.raises(RuntimeError, match=f"index {bad} is out of range.* {ROWS}"):
            op(table, 0, torch.tensor([5, bad]), source)
    assert not table.any()


def test_only_the_listed_rows_are_copied(dtype):
    table, source = torch.zeros(ROWS, 40, dtype=dtype), torch.ones(9, 40, dtype=dtype)
    index = few(9)
    peak = CpuMeter().peak_bytes(
        lambda: opforge_ops.index_add_(table, 0, index, source)
    )
    assert 0 < peak < 4 * source.nbytes
