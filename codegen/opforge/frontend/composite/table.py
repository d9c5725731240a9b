"""The torch functions that tensor-level code may call: one record for each overload.

A record serves every full name that ends in its own, such as `torch.erf`, `Tensor.erf`
and `torch.special.erf`, unless that owner has records of its own.

They are not read from ATen's schemas, which change with the version of torch and often
name a parameter otherwise than Python's functions do.
"""

from __future__ import annotations

import re
from functools import partial

from opforge.frontend.composite.records import TYPES, Determinism, Owner, TorchFunction

FUNCTIONS: dict[str, list[TorchFunction]] = {}

_FORWARD_ONLY, _UNKNOWN = Determinism.FORWARD_ONLY, Determinism.UNKNOWN
_METHOD, _FUNCTION = "{0}.NAME(REST)", "at::NAME(ALL)"
_UNION = re.compile(r"(\w+) \| (\w+)")


def _add(
    names: str,
    signature: str,
    determinism: Determinism = Determinism.REPRODUCIBLE,
    *,
    cpp: str,
    is_method: bool,
) -> None:
    """Records for each name. See `TorchFunction` for the signature and the spelling.

    `clip=clamp` is a name that C++ spells otherwise, and `linalg.norm` is one owner's.
    `other: Tensor | Scalar` makes two overloads. With no `->`, the result is a Tensor.
    """
    taken, _, returned = signature.partition(" -> ")
    result = TYPES[returned or "Tensor"]
    overloads = dict.fromkeys(_UNION.sub(side, taken) for side in (r"\1", r"\2"))
    for word in names.split():
        full_name, _, native = word.partition("=")
        prefix, _, name = full_name.rpartition(".")
        owner = Owner[prefix.upper()] if prefix else None
        FUNCTIONS.setdefault(name, []).extend(
            TorchFunction(
                name, each, cpp, result, determinism, is_method, owner, native
            )
            for each in overloads
        )


_method = partial(_add, cpp=_METHOD, is_method=True)
_function = partial(_add, cpp=_FUNCTION, is_method=False)


def records(owner: Owner, name: str) -> list[TorchFunction]:
    """The overloads of a full name, in the order in which they are tried."""
    named = FUNCTIONS.get(name, [])
    return [record for record in named if record.owner is owner] or [
        record
        for record in named
        if not record.owner and (record.is_method or owner is not Owner.TENSOR)
    ]


# Sizes and dtypes.
_method("size", "input: Like -> sizes", cpp="{0}.sym_sizes().vec()")
_method("size=sym_size", "input: Like, dim: int -> size")
_method("numel=sym_numel", "input: Like -> size")
_method("dim", "input: Like -> int")
_IS_FLOAT = "at::isFloatingType({0}.scalar_type())"
_method("is_floating_point", "input: Like -> bool", cpp=_IS_FLOAT)
_function("result_type", "tensor, other: Tensor | Scalar -> dtype")
_PROMOTE = "c10::promoteTypes(ALL)"
_function("promote_types", "type1: dtype, type2: dtype -> dtype", cpp=_PROMOTE)

# Views and shapes.
_SLICE = "dim: int = 0, start: size = None, end: size = None, step: size = 1"
_method("view expand sum_to_size", "input, *size: sizes")
_method("reshape", "input, *shape: sizes")
_method("repeat", "input, *repeats: sizes")
_method("tile", "input, *dims: sizes")
_method("broadcast_to", "input, size: sizes")
_method(
    "view_as=view reshape_as=reshape expand_as=expand",
    "input, other: Like",
    cpp="{0}.NAME_symint({1}.sym_sizes())",
)
_method("permute flip", "input, *dims: ints")
_method("t squeeze contiguous clone detach conj", "input")
_method("squeeze", "input, *dim: ints")
_method("unsqueeze", "input, dim: int")
_method("transpose", "input, dim0: int, dim1: int")
_method("swapaxes", "input, axis0: int, axis1: int")
_method("movedim", "input, source: ints, destination: ints")
_method("flatten", "input, start_dim: int = 0, end_dim: int = -1")
_method("unflatten", "input, dim: int, sizes: sizes")
_method("select", "input, dim: int, index: size")
_method("narrow", "input, dim: int, start: size, length: size")
_method("slice", f"input, {_SLICE}")
_method("diagonal", "input, offset: int = 0, dim1: int = 0, dim2: int = 1")
_method("linalg.diagonal", "A, *, offset: int = 0, dim1: int = -2, dim2: int = -1")
_method("diag_embed", "input, offset: int = 0, dim1: int = -2, dim2: int = -1")
_method("diag tril triu", "input, diagonal: int = 0")
_method("unfold", "input, dimension: int, size: int, step: int")
_function(
    "functional.unfold=im2col",
    "input, kernel_size: pair, dilation: pair = 1, padding: pair = 0, stride: pair = 1",
)
_method("roll", "input, shifts: sizes, dims: ints = ()")
_PADDING = "pad: sizes, mode: str = 'constant', value: float = None"
_function("pad", f"input, {_PADDING}", _FORWARD_ONLY)

