"""Derivatives that come from a body, compiled, for ops of many kinds."""

import random
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from support.comparisons import (
    SECOND_DERIVATIVES,
    assert_alike,
    gradients,
    noise,
    of_floats,
    placed,
    saved_by,
    tangents,
)
from support.float_kernels import COMPILED_KERNELS, random_kernel
from support.gradients import derived_ops, dot, run, slope, values
from support.kernels import as_arrays

pytestmark = pytest.mark.xdist_group("derived")


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64)


def tensor(*numbers, device="cpu"):
    return torch.tensor(numbers, dtype=torch.float64, device=device, requires_grad=True)


def layer_norm(x, weight, bias):
    centred = x - x.mean(-1, keepdim=True)
    variance = centred.square().mean(-1, keepdim=True)
    return centred * (variance + 1e-5).rsqrt() * weight + bias


def segment_mean(x, offsets):
    parts = (x[a:b] for a, b in pairwise(offsets))
    return torch.stack([part.sum(0) / max(len(part), 1) for part in parts])


def max_pool(x, size, stride, pad):
    padded = F.pad(x, [pad] * 4, value=-torch.inf)
    return padded.unfold(-2, size, stride).unfold(-2, size, stride).amax((-2, -1))


def sparse_product(starts, columns, values, x):
    terms = values[:, None] * x[columns]
    return torch.stack([terms[a:b].sum(0) for a, b in pairwise(starts)])


def resample(x, points):
    rows, columns = (
        (1 - (points[:, axis, None] - torch.arange(x.size(axis + 1))).abs()).relu()
        for axis in (0, 1)
    )
    return torch.einsum("ph,pw,chw->cp", rows, columns, x)


def moving_average(x, decay):
    ages = (torch.arange(len(x))[:, None] - torch.arange(len(x)))[..., None]
    return (decay ** ages.abs() * (ages >= 0) * (1 - decay) * x).sum(1)


def extremes(x, groups, count):
    return x.min(), torch.stack([x[groups == group].max() for group in range(count)])


def softmax(x, dim):
    return x.exp() / x.exp().sum(dim, keepdim=True)


CASES = {
    "softmax": (softmax, lambda: (rand(3, 37), -1)),
    "softmax of columns": (softmax, lambda: (rand(2, 5, 19), 1)),
    "layer_norm": (layer_norm, lambda: (rand(2, 70, 37), rand(37), rand(37))),
    # On CUDA, shared memory has room for the sums of both vectors, and then of one.
    "layer_norm of wide rows": (layer_norm, lambda: (rand(9, 2056), *rand(2, 2056))),
    "layer_norm of wider rows": (layer_norm, lambda: (rand(9, 4099), *rand(2, 4099))),
    "segment_mean": (segment_mean, lambda: (rand(90, 19), torch.tensor([1, 4, 4, 80]))),
    "segment_mean by int32": (
        segment_mean,
        lambda: (rand(9, 3), torch.tensor([0, 4, 9]).int()),
    ),
    "average_pool": (F.avg_pool2d, lambda: (rand(2, 3, 9, 40), 3, 2)),
    "padded_pool": (F.avg_pool2d, lambda: (rand(2, 3, 9, 40), 3, 2, 1)),
    "max_pool": (max_pool, lambda: (rand(2, 3, 9, 40), 3, 2, 1)),
    "sparse_product": (
        sparse_product,
        lambda: (
            torch.tensor([1, 4, 4, 80]),
            torch.randint(7, (90,)),
            rand(90),
            rand(7, 19),
        ),
    ),
    "resample": (resample, lambda: (rand(3, 5, 6), 2.5 + 2 * rand(37, 2))),
    "moving_average": (moving_average, lambda: (rand(9, 19), rand(19).sigmoid())),
    "extremes": (extremes, lambda: (rand(37), torch.arange(37) % 5, 5)),
    "squares_of_positives": (lambda x: x[x > 0] ** 2, lambda: (rand(37),)),
    "horner": (
        lambda x, step, _: (x**3 + step * (x**2 + x + 1), 3 * x),
        lambda: (rand(37), rand(37), 3),
    ),
    "horner with no step": (lambda x, *_: (x**3, 2 * x), lambda: (rand(37), None, 3)),
    "mish": (
        lambda x, beta: x * (beta * x).exp().log1p().tanh(),
        lambda: (rand(3, 37), rand(37)),
    ),
}


def case(derived, name, device):
    formula, arguments = CASES[name]
    return (
        getattr(derived, name.split()[0]),
        formula,
        placed(arguments(), torch.float64, device),
    )


