"""Arguments that are not tensors: optional, static, lists, strings and overloads."""

import inspect

import pytest
import torch

from support.projects import assert_identical


@pytest.fixture
def x(device):
    return torch.linspace(-2, 2, 33, dtype=torch.float64, device=device)


def test_optional_arguments_may_be_left_out(samples, x):
    assert_identical(samples.affine(x), x)
    assert_identical(samples.affine(x, x + 1), x * (x + 1))
    assert_identical(samples.affine(x, shift=0.1), x + 0.1)
    assert_identical(samples.affine(x, x, 0.1), x * x + 0.1)


def test_a_value_that_only_equals_a_default_is_still_passed_on(samples):
    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            given.append(kwargs.get("alpha"))
            return function(*args, **kwargs)

    x, given = torch.ones(2), []
    with Recorder():
        for alpha in (1, 1.0, True):
            samples.blend(x, x, alpha=alpha)
    assert list(map(repr, given)) == ["None", "1.0", "True"]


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


def test_each_overload_keeps_its_own_spelling(composites):
    def values(results):
        assert isinstance(results, tuple)
        return [result.item() for result in results]

    x, y, z = torch.tensor([8.0, 1, 10])
    assert values(composites.library(input=x, by=2)) == [6, 10]
    assert values(composites.library(input=x, by=0.5, out=None)) == [16, 4]
    assert values(composites.library(x, input=y, out=z)) == [16, 3, 40]
    assert values(composites.library(self=x, input=y, out=z)) == [16, 3, 40]
    for by, expected in [(2, [6, 10]), (0.5, [16, 4])]:
        out = torch.empty(()), torch.empty(())
        composites.library(input=x, by=by, out=out)
        assert values(out) == expected
    composites.synchronize()


def test_a_function_of_several_overloads_compiles_whole(samples):
    scale = torch.compile(
        lambda x: samples.scale(input=x, bits=2), fullgraph=True, backend="aot_eager"
    )
    assert scale(torch.tensor([1, 3], dtype=torch.int32)).tolist() == [4, 12]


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
