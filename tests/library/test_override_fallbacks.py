"""`override()` lists the calls that it leaves to torch, or refuses to leave them."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import opforge_ops


class Wrapped(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return op(args[0].inner, *args[1:], **kwargs)


INDEX = torch.tensor([1, 0])
REFUSED = {
    "aten::cumsum: a tensor is complex": lambda: torch.tensor([1j, 2]).cumsum(0),
    "aten::index_select: a tensor is sparse": lambda: (
        torch.eye(2).to_sparse().index_select(0, INDEX).to_dense()
    ),
    "aten::cumsum: a tensor is of a subclass": lambda: Wrapped(torch.ones(2)).cumsum(0),
    "aten::index_select: .*e5m2": lambda: (
        torch.ones(2).to(torch.float8_e5m2).index_select(0, INDEX).float()
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_fallback_is_listed_once_with_its_reason(case):
    expected = REFUSED[case]()
    with opforge_ops.override() as fallbacks:
        for _ in range(2):
            assert torch.equal(REFUSED[case](), expected)
    [(op, reason)] = fallbacks
    assert re.match(case, f"{op}: {reason}")


@pytest.mark.parametrize("case", REFUSED)
def test_a_strict_block_raises_instead(case):
    op, _, reason = case.partition(": ")
    with opforge_ops.override(strict=True) as fallbacks:
        with pytest.raises(RuntimeError, match=f"strict.* {op} .*({reason})"):
            REFUSED[case]()
        assert torch.ones(2).cumsum(0).tolist() == [1, 2]
    assert fallbacks == []


def test_a_strict_block_leaves_the_target_of_a_refused_call_alone():
    z = torch.zeros(2, dtype=torch.complex64)
    with (
        opforge_ops.override(strict=True),
        pytest.raises(RuntimeError, match="complex"),
    ):
        z.index_add_(0, INDEX, z + 1)
    assert z.tolist() == [0, 0]


def test_each_block_lists_what_happens_in_any_thread_while_it_is_open():
    z = torch.ones(1, 2, dtype=torch.complex64)
    with opforge_ops.override() as outer:
        z.cumsum(0)
        with opforge_ops.override() as inner, ThreadPoolExecutor() as pool:
            pool.submit(F.pad, z, [1, 1], "reflect").result()
    z.index_select(1, INDEX)
    assert [each.op for each in inner] == ["aten::reflection_pad1d"]
    assert [each.op for each in outer] == ["aten::cumsum", "aten::reflection_pad1d"]


def test_strictness_ends_with_its_block():
    z = torch.tensor([1j])
    with opforge_ops.override() as fallbacks:
        refused = pytest.raises(RuntimeError, match="strict")
        with opforge_ops.override(strict=True), opforge_ops.override(), refused:
            z.cumsum(0)
        assert z.cumsum(0).tolist() == [1j]
    assert len(fallbacks) == 1


def test_a_call_that_torch_refuses_too_gets_torchs_error_and_is_not_listed():
    refused = pytest.raises(RuntimeError, match="Padding size should be less")
    with opforge_ops.override() as fallbacks, refused:
        F.pad(torch.ones(1, 2), [2, 2], "reflect")
    assert fallbacks == []
