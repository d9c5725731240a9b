"""Every key of the two files. The loader and the JSON Schemas both follow these tables.

To add a key, add its record here and read it where its table is used.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from opforge.spec.declarations import (
    GRAD_ORDERS,
    Autocast,
    Autogen,
    BodyKind,
    Promotion,
)
from opforge.spec.dtypes import GROUPS

Shape: TypeAlias = Mapping[str, object]
"""What a value may look like, in the words of JSON Schema."""


@dataclass(frozen=True)
class Key:
    description: str
    shape: Shape
    is_required: bool = False
    bodies: tuple[BodyKind, ...] = tuple(BodyKind)
    """For a key of an op, the kinds of body that have a use for it."""


TEXT: Shape = {"type": "string"}
SCALAR: Shape = {"type": ["string", "number", "boolean", "null"]}
"""Text that YAML may take for something else, such as the formula `0`."""


def word(known: Iterable[object]) -> Shape:
    return {"enum": list(known)}


def suggesting(words: Iterable[str], shape: Shape) -> Shape:
    return {"anyOf": [word(words), shape]}


def items(shape: Shape) -> Shape:
    return {"type": ["array", "null"], "items": shape}


def one_or_more(shape: Shape) -> Shape:
    return {"anyOf": [shape, {"type": "array", "items": shape}]}


def mapping(values: Shape) -> Shape:
    """A mapping whose keys are the author's own names."""
    return {"type": "object", "additionalProperties": values}


def record(keys: Mapping[str, Key], others: Shape | bool = False) -> Shape:
    return {
        "type": "object",
        "properties": {
            name: {"description": key.description, **key.shape}
            for name, key in keys.items()
        },
        "required": [name for name, key in keys.items() if key.is_required],
        "additionalProperties": others,
    }


HANDWRITTEN = {
    "function": Key(
        "A C++ function with the op's arguments and results.", TEXT, is_required=True
    ),
    "sources": Key(
        "Its files, relative to the project's folder. The first defines the function.",
        one_or_more(TEXT),
        is_required=True,
    ),
}

DEVICES = {
    device: Key(f"The kernel for {name} tensors.", record(HANDWRITTEN))
    for device, name in (("cpu", "CPU"), ("cuda", "CUDA"))
}

_COMPILED = (BodyKind.POINTWISE, BodyKind.KERNEL)

OP = {
    "func": Key(
        "A PyTorch schema, such as 'mish(Tensor self) -> Tensor'.",
        TEXT,
        is_required=True,
    ),
    "doc": Key("The docstring.", SCALAR),
    "types": Key(
        "Dtype variables, each with its choices: dtypes, groups of them, or earlier "
        "variables. {T: floats} if left out.",
        mapping(one_or_more(suggesting(GROUPS, TEXT))),
    ),
    "pointwise": Key(
        "A body that sees one element of each tensor, and returns a value for each "
        "result.",
        TEXT,
    ),
    "kernel": Key("A body that declares shapes and loops over them.", TEXT),
    "composite": Key("A body that works on whole tensors.", TEXT),
    "promote": Key(
        "How the inputs' dtypes decide that of the result.",
        word(Promotion),
        bodies=(BodyKind.POINTWISE,),
    ),
    "autogen": Key("Forms to add.", one_or_more(word(Autogen))),
    "static": Key(
        "Arguments or sizes, each with the values to compile separate kernels for. "
        "Without 'any', other values are errors.",
        mapping(one_or_more(suggesting(["any"], SCALAR))),
        bodies=_COMPILED,
    ),
    "layout": Key(
        "Results, each with the argument whose stride order it takes.",
        mapping(TEXT),
        bodies=(BodyKind.KERNEL,),
    ),
    "autocast": Key("What torch.autocast casts the inputs to.", word(Autocast)),
    "accumulate": Key(
        "Allows float atomics. Without it, sums are reproducible.",
        word(["atomic"]),
        bodies=(BodyKind.KERNEL,),
    ),
    "grad_order": Key(
        "The highest derivative to generate. The library's if left out.",
        word(GRAD_ORDERS),
    ),
    "replaces": Key("The ATen op that override() routes to this one.", TEXT),
    "handwritten": Key(
        "Kernels that run instead of the body, by device.",
        record(DEVICES),
        bodies=_COMPILED,
    ),
    "reference": Key(
        "A Python expression over the arguments and torch that says what the op "
        "should give.",
        SCALAR,
    ),
    "inputs": Key(
        "What a valid call looks like, for 'opforge test': lines such as "
        "'index = below(N)'. A list gives several kinds of call.",
        one_or_more(TEXT),
    ),
    "bench": Key(
        "The sizes of a call that 'opforge bench' times, such as 'N = 4096; T = bf16'. "
        "A list gives several calls.",
        one_or_more(TEXT),
    ),
}


def _with_body(body: BodyKind) -> Shape:
    unused = [name for name, key in OP.items() if body not in key.bodies]
    others = [other for other in BodyKind if other is not body]
    return {"required": [body], "properties": dict.fromkeys(others + unused, False)}


INCLUDED = {
    "include": Key(
        "Further files of helpers and ops, relative to this one.",
        one_or_more({"type": ["string", "null"]}),
    ),
    "helpers": Key("Functions and constants for any body or formula.", SCALAR),
    "ops": Key(
        "The list of ops.",
        items({**record(OP), "anyOf": [_with_body(body) for body in BodyKind]}),
    ),
}

LIBRARY = {
    "library": Key(
        "The name of the Python package, and of the namespace in torch.ops. "
        "ops.yaml needs it, and a file that it includes has none.",
        TEXT,
    ),
    "grad_order": Key(
        "The highest derivative to generate for an op that does not say, in ops.yaml "
        f"and all that it includes. {max(GRAD_ORDERS)} if left out.",
        word(GRAD_ORDERS),
    ),
    **INCLUDED,
}

NON_DIFFERENTIABLE = "non_differentiable"
LINEAR = "auto_linear"
AUTOMATIC = (LINEAR, "auto_element_wise")
MASK = "output_differentiability"

DERIVATIVE = {
    "name": Key(
        "The op's name, with its overload if it has several, or its whole schema.",
        TEXT,
        is_required=True,
    ),
    MASK: Key(
        "Whether each result has a gradient.",
        items(suggesting(["true", "false"], {"type": "boolean"})),
    ),
}

FORMULA = Key(
    "Under an input's name, its gradient; under a result's, its forward-mode formula.",
    suggesting([NON_DIFFERENTIABLE, *AUTOMATIC], SCALAR),
)
"""Any other key of an entry in derivatives.yaml."""
