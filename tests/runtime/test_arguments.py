"""Arguments that are not tensors: optional, static, lists, strings and overloads."""

import inspect

import pytest
import torch

from support import assert_identical


@pytest.fixture
def x(device):
    return torch.linspace(-2, 2, 33, dtype=torch.float64, device=device)


def test_optional_arguments_may_be_left_out(samples, x):
    assert_identical(samples.affine(x), x)
    assert_identical(samples.affine(x, x + 1), x * (x + 1))
    assert_identical(samples.affine(x, shift=0.1), x + 0.1)
    assert_identical(samples.affine(x, x, 0.1), x * x + 0.1)


def test_static_values_and_any(samples, x):
    assert_identical(samples.penalty(x), x * x)
    assert_identical(samples.penalty(x, "l1", negate=True), -x.abs())
    assert_identical(samples.penalty(x, power=3), x * x * x)


def test_a_value_that_is_not_static_is_refused(samples, x):
    with pytest.raises(RuntimeError, match="kind must be one of 'l1', 'l2', not 'l3'"):
        samples.penalty(x, "l3")


def test_lists_and_strings_reach_the_body(samples, x):
    assert_identical(samples.clip([-1, 0.5], x), x.clamp(-1, 0.5))
    assert_identical(samples.clip([-1, 0.5], x, "low"), x.clamp(min=-1))
    assert_identical(samples.clip_(x.clone(), (-1, 0.5)), x.clamp(-1, 0.5))


@pytest.mark.parametrize(
    "place", [lambda x: x, lambda x: x[:0], lambda x: x.to("meta")]
)
def test_a_check_on_scalars_raises_in_the_call_itself(samples, x, place):
    with pytest.raises(RuntimeError, match="clip: the bounds are in the wrong order"):
        samples.clip([1, 0], place(x))
    with pytest.raises(RuntimeError, match="clip: bounds must have 2 items"):
        samples.clip([1], place(x))


def test_a_scalar_argument_keeps_f32_precision_for_halves(samples, device):
    x = torch.full([4], 3, dtype=torch.bfloat16, device=device)
    expected = (x.float() * -x.float() + 3.01 * x.float()).bfloat16()
    assert_identical(samples.blend(-x, x, alpha=3.01), expected)


@pytest.mark.parametrize("alpha", [0.5, 256, -1])
def test_a_scalar_argument_must_fit_integer_inputs(samples, device, alpha):
    x = torch.ones(3, dtype=torch.uint8, device=device)
    with pytest.raises(RuntimeError, match=f"alpha = {alpha} does not fit"):
        samples.blend(x, x, alpha=alpha)


def test_one_function_serves_several_overloads(samples, device):
    x = torch.arange(5, dtype=torch.int32, device=device)
    assert_identical(samples.scale(x, x), x * x)
    assert_identical(samples.scale(input=x, bits=2), x * 4)
    assert_identical(samples.scale(x, x, out=torch.empty_like(x)), x * x)


def test_names_and_text_cannot_alter_generated_code(samples, device):
    x = torch.arange(3, dtype=torch.int32, device=device)
    assert_identical(
        samples.xor(x, 1, call=10, of=200, isinstance=3000), (x ^ 1) + 3210
    )
    assert samples.xor.__doc__.startswith(
        'Quotes """, a backslash \\n, */ and {{ braces }} stay text, as does π: "'
    )
    with pytest.raises(RuntimeError) as raised:
        samples.xor(7, x)
        samples.synchronize()
    assert 'xor: a "quoted" \\ %s */ ??/ {0} π\n (int = 7, double = 0)' in str(
        raised.value
    )


def test_a_function_has_torchs_spelling_and_types(samples):
    assert str(inspect.signature(samples.blend, eval_str=False)).replace(
        "_own_builtins.", ""
    ) == (
        "(input: 'Tensor | bool | int | float', other: 'Tensor | bool | int | float', "
        "*, alpha: 'bool | int | float' = 1, out: 'Tensor | None' = None) -> 'Tensor'"
    )
