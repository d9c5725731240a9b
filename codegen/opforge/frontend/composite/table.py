"""The torch functions that tensor-level code may call: one record for each overload.

A record serves every full name that ends in its own, such as `torch.erf`, `Tensor.erf`
and `torch.special.erf`, unless that owner has records of its own.

A spelling calls the `_symint` form wherever ATen has one, so that sizes stay symbolic.
"""

from __future__ import annotations

from opforge.frontend.composite.records import Determinism, Owner, TorchFunction
from opforge.frontend.composite.types import (
    BOOL,
    DTYPE,
    INT,
    SYMINT,
    TENSOR,
    ListOf,
    TupleOf,
    Type,
)

FUNCTIONS: dict[str, list[TorchFunction]] = {}

_PAIR, _LIST = TupleOf((TENSOR, TENSOR)), ListOf(TENSOR)
_FORWARD_ONLY, _UNKNOWN = Determinism.FORWARD_ONLY, Determinism.UNKNOWN


def _add(
    names: str,
    signature: str,
    spelling: str = "{0}.NAME(REST)",
    result: Type = TENSOR,
    determinism: Determinism = Determinism.REPRODUCIBLE,
    is_method: bool = True,
    owner: Owner | None = None,
) -> None:
    """A record for each name. `clip=clamp` is a name that C++ spells otherwise.

    ALL stands for every parameter, and REST for all but the first.
    """
    arity = len([word for word in signature.split(", ") if word != "*"])
    operands = [f"{{{position}}}" for position in range(arity)]
    for word in names.split():
        name, _, native = word.partition("=")
        spelt = spelling.replace("NAME", native or name)
        spelt = spelt.replace("ALL", ", ".join(operands))
        spelt = spelt.replace("REST", ", ".join(operands[1:]))
        FUNCTIONS.setdefault(name, []).append(
            TorchFunction(name, signature, spelt, result, determinism, is_method, owner)
        )


def records(owner: Owner, name: str) -> list[TorchFunction]:
    """The overloads of a full name, in the order in which they are tried."""
    named = FUNCTIONS.get(name, [])
    return [record for record in named if record.owner is owner] or [
        record
        for record in named
        if not record.owner and (record.is_method or owner is not Owner.TENSOR)
    ]


_SYMBOLIC, _FUNCTION = "{0}.NAME_symint(REST)", "at::NAME(ALL)"

# Sizes and dtypes.
_add("size", "input: Like", "{0}.sym_sizes().vec()", ListOf(SYMINT))
_add("size", "input: Like, dim: int", "{0}.sym_size({1})", SYMINT)
_add("numel", "input: Like", "{0}.sym_numel()", SYMINT)
_add("dim", "input: Like", result=INT)
_add("is_floating_point", "input: Like", "at::isFloatingType({0}.scalar_type())", BOOL)
for _other in ("other", "other: Scalar"):
    _add("result_type", f"tensor, {_other}", _FUNCTION, DTYPE, is_method=False)
_add(
    "promote_types",
    "type1: dtype, type2: dtype",
    "c10::promoteTypes(ALL)",
    DTYPE,
    is_method=False,
)