@pytest.mark.parametrize("name", CASES)
def test_values_and_first_derivatives(derived, device, name):
    op, formula, arguments = case(derived, name, device)
    alone = range(len(of_floats(op, arguments)[1]))
    for measure in (
        gradients,
        tangents,
        *(partial(gradients, wanted=[at]) for at in alone),
    ):
        assert_alike(measure, op, formula, arguments)


@pytest.mark.parametrize("modes", SECOND_DERIVATIVES)
@pytest.mark.parametrize("name", CASES)
def test_second_derivatives(derived, device, name, modes):
    assert_alike(SECOND_DERIVATIVES[modes], *case(derived, name, device))


@pytest.mark.parametrize("name", ["average_pool", "mish"])
def test_linear_and_pointwise_ops_have_every_order(derived, device, name):
    def fourth(call, inputs):
        x, *others = (x.detach().requires_grad_() for x in inputs)
        y = call(x, *others)[0].sin()
        for _ in range(4):
            (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y

    assert_alike(fourth, *case(derived, name, device))


def test_a_linear_op_saves_only_indices(derived):
    x, offsets = rand(5, 5).requires_grad_(), torch.tensor([0, 2, 5])
    assert saved_by(derived.average_pool, x, 2, 1) == []
    assert [saved.tolist() for saved in saved_by(derived.segment_mean, x, offsets)] == [
        [0, 2, 5]
    ]


def test_the_first_of_equal_extremes_gets_the_gradient(derived, device):
    x = tensor(2, 1, 2, 1, 5, 5, device=device)
    groups = torch.tensor([0, 0, 0, 1, 1, 1], device=device)
    lowest, highest = derived.extremes(x, groups, 3)
    (10 * lowest + highest[:2].sum()).backward()
    assert x.grad.tolist() == [1, 10, 0, 0, 1, 0]


@pytest.mark.parametrize("low", [0, -torch.inf])
def test_a_tie_in_a_window_goes_where_torchs_does(derived, device, low):
    x = torch.where(torch.rand(2, 9, 40) < 0.2, 1.0, low).double()
    x[0, 4, 4] = torch.nan
    ours, theirs = x.to(device, copy=True).requires_grad_(), x.requires_grad_()
    derived.max_pool(ours, 3, 2, 1).sum().backward()
    F.max_pool2d(theirs, 3, 2, 1).sum().backward()
    assert ours.grad.tolist() == theirs.grad.tolist()


def test_an_untaken_branch_leaks_no_nan(derived, device):
    x, scale = tensor(-1, 0, 4, device=device), tensor(8, 8, 8, device=device)
    derived.scaled_root(x, scale).sum().backward()
    assert x.grad.tolist() == [1, 1, 2]

    x = tensor(-1000, 1000, device=device)
    derived.mish(x, torch.ones_like(x)).sum().backward()
    assert x.grad.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("scaled_root", [[0.5], [7]]), ("quantize", [[1], [2]])],
)
def test_an_entry_overrides_one_input_in_both_modes(derived, device, name, expected):
    op, inputs = getattr(derived, name), (
        tensor(9, device=device),
        tensor(3, device=device),
    )
    if name == "quantize":
        inputs = tensor(5.5, device=device), inputs[1]
    assert [x.tolist() for x in torch.autograd.grad(op(*inputs), inputs)] == expected
    forward = torch.func.jacfwd(op, (0, 1))(*inputs)
    assert [x.flatten().tolist() for x in forward] == expected


@pytest.mark.parametrize("seed", COMPILED_KERNELS)
def test_a_random_kernel_has_the_interpreters_values_and_slopes(
    derived, device, tmp_path, seed
):
    primal = derived_ops(tmp_path, random_kernel(seed)).primal
    op, draw = getattr(derived, f"random_{seed}"), random.Random(seed)
    for rows, columns in ((2, 3), (3, 9), (9, 2)):
        ids = torch.randint(columns, (rows,))
        given = [rand(rows, columns), rand(columns), rand(), ids, draw.randint(1, 3)]
        results, found = gradients(*of_floats(op, placed(given, torch.float64, device)))
        arrays = as_arrays(given)
        assert values(as_arrays(results)) == pytest.approx(values(run(primal, arrays)))

        seeds = as_arrays(noise(results, 0))
        for at, gradient in enumerate(as_arrays(found)):
            [along] = as_arrays([torch.randn_like(given[at])])
            expected = dot(seeds, slope(partial(run, primal), arrays, {at: along}))
            assert dot([gradient], [along]) == pytest.approx(
                expected, rel=1e-4, abs=1e-5
            )
