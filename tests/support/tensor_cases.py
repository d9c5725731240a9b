"""Tensor-level code that is also Python, so that Python can say what it should give."""

import textwrap

from support import torch_calls

SCHEMA = (
    "(int case, Tensor x, Tensor y, Tensor cube, Tensor block, Tensor index, "
    "Tensor mask, Tensor[] xs, int n, "
    "SymInt k, float f, Scalar s, bool flag, str mode, int[] dims, SymInt[] sizes, "
    "int? no_int, int? some_int, Tensor? no_tensor, Tensor? some_tensor) -> Tensor[]"
)


def each(names, *patterns):
    return [
        pattern.replace("@", name) for name in names.split() for pattern in patterns
    ]


# x and y are (3, 4), in (0.1, 0.9); cube and block are (2, 3, 4), in (-0.9, 0.9);
# index is [2, 0, 2]; n is 1 and k is 2. See torch_calls.py for the table's records.
CALLS = [
    "torch.linalg.norm(torch.eye(4), 2), torch.linalg.norm(x), torch.linalg.norm(x, 1)",
    "x.var(False), x.std(flag), x.var(0), x.var(n, False), torch.scalar_tensor(1)",
    "x.sum(axis=0, keepdims=True), x.max(n).values, x.sort(0).indices",
    "x.view(*sizes, 1), x.reshape(-1), x.squeeze(n), x.clamp(no_int, f), x.roll(1, n)",
    "torch.sparse_coo_tensor(index[None], x, [5, 4]).to_dense()",
    "torch.full([k], k), torch.full([k], flag), torch.tensor(k), torch.arange(n, 4, f)",
    "torch.nn.functional.unfold(cube[None], 2, 1, 1), x.to(x.device), index.to(x)",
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
    "cube[index[1], :, index], cube[:, index[0], index], x[index[0]], x[:flag, 2**n]",
    "cube[0, mask.to(torch.uint8)], x[mask.any(), index], x[mask.all(), :, 1]",
    "x * 2**-k, x * 2**-n * 3, index * 2**n, x.view(2**n, -1), x[: 3**n - 1]",
    "index * (1 if flag else f), index * (f if flag else 1), index * max(k, f)",
    "x * ((1 if flag else y) * 0.1), x * -(0.1 if flag else y)",
    "(1 if n < 0 else y) / 3, x * abs(-0.1 if flag else y), x * max(1 if n else y, f)",
    "(x * 600).half() % 257, x.half() / 1e5, x.half() * 1e-8, 257 % x.bfloat16()",
    "(index * 100).to(torch.uint8).sum(), sum([mask, mask]), mask.cumsum(0)",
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
    "len(range(2, 5, 2**63 - 1)), *range(0, 2**63 - 1, 2**62)",
    "*range(k, -(2**63), -(2**63)), len([*zip(range(-k), [], strict=True)]), 1 / 2**70",
    "*range(-(2**62), 2**62 + 1, 2**62), *reversed(range(-(2**62), 2**62 + 1, 2**62))",
    "*sizes[:: 2**63 - 1], *sizes[:: -(2**63)]",
    "2**-k, 2**-k // 0.1, int(3 ** (39 * n)) % 10, round(3 ** (39 * n)) % 10",
    "round(2.5 * n), round(-0.5 * n), -7 * n % -3, 7.5 % -k, -7.5 // k, 3**n & 1",
    "+flag, abs(-0.0 * n), max(f, n), min(k, s)",
    "*sorted([f, n, 0]), 2 ** (53 * n) + 1 > 2**53, (k ** (31 * k) - 1) * 2 + 1",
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
    """
    low, whole, total = x.half() / 2, y.float() / 2, 0
    low += y
    whole *= x
    total += low
    return [low, whole, total]
    """,
    """
    parts = [x, y, x + y]
    for i, part in enumerate(parts):
        if i + 1 < len(parts):
            parts[i + 1] = parts[i + 1] + part
        if len(parts) < 5:
            parts.append(part * k)
    return parts
    """,
    """
    rows, row = [], []
    for size in [*sizes, *x.shape, 5]:
        if len(row) == k:
            rows.append(row)
            row = []
        row.append(size)
    rows[0] += [1]
    return [x.new_zeros(shape) for shape in [*rows, row]]
    """,
]

# The compiler is quicker with several short functions.
_SWEEP = [case.body(case.spellings[0]) for case in torch_calls.CASES]
SWEEPS = {f"sweep{at // 40}": _SWEEP[at : at + 40] for at in range(0, len(_SWEEP), 40)}

BODIES = {
    "calls": [f"return [{case}]" for case in CALLS],
    "operators": [f"return [{case}]" for case in OPERATORS],
    "numbers": [
        f"return [x.new_full([], number) for number in [{case}]]" for case in NUMBERS
    ],
    "statements": [textwrap.dedent(case).strip() for case in STATEMENTS],
}


def ops_yaml():
    lines = ["ops:"]
    for name, bodies in (BODIES | SWEEPS).items():
        lines += [f"- func: {name}{SCHEMA}", "  composite: |"]
        for number, body in enumerate(bodies):
            lines += [f"    if case == {number}:", textwrap.indent(body, " " * 8)]
        lines.append("    return []")
    return "\n".join([*lines, ""])
