"""What each of two gloo ranks runs for test_distributed.py. It prints what passed."""

import sys

import torch
import torch.distributed as dist
from torch import nn

import opforge_ops

RANK, STORE = int(sys.argv[1]), sys.argv[2]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.rand(5, 3) + 1)

    def forward(self, index):
        return opforge_ops.digamma(opforge_ops.embedding(self.table, index)).sum()


def ddp_averages_gradients():
    batches, model = torch.tensor([[0, 4, 4], [1, 4, 0]]), Model()
    [total] = torch.autograd.grad(model.table[batches].digamma().sum(), model.table)
    parallel = nn.parallel.DistributedDataParallel(model)
    parallel(batches[RANK]).backward()
    torch.testing.assert_close(model.table.grad, total / 2)


def sharded(op, reference, tensors, placements, expected):
    """Values and gradients are right, and the forward needs no communication."""
    from torch.distributed.tensor import distribute_tensor, init_device_mesh
    from torch.distributed.tensor.debug import CommDebugMode

    mesh = init_device_mesh("cpu", (2,))
    tensors = [t.clone().requires_grad_(t.is_floating_point()) for t in tensors]
    spread = [
        distribute_tensor(t.detach(), mesh, [p]).requires_grad_(t.requires_grad)
        for t, p in zip(tensors, placements, strict=True)
    ]
    with CommDebugMode() as mode:
        result = op(*spread)
    if expected:
        assert (result.placements, mode.get_total_counts()) == ((expected,), 0)
    whole, right = result.full_tensor(), reference(*tensors)
    torch.testing.assert_close(whole, right)
    whole.sin().sum().backward()
    right.sin().sum().backward()
    for ours, theirs in zip(spread, tensors, strict=True):
        if theirs.requires_grad:
            torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)


def pointwise_ops_keep_any_sharding():
    from torch.distributed.tensor import Replicate, Shard

    x, row = torch.rand(5, 4).double() * 9, torch.rand(4).double() + 1
    for op, reference, tensors, placements, expected in (
        (opforge_ops.digamma, torch.digamma, [x], [Shard(1)], Shard(1)),
        (opforge_ops.fmod, torch.fmod, [x, row], [Shard(0), Replicate()], Shard(0)),
        (opforge_ops.fmod, torch.fmod, [x, row], [Shard(1), Shard(0)], Shard(1)),
        (opforge_ops.fmod, torch.fmod, [x, x + 1], [Shard(0), Shard(1)], None),
        (
            lambda x: opforge_ops.remainder_(x * 1, 2.5),
            lambda x: x % 2.5,
            *([x], [Shard(0)], Shard(0)),
        ),
    ):
        sharded(op, reference, tensors, placements, expected)


def kernels_keep_independent_axes():
    from torch.distributed.tensor import Replicate, Shard

    x, index = torch.rand(5, 4, 3), torch.tensor([3, 0, 3])
    for dim, placements, expected in (
        (1, [Shard(0), Replicate()], Shard(0)),
        (1, [Shard(2), Replicate()], Shard(2)),
        (0, [Replicate(), Shard(0)], Shard(0)),
        (1, [Shard(1), Replicate()], None),
    ):
        ops = [
            lambda x, i, module=module, dim=dim: module.index_select(x, dim, i)
            for module in (opforge_ops, torch)
        ]
        sharded(*ops, [x, index], placements, expected)
    for size in (6, 9):
        sharded(
            lambda x, size=size: opforge_ops.upsample_nearest1d(x, [size]),
            lambda x, size=size: x.repeat_interleave(size // 3, 2),
            *([x], [Shard(0)], Shard(0)),
        )


def a_sum_over_the_cut_axis_is_partial():
    from torch.distributed.tensor import Partial, Shard

    rows, index = torch.rand(6, 3), torch.tensor([0, 1, 1, 3, 0, 1])
    sharded(
        lambda rows, i: torch.ops.opforge_ops._embedding_backward(rows, i, 4, -1),
        lambda rows, i: rows.new_zeros(4, 3).index_add(0, i, rows),
        *([rows, index], [Shard(0), Shard(0)], Partial()),
    )


assert "torch.distributed.tensor" not in sys.modules
dist.init_process_group("gloo", f"file://{STORE}", rank=RANK, world_size=2)
for case in (
    ddp_averages_gradients,
    pointwise_ops_keep_any_sharding,
    kernels_keep_independent_axes,
    a_sum_over_the_cut_axis_is_partial,
):
    torch.manual_seed(0)
    case()
    print(case.__name__)
dist.destroy_process_group()
