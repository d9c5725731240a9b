"""A number that stands for a tensor reaches the body without being rounded."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

from support.projects import assert_identical

F16, BF16 = torch.float16, torch.bfloat16

# No half holds these divisors: f16 makes 1e5 infinite and 1e-8 zero.
cases = pytest.mark.parametrize(
    ("dtype", "size", "number"),
    [(F16, 1000, 1e5), (F16, 1e-6, 1e-8), (F16, 999, 100_001), (BF16, 9, 257)],
    ids=str,
)
SPELLINGS = {
    "number": lambda number, device: number,
    "0-d on the host": lambda number, device: torch.tensor(number),
    "0-d": lambda number, device: torch.tensor(number, device=device),
    "0-d f64": lambda n, device: torch.tensor(n, dtype=torch.float64, device=device),
}
spellings = pytest.mark.parametrize("spelt", SPELLINGS.values(), ids=SPELLINGS)


def halves(dtype, size, device, count=3001):
    return ((torch.rand(count) + 0.5) * size).to(device, dtype)


def quotient(a, b, like):
    """In float32 on the CPU, where torch divides rather than multiplies."""
    a, b = (
        torch.as_tensor(x).detach().cpu().float().expand(like.shape) for x in (a, b)
    )
    return (a.contiguous() / b.contiguous()).to(like)


@spellings
def test_512_modulo_257_is_255(checked, device, spelt):
    x = torch.full([3], 512, dtype=BF16, device=device)
    assert checked.modulo(x, spelt(257, device)).tolist() == [255] * 3
    assert checked.modulo(spelt(513, device), x).tolist() == [1] * 3


@spellings
def test_a_body_that_reads_only_the_number(checked, device, spelt):
    x = torch.zeros(99, dtype=F16, device=device)
    assert checked.third(x, spelt(96_000, device)).tolist() == [32_000] * 99


@cases
@spellings
def test_every_form_and_layout(checked, device, dtype, size, number, spelt):
    given, flat = spelt(number, device), halves(dtype, size, device)
    for x in (flat, flat[:1], flat[1:], flat[::2], flat[1:].view(50, 60)[:, :48].t()):
        expected = quotient(x, number, x)
        assert expected.isfinite().all() and expected.ne(0).all()
        assert_identical(checked.ratio(x, given), expected)
        assert_identical(checked.ratio(given, x), quotient(number, x, x))
        assert_identical(checked.ratio(x, given, out=torch.empty_like(x)), expected)
        assert_identical(checked.ratio_(x.clone(), given), expected)


@cases
@spellings
def test_every_derivative(checked, device, dtype, size, number, spelt):
    given = spelt(number, device)
    x, seed = halves(dtype, size, device).requires_grad_(), halves(dtype, size, device)
    found = [
        torch.autograd.grad(checked.ratio(x, given), x, seed, create_graph=records)[0]
        for records in (False, True)
    ]
    with forward_ad.dual_level():
        dual = checked.ratio(forward_ad.make_dual(x.detach(), seed), given)
        found.append(forward_ad.unpack_dual(dual).tangent)
    found.append(func.jvp(lambda x: checked.ratio(x, given), (x,), (seed,))[1])
    for each in found:
        # A formula may round twice in float32, which can move a half by one step.
        expected = quotient(seed, number, x)
        assert each.eq(expected).float().mean() > 0.99
        torch.testing.assert_close(each, expected, atol=0, rtol=torch.finfo(dtype).eps)


@cases
def test_vmap_keeps_a_number_and_a_batch_of_them(checked, device, dtype, size, number):
    x = halves(dtype, size, device, 12).view(3, 4)
    numbers = torch.full([3], number, device=device)
    expected = quotient(x, number, x)
    assert_identical(func.vmap(lambda row: checked.ratio(row, number))(x), expected)
    assert_identical(func.vmap(checked.ratio)(x, numbers), expected)
    assert_identical(func.vmap(checked.ratio_)(x.clone(), numbers), expected)
    assert_identical(func.vmap(checked.ratio, (0, None))(x, numbers[0]), expected)


def test_a_compiled_call_and_its_backward(checked, device):
    x, seed = halves(F16, 1000, device).requires_grad_(), halves(F16, 1000, device)
    call = torch.compile(
        lambda x: checked.ratio(x, 1e5), fullgraph=True, backend="aot_eager"
    )
    y = call(x)
    assert_identical(y.detach(), quotient(x, 1e5, x))
    torch.testing.assert_close(
        torch.autograd.grad(y, x, seed)[0], quotient(seed, 1e5, x)
    )


def test_a_message_shows_the_number_as_it_was_given(checked, device):
    with pytest.raises(RuntimeError, match=r"\(self = 257, other = 0\)"):
        checked.ratio(257, torch.zeros(2, dtype=BF16, device=device))
        checked.synchronize()
