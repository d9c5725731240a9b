"""Models in plain torch, each with a batch to train on."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Task(NamedTuple):
    model: nn.Module
    inputs: tuple[Tensor, ...]
    target: Tensor
    loss: Callable[[Tensor, Tensor], Tensor] = F.mse_loss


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


class Segmenter(nn.Module):
    """Pools its features at several scales, and gives each pixel a class."""

    SCALES = (2, 3, 6)

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(3, width, 3, 2, 1), nn.ReLU()),
            *(nn.Conv2d(width, width, 3, 2, 1), nn.ReLU()),
        )
        self.scales = nn.ModuleList(nn.Conv2d(width, width, 1) for _ in self.SCALES)
        self.head = nn.Conv2d((1 + len(self.SCALES)) * width, classes, 3, padding=1)

    def forward(self, image: Tensor) -> Tensor:
        x = self.features(image)
        parts = [x]
        for layer, size in zip(self.scales, self.SCALES, strict=True):
            pooled = F.relu(layer(F.adaptive_avg_pool2d(x, size)))
            parts.append(F.interpolate(pooled, x.shape[2:], mode="bilinear"))
        scores = self.head(torch.cat(parts, 1))
        result: Tensor = F.interpolate(scores, image.shape[2:], mode="bilinear")
        return result


class SpatialTransformer(nn.Module):
    """Learns the affine map that brings its features into place."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, width, 5, padding=2, padding_mode="reflect")
        self.locate = nn.Linear(width, 6)
        self.head = nn.Conv2d(width, 3, 3, padding=1, padding_mode="reflect")

    def forward(self, image: Tensor) -> Tensor:
        x = F.relu(self.stem(image))
        change = self.locate(x.mean((2, 3))).view(-1, 2, 3)
        theta = torch.eye(2, 3, device=x.device) + change / 4
        grid = F.affine_grid(theta, list(x.shape), align_corners=False)
        x = F.grid_sample(x, grid, padding_mode="reflection", align_corners=False)
        result: Tensor = self.head(x)
        return result


class Recogniser(nn.Module):
    """Gives the log-probabilities of a blank and each letter, every other frame."""

    def __init__(self, bands: int, width: int, letters: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv1d(bands, width, 5, 2, 2), nn.ReLU()),
            *(nn.Conv1d(width, width, 5, 1, 2), nn.ReLU()),
            nn.Conv1d(width, 1 + letters, 1),
        )

    def forward(self, spectrum: Tensor) -> Tensor:
        return F.log_softmax(self.layers(spectrum).permute(2, 0, 1), 2)


def transcript_loss(log_probs: Tensor, text: Tensor) -> Tensor:
    batch, length = text.shape
    frames = torch.full([batch], len(log_probs))
    return F.ctc_loss(log_probs, text, frames, length - torch.arange(batch) % 3)


def graph_task(is_small: bool) -> Task:
    nodes, edges, width = (200, 4000, 8) if is_small else (100_000, 2**20, 128)
    # As in most real graphs, a few nodes have most of the edges.
    senders, receivers = (
        (nodes ** torch.rand(2, edges)).long().sub(1).clamp(0, nodes - 1)
    )
    x = torch.randn(nodes, width)
    return Task(GraphNetwork(width), (x, senders, receivers), x.mean(1, keepdim=True))


def image_task(is_small: bool) -> Task:
    batch, side, width = (2, 16, 4) if is_small else (16, 256, 64)
    images = torch.randn(batch, 3, side, side)
    return Task(UNet(width), (images,), images.amax(1, keepdim=True))


def segmentation_task(is_small: bool) -> Task:
    batch, side, width = (2, 32, 4) if is_small else (16, 512, 128)
    images = torch.randn(batch, 3, side, side)
    return Task(Segmenter(width, 3), (images,), images.argmax(1), F.cross_entropy)


def alignment_task(is_small: bool) -> Task:
    batch, side, width = (2, 16, 4) if is_small else (32, 256, 32)
    images = torch.randn(batch, 3, side, side)
    return Task(SpatialTransformer(width), (images,), images.roll(1, 3))


def speech_task(is_small: bool) -> Task:
    batch, frames, width = (3, 40, 8) if is_small else (64, 1600, 768)
    text = torch.randint(1, 29, (batch, frames // 8))
    spectra = torch.randn(batch, 80, frames)
    return Task(Recogniser(80, width, 28), (spectra,), text, transcript_loss)


TASKS = {
    "graph network": graph_task,
    "U-Net": image_task,
    "segmentation": segmentation_task,
    "spatial transformer": alignment_task,
    "CTC recogniser": speech_task,
}
