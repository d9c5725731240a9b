"""What the runtime fills or converts with torch's help saturates as a store does."""

import torch

from support.examples import marks
from support.projects import load_library

pytestmark = marks("timed")


def test_sums_and_starting_values_saturate(device):
    timed = load_library("timed")
    x = torch.tensor([400, 400, -400, -400, 1, torch.nan], device=device)
    index = torch.tensor([0, 0, 1, 1, 2, 3], device=device)
    start = torch.tensor([torch.inf, -1000, 3, torch.nan], device=device)
    sums, filled = timed.tally(x, index, 4)
    copied = timed.tally(x, index, 4, start)[1]
    torch.testing.assert_close(
        torch.stack([each.float().cpu() for each in (sums, filled, copied)]),
        torch.tensor([[448, -448, 1, torch.nan], [448] * 4, [448, -448, 3, torch.nan]]),
        equal_nan=True,
    )
