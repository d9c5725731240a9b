"""examples/rotated_boxes agrees with an integral around the overlap's boundary."""

import math

import torch

from benchmarks.recipes import overlaps
from support.examples import marks
from support.projects import load_library

pytestmark = marks("rotated_boxes")


def boxes(count):
    low, high = torch.tensor([[-2, -2, 1, 1, -4], [2, 2, 3, 3, 4]])
    return low + (high - low) * torch.rand(count, 5)


def test_any_boxes(device):
    first, second = boxes(11).to(device), boxes(19).to(device)
    expected = overlaps(first.double(), second.double()).float()
    assert 0 < expected.count_nonzero() < expected.numel()
    torch.testing.assert_close(
        load_library("rotated_boxes").iou(first, second), expected
    )


def test_overlaps_that_are_known_exactly(device):
    square = torch.tensor([[0, 0, 2, 2, 0.0]], device=device)
    others = {
        (0, 0, 2, 2, math.pi / 4): 1 / math.sqrt(2),  # They share an octagon.
        (1, 0, 2, 2, 0): 1 / 3,
        (0, 0, 1, 1, 0.3): 1 / 4,
        (2, 0, 2, 2, 0): 0,
        (9, 9, 2, 2, 1): 0,
        (0, 0, 0, 0, 0): 0,
    }
    ours = load_library("rotated_boxes").iou(square, square.new_tensor(list(others)))
    torch.testing.assert_close(ours[0], square.new_tensor(list(others.values())))


def test_a_box_is_itself_at_each_quarter_turn(device):
    """Rounding puts corners on either side of the edges that they lie on."""
    first = (boxes(300) * torch.tensor([500, 500, 40, 40, 1])).to(device)
    for turns in range(4):
        second = first[:, [0, 1, 3, 2, 4] if turns % 2 else [0, 1, 2, 3, 4]]
        second[:, 4] += turns * math.pi / 2
        ours = load_library("rotated_boxes").iou(first, second).diagonal()
        torch.testing.assert_close(ours, torch.ones_like(ours))
