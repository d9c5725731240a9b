"""Two models in plain torch, each with a batch to train on."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Task = tuple[nn.Module, tuple[Tensor, ...], Tensor]
"""A model, its inputs, and what it should give."""


class GraphNetwork(nn.Module):
    """Each layer sends messages along the edges, and averages them at each node."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.head = nn.Linear(width, 1)

    def forward(self, x: Tensor, senders: Tensor, receivers: Tensor) -> Tensor:
        ones = x.new_ones(len(receivers), 1)
        degree = x.new_ones(len(x), 1).index_add(0, receivers, ones)
        for layer in self.layers:
            messages = layer(x).index_select(0, senders)
            x = F.relu(x.index_add(0, receivers, messages) / degree)
        result: Tensor = self.head(x)
        return result


class UNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.down = nn.ModuleList(nn.Conv2d(width, width, 3, 2, 1) for _ in range(3))
        self.up = nn.ModuleList(nn.Conv2d(2 * width, width, 3, 1, 1) for _ in range(3))
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, image: Tensor) -> Tensor:
        x, skipped = F.relu(self.stem(image)), []
        for layer in self.down:
            skipped.append(x)
            x = F.relu(layer(x))
        for layer, skip in zip(self.up, reversed(skipped), strict=True):
            x = F.interpolate(x, size=skip.shape[2:], mode="nearest")
            x = F.relu(layer(torch.cat([x, skip], 1)))
        result: Tensor = self.head(x)
        return result


def graph_task(is_small: bool) -> Task:
    nodes, edges, width = (200, 4000, 8) if is_small else (100_000, 2**20, 128)
    # As in most real graphs, a few nodes have most of the edges.
    senders, receivers = (
        (nodes ** torch.rand(2, edges)).long().sub(1).clamp(0, nodes - 1)
    )
    x = torch.randn(nodes, width)
    return GraphNetwork(width), (x, senders, receivers), x.mean(1, keepdim=True)


def image_task(is_small: bool) -> Task:
    batch, side, width = (2, 16, 4) if is_small else (16, 256, 64)
    images = torch.randn(batch, 3, side, side)
    return UNet(width), (images,), images.amax(1, keepdim=True)


TASKS = {"graph network": graph_task, "U-Net": image_task}
