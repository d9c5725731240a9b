"""Tensor-level code that is also Python, so that Python can say what it should give."""

import textwrap

SCHEMA = (
    "(int case, Tensor x, Tensor y, Tensor index, Tensor mask, Tensor[] xs, int n, "
    "SymInt k, float f, Scalar s, bool flag, str mode, int[] dims, SymInt[] sizes, "
    "int? no_int, int? some_int, Tensor? no_tensor, Tensor? some_tensor) -> Tensor[]"
)


def each(names, *patterns):
    return [
        pattern.replace("@", name) for name in names.split() for pattern in patterns
    ]


# x and y are (3, 4), in (0.1, 0.9); index is [2, 0, 2]; n is 1 and k is 2.
TABLE = [
    *each(
        "abs neg sign sgn reciprocal square sqrt rsqrt exp exp2 expm1 log log1p log2 "
        "log10 sin cos tan asin acos atan sinh cosh tanh asinh atanh sigmoid relu erf "
        "erfc erfinv lgamma digamma floor ceil round trunc frac isnan isinf isfinite "
        "signbit logical_not t squeeze contiguous clone detach conj half bfloat16 "
        "float double int long bool to_dense max min all any prod nonzero flatten diag "
        "tril triu diagonal diag_embed argmax argmin diff nan_to_num argsort",
        "x.@()",
    ),
    *each(
        "mul true_divide floor_divide remainder fmod copysign xlogy", "x.@(y), x.@(f)"
    ),
    *each("eq ne lt le gt ge div pow clamp clip clamp_min clamp_max", "x.@(y), x.@(f)"),
    *each("bitwise_and bitwise_or bitwise_xor", "index.@(index + 1), index.@(k)"),
    *each("add sub", "x.@(y, alpha=s), x.@(k, alpha=f)"),
    *each(
        "maximum minimum max min atan2 hypot logaddexp logical_and logical_or "
        "logical_xor view_as reshape_as expand_as",
        "x.@(y)",
    ),
    *each("view reshape", "x.@(k, -1), x.@(sizes), x.@(*sizes, 1), x.@(-1)"),
    *each("expand repeat tile", "x.@(k, 3, 4)"),
    *each("transpose swapaxes movedim", "x.@(0, n)"),
    *each("cat concat stack", "torch.@(xs, n), torch.@([x, y])"),
    *each(
        "zeros ones", "torch.@(k, 3, device=x.device), torch.@(sizes, dtype=x.dtype)"
    ),
    *each("new_zeros new_ones", "x.@(k), x.@(sizes, dtype=torch.int32)"),
    *each("zeros_like ones_like", "torch.@(x), torch.@(x, dtype=torch.long)"),
    *each("sum mean nansum", "x.@(), x.@(n), x.@(dims, True, dtype=torch.float32)"),
    *each("var std", "x.@(), x.@(n, correction=0), x.@(n, False, True)"),
    *each("max min sort", "x.@(n).values, x.@(0)[1]"),
    *each("amax amin logsumexp softmax log_softmax cumsum cumprod prod", "x.@(n)"),
    *each("tensor scalar_tensor", "torch.@(k, dtype=torch.long)"),
    *each("addcmul addcdiv", "x.@(y, x, value=s)"),
    *each("matmul mm", "x.@(y.T)"),
    *each("silu gelu leaky_relu softplus", "torch.nn.functional.@(x - 0.5)"),
    *each("scatter scatter_add", "x.@(0, index[None], y)"),
    *each("index_add index_copy", "x.@(0, index[:2], y[:2])"),
    *each("index_fill", "x.@(n, index, f)"),
    *each("all any", "mask.@(n, keepdim=True)"),
    "x.new_full([x.size(0), x.numel(), x.dim(), *x.size()], x.is_floating_point())",
    "x.to(torch.result_type(index, mask))",
    "index.to(torch.promote_types(x.dtype, y.dtype))",
    "(x + 1).acosh(), index.bitwise_not()",
    "x.sum_to_size(1, 4), x.broadcast_to([k, 3, 4])",
    "x.permute(n, 0), x.flip(dims), x[None].squeeze(0)",
    "x.unsqueeze(n), x.unfold(1, 2, 1)",
    "x.unflatten(n, [k, -1]), x.select(n, k)",
    "x.narrow(n, 1, k), x.roll(k), x.roll(1, n)",
    "torch.nn.functional.pad(x, [k, 0], value=f), x.nan_to_num(f, posinf=1)",
    "*torch.broadcast_tensors(x, y[0]), *x.unbind(n), *x.chunk(2, n), *x.split(k)",
    "*x.split([1, k]), *x.split_with_sizes([k, k], n)",
    "*x.topk(k), x.sort(descending=True)[0]",
    "x.to(torch.half), x.type(torch.int8)",
    "index.to(x), x.to(x.device), index.type_as(x)",
    "torch.full(sizes, f), torch.full([k], k), torch.full_like(x, s), torch.eye(k)",
    "torch.arange(k), torch.arange(n, 4, f), torch.linspace(0, f, 5), torch.tensor(f)",
    "torch.sparse_coo_tensor(index[None], x, [5, 4]).to_dense()",
    "torch.sparse_coo_tensor(index[None], x, [5, 4], check_invariants=False)"
    ".to_dense()",
    "x.div(y, rounding_mode='floor'), x.div(f, rounding_mode='trunc'), torch.pow(f, x)",
    "torch.polygamma(n, x), x.lerp(y, f)",
    "x.lerp(y, x), x.clamp(max=f), x.clamp(no_int, f)",
    "x.masked_fill(mask, s), x.masked_fill(mask, y.sum())",
    "x.where(mask, y), x.where(mask, 0)",
    "torch.where(mask, x, y), torch.where(mask, x, 0), torch.where(mask, f, y)",
    "torch.where(mask, 1, 0), x.norm(), torch.linalg.vector_norm(x, 1, n)",
    "x.index_select(n, index), x.gather(0, index[None])",
    "x.take_along_dim(index[None], 1)",
    "x.scatter(0, index[None], f), x.scatter_reduce(0, index[None], y, 'amax')",
    "x.select_scatter(y[0], 0, k)",
    "x.slice_scatter(y[:k], 0, end=k), x.masked_select(mask)",
    "x.repeat_interleave(k, n), x.repeat_interleave(index, 0)",
    "index.bincount(x[:, 0], 5)",
    "torch.searchsorted(x.sort()[0], y, right=True)",
    "torch.nn.functional.one_hot(index)",
    "x[None].bmm(y.mT[None]), x.mv(y[0]), x[0].dot(y[0]), x[0].outer(y[1])",
    "x[:, :3].addmm(x, y.T, beta=f), x[None, :, :3].baddbmm(x[None], y.T[None])",
    "torch.nn.functional.linear(x, y, no_tensor), torch.einsum('ij,kj->ik', x, y)",
]

