"""Dynamic programs in the spellings that users write, and their plain meanings."""

import torch

ADD = """\
def add(a, b):
    peak = max(a, b)
    return peak + log(exp(a - peak) + exp(b - peak))
"""
TRANSDUCER = "f(Tensor blank, Tensor label, Tensor frames, Tensor labels) -> Tensor"
TRANSDUCER_HEAD = f"""\
blank: T[B, L, U]
label: T[B, L, U]
frames: i64[B]
labels: i64[B]
result: T[B]
{ADD}"""
TRANSDUCERS = {
    "a table": """\
alpha: T[B, L, U] = 0
for b in grid(B):
    for t in range(frames[b]):
        for u in range(labels[b] + 1):
            if t > 0 and u > 0:
                stay = alpha[b, t - 1, u] + blank[b, t - 1, u]
                alpha[b, t, u] = add(stay, alpha[b, t, u - 1] + label[b, t, u - 1])
            elif t > 0:
                alpha[b, t, u] = alpha[b, t - 1, u] + blank[b, t - 1, u]
            elif u > 0:
                alpha[b, t, u] = alpha[b, t, u - 1] + label[b, t, u - 1]
    t, u = frames[b] - 1, labels[b]
    result[b] = alpha[b, t, u] + blank[b, t, u]""",
    "from the end, edges first": """\
beta: T[B, L, U] = 0
for b in grid(B):
    last, top = frames[b] - 1, labels[b]
    beta[b, last, top] = blank[b, last, top]
    for t in range(last - 1, -1, -1):
        beta[b, t, top] = beta[b, t + 1, top] + blank[b, t, top]
    for u in range(top - 1, -1, -1):
        beta[b, last, u] = beta[b, last, u + 1] + label[b, last, u]
    for t in range(last - 1, -1, -1):
        for u in range(top - 1, -1, -1):
            stay = beta[b, t + 1, u] + blank[b, t, u]
            beta[b, t, u] = add(stay, beta[b, t, u + 1] + label[b, t, u])
    result[b] = beta[b, 0, 0]""",
    "one row": """\
for b in grid(B):
    row: T[U] = 0
    for u in range(1, labels[b] + 1):
        row[u] = row[u - 1] + label[b, 0, u - 1]
    for t in range(1, frames[b]):
        row[0] += blank[b, t - 1, 0]
        for u in range(1, labels[b] + 1):
            row[u] = add(row[u] + blank[b, t - 1, u], row[u - 1] + label[b, t, u - 1])
    result[b] = row[labels[b]] + blank[b, frames[b] - 1, labels[b]]""",
    "diagonals": """\
alpha: T[B, L, U] = 0
for d in range(1, L + U - 1):
    for b, t in grid(B, L):
        u = d - t
        if t < frames[b] and 0 <= u <= labels[b]:
            stay = alpha[b, t - 1, u] + blank[b, t - 1, u] if t > 0 else -1e30
            emit = alpha[b, t, u - 1] + label[b, t, u - 1] if u > 0 else -1e30
            alpha[b, t, u] = add(stay, emit)
for b in grid(B):
    t, u = frames[b] - 1, labels[b]
    result[b] = alpha[b, t, u] + blank[b, t, u]""",
}