# Joining and splitting.
_PARTS = "dim: int = 0 -> Tensors"
_function("cat concat=cat stack", "tensors: Tensors, dim: int = 0")
_function("broadcast_tensors", "*tensors: Tensors -> Tensors")
_method("unbind", f"input, {_PARTS}")
_method("chunk", f"input, chunks: int, {_PARTS}")
_method("Tensor.split", f"input, split_size: size, {_PARTS}")
_method("Tensor.split=split_with_sizes", f"input, split_size: sizes, {_PARTS}")
_method("split", f"tensor, split_size_or_sections: size, {_PARTS}")
_method("split=split_with_sizes", f"tensor, split_size_or_sections: sizes, {_PARTS}")
_method("split_with_sizes", f"input, split_sizes: sizes, {_PARTS}")

# Conversions.
_TO_LIKE = "{0}.to({1}.device(), {1}.scalar_type())"
_TO_DEVICE = "{0}.to(of::py::options({2}, {1}))"
_method("to type=to", "input, dtype: dtype")
_method("to", "input, tensor: Like", cpp=_TO_LIKE)
_method("to", "input, device: device = None, dtype: dtype = None", cpp=_TO_DEVICE)
_method("type_as", "input, other: Like", cpp=_TO_LIKE)
_method(
    "half=Half bfloat16=BFloat16 float=Float double=Double int=Int long=Long bool=Bool",
    "input",
    cpp="{0}.to(at::kNAME)",
)
_method("to_dense", "input", _UNKNOWN)

# New tensors. For a formula's own tensor, the *_like functions need nothing saved.
_OPTIONS = "dtype: dtype = None, device: device = None"
_FILL = f"fill_value: Scalar, *, {_OPTIONS}"
_NEW, _LIKE = "at::NAME(REST)", "at::NAME_symint({0}.sym_sizes(), REST)"
_function("zeros ones", f"*size: sizes, {_OPTIONS}")
_function("full", f"size: sizes, {_FILL}")
_function("scalar_tensor", f"s: Scalar, *, {_OPTIONS}")
_function(
    "tensor", f"data: Scalar, *, {_OPTIONS}", cpp="at::full(at::IntArrayRef(), ALL)"
)
_function("arange", f"end: Scalar, *, {_OPTIONS}")
_function("arange", f"start: Scalar, end: Scalar, step: Scalar = 1, *, {_OPTIONS}")
_function("linspace", f"start: Scalar, end: Scalar, steps: int, *, {_OPTIONS}")
_function("eye", f"n: size, *, {_OPTIONS}")
_function("eye", f"n: size, m: size, *, {_OPTIONS}")
_method("new_zeros=zeros", f"input: Like, *size: sizes, {_OPTIONS}", cpp=_NEW)
_method("new_ones=ones", f"input: Like, *size: sizes, {_OPTIONS}", cpp=_NEW)
_method("new_full=full", f"input: Like, size: sizes, {_FILL}", cpp=_NEW)
_method(
    "zeros_like=zeros ones_like=ones", f"input: Described, *, {_OPTIONS}", cpp=_LIKE
)
_method("zeros_like ones_like", f"input, *, {_OPTIONS}", cpp=_FUNCTION)
_method("full_like=full", f"input: Described, {_FILL}", cpp=_LIKE)
_method("full_like", f"input, {_FILL}", cpp=_FUNCTION)
_SPARSE = "indices: Index, values, size: sizes"
_function("sparse_coo_tensor", _SPARSE, cpp="of::py::sparse_coo(ALL)")
_function(
    "sparse_coo_tensor",
    f"{_SPARSE}, *, check_invariants: bool",
    cpp="({3} ? of::py::sparse_coo({0}, {1}, {2}) : "
    "at::_sparse_coo_tensor_unsafe_symint({0}.to(at::kLong), {1}, {2}, "
    "{1}.options().layout(at::kSparse)))",
)