OPERATORS = [
    *each("+ - * / // % ** < <= > >= == !=", "x @ y, x @ f, k @ x, s @ x, index @ 3"),
    *each("& | ^ << >>", "index @ index, index @ n, k @ index"),
    "x @ y.T, -x, +x, ~mask, abs(x - y), 7 // (index + 1), 7.5 // (index + 1)",
    "x[0], x[-1, k], x[:, 1:], x[::2, :-n], x[..., None], x[None, ..., 0], x[no_int:k]",
    "x[index], x[:, index], x[index, index]",
    "x[mask], x[..., index], x[0, index], xs[-1]",
    "torch.stack([x, y], -1)[mask, 1], torch.stack([x, y], -1)[y > 0.5, :1]",
    "x[mask, None], torch.stack([x, y])[..., 1, mask], x[..., None, mask]",
    "x[None][..., mask], x[index, 1:], sum(xs), sum(2 * t for t in xs), pow(x, 2)",
]

NUMBERS = [
    *each(
        "+ - * / // % < <= == !=",
        "-7 * n @ 2, -7 * k @ (n + 2), k @ -f, f @ n, s @ k, n @ s, flag @ k",
    ),
    "s ** 2, k ** s, s + s, -s, abs(-s), min(s, 1)",
    "max(s, f), int(s), float(s), bool(s), not s",
    "k ** 3, n ** k, k ** -1, f ** k, k ** 0.5",
    "2 ** n, n << 40, -k >> n, ~k, k & 3, n | 4",
    "min(k, n), max(k, f, 0), min(dims), max(sizes), sum(sizes), abs(-k), abs(-f)",
    "int(-k * f - 0.7), round(k + 0.5), float(k)",
    "len(x), len(xs), len(x.shape), x.ndim",
    "0 < n < k, n < k < 2, flag and n > 1, flag or n > 1, not dims, flag ^ (n > 0)",
    "mode == 'sum', mode != 'a\"{0}'",
    "mode in ('mean', 'sum'), n not in dims, k in sizes",
    "x.shape == y.shape, x.shape == (3, 4)",
    "x.shape[1:] != sizes, x.dtype == torch.float64",
    "x.device == y.device, x.dtype.is_floating_point, x.is_cuda == (not x.is_cpu)",
    "no_int is None, some_int is not None and some_int > 2, no_int == 3, some_int == 3",
    "1 if no_int else 2, some_int if some_int else 0, 100000 * (100000 if flag else 2)",
    "*x.shape[::-1], *(dims + [k])[1:], *[1] * n, *sizes[-9:9], *sorted([k, n, 0])",
    "*range(k), *range(5, n, -2), *reversed(range(-n))",
    "*reversed(sizes), *list(x.shape)",
    "*[i * j for i in range(3) if i != n for j in sizes], (n, k)[n], [f, 2.0][-n]",
    "*[i + a * b for i, (a, b) in enumerate(zip(sizes, x.shape, strict=True))]",
    "all(d > 0 for d in sizes), any([t.dim() == 3 for t in xs]), all([])",
]

