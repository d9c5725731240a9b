"""The record of one overload of a torch function."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from opforge.frontend import syntax
from opforge.frontend.composite import signatures, types
from opforge.frontend.composite.signatures import Slot
from opforge.frontend.composite.types import ListOf, Maybe, Type

_ANNOTATIONS: dict[str, Type] = {
    "Tensor": types.TENSOR,
    "Index": types.TENSOR,  # Never a float.
    "Like": types.TENSOR,  # Only its sizes, dtype and device are read.
    "Described": types.DESCRIBED,
    "Tensors": ListOf(types.TENSOR),
    "Scalar": types.SCALAR,
    "bool": types.BOOL,
    "int": types.INT,
    "ints": ListOf(types.INT),
    "pair": ListOf(types.INT),  # One int stands for two.
    "size": types.SYMINT,
    "sizes": ListOf(types.SYMINT),
    "float": types.FLOAT,
    "str": types.STR,
    "dtype": types.DTYPE,
    "device": types.DEVICE,
}


_REPEATS = {"ints": 1, "sizes": 1, "pair": 2}


class Owner(Enum):
    """What comes before a function's name."""

    TORCH = "torch"
    TENSOR = "torch.Tensor"
    NN = "torch.nn"
    FUNCTIONAL = "torch.nn.functional"
    SPECIAL = "torch.special"
    LINALG = "torch.linalg"


class Determinism(Enum):
    """Whether equal inputs give equal bits, on every device."""

    REPRODUCIBLE = auto()
    FORWARD_ONLY = auto()  # torch's own derivative of it may vary.
    UNKNOWN = auto()


@dataclass(frozen=True, eq=False)
class TorchFunction:
    name: str
    signature: str
    """Python's syntax. A parameter with no annotation is a Tensor."""
    spelling: str
    """C++, with `{0}` for the first parameter."""
    result: Type
    determinism: Determinism
    is_method: bool
    """Whether `x.f(...)` may stand for `torch.f(x, ...)`."""
    owner: Owner | None = None
    """Set where this owner's function of the name differs from the others'."""

    @cached_property
    def _parameters(self) -> list[syntax.Parameter]:
        [function] = ast.parse(f"def f({self.signature}): pass").body
        assert isinstance(function, ast.FunctionDef)
        return syntax.parameters(function)

    @cached_property
    def annotations(self) -> list[str]:
        return [
            ast.unparse(parameter.annotation) if parameter.annotation else "Tensor"
            for parameter in self._parameters
        ]

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(map(_slot, self._parameters, self.annotations))


def _slot(parameter: syntax.Parameter, annotation: str) -> Slot:
    """A default of None makes a parameter optional."""
    kind, given = _ANNOTATIONS[annotation], parameter.default
    default = signatures.constant(ast.literal_eval(given)) if given else None
    return Slot(
        parameter.name,
        Maybe(kind) if default and default.type is types.NONE else kind,
        default,
        keyword_only=parameter.keyword_only,
        repeats=1 if parameter.is_variadic else _REPEATS.get(annotation),
        is_variadic=parameter.is_variadic,
        reads_data=annotation != "Like",
        takes_bool=annotation not in ("int", "size", *_REPEATS),
    )
