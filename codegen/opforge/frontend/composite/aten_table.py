"""The torch functions that a body under one of ATen's schemas needs, beyond table.py.

They change a tensor in place, leave one unwritten, read its layout or a number from it,
or take the arguments that only ATen's schemas have.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from opforge.frontend.composite import table, types
from opforge.frontend.composite.records import Determinism, Owner, TorchFunction

FUNCTIONS: dict[str, list[TorchFunction]] = {}

_method = partial(table.method, into=FUNCTIONS)
_function = partial(table.function, into=FUNCTIONS)


def records(owner: Owner, name: str) -> list[TorchFunction]:
    """Every overload of a full name, in the order in which they are tried."""
    return table.records(owner, name) + table.records(owner, name, FUNCTIONS)


_method("item", "input -> Scalar")
_method("stride", "input -> sizes", cpp="{0}.sym_strides().vec()")
_method("stride=sym_stride", "input, dim: int -> size")
_method("is_contiguous", "input -> bool")
_method("is_contiguous", "input, *, memory_format: format -> bool")
_function(
    "is_autocast_enabled", "device_type: str -> bool", cpp="of::py::autocasts(ALL)"
)
_method("element_size", "input -> int")
_method("contiguous", "input, *, memory_format: format")
_method("clone", "input, *, memory_format: format = None")

_OPTIONS = "dtype: dtype = None, device: device = None"
_function("tensor", f"data: sizes, *, {_OPTIONS}", cpp="of::py::vector(ALL)")
_function("empty", f"*size: sizes, {_OPTIONS}")
_method(
    "new_empty=empty", f"input: Like, *size: sizes, {_OPTIONS}", cpp="at::NAME(REST)"
)
_function("empty_like", f"input, *, {_OPTIONS}")
_COPYING = (
    "non_blocking: bool = False, copy: bool = False, memory_format: format = None"
)
_method(
    "to",
    f"input, device: device = None, dtype: dtype = None, {_COPYING}",
    cpp="{0}.to(of::py::options({2}, {1}), {3}, {4}, {5})",
)
_method("to", f"input, dtype: dtype, {_COPYING}")

_PUT = "input, indices: Indices, values, accumulate: bool = False"
_function("index", "input, indices: Indices", Determinism.FORWARD_ONLY)
_method("index_put", _PUT, Determinism.UNKNOWN)
_method("take", "input, index: Index", Determinism.FORWARD_ONLY)
_method(
    "put", "input, index: Index, source, accumulate: bool = False", Determinism.UNKNOWN
)

# The functions that make a tensor take the rest of torch's options too.
for _name, _records in (table.FUNCTIONS | FUNCTIONS).items():
    _more = "layout: layout = None, pin_memory: bool = None"
    if _name == "empty" or _name.endswith("_like"):
        _more += ", memory_format: format = None"
    FUNCTIONS[_name] = FUNCTIONS.get(_name, []) + [
        replace(record, signature=f"{record.signature}, {_more}")
        for record in _records
        if record.signature.endswith(_OPTIONS) and "Described" not in record.signature
    ]

# The methods that have an in-place form, with the same arguments.
_IN_PLACE = """
    abs neg sign sgn reciprocal square sqrt rsqrt exp exp2 expm1 log log1p log2 log10
    sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sigmoid relu erf erfc
    erfinv lgamma digamma floor ceil round trunc frac logical_not bitwise_not add sub
    mul div true_divide floor_divide remainder fmod copysign xlogy eq ne lt le gt ge
    bitwise_and bitwise_or bitwise_xor atan2 hypot logical_and logical_or logical_xor
    pow clamp clamp_min clamp_max lerp masked_fill addcmul addcdiv nan_to_num cumsum
    cumprod index_add index_copy index_fill scatter scatter_add scatter_reduce index_put
    put addmm baddbmm tril triu t squeeze unsqueeze transpose
"""
for _name in _IN_PLACE.split():
    FUNCTIONS[f"{_name}_"] = [
        replace(record, name=f"{_name}_", owner=Owner.TENSOR, result=types.TENSOR)
        for record in records(Owner.TENSOR, _name)
    ]
# Functionalization cannot resize to symbolic sizes.
_RESIZE_AS = "{0}.resize_(of::py::concrete({1}.sym_sizes().vec()))"
_method("Tensor.copy_", "input, other, non_blocking: bool = False")
_method("Tensor.fill_", "input, value: Scalar | Tensor")
_method("Tensor.zero_", "input")
_method("Tensor.resize_", "input, *size: ints")
_method("Tensor.resize_as_", "input, the_template: Like", cpp=_RESIZE_AS)