STATEMENTS = [
    """
    a, b = x.shape
    first, *middle, last = [*sizes, a, b]
    a, b = b, a
    return [x.new_zeros(a, b), x.new_ones(middle) * first * last]
    """,
    """
    shape = list(x.shape)
    shape[n] = k
    shape.insert(-1, 5)
    shape.append(1)
    shape.extend(sizes)
    del shape[0]
    return [x.new_zeros(shape)]
    """,
    """
    total, parts = 0, []
    for i, t in enumerate(xs * 3):
        if i == 1:
            continue
        total = total + t
        if i > 3:
            break
        parts.append(total * i)
    return parts + [total]
    """,
    """
    a, b, previous = 0, 1, None
    while b < 20 * k:
        a, b = b, a + b
        previous = x if previous is None else previous * f
    return [x * a] if previous is None else [previous * b]
    """,
    """
    if no_tensor is None:
        no_tensor = torch.ones_like(x)
    if some_tensor is None or some_int is None:
        return []
    if n < 0:
        scale = 1
    elif flag:
        scale = f
    else:
        scale = k
    scale *= some_int
    return [no_tensor * scale + some_tensor]
    """,
    """
    def pair(t, by=2):
        if by == 1:
            return t, None
        return t * by, y
    a, b = pair(x, n)
    c, d = pair(a)
    return [c + d, a if b is None else b]
    """,
    """
    rows = []
    for row in x:
        items = []
        for j in range(0, row.size(0), k):
            if j > 8:
                return rows
            items = items + [row[j]]
        rows += [torch.stack(items)]
    return rows
    """,
    """
    class_, new, at, c10, ops, call = x, y, n, k, f, s
    new = new + class_
    for T in range(at):
        Tensor = new * c10 * ops * call
        new = Tensor + T
    return [new]
    """,
]

BODIES = {
    "table": [f"return [{case}]" for case in TABLE],
    "operators": [f"return [{case}]" for case in OPERATORS],
    "numbers": [
        f"return [x.new_full([], number) for number in [{case}]]" for case in NUMBERS
    ],
    "statements": [textwrap.dedent(case).strip() for case in STATEMENTS],
}


def ops_yaml():
    lines = ["ops:"]
    for name, bodies in BODIES.items():
        lines += [f"- func: {name}{SCHEMA}", "  composite: |"]
        for number, body in enumerate(bodies):
            lines += [f"    if case == {number}:", textwrap.indent(body, " " * 8)]
        lines.append("    return []")
    return "\n".join([*lines, ""])
