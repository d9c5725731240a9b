"""The indexed ops as plain loops over Python numbers, and data whose sums are exact."""

import math
from collections import Counter
from itertools import pairwise, product

import torch

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES = [torch.bool, *INTEGERS, *FLOATS]
INDEX_DTYPES = [torch.int32, torch.int64]


def whole_numbers(shape, dtype=torch.float64, device="cpu"):
    """Their sums are exact in float32 and not in halves, and wrap in a byte."""
    values = torch.randint(-100, 100, tuple(shape))
    return (values > 50 if dtype is torch.bool else values).to(dtype).to(device)


def places(shape):
    return product(*map(range, shape))


def cells(tensor):
    """By place. A 0-d tensor has one axis here."""
    shape = tensor.shape or (1,)
    return dict(zip(places(shape), tensor.flatten().tolist(), strict=True))


def tensor_of(values, shape, like):
    """Integers wrap, floats are rounded once, and a bool is whether a sum is not 0."""
    exact = torch.float64 if like.is_floating_point() else torch.int64
    return torch.tensor(list(values), dtype=exact).view(shape).to(like)


def moved(place, dim, to):
    place = list(place)
    place[dim] = to
    return tuple(place)


def index_select(x, dim, index):
    have, listed = cells(x), index.flatten().tolist()
    shape = moved(x.shape, dim, len(listed)) if x.dim() else ()
    found = (have[moved(at, dim, listed[at[dim]])] for at in places(shape or (1,)))
    return tensor_of(found, shape, x)


def index_add(x, dim, index, source, alpha=1):
    totals, listed = cells(x), index.flatten().tolist()
    for at, value in cells(source).items():
        totals[moved(at, dim, listed[at[dim]])] += alpha * value
    return tensor_of(totals.values(), x.shape, x)


def gather(x, dim, index):
    have = cells(x)
    found = (have[moved(at, dim, to)] for at, to in cells(index).items())
    return tensor_of(found, index.shape, x)


def scatter_add(x, dim, index, source):
    totals, terms = cells(x), cells(source)
    for at, to in cells(index).items():
        totals[moved(at, dim, to)] += terms[at]
    return tensor_of(totals.values(), x.shape, x)


def bincount(values, weights=None, minlength=0):
    listed = values.tolist()
    totals = [0] * max(minlength, max(listed, default=-1) + 1)
    for at, value in enumerate(listed):
        totals[value] += 1 if weights is None else weights[at].item()
    return totals


def embedding_gradient(upstream, indices, rows, padding_idx, by_frequency):
    listed, width = indices.flatten().tolist(), upstream.size(-1)
    terms, counts = upstream.reshape(len(listed), width).tolist(), Counter(listed)
    totals = dict.fromkeys(places((rows, width)), 0)
    for row, term in zip(listed, terms, strict=True):
        for d in range(width if row != padding_idx else 0):
            totals[row, d] += term[d] / (counts[row] if by_frequency else 1)
    return tensor_of(totals.values(), (rows, width), upstream)


def bag_terms(weight, indices, offsets, mode, include_last_offset, padding_idx):
    """For each element of the result, the positions that count and their share."""
    have, listed = cells(weight), indices.flatten().tolist()
    if offsets is None:
        edges = [bag * indices.size(1) for bag in range(indices.size(0) + 1)]
    else:
        edges = offsets.tolist() + ([] if include_last_offset else [len(listed)])
    padding = None if padding_idx is None else range(weight.size(0))[padding_idx]
    terms = {}
    for bag, (start, stop) in enumerate(pairwise(edges)):
        members = [at for at in range(start, stop) if listed[at] != padding]
        for d in range(weight.size(1)):
            counted = members
            if mode == "max" and members:
                values = [have[listed[at], d] for at in members]
                ranks = [(math.isnan(x), 0 if math.isnan(x) else x) for x in values]
                counted = [members[ranks.index(max(ranks))]]
            terms[bag, d] = counted, len(members) if mode == "mean" and members else 1
    return (len(edges) - 1, weight.size(1)), terms


def embedding_bag(
    upstream_for,
    weight,
    indices,
    offsets=None,
    mode="mean",
    per_sample_weights=None,
    include_last_offset=False,
    padding_idx=None,
    scale_grad_by_freq=False,
):
    """The result, an upstream gradient, and those of the rows and the factors."""
    shape, terms = bag_terms(
        weight, indices, offsets, mode, include_last_offset, padding_idx
    )
    have, listed = cells(weight), indices.flatten().tolist()
    factors = [1] * len(listed)
    if per_sample_weights is not None:
        factors = per_sample_weights.flatten().tolist()
    used = {at for counted, _ in terms.values() for at in counted}
    counts, upstream = Counter(listed[at] for at in used), upstream_for(shape)
    seeds, result = cells(upstream), []
    by_row, by_factor = dict.fromkeys(have, 0), [0] * len(listed)
    for (bag, d), (counted, divisor) in terms.items():
        result.append(
            sum(factors[at] * have[listed[at], d] for at in counted) / divisor
        )
        for at in counted:
            row, seed = listed[at], seeds[bag, d] / divisor
            by_row[row, d] += (
                seed * factors[at] / (counts[row] if scale_grad_by_freq else 1)
            )
            by_factor[at] += seed * have[row, d]
    return (
        tensor_of(result, shape, weight),
        upstream,
        tensor_of(by_row.values(), weight.shape, weight),
        tensor_of(by_factor, indices.shape, weight),
    )
