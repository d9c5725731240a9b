"""Calls of the ops of examples/real_ops, each beside its plain formula."""

import torch

from benchmarks import formulas
from support.comparisons import placed


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64)


def boxes():
    """One inside, one over the edge, one under a pixel wide, and one outside."""
    corners = [
        [0, 2.3, 1.6, 14.4, 12.3],
        [1, -5.3, 7.4, 9.7, 26.5],
        [1, 6.3, 6.6, 7.2, 7.4],
        [0, 60, 60, 70.5, 71],
    ]
    return torch.tensor(corners, dtype=torch.float64)


def sequences():
    return (torch.rand(2, 37) < 0.2).cumsum(1).int()


def positions():
    return torch.randint(4, (2, 5))


def labels():
    return torch.tensor([0, 19, 7, 7, 18])


CALLS = {
    "rms_norm": lambda: (rand(3, 5, 37), rand(37)),
    "rms_norm of many rows": lambda: (rand(1500, 70), rand(70), 0.1),
    "rms_norm of aligned rows": lambda: (rand(21, 4104), rand(4104)),
    "rms_norm of long rows": lambda: (rand(2, 70_000), rand(70_000)),
    "rms_norm transposed": lambda: (rand(37, 90).T, rand(37)),
    "silu_and_mul": lambda: (rand(3, 2, 38),),
    "rotary": lambda: (rand(2, 5, 3, 36), positions(), rand(6, 36)),
    "rotary in part": lambda: (rand(2, 5, 3, 41), positions(), rand(6, 36)),
    "rotary of pairs": lambda: (rand(2, 5, 3, 36), positions(), rand(6, 36), False),
    "causal_conv1d": lambda: (rand(2, 3, 37), rand(3, 4), rand(3), None, True),
    "causal_conv1d wide": lambda: (rand(2, 3, 37), rand(3, 7)),
    "causal_conv1d of sequences": lambda: (
        rand(2, 37, 19).transpose(1, 2),
        *(rand(19, 3), rand(19), sequences(), True),
    ),
    "sigmoid_focal_loss": lambda: (3 * rand(5, 19), labels()),
    "sigmoid_focal_loss weighted": lambda: (rand(5, 19), labels(), 1.5, 0.4, rand(19)),
    "roi_align": lambda: (rand(2, 19, 9, 11), boxes(), 0.5, 3, 2, 2, True),
    "roi_align adaptive": lambda: (rand(2, 3, 9, 11), boxes(), 0.5, 3, 2, 0, False),
    "lif": lambda: (2 * rand(7, 2, 19), rand(2, 19)),
    "lif detached": lambda: (2 * rand(7, 19), rand(19), 3.0, 0.5, None, True),
}


def case(real_ops, name, device, dtype=torch.float64):
    op = name.split()[0]
    arguments = placed(CALLS[name](), dtype, device)
    return getattr(real_ops, op), getattr(formulas, op), arguments
