"""The library agrees with torch on torch's samples, except where it means not to."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import opforge_ops
from support.opinfos import infos_by_name

# Loading the samples takes seconds, so one worker does it.
pytestmark = pytest.mark.xdist_group("opinfo")


def interpolate(x, size=None, scale_factor=None, recompute_scale_factor=None, **_):
    """The call of the library that `torch.nn.functional.interpolate` stands for."""
    rank = x.dim() - 2
    if size is None:
        size = [math.floor(length * scale_factor) for length in x.shape[2:]]
    size = [size] * rank if isinstance(size, int) else size
    scale = None if recompute_scale_factor else scale_factor
    return getattr(opforge_ops, f"upsample_nearest{rank}d")(x, size, *[scale] * rank)


def embedding(weight, indices, padding_idx=None, **options):
    """The library, as ATen does, leaves a negative `padding_idx` to its caller."""
    row = -1 if padding_idx is None else padding_idx % len(weight)
    return opforge_ops.embedding(weight, indices, row, **options)


def embedding_bag(weight, indices, sparse=False, **options):
    return opforge_ops.embedding_bag(weight, indices, **options)


# An OpInfo's full name, and what runs its samples in the library.
OPS = {
    "remainder": opforge_ops.remainder,
    "__rmod__": lambda a, b: opforge_ops.remainder(b, a),
    "fmod": opforge_ops.fmod,
    "digamma": opforge_ops.digamma,
    "polygamma.polygamma_n_0": lambda x, n: opforge_ops.polygamma(n, x),
    "unbind": opforge_ops.unbind,
    "stack": opforge_ops.stack,
    "nn.functional.interpolate.nearest": interpolate,
    "nn.functional.upsample_nearest": interpolate,
    "index_select": opforge_ops.index_select,
    "index_add": opforge_ops.index_add,
    "gather": opforge_ops.gather,
    "scatter_add": opforge_ops.scatter_add,
    "bincount": opforge_ops.bincount,
    "nn.functional.embedding": embedding,
    "nn.functional.embedding_bag": embedding_bag,
}


@dataclass(frozen=True)
class Difference:
    """Elements of a result on which the library differs from torch on purpose."""

    name: str
    reason: str
    where: Callable  # Takes the arguments, and gives a mask.
    example: tuple


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


# Those that the samples meet. docs/library.md has the others.
DIFFERENCES = [
    Difference(
        "polygamma.polygamma_n_0",
        "a pole is infinite, where torch gives a large number",
        lambda x, n: (x.double() < 0) & (x.double().frac() == 0),
        (doubles(-4), 1),
    ),
]

# The reference is torch in float64, whose trigamma has only nine digits.
TOLERANCES = {
    torch.float16: 2**-10,
    torch.bfloat16: 2**-7,
    torch.float32: 2e-5,
    torch.float64: 1e-7,
}


@pytest.fixture(scope="module")
def infos():
    return infos_by_name()


def on_tensors(function, tree):
    return tree_map_only(torch.Tensor, function, tree)


def samples(info, dtype):
    found = [((s.input, *s.args), s.kwargs) for s in info.sample_inputs("cpu", dtype)]
    # `max_norm` rescales the table before the op is called.
    found = [sample for sample in found if "max_norm" not in sample[1]]
    assert found
    return found


def widen(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def assert_agree(name, arguments, ours, theirs):
    masks = [d.where(*arguments) for d in DIFFERENCES if d.name == name]
    for actual, expected in zip(ours, theirs, strict=True):
        actual, expected = actual.cpu(), expected.to(actual.dtype)
        for mask in masks:
            actual = torch.where(mask, expected, actual)
        tolerance = TOLERANCES.get(actual.dtype, 0)
        torch.testing.assert_close(
            actual,
            expected,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda details: f"{name}{arguments}: {details}",
        )


@pytest.mark.filterwarnings("ignore:.*upsample_nearest.* is deprecated")
@pytest.mark.parametrize("name", OPS)
def test_values_agree_in_every_dtype_that_torch_takes(infos, device, name):
    info = infos[name]
    dtypes = [dtype for dtype in info.supported_dtypes("cpu") if not dtype.is_complex]
    for dtype in sorted(dtypes, key=str):
        for arguments, keywords in samples(info, dtype):
            moved = on_tensors(lambda t: t.to(device), (arguments, keywords))
            ours = tree_leaves(OPS[name](*moved[0], **moved[1]))
            native = tree_leaves(info(*arguments, **keywords))
            assert [y.dtype for y in ours] == [y.dtype for y in native]
            wide = info(*on_tensors(widen, arguments), **on_tensors(widen, keywords))
            assert_agree(name, arguments, ours, tree_leaves(wide))


def gradients(function, arguments, keywords, device):
    def track(tensor):
        return tensor.detach().to(device).requires_grad_(tensor.is_floating_point())

    tracked = on_tensors(track, (arguments, keywords))
    results = tree_leaves(function(*tracked[0], **tracked[1]))
    if not results:
        return []
    generator = torch.Generator().manual_seed(0)
    upstreams = [torch.randn(y.shape, generator=generator).to(y) for y in results]
    inputs = [x for x in tree_leaves(tracked) if torch.is_tensor(x) and x.requires_grad]
    return [grad.to_dense() for grad in torch.autograd.grad(results, inputs, upstreams)]


@pytest.mark.filterwarnings("ignore:.*upsample_nearest.* is deprecated")
# torch's bincount has no gradient.
@pytest.mark.parametrize("name", [name for name in OPS if name != "bincount"])
def test_gradients_agree(infos, device, name):
    for arguments, keywords in samples(infos[name], torch.float64):
        ours = gradients(OPS[name], arguments, keywords, device)
        theirs = gradients(infos[name], arguments, keywords, "cpu")
        assert_agree(name, arguments, ours, theirs)


@pytest.mark.parametrize("difference", DIFFERENCES, ids=lambda d: d.reason)
def test_each_listed_difference_is_one(infos, difference):
    name, example = difference.name, difference.example
    assert difference.where(*example).all()
    assert not torch.isclose(OPS[name](*example), infos[name](*example)).any()
