"""What `rand()` and `randn()` mean in the interpreter, and where they are refused."""

import numpy as np
import pytest
import torch

from opforge import project
from opforge.explain.report import explain
from opforge.ir import interpreter
from opforge.ir.philox import PHILOX
from opforge.spec.dtypes import DType
from support import philox
from support.diagnostics import diagnostics, one_op
from support.projects import FIXTURES, write_project

KEY = 0x123456789ABCDEF


def checked(folder, body, more="", **options):
    ops = one_op(body, **{"types": "f32", **options}) + more
    return project.check(write_project(folder, ops))


def drawn(folder, body, **options):
    """At the first few positions."""
    function = checked(folder, body, **options)[1][0].forward.variants[0].function
    return [interpreter.run(function, [0, KEY, at])[0] for at in range(9)]


def expected(calls, *loops):
    return philox.uniform(KEY, calls, *loops, np.arange(9))


@pytest.mark.parametrize("counter, key, block", philox.KNOWN_ANSWERS)
def test_the_known_answers_of_philox(counter, key, block):
    key, stream, first = philox.operands(counter, key)
    found = [PHILOX.evaluate([key, stream, first + at], DType.i64) for at in range(4)]
    assert [word % 2**32 for word in found] == block
    stream = np.array([stream]).astype(np.uint64)
    assert philox.words(key, stream, first + np.arange(4)).tolist() == block


def test_each_call_of_a_helper_has_numbers_of_its_own(tmp_path):
    found = drawn(tmp_path, "return u() - u()", helpers="def u():\n  return rand()")
    assert found == (expected([1, 1]) - expected([2, 1])).tolist()


def test_an_op_that_is_called_draws_from_its_callers_key(tmp_path):
    other = "- func: g(Tensor x, Generator? generator=None) -> Tensor\n"
    found = drawn(
        tmp_path, "return g(x)", more=other + "  pointwise: return x + rand()"
    )
    assert found == expected([1, 1]).tolist()


def test_each_item_of_a_comprehension_has_a_number_of_its_own(tmp_path):
    found = drawn(tmp_path, "a, b = [rand() for _ in (1, 1)]\nreturn a - b")
    assert found == (expected([1], 0) - expected([1], 1)).tolist()


def test_the_test_of_a_while_draws_in_each_iteration(tmp_path):
    found = drawn(tmp_path, "n = 0\nwhile rand() < 0.7:\n  n += 1\nreturn n")
    tries = torch.stack([expected([1], at) for at in range(50)])
    assert found == (tries >= 0.7).int().argmax(0).tolist()


def test_a_float64_starts_with_the_digits_of_the_float32(tmp_path):
    found = torch.tensor(
        drawn(tmp_path, "return rand()", types="f64"), dtype=torch.float64
    )
    rest = found - expected([1])
    assert ((rest > 0) & (rest < 2**-24)).all()


@pytest.mark.parametrize(
    "body, options",
    [
        ("return rand(x)", {"helpers": "def rand(x):\n  return x"}),
        ("return x * rand", {"func": "f(Tensor x, Tensor rand) -> Tensor"}),
        ("randn = 2\nreturn x * randn", {}),
        (
            "return rand(x)",
            {"more": "- {func: rand(Tensor x) -> Tensor, pointwise: return x}"},
        ),
    ],
)
def test_another_meaning_of_the_name_draws_nothing(tmp_path, body, options):
    library, _ = checked(tmp_path, body, **options)
    assert not any(op.unkeyed for op in library.ops)


@pytest.mark.parametrize("func", ["rand(Tensor x)", "f(Tensor x, float rand=0)"])
def test_a_call_looks_past_the_op_itself_and_its_arguments(tmp_path, func):
    library, _ = checked(tmp_path, "return rand()", func=f"{func} -> Tensor")
    assert library.ops[0].unkeyed


def test_explain_says_what_is_saved_and_what_the_bits_follow(tmp_path):
    text = explain(*checked(tmp_path, "return x * rand()"), "f")
    assert text.startswith("f(Tensor x) -> Tensor\n")
    assert "the gradient of x saves _opforge_key\n" in text
    assert "cpu, forward: follows the generator that f draws from" in text
    assert "cpu, backward: reproducible" in text


def test_the_key_of_a_kernel_is_an_argument_like_any_other():
    assert "local array" not in explain(*project.check(FIXTURES / "draws"), "jitter")


def test_a_draw_takes_no_arguments(tmp_path):
    [found] = diagnostics(tmp_path, one_op("return rand(3)", types="f32"))
    assert found[2:] == ("rand(3)", "expected rand()")


def test_a_formula_does_not_draw(tmp_path):
    ops = one_op("return x * rand()", types="f32")
    [found] = diagnostics(tmp_path, ops, "- {name: f, x: grad * rand()}")
    assert found[2] == "rand()" and "have the op return the number" in found[3]


def test_a_tensor_formula_calls_no_op_that_draws(tmp_path):
    ops = one_op("return x * rand()", types="f32")
    ops += "- {func: g(Tensor x) -> Tensor, composite: return f(x)}"
    [found] = diagnostics(tmp_path, ops, "- {name: g, x: f(grad)}")
    assert found[2] == "f(grad)" and "would draw other random numbers" in found[3]


def test_scalar_code_calls_no_op_that_draws_and_has_formulas(tmp_path):
    ops = one_op("return floor(x + rand())", types="f32")
    ops += "- {func: g(Tensor x) -> Tensor, pointwise: return f(x)}"
    [found] = diagnostics(tmp_path, ops, "- {name: f, x: grad}")
    assert found[2] == "f(x)" and "use a helper and grad_as()" in found[3]


@pytest.mark.parametrize(
    "arguments, more, message",
    [
        ("Tensor x, Generator? a, Generator? b", "", "from one generator"),
        ("Tensor self", "  replaces: sin", "leave out 'replaces'"),
        (", ".join(f"Tensor x{at}" for at in range(11)), "", "the key of its random"),
    ],
)
def test_what_an_op_that_draws_cannot_have(tmp_path, arguments, more, message):
    ops = one_op("return rand()", f"f({arguments}) -> Tensor", "f32") + more
    [found] = diagnostics(tmp_path, ops)
    assert message in found[3]