# Views and shapes.
_add("view expand sum_to_size", "input, *size: sizes", _SYMBOLIC)
_add("reshape", "input, *shape: sizes", _SYMBOLIC)
_add("repeat", "input, *repeats: sizes", _SYMBOLIC)
_add("tile", "input, *dims: sizes", _SYMBOLIC)
_add("broadcast_to", "input, size: sizes", _SYMBOLIC)
_add(
    "view_as=view reshape_as=reshape expand_as=expand",
    "input, other: Like",
    "{0}.NAME_symint({1}.sym_sizes())",
)
_add("permute flip", "input, *dims: ints")
_add("t squeeze contiguous clone detach conj", "input")
_add("squeeze", "input, *dim: ints")
_add("unsqueeze", "input, dim: int")
_add("transpose", "input, dim0: int, dim1: int")
_add("swapaxes", "input, axis0: int, axis1: int")
_add("movedim", "input, source: ints, destination: ints")
_add("flatten", "input, start_dim: int = 0, end_dim: int = -1")
_add("unflatten", "input, dim: int, sizes: sizes", _SYMBOLIC)
_add("select", "input, dim: int, index: size", _SYMBOLIC)
_add("narrow", "input, dim: int, start: size, length: size", _SYMBOLIC)
_add(
    "slice",
    "input, dim: int = 0, start: size = None, end: size = None, step: size = 1",
    _SYMBOLIC,
)
_add("diagonal", "input, offset: int = 0, dim1: int = 0, dim2: int = 1")
_add(
    "diagonal",
    "A, *, offset: int = 0, dim1: int = -2, dim2: int = -1",
    owner=Owner.LINALG,
)
_add("diag_embed", "input, offset: int = 0, dim1: int = -2, dim2: int = -1")
_add("diag tril triu", "input, diagonal: int = 0")
_add("unfold", "input, dimension: int, size: int, step: int")
_add(
    "unfold=im2col",
    "input, kernel_size: pair, dilation: pair = 1, padding: pair = 0, stride: pair = 1",
    _FUNCTION,
    owner=Owner.FUNCTIONAL,
)
_add("roll", "input, shifts: sizes, dims: ints = ()", _SYMBOLIC)
_add(
    "pad",
    "input, pad: sizes, mode: str = 'constant', value: float = None",
    "at::pad_symint(ALL)",
    determinism=_FORWARD_ONLY,
    is_method=False,
)

# Joining and splitting.
_add(
    "cat concat=cat stack", "tensors: Tensors, dim: int = 0", _FUNCTION, is_method=False
)
_add("broadcast_tensors", "*tensors: Tensors", _FUNCTION, _LIST, is_method=False)
_add("unbind", "input, dim: int = 0", result=_LIST)
_add("chunk", "input, chunks: int, dim: int = 0", result=_LIST)
for _native, _sizes in (("split", "size"), ("split_with_sizes", "sizes")):
    _add(
        f"split={_native}",
        f"input, split_size: {_sizes}, dim: int = 0",
        _SYMBOLIC,
        _LIST,
        owner=Owner.TENSOR,
    )
    _add(
        f"split={_native}",
        f"tensor, split_size_or_sections: {_sizes}, dim: int = 0",
        _SYMBOLIC,
        _LIST,
    )
_add("split_with_sizes", "input, split_sizes: sizes, dim: int = 0", _SYMBOLIC, _LIST)

# Conversions.
_add("to type=to", "input, dtype: dtype")
_add("to", "input, tensor: Like", "{0}.to({1}.device(), {1}.scalar_type())")
_add(
    "to",
    "input, device: device = None, dtype: dtype = None",
    "{0}.to(of::py::options({2}, {1}))",
)
_add("type_as", "input, other: Like", "{0}.to({1}.device(), {1}.scalar_type())")
_add(
    "half=Half bfloat16=BFloat16 float=Float double=Double int=Int long=Long bool=Bool",
    "input",
    "{0}.to(at::kNAME)",
)
_add("to_dense", "input", determinism=_UNKNOWN)

