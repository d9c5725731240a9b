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
    into: dict[str, list[TorchFunction]] = FUNCTIONS,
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
        into.setdefault(name, []).extend(
            TorchFunction(
                name, each, cpp, result, determinism, is_method, owner, native
            )
            for each in overloads
        )


method = partial(_add, cpp=_METHOD, is_method=True)
function = partial(_add, cpp=_FUNCTION, is_method=False)


def records(
    owner: Owner, name: str, among: dict[str, list[TorchFunction]] = FUNCTIONS
) -> list[TorchFunction]:
    """The overloads of a full name, in the order in which they are tried."""
    named = among.get(name, [])
    return [record for record in named if record.owner is owner] or [
        record
        for record in named
        if not record.owner and (record.is_method or owner is not Owner.TENSOR)
    ]


# Sizes and dtypes.
method("size", "input: Like -> sizes", cpp="{0}.sym_sizes().vec()")
method("size=sym_size", "input: Like, dim: int -> size")
method("numel=sym_numel", "input: Like -> size")
method("dim", "input: Like -> int")
_IS_FLOAT = "at::isFloatingType({0}.scalar_type())"
method("is_floating_point", "input: Like -> bool", cpp=_IS_FLOAT)
function("result_type", "tensor, other: Tensor | Scalar -> dtype")
_PROMOTE = "c10::promoteTypes(ALL)"
function("promote_types", "type1: dtype, type2: dtype -> dtype", cpp=_PROMOTE)

# Views and shapes.
_SLICE = "dim: int = 0, start: size = None, end: size = None, step: size = 1"
method("view expand sum_to_size", "input, *size: sizes")
method("reshape", "input, *shape: sizes")
method("repeat", "input, *repeats: sizes")
method("tile", "input, *dims: sizes")
method("broadcast_to", "input, size: sizes")
method(
    "view_as=view reshape_as=reshape expand_as=expand",
    "input, other: Like",
    cpp="{0}.NAME_symint({1}.sym_sizes())",
)
method("permute flip", "input, *dims: ints")
method("t squeeze contiguous clone detach conj", "input")
method("squeeze", "input, *dim: ints")
method("unsqueeze", "input, dim: int")
method("transpose", "input, dim0: int, dim1: int")
method("swapaxes", "input, axis0: int, axis1: int")
method("movedim", "input, source: ints, destination: ints")
method("flatten", "input, start_dim: int = 0, end_dim: int = -1")
method("unflatten", "input, dim: int, sizes: sizes")
method("select", "input, dim: int, index: size")
method("narrow", "input, dim: int, start: size, length: size")
method("slice", f"input, {_SLICE}")
method("diagonal", "input, offset: int = 0, dim1: int = 0, dim2: int = 1")
method("linalg.diagonal", "A, *, offset: int = 0, dim1: int = -2, dim2: int = -1")
method("diag_embed", "input, offset: int = 0, dim1: int = -2, dim2: int = -1")
method("diag tril triu", "input, diagonal: int = 0")
method("unfold", "input, dimension: int, size: int, step: int")
function(
    "functional.unfold=im2col",
    "input, kernel_size: pair, dilation: pair = 1, padding: pair = 0, stride: pair = 1",
)
method("roll", "input, shifts: sizes, dims: ints = ()")
_PADDING = "pad: sizes, mode: str = 'constant', value: float = None"
function("pad", f"input, {_PADDING}", _FORWARD_ONLY)

# Joining and splitting.
_PARTS = "dim: int = 0 -> Tensors"
function("cat concat=cat stack", "tensors: Tensors, dim: int = 0")
function("broadcast_tensors", "*tensors: Tensors -> Tensors")
method("unbind", f"input, {_PARTS}")
method("chunk", f"input, chunks: int, {_PARTS}")
method("Tensor.split", f"input, split_size: size, {_PARTS}")
method("Tensor.split=split_with_sizes", f"input, split_size: sizes, {_PARTS}")
method("split", f"tensor, split_size_or_sections: size, {_PARTS}")
method("split=split_with_sizes", f"tensor, split_size_or_sections: sizes, {_PARTS}")
method("split_with_sizes", f"input, split_sizes: sizes, {_PARTS}")

# Conversions.
_TO_LIKE = "{0}.to({1}.device(), {1}.scalar_type())"
_TO_DEVICE = "{0}.to(of::py::options({2}, {1}))"
method("to type=to", "input, dtype: dtype")
method("to", "input, tensor: Like", cpp=_TO_LIKE)
method("to", "input, device: device = None, dtype: dtype = None", cpp=_TO_DEVICE)
method("type_as", "input, other: Like", cpp=_TO_LIKE)
method(
    "half=Half bfloat16=BFloat16 float=Float double=Double int=Int long=Long bool=Bool",
    "input",
    cpp="{0}.to(at::kNAME)",
)
method("to_dense", "input", _UNKNOWN)

