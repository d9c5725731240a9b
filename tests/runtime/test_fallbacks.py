"""Under `override()`, what an op refuses stays with torch, and bad data raises."""

import pytest
import torch

from support.projects import assert_identical, load_library

aten = torch.ops.aten


@pytest.fixture(scope="module")
def calls():
    return load_library("calls")


def functional(name, x, *rest, **keywords):
    return getattr(aten, name)(x, *rest, **keywords)


def in_place(name, x, *rest, **keywords):
    return getattr(aten, f"{name}_")(x.clone(), *rest, **keywords)


def into_out(name, x, *rest, **keywords):
    return getattr(aten, name)(x, *rest, **keywords, out=x.new_empty(0))


def scatter(form, x, dim=0, reduce="amax", last=1, **keywords):
    index = torch.tensor([0, 0, last], device=x.device)
    return form("scatter_reduce", x, dim, index, x + 1, reduce, **keywords)


TAKEN = {
    "pointwise": lambda form, x: form("leaky_relu", x, 0.5),
    "static value": lambda form, x: form("gelu", x),
    "kernel": scatter,
    "composite": lambda form, x: form("elu", x),
}
REFUSED = {
    "pointwise check": lambda form, x: form("leaky_relu", x, 2),
    "pointwise static value": lambda form, x: form("gelu", x, approximate="tanh"),
    "kernel static value": lambda form, x: scatter(form, x, reduce="sum"),
    "kernel check": lambda form, x: scatter(form, x, include_self=False),
    "kernel check in a loop": lambda form, x: scatter(form, x, dim=-1),
    "composite check of a scalar": lambda form, x: form("elu", x, 1, 2),
    "composite check of a shape": lambda form, x: form("elu", x[None]),
    "check of a composite's callee": lambda form, x: form("elu", x, 8),
}
BAD_DATA = {
    "pointwise": lambda form, x: form("leaky_relu", x + 60),
    "kernel": lambda form, x: scatter(form, x, last=9),
    "composite": lambda form, x: form("elu", x + 60),
}

every_form = pytest.mark.parametrize("form", [functional, in_place, into_out])


@pytest.fixture
def x(device):
    return torch.tensor([-1.0, 0.5, 2.0], device=device)


@every_form
@pytest.mark.parametrize("case", TAKEN)
def test_what_the_op_takes_is_ours(calls, x, form, case):
    with calls.override():
        assert TAKEN[case](form, x)[0] > 90


@every_form
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("case", REFUSED)
def test_what_it_refuses_is_torchs(calls, x, form, mode, case):
    expected = REFUSED[case](form, x)
    with calls.override(), mode():
        assert_identical(REFUSED[case](form, x), expected)


@pytest.mark.parametrize("form", [functional, in_place])
@pytest.mark.parametrize("case", REFUSED)
def test_the_gradient_of_what_it_refuses_is_torchs(calls, x, form, case):
    def gradient():
        return torch.autograd.grad(REFUSED[case](form, x.requires_grad_()).sum(), x)[0]

    expected = gradient()
    with calls.override():
        assert_identical(gradient(), expected)


@every_form
@pytest.mark.parametrize("case", BAD_DATA)
def test_bad_data_gets_our_error(calls, x, form, case):
    message = "leaky_relu: the input is too large|scatter_reduce: index 9 is out of"
    with pytest.raises(RuntimeError, match=message), calls.override():
        BAD_DATA[case](form, x)
