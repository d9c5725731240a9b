"""The record of one overload of a torch function."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import pairwise

from opforge.frontend import syntax
from opforge.frontend.composite import ir, types
from opforge.frontend.composite.signatures import Slot
from opforge.frontend.composite.types import ListOf, Maybe, Type

TYPES: dict[str, Type] = {
    "Tensor": types.TENSOR,
    "Index": types.TENSOR,  # Never a float.
    "Indices": ListOf(Maybe(types.TENSOR)),
    "Like": types.TENSOR,  # Only its sizes, dtype and device are read.
    "Described": types.DESCRIBED,
    "Tensors": ListOf(types.TENSOR),
    "TwoTensors": types.TupleOf((types.TENSOR, types.TENSOR)),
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
    "layout": types.Base.LAYOUT,
    "format": types.Base.MEMORY_FORMAT,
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
    template: str
    """A spelling, with NAME, ALL for every argument, and REST for all but the first."""
    result: Type
    determinism: Determinism
    is_method: bool
    """Whether `x.f(...)` may stand for `torch.f(x, ...)`."""
    owner: Owner | None = None
    """Set where this owner's function of the name differs from the others'."""
    native: str = ""
    """Its name in C++, if that differs."""

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        [function] = ast.parse(f"def f({self.signature}): pass").body
        assert isinstance(function, ast.FunctionDef)
        return tuple(map(_slot, syntax.parameters(function)))

    @cached_property
    def spelling(self) -> str:
        """The template filled in, by the conventions of ATen's C++."""
        kinds = [slot.annotation for slot in self.slots]
        given = [f"{{{at}}}" for at in range(len(kinds))]
        for at, slot in enumerate(self.slots):
            if slot.type == Maybe(ListOf(types.INT)):
                given[at] = f"of::py::view({given[at]})"
            if slot.annotation == "Indices":
                given[at] = f"of::py::boxed_list({given[at]})"
        if ("dtype", "device") in pairwise(kinds):
            at = kinds.index("dtype")
            model = ["{0}.options()"] if kinds[0] in ("Like", "Described") else []
            options = f"of::py::options({', '.join(given[at : at + 2] + model)})"
            if more := given[at + 2 : at + 4]:
                options = f"of::py::options({options}, {', '.join(more)})"
            given[at : at + 4] = [options]
        # The `_symint` form of a function keeps its sizes symbolic.
        suffix = "_symint" if "size" in kinds or "sizes" in kinds else ""
        name, rest = (self.native or self.name) + suffix, ", ".join(given[1:])
        text = self.template.replace("ALL", ", ".join(given))
        return text.replace("NAME", name).replace("REST", rest)


def _slot(p: syntax.Parameter) -> Slot:
    """A default of None makes a parameter optional."""
    word = ast.unparse(p.annotation) if p.annotation else "Tensor"
    default = ir.literal(ast.literal_eval(p.default)) if p.default else None
    kind = Maybe(TYPES[word]) if default == ir.NONE else TYPES[word]
    repeats = 1 if p.is_variadic else _REPEATS.get(word)
    return Slot(p.name, kind, default, p.keyword_only, repeats, p.is_variadic, word)
