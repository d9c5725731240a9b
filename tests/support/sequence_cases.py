"""The ops of the fixture `sequences`, as loops over plain torch."""

from itertools import pairwise

import torch


def recurrence(a, x, dim):
    """In log2(L) steps, so that long rows are quick."""
    a, x = a.movedim(dim, -1), x.movedim(dim, -1)
    x = torch.cat([x[..., :1] + 0.5 * a[..., :1], x[..., 1:]], -1)
    step = 1
    while step < x.size(-1):
        later = a[..., step:]
        x = torch.cat([x[..., :step], x[..., step:] + later * x[..., :-step]], -1)
        a = torch.cat([a[..., :step], later * a[..., :-step]], -1)
        step *= 2
    return x.movedim(-1, dim)


def running(x, done):
    peaks, counts = [], []
    for row, ends in zip(x.flip(1).tolist(), done.flip(1).tolist(), strict=True):
        top, steps = -torch.inf, 0
        for value, is_done in zip(row, ends, strict=True):
            top, steps = (value, 0) if is_done else (max(top, value), steps + 1)
            peaks.append(top)
            counts.append(steps)
    peak = x.new_tensor(peaks).view_as(x).flip(1)
    count = torch.tensor(counts).view_as(x).flip(1)
    return peak, x.flip(1).logcumsumexp(1).flip(1), count, peak.sum(1)


def segment_sums(x, offsets):
    result = torch.zeros_like(x)
    for start, stop in pairwise(offsets):
        result[start:stop] = x[start:stop].double().cumsum(0)
    return result


def oscillator(x, gain):
    place, speed, found = torch.zeros_like(gain), torch.zeros_like(gain), []
    for value in x.unbind(1):
        place, speed = 0.5 * place + speed, gain * place.abs() + value
        found.append(2 * place)
    return torch.stack(found, 1)


def state_space(u, delta, A, B, C):
    decay = (delta[:, :, None] * A[None, :, :, None]).exp()
    decay = torch.cat([torch.zeros_like(decay[..., :1]), decay[..., 1:]], -1)
    h = recurrence(decay, (delta * u)[:, :, None] * B[:, None], -1)
    return (h * C[:, None]).sum(2)


def arguments(name, length, rows=3):
    x = torch.randn(rows, length)
    match name:
        case "recurrence":
            return 1 - torch.rand(rows, length) / 8, x, 1
        case "running":
            return x, torch.rand(rows, length) < 3 / length
        case "segment_sums":
            ends = torch.randint(length + 1, (rows + 1,)).sort().values
            return torch.randint(-3, 4, (length,)).bfloat16(), ends
        case "oscillator":
            return x, torch.rand(rows) / 4
    mixes = torch.randn(2, 1, 3, length)
    return x[None], torch.rand(1, rows, length), -torch.rand(rows, 3), *mixes
