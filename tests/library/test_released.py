"""Programs that were exported with a released version still load, and mean the same.

Such a program names public ops, and after `run_decompositions()` the private ones that
they call. released_schemas.txt has the schemas of both, and only ever grows.
"""

import io
from pathlib import Path

import torch
import torch.nn.functional as F

import opforge_ops  # noqa: F401  (registers the ops)

ops = torch.ops.opforge_ops


def test_every_released_schema_is_still_served():
    lines = Path(__file__).with_name("released_schemas.txt").read_text().splitlines()
    assert lines
    for line in lines:
        released = torch._C.parse_schema(f"opforge_ops::{line}")
        current = torch._C._get_schema(released.name, released.overload_name)
        assert current.is_backward_compatible_with(released), (line, str(current))


class Decomposed(torch.nn.Module):
    """The private calls that the released composites make."""

    def forward(self, weight, indices, offsets, factors):
        bags = weight, indices, offsets
        return (
            ops._gather(weight, 0, indices[:, None]),
            ops._bincount(indices, factors, 7),
            ops._embedding_bag_sum(*bags, factors, 2, None, False, False),
            ops._embedding_bag_sum(*bags, None, 2, 1, True, False),
            ops._embedding_bag_max(*bags, 2, 1)[0],
        )


def test_a_stored_program_that_names_private_ops_gives_torchs_values():
    weight, factors = torch.randn(5, 3), torch.rand(6)
    indices, offsets = torch.tensor([4, 1, 0, 4, 2, 1]), torch.tensor([0, 3])
    arguments, stored = (weight, indices, offsets, factors), io.BytesIO()
    torch.export.save(torch.export.export(Decomposed(), arguments), stored)
    stored.seek(0)
    bags = indices, weight, offsets
    expected = (
        weight.gather(0, indices[:, None]),
        indices.bincount(factors, 7),
        F.embedding_bag(*bags, mode="sum", per_sample_weights=factors),
        F.embedding_bag(*bags, mode="mean", padding_idx=1),
        F.embedding_bag(*bags, mode="max", padding_idx=1),
    )
    torch.testing.assert_close(torch.export.load(stored).module()(*arguments), expected)
