"""Calls of the ops of fixtures/scatters, and their values by torch in float64.

Every value is a small multiple of 1/8, so each sum is exact in any order.
"""

import torch

SPREADS = ("even", "skewed", "equal", "sorted")


def indices(spread, cells, *shape):
    drawn = torch.rand(shape, dtype=torch.float64)
    if spread == "skewed":
        return ((cells + 1) ** drawn).long().clamp(max=cells) - 1
    if spread == "equal":
        return torch.full(shape, cells - 1)
    return ((drawn.sort(0).values if spread == "sorted" else drawn) * cells).long()


def values(dtype, *shape):
    whole = torch.randint(-8, 9, shape)
    return (whole / 8 if dtype.is_floating_point else whole).to(dtype)


def _added(start, cell, terms):
    return start.double().index_put(cell, terms.double(), accumulate=True)


def _rows(n, e, z, spread, dtype):
    start, source = values(dtype, 2, n, z), values(dtype, 2, e, z)
    index = indices(spread, n, e)
    sums = _added(start.movedim(1, 0), (index,), source.movedim(1, 0))
    return (start, 1, index, source), (sums.movedim(0, 1),)


def _quick_rows(n, e, z, spread, dtype):
    start, index, source = (
        values(dtype, n, z),
        indices(spread, n, e),
        values(dtype, e, z),
    )
    return (start, index, source), (_added(start, (index,), source),)


def _cells(n, e, z, spread, dtype, width=None):
    start, source = values(dtype, n, z), values(dtype, e, z)
    index = indices(spread, n, e, z if width is None else width).int()
    index = index.where(torch.rand(index.shape) < 0.9, -1).expand(e, z)
    cell = index.long(), torch.arange(z).expand(e, z)
    return (start, index, source), (_added(start, cell, source * (index >= 0)),)


def _reduced(start, index, source, how):
    return start.double().scatter_reduce(0, index, source.double(), how)


def _extremes(n, e, z, spread, dtype):
    call = values(dtype, n), indices(spread, n, e), values(dtype, e)
    return call, (_reduced(*call, "amax"), _reduced(*call, "amin"))


def _product(n, e, z, spread, dtype):
    source = torch.randint(2, (e,)) * 2 - 1
    source[:5] *= 2
    call = values(dtype, n), indices(spread, n, e), source.to(dtype)
    return call, (_reduced(*call, "prod"),)


def _edges(n, e, z, spread, dtype):
    x, u, v = values(dtype, n, z), indices("even", n, e), indices(spread, n, e)
    peaks = x.amax(1, keepdim=True) if z else x
    flow = _added(_added(0 * x, (v,), (x + peaks)[u]), (u,), -x[v])
    return (x, torch.stack([u, v])), (flow, torch.bincount(v, minlength=n))


def _bags(n, e, z, spread, dtype):
    start, index = values(dtype, n, z), indices(spread, n, e)
    # Unsorted offsets make bags that overlap, and one index makes a bag of them all.
    offsets = indices("even" if spread == "even" else "sorted", e + 1, 7)
    offsets = torch.tensor([0, e, e]) if spread == "equal" else offsets
    source = values(dtype, len(offsets) - 1, z)
    j = torch.arange(e)[:, None]
    each = ((offsets[:-1] <= j) & (j < offsets[1:])).double() @ source.double()
    keyed = _added(start, (index,), each * (j % 3) * (index != 1)[:, None])
    return (start, index, offsets, source), (keyed, each)


def _strokes(n, e, z, spread, dtype):
    start, source = values(dtype, z, n), values(dtype, e, z)
    firsts, lengths, sums = indices(spread, n, e), torch.randint(4, (e,)), start.t()
    for step in range(3):
        terms = source * (step < lengths)[:, None]
        sums = _added(sums, ((firsts + step * step) % n,), terms)
    return (start, firsts, lengths, source), (sums.t(),)


def _row_modes(n, e, z, spread, dtype):
    index, source = indices(spread, n, z, e), values(dtype, z, e)
    totals = _added(torch.zeros(z, n), (torch.arange(z)[:, None], index), source)
    return (index, source, n), (totals.amax(1),)


# The op, its dtypes, and what makes a call from the cells, terms and row length.
CASES = {
    "rows": ("rows", "bfloat16 float32 int64", _rows),
    "cells": ("cells", "float32", _cells),
    "expanded": ("cells", "float32", lambda *given: _cells(*given, width=1)),
    "quick_rows": ("quick_rows", "bfloat16 float32", _quick_rows),
    "extremes": ("extremes", "float16 float64 int8", _extremes),
    "product": ("product", "float32 int32", _product),
    "edges": ("edges", "float32", _edges),
    "bags": ("bags", "float32", _bags),
    "strokes": ("strokes", "bfloat16 float32 float64", _strokes),
    "row_modes": ("row_modes", "float32", _row_modes),
}
TYPED = [(name, dtype) for name, case in CASES.items() for dtype in case[1].split()]


def case(name, dtype, sizes, spread):
    """The op's name, its arguments, and its results."""
    op, _, make = CASES[name]
    return op, *make(*sizes, spread, getattr(torch, dtype))


def moved(arguments, device):
    """An expanded tensor stays so."""

    def move(t):
        own = tuple(slice(None) if stride else slice(1) for stride in t.stride())
        return t[own].to(device).expand(t.shape)

    return [move(a) if isinstance(a, torch.Tensor) else a for a in arguments]