# New tensors. For a formula's own tensor, the *_like functions need nothing saved.
_OPTIONS = "dtype: dtype = None, device: device = None"
_add(
    "zeros ones",
    f"*size: sizes, {_OPTIONS}",
    "at::NAME_symint({0}, of::py::options({1}, {2}))",
    is_method=False,
)
_add(
    "full",
    f"size: sizes, fill_value: Scalar, *, {_OPTIONS}",
    "at::full_symint({0}, {1}, of::py::options({2}, {3}))",
    is_method=False,
)
_add(
    "scalar_tensor",
    f"s: Scalar, *, {_OPTIONS}",
    "at::scalar_tensor({0}, of::py::options({1}, {2}))",
    is_method=False,
)
_add(
    "tensor",
    f"data: Scalar, *, {_OPTIONS}",
    "at::full(at::IntArrayRef(), {0}, of::py::options({1}, {2}))",
    is_method=False,
)
_add(
    "arange",
    f"end: Scalar, *, {_OPTIONS}",
    "at::arange({0}, of::py::options({1}, {2}))",
    is_method=False,
)
_add(
    "arange",
    f"start: Scalar, end: Scalar, step: Scalar = 1, *, {_OPTIONS}",
    "at::arange({0}, {1}, {2}, of::py::options({3}, {4}))",
    is_method=False,
)
_add(
    "linspace",
    f"start: Scalar, end: Scalar, steps: int, *, {_OPTIONS}",
    "at::linspace({0}, {1}, {2}, of::py::options({3}, {4}))",
    is_method=False,
)
_add(
    "eye",
    f"n: size, *, {_OPTIONS}",
    "at::eye_symint({0}, of::py::options({1}, {2}))",
    is_method=False,
)
_add(
    "eye",
    f"n: size, m: size, *, {_OPTIONS}",
    "at::eye_symint({0}, {1}, of::py::options({2}, {3}))",
    is_method=False,
)
_add(
    "new_zeros=zeros new_ones=ones",
    f"input: Like, *size: sizes, {_OPTIONS}",
    "at::NAME_symint({1}, of::py::options({2}, {3}, {0}.options()))",
)
_add(
    "new_full",
    f"input: Like, size: sizes, fill_value: Scalar, *, {_OPTIONS}",
    "at::full_symint({1}, {2}, of::py::options({3}, {4}, {0}.options()))",
)
_add(
    "zeros_like=zeros ones_like=ones",
    f"input: Described, *, {_OPTIONS}",
    "at::NAME_symint({0}.sym_sizes(), of::py::options({1}, {2}, {0}.options()))",
)
_add(
    "zeros_like ones_like",
    f"input, *, {_OPTIONS}",
    "at::NAME({0}, of::py::options({1}, {2}))",
)
_add(
    "full_like",
    f"input: Described, fill_value: Scalar, *, {_OPTIONS}",
    "at::full_symint({0}.sym_sizes(), {1}, of::py::options({2}, {3}, {0}.options()))",
)
_add(
    "full_like",
    f"input, fill_value: Scalar, *, {_OPTIONS}",
    "at::full_like({0}, {1}, of::py::options({2}, {3}))",
)
_add(
    "sparse_coo_tensor",
    "indices: Index, values, size: sizes",
    "of::py::sparse_coo(ALL)",
    is_method=False,
)
_add(
    "sparse_coo_tensor",
    "indices: Index, values, size: sizes, *, check_invariants: bool",
    "({3} ? of::py::sparse_coo({0}, {1}, {2}) : at::_sparse_coo_tensor_unsafe_symint("
    "{0}.to(at::kLong), {1}, {2}, {1}.options().layout(at::kSparse)))",
    is_method=False,
)

# Elementwise.
_add(
    "abs neg sign sgn reciprocal square sqrt rsqrt exp exp2 expm1 log log1p log2 log10 "
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sigmoid relu erf erfc "
    "erfinv lgamma digamma floor ceil round trunc frac isnan isinf isfinite signbit "
    "logical_not bitwise_not",
    "input",
)
_add("round", "input, *, decimals: int")
_add("add sub", "input, other, *, alpha: Scalar = 1")
_add("add sub", "input, other: Scalar, *, alpha: Scalar = 1")
for _other in ("other", "other: Scalar"):
    _add(
        "mul true_divide floor_divide remainder fmod copysign xlogy eq ne lt le gt ge "
        "bitwise_and bitwise_or bitwise_xor",
        f"input, {_other}",
    )
    _add("div", f"input, {_other}")
    _add("div", f"input, {_other}, *, rounding_mode: str = None")
