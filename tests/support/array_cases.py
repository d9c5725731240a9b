"""Kernels with local arrays, and what each means in plain torch."""

from typing import NamedTuple

import torch


class Case(NamedTuple):
    schema: str
    body: str
    """With `{size}` for the arrays' length."""
    arguments: object
    oracle: object


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


TOP = """\
x: T[B, N]
like: i64[{size}]
values: T[B, {size}]
indices: i64[B, {size}]
for b in grid(B):
    best: T[{size}] = -inf
    place: i64[{size}] = -1
    for n in range(N):
%s
    for k in range({size}):
        values[b, k] = best[k]
        indices[b, k] = place[k]"""
SHIFTS = {
    "a test": """\
        if x[b, n] > best[{size} - 1]:
            j = {size} - 1
            while j > 0 and best[j - 1] < x[b, n]:
                best[j], place[j] = best[j - 1], place[j - 1]
                j -= 1
            best[j], place[j] = x[b, n], n""",
    "a break": """\
        j = min(n, {size})
        while j >= 1:
            if best[j - 1] >= x[b, n]:
                break
            if j < {size}:
                best[j], place[j] = best[j - 1], place[j - 1]
            j -= 1
        if j < {size}:
            best[j], place[j] = x[b, n], n""",
    "an inequality": """\
        if x[b, n] > best[{size} - 1]:
            j = {size} - 1
            best[j], place[j] = x[b, n], n
            while j and best[j - 1] < best[j]:
                best[j], best[j - 1] = best[j - 1], best[j]
                place[j], place[j - 1] = place[j - 1], place[j]
                j -= 1""",
    "a search": """\
        at = 0
        while at < {size} and best[at] >= x[b, n]:
            at += 1
        for j in range({size} - 1, at, -1):
            best[j], place[j] = best[j - 1], place[j - 1]
        if at < {size}:
            best[at], place[at] = x[b, n], n""",
}


def attention(q, k, v, lengths):
    hidden = torch.arange(k.shape[1], device=k.device) >= lengths[:, None]
    scores = (k @ q[..., None])[..., 0].masked_fill(hidden, -torch.inf)
    return (scores.softmax(-1)[:, None] @ v)[:, 0]


def selective_scan(x, a, b, c):
    state, rows = torch.zeros_like(a), []
    for t in range(len(x)):
        state = (x[t, :, None] * a).exp() * state + x[t, :, None] * b[t]
        rows.append(state @ c[t])
    return torch.stack(rows)


CASES = {
    **{
        f"top-k with {name}": Case(
            "f(Tensor x, Tensor like) -> (Tensor values, Tensor indices)",
            TOP % shift,
            lambda size: [normal(2, 5), torch.arange(size)],
            lambda x, like: x.topk(len(like)),
        )
        for name, shift in SHIFTS.items()
    },
    "attention": Case(
        "f(Tensor q, Tensor k, Tensor v, Tensor lengths) -> Tensor",
        """\
q: T[B, {size}]
k: T[B, L, {size}]
v: T[B, L, {size}]
lengths: i64[B]
result: T[B, {size}]
def scale(array, by):
    for d in range({size}):
        array[d] *= by
for b in grid(B):
    acc: T[{size}] = 0
    peak, mass = -inf, 0.0
    for t in range(lengths[b]):
        score = sum(q[b, d] * k[b, t, d] for d in range({size}))
        new = max(peak, score)
        scale(acc, exp(peak - new))
        for d in grid({size}):
            acc[d] += exp(score - new) * v[b, t, d]
        peak, mass = new, mass * exp(peak - new) + exp(score - new)
    for d in grid({size}):
        result[b, d] = acc[d] / mass""",
        lambda n: [normal(2, n), *normal(2, 2, 3, n), torch.tensor([3, 2])],
        attention,
    ),
    "selective scan": Case(
        "f(Tensor x, Tensor a, Tensor b, Tensor c) -> Tensor",
        """\
x: T[L, D]
a: T[D, {size}]
b: T[L, {size}]
c: T[L, {size}]
result: T[L, D]
for d in grid(D):
    h: T[{size}] = 0
    for t in range(L):
        for n in range({size}):
            h[n] = exp(x[t, d] * a[d, n]) * h[n] + x[t, d] * b[t, n]
        result[t, d] = sum(h[n] * c[t, n] for n in range({size}))""",
        lambda size: [normal(3, 2), normal(2, size), *normal(2, 3, size)],
        selective_scan,
    ),
}

CLIPPING = """\
first: T[N, 4, 2]
second: T[N, 4, 2]
result: T[N]
for n in grid(N):
    points: T[8, 2]
    for k in range(4):
        points[k] = first[n, k]
    count = 4
    for edge in range(4):
        (ax, ay), (bx, by) = second[n, edge], second[n, (edge + 1) % 4]
        kept: T[8, 2]
        size = 0
        for k in range(count):
            (px, py), (qx, qy) = points[k], points[(k + 1) % count]
            p = (bx - ax) * (py - ay) - (by - ay) * (px - ax)
            q = (bx - ax) * (qy - ay) - (by - ay) * (qx - ax)
            if p >= 0:
                kept[size] = px, py
                size += 1
            if (p >= 0) != (q >= 0):
                kept[size] = px + (qx - px) * p / (p - q), py + (qy - py) * p / (p - q)
                size += 1
        for k in range(size):
            points[k] = kept[k]
        count = size
    area = 0.0
    for k in range(count):
        (px, py), (qx, qy) = points[k], points[(k + 1) % count]
        area += px * qy - qx * py
    result[n] = area / 2"""
