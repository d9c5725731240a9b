"""A composite body gives what the same text gives when Python runs it."""

import math

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from support import torch_calls
from support.tensor_cases import BODIES, SWEEPS
from support.torch_calls import arguments, in_python

CASES = [
    pytest.param(name, number, body, id=f"{name}{number}")
    for name, bodies in BODIES.items()
    for number, body in enumerate(bodies)
]
PLACES = [(name, n) for name, bodies in SWEEPS.items() for n in range(len(bodies))]


@pytest.mark.parametrize("s", [3, -1.5])
@pytest.mark.parametrize(("name", "number", "body"), CASES)
def test_a_body_means_what_python_does(composites, device, name, number, body, s):
    values = arguments(device, s)
    actual = getattr(composites, name)(number, **values)
    assert_close(list(actual), in_python(body, values), equal_nan=True)


@pytest.mark.parametrize(
    ("case", "place"),
    list(zip(torch_calls.CASES, PLACES, strict=True)),
    ids=[case.spellings[0] for case in torch_calls.CASES],
)
def test_a_record_means_what_torch_does(composites, device, case, place):
    """test_torch_functions.py shows that each spelling gives the same C++."""
    values, (name, number) = arguments(device, 3), place
    actual = list(getattr(composites, name)(number, **values))
    expected = case.in_torch(values)
    assert expected
    for each in expected.values():
        assert_close(actual, each, equal_nan=True)


def test_fake_tensors_predict_shapes_and_dtypes(composites):
    values = arguments("cpu", 3)
    for number in range(len(BODIES["statements"])):
        real = composites.statements(number, **values)
        with FakeTensorMode() as mode:
            fakes = torch.utils._pytree.tree_map_only(
                torch.Tensor, mode.from_tensor, values
            )
            fake = composites.statements(number, **fakes)
        assert [(t.shape, t.dtype) for t in fake] == [(t.shape, t.dtype) for t in real]


def test_maths_names_apply_to_tensors_and_numbers(composites, device):
    x = torch.rand(5, dtype=torch.float64, device=device)
    expected = [
        *((math.pi * x).sin(), 3 * x, x.clamp(max=0.4), x.clamp(min=0.5)),
        *(torch.atan2(torch.ones_like(x), x), x.float(), (9 * x).long()),
        *(x * math.exp(0.4) * 3 * math.pi, x.round(), -x),
    ]
    assert_close(list(composites.maths(x, 0.4)), expected)


def test_helpers_and_library_ops_are_called(composites, device):
    x, weight = torch.randn(2, 3, 4, device=device)
    unit = x / (x.square().sum(0, keepdim=True) + 2**-10).sqrt()
    assert_close(composites.normalize(x, 0), 2 * unit)
    assert_close(composites.normalize(x, -2, weight=weight), weight * unit)


def case_with(name, text):
    return next(i for i, body in enumerate(BODIES[name]) if text in body)


def test_bad_arguments_are_named(composites):
    x = torch.ones(3, 4)
    with pytest.raises(
        RuntimeError, match="normalize: dim 2 is out of range for 2 axes"
    ):
        composites.normalize(x, 2)
    with pytest.raises(NotImplementedError, match="self of int64; it takes float16"):
        composites.normalize(x.long())
    with pytest.raises(
        RuntimeError, match="expected at least 2 values to unpack, not 1"
    ):
        composites.resized(x[0], 1)
    with pytest.raises(RuntimeError, match="step must have 2 items, not 3"):
        composites.resized(x, [1, 1, 1])
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        composites.numbers(case_with("numbers", "n // s"), **arguments("cpu", 0))
    with pytest.raises(IndexError, match="index 7 is out of range for a list of 2"):
        composites.numbers(
            case_with("numbers", "(n, k)[n]"), **arguments("cpu", 1) | {"n": 7}
        )
    values = arguments("cpu", 1) | {"index": torch.tensor([0, 1, 5])}
    with pytest.raises(IndexError, match="out of range for axis 0 of size 5"):
        composites.calls(case_with("calls", "sparse_coo"), **values)


@pytest.mark.parametrize(
    ("name", "text", "given", "message"),
    [
        ("numbers", "-7 * n + 2", {"n": 2**62}, "OverflowError: -7 . 46116"),
        ("numbers", "-7 * k - (n + 2)", {"k": 2**61}, "OverflowError"),
        ("numbers", "s + s", {"s": 2**62}, "OverflowError"),
        ("numbers", "k ** 3", {"k": 2**21}, "OverflowError"),
        ("numbers", "n << 40", {"n": 2**23}, "OverflowError"),
        ("numbers", "n << 40", {"n": -1}, "negative shift count"),
        ("operators", "x.view(2**n", {"n": -1}, "a negative exponent gave 0.5"),
    ],
)
def test_a_number_never_wraps(composites, name, text, given, message):
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        getattr(composites, name)(case_with(name, text), **arguments("cpu", 1) | given)


def test_results_share_memory_only_as_the_schema_says(composites, device):
    x = torch.zeros(2, 4, device=device)
    results = composites.same_twice(x)
    assert len({t.untyped_storage().data_ptr() for t in (x, *results)}) == 4
    composites.halves(x)[1].fill_(1)
    assert x.tolist() == [[0, 0, 1, 1]] * 2