WARPING = "f(Tensor cost) -> Tensor"
WARPING_HEAD = """\
cost: T[B, N, M]
result: T[B]
def softmin(a, b, c):
    low = min(a, b, c)
    return low - log(exp(low - a) + exp(low - b) + exp(low - c))
"""
NEAR = "r[b, i - 1, j - 1], r[b, i - 1, j], r[b, i, j - 1]"
CELL = f"cost[b, i - 1, j - 1] + softmin({NEAR})"
WARPINGS = {
    "a guard": f"""\
r: T[B, N + 1, M + 1] = inf
for b in grid(B):
    r[b, 0, 0] = 0
for d in range(2, N + M + 1):
    for b, i in grid(B, N + 1):
        j = d - i
        if i >= 1 and 1 <= j <= M:
            r[b, i, j] = {CELL}
for b in grid(B):
    result[b] = r[b, N, M]""",
    "moving bounds": f"""\
r: T[B, N + 1, M + 1] = inf
for b in grid(B):
    r[b, 0, 0] = 0
    for d in range(2, N + M + 1):
        for i in grid(range(max(1, d - M), min(N, d - 1) + 1)):
            j = d - i
            r[b, i, j] = {CELL}
    result[b] = r[b, N, M]""",
    "an offset along the diagonal": f"""\
r: T[B, N + 1, M + 1] = inf
for b in grid(B):
    r[b, 0, 0] = 0
for d in range(N + M - 1):
    first = max(0, d - M + 1)
    for b, k in grid(B, min(d, N - 1) - first + 1):
        i, j = first + k + 1, d - first - k + 1
        r[b, i, j] = {CELL}
for b in grid(B):
    result[b] = r[b, N, M]""",
    "three diagonals in turn": """\
r: T[3, B, N + 1] = inf
for b in grid(B):
    r[0, b, 0] = 0
for d in range(2, N + M + 1):
    for b, i in grid(B, N + 1):
        if i >= 1 and 1 <= d - i <= M:
            near = r[(d - 1) % 3, b, i - 1], r[(d - 1) % 3, b, i]
            best = softmin(r[(d - 2) % 3, b, i - 1], *near)
            r[d % 3, b, i] = cost[b, i - 1, d - i - 1] + best
        else:
            r[d % 3, b, i] = inf
for b in grid(B):
    result[b] = r[(N + M) % 3, b, N]""",
}

CHAIN = "f(Tensor emit, Tensor move, Tensor lengths) -> Tensor"
CHAIN_HEAD = "emit: T[B, L, S]\nmove: T[S, S]\nlengths: i64[B]\nresult: T[B]\n"
CHAINS = {
    "a table": """\
score: T[B, L, S] = 0
for b in grid(B):
    for s in grid(S):
        score[b, 0, s] = emit[b, 0, s]
    for t in range(1, lengths[b]):
        for s in grid(S):
            best = max(score[b, t - 1, p] + move[p, s] for p in range(S))
            score[b, t, s] = best + emit[b, t, s]
    result[b] = max(score[b, lengths[b] - 1, s] for s in range(S))""",
    "two rows": """\
for b in grid(B):
    old: T[S]
    for s in range(S):
        old[s] = emit[b, 0, s]
    for t in range(1, lengths[b]):
        new: T[S] = -inf
        for s in range(S):
            for p in range(S):
                new[s] = max(new[s], old[p] + move[p, s])
        for s in range(S):
            old[s] = new[s] + emit[b, t, s]
    result[b] = max(old[s] for s in range(S))""",
}


def transducer(blank, label, frames, labels):
    def alpha(b, t, u):
        ways = [alpha(b, t - 1, u) + blank[b, t - 1, u]] if t else []
        ways += [alpha(b, t, u - 1) + label[b, t, u - 1]] if u else []
        return torch.stack(ways).logsumexp(0) if ways else blank.new_zeros(())

    ends = enumerate(zip((frames - 1).tolist(), labels.tolist(), strict=True))
    return torch.stack([alpha(b, t, u) + blank[b, t, u] for b, (t, u) in ends])


def warping(cost):
    table = {(-1, -1): cost.new_zeros(len(cost))}
    for i in range(cost.shape[1]):
        for j in range(cost.shape[2]):
            near = (i - 1, j - 1), (i - 1, j), (i, j - 1)
            ways = torch.stack([table[each] for each in near if each in table])
            table[i, j] = cost[:, i, j] - (-ways).logsumexp(0)
    return table[i, j]


def viterbi(emit, move, lengths):
    def best(rows):
        score = rows[0]
        for row in rows[1:]:
            score = (score[:, None] + move).amax(0) + row
        return score.max()

    return torch.stack([best(e[:n]) for e, n in zip(emit, lengths, strict=True)])