_add(
    "add sub",
    "input: Scalar, other, *, alpha: Scalar = 1",
    "of::py::as_tensor({0}).NAME({1}, {2})",
    is_method=False,
)
_add(
    "mul div true_divide floor_divide",
    "input: Scalar, other",
    "of::py::as_tensor({0}).NAME({1})",
    is_method=False,
)
_add("remainder xlogy", "self: Scalar, other", _FUNCTION, is_method=False)
_add(
    "maximum minimum max=maximum min=minimum atan2 hypot logaddexp logical_and "
    "logical_or logical_xor",
    "input, other",
)
_add("pow", "input, exponent")
_add("pow", "input, exponent: Scalar")
_add("pow", "self: Scalar, exponent", _FUNCTION, is_method=False)
_add("polygamma", "n: int, input", _FUNCTION, is_method=False)
_add("polygamma", "input, n: int", "at::polygamma({1}, {0})", owner=Owner.TENSOR)
for _bound in ("Scalar", "Tensor"):
    _add("clamp clip=clamp", f"input, min: {_bound} = None, max: {_bound} = None")
    _add("clamp_min", f"input, min: {_bound}")
    _add("clamp_max", f"input, max: {_bound}")
    _add("lerp", f"input, end, weight: {_bound}")
    _add("masked_fill", f"input, mask: Index, value: {_bound}")
for _chosen in ("self: Scalar", "input"):
    for _other in ("Scalar", "Tensor"):
        _add(
            "where",
            f"condition: Index, {_chosen}, other: {_other}",
            _FUNCTION,
            is_method=False,
        )
for _other in ("Scalar", "Tensor"):
    _add("where", f"input, condition: Index, other: {_other}", owner=Owner.TENSOR)
_add("addcmul addcdiv", "input, tensor1, tensor2, *, value: Scalar = 1")
_add(
    "nan_to_num", "input, nan: float = None, posinf: float = None, neginf: float = None"
)
_add("silu", "input", _FUNCTION, is_method=False)
_add("gelu", "input, approximate: str = 'none'", _FUNCTION, is_method=False)
_add("leaky_relu", "input, negative_slope: Scalar = 0.01", _FUNCTION, is_method=False)
_add(
    "softplus",
    "input, beta: Scalar = 1, threshold: Scalar = 20",
    _FUNCTION,
    is_method=False,
)

# Reductions and scans.
_add(
    "sum mean nansum",
    "input, dim: ints = None, keepdim: bool = False, *, dtype: dtype = None",
    "{0}.NAME(of::py::view({1}), {2}, {3})",
)
_add(
    "var std",
    "input, dim: ints = None, *, correction: Scalar = None, keepdim: bool = False",
    "{0}.NAME(of::py::view({1}), {2}, {3})",
)
_add("var std", "input, unbiased: bool")
_add(
    "var std",
    "input, dim: ints = None, unbiased: bool = True, keepdim: bool = False",
    "{0}.NAME(of::py::view({1}), {2}, {3})",
)
_AXES = "dim: ints = None, keepdim: bool = False, *, dtype: dtype = None"
_NORM = "at::linalg_NAME({0}, {1}, of::py::view({2}), {3}, {4})"
_add("norm=vector_norm", f"input, p: Scalar = 2, {_AXES}", _NORM)
_add("vector_norm", f"x, ord: Scalar = 2, {_AXES}", _NORM)
# linalg.norm of a matrix is a matrix norm. Its 2-norm comes from an SVD.
for _order in ("ord: Scalar = None", "ord: str"):
    _add(
        "norm",
        f"input, {_order}, {_AXES}",
        _NORM,
        determinism=_UNKNOWN,
        owner=Owner.LINALG,
    )
_add("max min all any", "input")
_add("max min", "input, dim: int, keepdim: bool = False", result=_PAIR)
_add("all any", "input, dim: int, keepdim: bool = False")
_add(
    "all any",
    "input, dim: ints = None, keepdim: bool = False",
    "{0}.NAME(of::py::view({1}), {2})",
)
_add("amax amin", "input, dim: ints = (), keepdim: bool = False")
_add("logsumexp", "input, dim: ints, keepdim: bool = False")
_add("argmax argmin", "input, dim: int = None, keepdim: bool = False")
_add("prod", "input, *, dtype: dtype = None", determinism=_FORWARD_ONLY)
_add(
    "prod",
    "input, dim: int, keepdim: bool = False, *, dtype: dtype = None",
    determinism=_FORWARD_ONLY,
)
_add("softmax log_softmax", "input, dim: int, dtype: dtype = None")
_add(
    "softmax log_softmax",
    "input, dim: int, *, dtype: dtype = None",
    owner=Owner.FUNCTIONAL,
)
_add("cumsum cumprod", "input, dim: int, *, dtype: dtype = None", determinism=_UNKNOWN)
_add("diff", "input, n: int = 1, dim: int = -1")
_add(
    "sort",
    "input, dim: int = -1, descending: bool = False, *, stable: bool = True",
    "{0}.sort(std::optional<bool>({3}), {1}, {2})",
    _PAIR,
)
_add(
    "argsort",
    "input, dim: int = -1, descending: bool = False, *, stable: bool = True",
    "{0}.argsort({3}, {1}, {2})",
)
_add(
    "topk",
    "input, k: size, dim: int = -1, largest: bool = True, sorted: bool = True",
    _SYMBOLIC,
    _PAIR,
    _UNKNOWN,
)