# Elementwise.
_OPERANDS = "input, other: Tensor | Scalar"
_PROMOTED = "of::py::as_tensor({0}).NAME(REST)"
_method(
    "abs neg sign sgn reciprocal square sqrt rsqrt exp exp2 expm1 log log1p log2 log10 "
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sigmoid relu erf erfc "
    "erfinv lgamma digamma floor ceil round trunc frac isnan isinf isfinite signbit "
    "logical_not bitwise_not",
    "input",
)
_method("round", "input, *, decimals: int")
_method("add sub", f"{_OPERANDS}, *, alpha: Scalar = 1")
_method("mul true_divide floor_divide remainder fmod copysign xlogy", _OPERANDS)
_method("eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor div", _OPERANDS)
_method("div", f"{_OPERANDS}, *, rounding_mode: str = None")
_function("add sub", "input: Scalar, other, *, alpha: Scalar = 1", cpp=_PROMOTED)
_function("mul div true_divide floor_divide", "input: Scalar, other", cpp=_PROMOTED)
_function("remainder xlogy", "self: Scalar, other")
_method("maximum minimum max=maximum min=minimum atan2 hypot", "input, other")
_method("logaddexp logical_and logical_or logical_xor", "input, other")
_method("pow", "input, exponent: Tensor | Scalar")
_function("pow", "self: Scalar, exponent")
_function("polygamma", "n: int, input")
_method("Tensor.polygamma", "input, n: int", cpp="at::polygamma({1}, {0})")
_method("clamp clip=clamp", "input, min: Scalar = None, max: Scalar = None")
_method("clamp clip=clamp", "input, min: Tensor = None, max: Tensor = None")
_method("clamp_min", "input, min: Scalar | Tensor")
_method("clamp_max", "input, max: Scalar | Tensor")
_method("lerp", "input, end, weight: Scalar | Tensor")
_method("masked_fill", "input, mask: Index, value: Scalar | Tensor")
_function("where", "condition: Index, self: Scalar, other: Scalar | Tensor")
_function("where", "condition: Index, input, other: Scalar | Tensor")
_method("Tensor.where", "input, condition: Index, other: Scalar | Tensor")
_method("addcmul addcdiv", "input, tensor1, tensor2, *, value: Scalar = 1")
_method(
    "nan_to_num", "input, nan: float = None, posinf: float = None, neginf: float = None"
)
_function("silu", "input")
_function("gelu", "input, approximate: str = 'none'")
_function("leaky_relu", "input, negative_slope: Scalar = 0.01")
_function("softplus", "input, beta: Scalar = 1, threshold: Scalar = 20")

# Reductions and scans.
_KEEP, _DTYPE = "keepdim: bool = False", "*, dtype: dtype = None"
_AXES, _NORM = f"dim: ints = None, {_KEEP}, {_DTYPE}", "at::linalg_NAME(ALL)"
_method("sum mean nansum", f"input, {_AXES}")
_method("var std", f"input, dim: ints = None, *, correction: Scalar = None, {_KEEP}")
_method("var std", "input, unbiased: bool")
_method("var std", f"input, dim: ints = None, unbiased: bool = True, {_KEEP}")
_method("norm=vector_norm", f"input, p: Scalar = 2, {_AXES}", cpp=_NORM)
_method("vector_norm", f"x, ord: Scalar = 2, {_AXES}", cpp=_NORM)
# linalg.norm of a matrix is a matrix norm. Its 2-norm comes from an SVD.
_method("linalg.norm", f"input, ord: Scalar = None, {_AXES}", _UNKNOWN, cpp=_NORM)
_method("linalg.norm", f"input, ord: str, {_AXES}", _UNKNOWN, cpp=_NORM)
_method("max min all any", "input")
_method("max min", f"input, dim: int, {_KEEP} -> TwoTensors")
_method("all any", f"input, dim: int, {_KEEP}")
_method("all any", f"input, dim: ints = None, {_KEEP}")
_method("amax amin", f"input, dim: ints = (), {_KEEP}")
_method("logsumexp", f"input, dim: ints, {_KEEP}")
_method("argmax argmin", f"input, dim: int = None, {_KEEP}")
_method("prod", f"input, {_DTYPE}", _FORWARD_ONLY)
_method("prod", f"input, dim: int, {_KEEP}, {_DTYPE}", _FORWARD_ONLY)
_method("softmax log_softmax", "input, dim: int, dtype: dtype = None")
_method("functional.softmax functional.log_softmax", f"input, dim: int, {_DTYPE}")
_method("cumsum cumprod", f"input, dim: int, {_DTYPE}", _UNKNOWN)
_method("diff", "input, n: int = 1, dim: int = -1")
_ORDER = "input, dim: int = -1, descending: bool = False, *, stable: bool = True"
_SORT = "{0}.sort(std::optional<bool>({3}), {1}, {2})"
_method("sort", f"{_ORDER} -> TwoTensors", cpp=_SORT)
_method("argsort", _ORDER, cpp="{0}.argsort({3}, {1}, {2})")
_TOP = "input, k: size, dim: int = -1, largest: bool = True, sorted: bool = True"
_method("topk", f"{_TOP} -> TwoTensors", _UNKNOWN)

