"""A name that torch has is never taken for a typo of another."""

import inspect

import pytest
import torch
from torchgen.model import BaseTy

from opforge import project
from opforge.spec.diagnostics import UserError, suggestion
from opforge.spec.torch_files import torch_names
from support.projects import FIXTURES, write_project

UNSUPPORTED = "torch has this name, but it is not supported here"
OP = "library: lib\nops:\n- func: cot(Tensor x) -> Tensor\n"
POINTWISE = OP + "  pointwise: return x\n"


def message(folder, ops, derivatives=None):
    with pytest.raises(UserError) as caught:
        project.check(write_project(folder, ops, derivatives))
    return str(caught.value)


@pytest.mark.parametrize(
    ("ops", "derivatives"),
    [
        (OP + "  pointwise: return poisson(x)", None),
        (OP + "  kernel: 'x: T[N]; result: T[N] = poisson(1)'", None),
        (OP + "  composite: return torch.cummax(x, 0)", None),
        (OP + "  composite: return x.cummin(0)", None),
        (OP + "  composite: return rand(x)", None),
        (POINTWISE + "  types: {T: uint16}", None),
        (POINTWISE, "- name: cot\n  x: torch.rand(grad)"),
        (POINTWISE, "- name: cot\n  x: grad.logdet()"),
        (POINTWISE, "- name: cos\n  x: grad"),
    ],
)
def test_it_is_called_unsupported_wherever_it_stands(tmp_path, ops, derivatives):
    text = message(tmp_path, ops, derivatives)
    assert UNSUPPORTED in text and "did you mean" not in text


def test_a_schema_type_gets_the_list_of_those_that_are_supported(tmp_path):
    text = message(tmp_path, POINTWISE.replace("Tensor x", "Tensor x, Storage t"))
    assert "unsupported type 'Storage'; expected one of Tensor, Scalar," in text


def test_every_name_of_torchs_is_known():
    names = {kind.name for kind in BaseTy if kind.name[0].isupper()}
    names |= {n for n, value in vars(torch).items() if isinstance(value, torch.dtype)}
    spaces = torch.special, torch.linalg, torch.fft, torch.nn.functional
    for space in (*spaces, torch.functional, torch._C._VariableFunctions, torch.Tensor):
        names |= {
            name
            for name, value in inspect.getmembers(space, inspect.isroutine)
            if "_" not in (name[0], name[-1])
            and (getattr(value, "__module__", None) or "torch").startswith("torch")
        }
    assert {"sinh", "acos", "exp2", "rand", "ScalarType"} < names
    names -= {"t", "bit", "overload", "boolean_dispatch"}  # Not names that users write.
    assert not {name for name in names if UNSUPPORTED not in suggestion(name, [])}


def test_a_correct_file_does_not_pay_for_the_list():
    torch_names.cache_clear()
    project.check(FIXTURES / "samples")
    assert torch_names.cache_info().misses == 0
