"""Composite bodies, run as Python."""

import math

import pytest
import torch

from opforge.ir import builtins
from opforge.spec.dtypes import DType
from opforge.testing.oracle import composites
from support.described import subject

NUMBERS = [0.7, -1.3, 2.5]
SIGNATURE = "(Tensor a, Tensor b, Tensor c) -> Tensor"


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    """The library's ops have no kernels, so a call of one raises."""
    library = torch.library.Library("no_kernels", "DEF")
    for name in ("f", "exp", "sum"):
        library.define(name + SIGNATURE)

    def run(value, name="f", others=""):
        ops = f"- func: {name}{SIGNATURE}\n  composite: return {value}\n{others}"
        described = subject(tmp_path_factory.mktemp("ops"), ops, library="no_kernels")
        tensors = torch.tensor(NUMBERS, dtype=torch.float64).unbind()
        return composites.run(described, dict(zip("abc", tensors, strict=True)))[
            0
        ].item()

    yield run
    del library


@pytest.mark.parametrize("builtin", builtins.FUNCTIONS.values(), ids=str)
def test_a_built_in_on_tensors_gives_its_reference(evaluate, builtin):
    shift = int(builtin.name == "acosh")  # Its domain starts at 1.
    numbers = [number + shift for number in NUMBERS[: builtin.arity]]
    expected = builtin.evaluate(numbers, DType.f64)
    call = (
        f"{builtin.name}({', '.join(f'{x} + {shift}' for x in 'abc'[: builtin.arity])})"
    )
    assert evaluate(call) == pytest.approx(expected, rel=1e-12)


def test_in_its_own_body_an_op_does_not_hide_a_built_in(evaluate):
    assert evaluate("exp(a)", name="exp") == pytest.approx(math.exp(NUMBERS[0]))


def test_on_numbers_an_op_does_not_hide_a_built_in(evaluate):
    other = f"- func: sum{SIGNATURE}\n  composite: return a"
    assert evaluate("c * sum([1, 3])", others=other) == 4 * NUMBERS[2]