# Indexing. torch adds with atomics wherever indices may repeat.
_add("index_select gather", "input, dim: int, index: Index", determinism=_FORWARD_ONLY)
_add(
    "take_along_dim",
    "input, indices: Index, dim: int = None",
    determinism=_FORWARD_ONLY,
)
_add(
    "index_add",
    "input, dim: int, index: Index, source, *, alpha: Scalar = 1",
    determinism=_UNKNOWN,
)
_add("index_copy", "input, dim: int, index: Index, source", determinism=_UNKNOWN)
_add("index_fill scatter", "input, dim: int, index: Index, value: Scalar")
_add("scatter scatter_add", "input, dim: int, index: Index, src", determinism=_UNKNOWN)
_add(
    "scatter_reduce",
    "input, dim: int, index: Index, src, reduce: str, *, include_self: bool = True",
    determinism=_UNKNOWN,
)
_add("select_scatter", "input, src, dim: int, index: size", _SYMBOLIC)
_add(
    "slice_scatter",
    "input, src, dim: int = 0, start: size = None, end: size = None, step: size = 1",
    _SYMBOLIC,
)
_add("masked_select", "input, mask: Index")
_add("nonzero", "input")
for _repeats in ("size", "Index"):
    _add(
        "repeat_interleave",
        f"input, repeats: {_repeats}, dim: int = None, *, output_size: size = None",
        _SYMBOLIC,
        determinism=_FORWARD_ONLY,
    )
_add(
    "bincount",
    "input: Index, weights=None, minlength: size = 0",
    _SYMBOLIC,
    determinism=_UNKNOWN,
)
_add(
    "searchsorted",
    "sorted_sequence, input, *, out_int32: bool = False, right: bool = False",
    _FUNCTION,
    is_method=False,
)
_add("one_hot", "input: Index, num_classes: int = -1", _FUNCTION, is_method=False)

# Products. cuBLAS may choose its algorithm by the workspace that is free.
_add("matmul", "input, other", determinism=_UNKNOWN)
_add("mm bmm", "input, mat2", determinism=_UNKNOWN)
_add("mv", "input, vec", determinism=_UNKNOWN)
_add("dot", "input, tensor", determinism=_UNKNOWN)
_add("outer", "input, vec2")
_WEIGHTS = "beta: Scalar = 1, alpha: Scalar = 1"
_add("addmm", f"input, mat1, mat2, *, {_WEIGHTS}", determinism=_UNKNOWN)
_add("baddbmm", f"input, batch1, batch2, *, {_WEIGHTS}", determinism=_UNKNOWN)
_add("linear", "input, weight, bias=None", _FUNCTION, TENSOR, _UNKNOWN, is_method=False)
_add(
    "einsum",
    "equation: str, *operands: Tensors",
    _FUNCTION,
    determinism=_UNKNOWN,
    is_method=False,
)

# On a GPU, these may wait for the stream, to size a result or to check some indices.
WAITING = frozenset(
    (
        *("nonzero", "masked_select", "bincount", "repeat_interleave", "one_hot"),
        *("sparse_coo_tensor", "index"),
    )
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
INDEX = TorchFunction(
    "index",
    "input, axes: ints, indices: Tensors",
    "of::py::index({0}, {1}, {2})",
    TENSOR,
    _FORWARD_ONLY,
    is_method=False,
)