# New tensors. For a formula's own tensor, the *_like functions need nothing saved.
_OPTIONS = "dtype: dtype = None, device: device = None"
_FILL = f"fill_value: Scalar, *, {_OPTIONS}"
_NEW, _LIKE = "at::NAME(REST)", "at::NAME_symint({0}.sym_sizes(), REST)"
function("zeros ones", f"*size: sizes, {_OPTIONS}")
function("full", f"size: sizes, {_FILL}")
function("scalar_tensor", f"s: Scalar, *, {_OPTIONS}")
function(
    "tensor", f"data: Scalar, *, {_OPTIONS}", cpp="at::full(at::IntArrayRef(), ALL)"
)
function("arange", f"end: Scalar, *, {_OPTIONS}")
function("arange", f"start: Scalar, end: Scalar, step: Scalar = 1, *, {_OPTIONS}")
function("linspace", f"start: Scalar, end: Scalar, steps: int, *, {_OPTIONS}")
function("eye", f"n: size, *, {_OPTIONS}")
function("eye", f"n: size, m: size, *, {_OPTIONS}")
method("new_zeros=zeros", f"input: Like, *size: sizes, {_OPTIONS}", cpp=_NEW)
method("new_ones=ones", f"input: Like, *size: sizes, {_OPTIONS}", cpp=_NEW)
method("new_full=full", f"input: Like, size: sizes, {_FILL}", cpp=_NEW)
method("zeros_like=zeros ones_like=ones", f"input: Described, *, {_OPTIONS}", cpp=_LIKE)
method("zeros_like ones_like", f"input, *, {_OPTIONS}", cpp=_FUNCTION)
method("full_like=full", f"input: Described, {_FILL}", cpp=_LIKE)
method("full_like", f"input, {_FILL}", cpp=_FUNCTION)
_SPARSE = "indices: Index, values, size: sizes"
function("sparse_coo_tensor", _SPARSE, cpp="of::py::sparse_coo(ALL)")
function(
    "sparse_coo_tensor",
    f"{_SPARSE}, *, check_invariants: bool",
    cpp="({3} ? of::py::sparse_coo({0}, {1}, {2}) : "
    "at::_sparse_coo_tensor_unsafe_symint({0}.to(at::kLong), {1}, {2}, "
    "{1}.options().layout(at::kSparse)))",
)

# Elementwise.
_OPERANDS = "input, other: Tensor | Scalar"
_PROMOTED = "of::py::as_tensor({0}).NAME(REST)"
method(
    "abs neg sign sgn reciprocal square sqrt rsqrt exp exp2 expm1 log log1p log2 log10 "
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sigmoid relu erf erfc "
    "erfinv lgamma digamma floor ceil round trunc frac isnan isinf isfinite signbit "
    "logical_not bitwise_not",
    "input",
)
method("round", "input, *, decimals: int")
method("add sub", f"{_OPERANDS}, *, alpha: Scalar = 1")
method("mul true_divide floor_divide remainder fmod copysign xlogy", _OPERANDS)
method("eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor div", _OPERANDS)
method("div", f"{_OPERANDS}, *, rounding_mode: str = None")
function("add sub", "input: Scalar, other, *, alpha: Scalar = 1", cpp=_PROMOTED)
function("mul div true_divide floor_divide", "input: Scalar, other", cpp=_PROMOTED)
function("remainder xlogy", "self: Scalar, other")
method("maximum minimum max=maximum min=minimum atan2 hypot", "input, other")
method("logaddexp logical_and logical_or logical_xor", "input, other")
method("pow", "input, exponent: Tensor | Scalar")
function("pow", "self: Scalar, exponent")
function("polygamma", "n: int, input")
method("Tensor.polygamma", "input, n: int", cpp="at::polygamma({1}, {0})")
method("clamp clip=clamp", "input, min: Scalar = None, max: Scalar = None")
method("clamp clip=clamp", "input, min: Tensor = None, max: Tensor = None")
method("clamp_min", "input, min: Scalar | Tensor")
method("clamp_max", "input, max: Scalar | Tensor")
method("lerp", "input, end, weight: Scalar | Tensor")
method("masked_fill", "input, mask: Index, value: Scalar | Tensor")
function("where", "condition: Index, self: Scalar, other: Scalar | Tensor")
function("where", "condition: Index, input, other: Scalar | Tensor")
method("Tensor.where", "input, condition: Index, other: Scalar | Tensor")
method("addcmul addcdiv", "input, tensor1, tensor2, *, value: Scalar = 1")
method(
    "nan_to_num", "input, nan: float = None, posinf: float = None, neginf: float = None"
)
function("silu", "input")
function("gelu", "input, approximate: str = 'none'")
function("leaky_relu", "input, negative_slope: Scalar = 0.01")
function("softplus", "input, beta: Scalar = 1, threshold: Scalar = 20")

