"""A call of each indexed op for each way that it is computed or differentiated."""

from dataclasses import dataclass
from typing import Any

import torch

import opforge_ops


@dataclass
class Call:
    op: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def tensors(self):
        return [a for a in self.arguments if torch.is_tensor(a)]

    @property
    def floats(self):
        return [tensor for tensor in self.tensors if tensor.is_floating_point()]

    def of_floats(self, *floats):
        given = iter(floats)
        arguments = (
            next(given) if torch.is_tensor(a) and a.is_floating_point() else a
            for a in self.arguments
        )
        return getattr(opforge_ops, self.op)(*arguments, **self.keywords)

    def with_gradients(self):
        """The result, and the gradients of its sum of squares."""
        floats = [tensor.detach().requires_grad_() for tensor in self.floats]
        result = self.of_floats(*floats)
        return result.detach(), *torch.autograd.grad(result, floats, result.detach())


def even(rows, shape):
    return torch.randint(rows, shape)


def skewed(rows, shape):
    return (rows ** torch.rand(shape)).floor().long().sub(1).clamp(0, rows - 1)


def calls(
    device,
    dtype=torch.float64,
    sizes=(4, 7, 3),
    index_dtype=torch.int64,
    spread=even,
):
    """By name, for `count` indices into `rows` rows of some width."""
    rows, count, width = sizes

    def values(*shape):
        return torch.randn(shape).to(device, dtype)

    def indices(*shape):
        return spread(rows, shape).to(device, index_dtype)

    def call(op, *arguments, **keywords):
        return Call(op, arguments, keywords)

    table, source, index = values(rows, width), values(count, width), indices(count)
    expanded, each = index[:, None].expand(count, width), indices(count, width)
    factors, bags = values(count), max(count // 8, 3)
    edges = (
        torch.randint(count, (bags,)).sort().values.index_fill(0, torch.tensor(0), 0)
    )
    bagged = ("embedding_bag", table, index, edges.to(device, index_dtype))
    return {
        "index_select": call("index_select", table, 0, index),
        "index_select last": call("index_select", values(width, rows), -1, index),
        "index_add": call("index_add", table, 0, index, source, alpha=-1.5),
        "index_add last": call(
            "index_add", values(width, rows), 1, index, values(width, count)
        ),
        "gather": call("gather", table, 0, each[:, 1:]),
        "gather expanded": call("gather", table, 0, expanded),
        "scatter_add": call("scatter_add", table, 0, each[1:, 1:], source),
        "scatter_add expanded": call("scatter_add", table, 0, expanded, source),
        "scatter_add flat": call("scatter_add", values(rows), 0, index, factors),
        "bincount": call("bincount", index, factors, 2),
        "embedding": call("embedding", table, index[None]),
        "bag sum": call(*bagged, "sum", factors, padding_idx=1),
        "bag mean": call(*bagged, "mean", include_last_offset=True, padding_idx=-1),
        "bag max": call(*bagged, "max", padding_idx=1),
        "bag rows": call("embedding_bag", table, indices(bags, 4)),
        # The gradients of these are not their derivatives, by design.
        "embedding padded": call("embedding", table, index, 1),
        "embedding scaled": call("embedding", table, index, 1, True),
        "bag scaled": call(*bagged, "sum", factors, scale_grad_by_freq=True),
    }


NAMES = list(calls("cpu"))