# Indexing. torch adds with atomics wherever indices may repeat.
_AT = "input, dim: int, index: Index"
_method("index_select gather", _AT, _FORWARD_ONLY)
_method("take_along_dim", "input, indices: Index, dim: int = None", _FORWARD_ONLY)
_method("index_add", f"{_AT}, source, *, alpha: Scalar = 1", _UNKNOWN)
_method("index_copy", f"{_AT}, source", _UNKNOWN)
_method("index_fill scatter", f"{_AT}, value: Scalar")
_method("scatter scatter_add", f"{_AT}, src", _UNKNOWN)
_method(
    "scatter_reduce", f"{_AT}, src, reduce: str, *, include_self: bool = True", _UNKNOWN
)
_method("select_scatter", "input, src, dim: int, index: size")
_method("slice_scatter", f"input, src, {_SLICE}")
_method("masked_select", "input, mask: Index")
_method("nonzero", "input")
_REPEATS = "repeats: size | Index, dim: int = None, *, output_size: size = None"
_method("repeat_interleave", f"input, {_REPEATS}", _FORWARD_ONLY)
_method("bincount", "input: Index, weights=None, minlength: size = 0", _UNKNOWN)
_SEARCH = "sorted_sequence, input, *, out_int32: bool = False, right: bool = False"
_function("searchsorted", _SEARCH)
_function("one_hot", "input: Index, num_classes: int = -1")

# Products. cuBLAS may choose its algorithm by the workspace that is free.
_WEIGHTS = "beta: Scalar = 1, alpha: Scalar = 1"
_method("matmul", "input, other", _UNKNOWN)
_method("mm bmm", "input, mat2", _UNKNOWN)
_method("mv", "input, vec", _UNKNOWN)
_method("dot", "input, tensor", _UNKNOWN)
_method("outer", "input, vec2")
_method("addmm", f"input, mat1, mat2, *, {_WEIGHTS}", _UNKNOWN)
_method("baddbmm", f"input, batch1, batch2, *, {_WEIGHTS}", _UNKNOWN)
_function("linear", "input, weight, bias=None", _UNKNOWN)
_function("einsum", "equation: str, *operands: Tensors", _UNKNOWN)

# On a GPU, these may wait for the stream, to size a result or to check some indices.
WAITING = (
    *("nonzero", "masked_select", "bincount", "repeat_interleave", "one_hot"),
    *("sparse_coo_tensor", "index"),
)

_VIEWS = """
    view expand reshape broadcast_to view_as reshape_as expand_as permute t squeeze
    contiguous detach conj unsqueeze transpose swapaxes movedim flatten unflatten select
    narrow slice diagonal unfold broadcast_tensors unbind chunk split split_with_sizes
    sum_to_size to type type_as half bfloat16 float double int long bool to_dense einsum
"""
# The results of these may share memory with their arguments.
VIEWS = frozenset(_VIEWS.split())

_STEEP = """
    div true_divide reciprocal pow sqrt rsqrt exp exp2 expm1 log log1p log2 log10 sinh
    cosh asin acos acosh atanh erfinv lgamma digamma polygamma xlogy
"""
# These may make an infinity or a NaN of ordinary numbers.
STEEP = frozenset(_STEEP.split())

# What `x[indices]` calls. It has no name in the language.
_INDICES = "input, axes: ints, indices: Tensors"
_function("index", _INDICES, _FORWARD_ONLY, cpp="of::py::index(ALL)")
[INDEX] = FUNCTIONS.pop("index")