# Reductions and scans.
_KEEP, _DTYPE = "keepdim: bool = False", "*, dtype: dtype = None"
_AXES, _NORM = f"dim: ints = None, {_KEEP}, {_DTYPE}", "at::linalg_NAME(ALL)"
method("sum mean nansum", f"input, {_AXES}")
method("var std", f"input, dim: ints = None, *, correction: Scalar = None, {_KEEP}")
method("var std", "input, unbiased: bool")
method("var std", f"input, dim: ints = None, unbiased: bool = True, {_KEEP}")
method("norm=vector_norm", f"input, p: Scalar = 2, {_AXES}", cpp=_NORM)
method("vector_norm", f"x, ord: Scalar = 2, {_AXES}", cpp=_NORM)
# linalg.norm of a matrix is a matrix norm. Its 2-norm comes from an SVD.
method("linalg.norm", f"input, ord: Scalar = None, {_AXES}", _UNKNOWN, cpp=_NORM)
method("linalg.norm", f"input, ord: str, {_AXES}", _UNKNOWN, cpp=_NORM)
method("max min all any", "input")
method("max min", f"input, dim: int, {_KEEP} -> TwoTensors")
method("all any", f"input, dim: int, {_KEEP}")
method("all any", f"input, dim: ints = None, {_KEEP}")
method("amax amin", f"input, dim: ints = (), {_KEEP}")
method("logsumexp", f"input, dim: ints, {_KEEP}")
method("argmax argmin", f"input, dim: int = None, {_KEEP}")
method("prod", f"input, {_DTYPE}", _FORWARD_ONLY)
method("prod", f"input, dim: int, {_KEEP}, {_DTYPE}", _FORWARD_ONLY)
method("softmax log_softmax", "input, dim: int, dtype: dtype = None")
method("functional.softmax functional.log_softmax", f"input, dim: int, {_DTYPE}")
method("cumsum cumprod", f"input, dim: int, {_DTYPE}", _UNKNOWN)
method("diff", "input, n: int = 1, dim: int = -1")
_ORDER = "input, dim: int = -1, descending: bool = False, *, stable: bool = True"
_SORT = "{0}.sort(std::optional<bool>({3}), {1}, {2})"
method("sort", f"{_ORDER} -> TwoTensors", cpp=_SORT)
method("argsort", _ORDER, cpp="{0}.argsort({3}, {1}, {2})")
_TOP = "input, k: size, dim: int = -1, largest: bool = True, sorted: bool = True"
method("topk", f"{_TOP} -> TwoTensors", _UNKNOWN)

# Indexing. torch adds with atomics wherever indices may repeat.
_AT = "input, dim: int, index: Index"
method("index_select gather", _AT, _FORWARD_ONLY)
method("take_along_dim", "input, indices: Index, dim: int = None", _FORWARD_ONLY)
method("index_add", f"{_AT}, source, *, alpha: Scalar = 1", _UNKNOWN)
method("index_copy", f"{_AT}, source", _UNKNOWN)
method("index_fill scatter", f"{_AT}, value: Scalar")
method("scatter scatter_add", f"{_AT}, src", _UNKNOWN)
method(
    "scatter_reduce", f"{_AT}, src, reduce: str, *, include_self: bool = True", _UNKNOWN
)
method("select_scatter", "input, src, dim: int, index: size")
method("slice_scatter", f"input, src, {_SLICE}")
method("masked_select", "input, mask: Index")
method("nonzero", "input")
_REPEATS = "repeats: size | Index, dim: int = None, *, output_size: size = None"
method("repeat_interleave", f"input, {_REPEATS}", _FORWARD_ONLY)
method("bincount", "input: Index, weights=None, minlength: size = 0", _UNKNOWN)
_SEARCH = "sorted_sequence, input, *, out_int32: bool = False, right: bool = False"
function("searchsorted", _SEARCH)
function("one_hot", "input: Index, num_classes: int = -1")

# Products. cuBLAS may choose its algorithm by the workspace that is free.
_WEIGHTS = "beta: Scalar = 1, alpha: Scalar = 1"
method("matmul", "input, other", _UNKNOWN)
method("mm bmm", "input, mat2", _UNKNOWN)
method("mv", "input, vec", _UNKNOWN)
method("dot", "input, tensor", _UNKNOWN)
method("outer", "input, vec2")
method("addmm", f"input, mat1, mat2, *, {_WEIGHTS}", _UNKNOWN)
method("baddbmm", f"input, batch1, batch2, *, {_WEIGHTS}", _UNKNOWN)
function("linear", "input, weight, bias=None", _UNKNOWN)
function("einsum", "equation: str, *operands: Tensors", _UNKNOWN)

# On a GPU, these may wait for the stream, to size a result or to check some indices.
WAITING = (
    *("nonzero", "masked_select", "bincount", "repeat_interleave", "one_hot"),
    *("sparse_coo_tensor", "index", "index_put", "index_put_", "item"),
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
function("index", _INDICES, _FORWARD_ONLY, cpp="of::py::index(ALL)")
[INDEX] = FUNCTIONS.pop("index")
# And `x[indices] = values`.
function("index_put", f"{_INDICES}, values", _UNKNOWN, cpp="of::py::index_put(ALL)")
[INDEX_PUT] = FUNCTIONS.pop("index_put")
