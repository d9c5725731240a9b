"""Calls of the ops of fixtures/everyday, given three sizes. Each group has one axis."""

import torch
from torch import bfloat16 as bf16
from torch import float16 as f16
from torch import float64 as f64
from torch import int32 as i32
from torch import int64 as i64


def real(*shape, dtype=torch.float32):
    return (torch.randint(1, 17, shape) / 8 - 0.5625).to(dtype)


def whole(limit, *shape, dtype=i64):
    return torch.randint(max(limit, 1), shape).to(dtype)


def rising(limit, count, dtype):
    return whole(limit, count, dtype=dtype).sort().values


CALLS = {
    "index_add": lambda a, b, c: (
        real(a, b, c),
        1,
        whole(b, 5, dtype=i32),
        real(a, 5, c),
        2,
    ),
    "gather": lambda a, b, c: (real(a + 1, b, c + 2, dtype=bf16), 1, whole(b, a, 4, c)),
    "scatter_max": lambda a, b, c: (
        real(a + 1, b, c, dtype=f16),
        1,
        whole(b, a, 4, c),
        real(a, 4, c, dtype=f16),
    ),
    "max_pool": lambda a, b, c: (real(a, b, c), [2, 3], [1, 2], 1),
    "spread": lambda a, b, c: (real(a, c), 3, b % 4),
    "adaptive_mean": lambda a, b, c: (real(a, b, dtype=f64), c),
    "pad": lambda a, b, c: (
        real(a, c),
        b,
        2,
        ("constant", "replicate", "circular")[a % 3],
        1.5,
    ),
    "pad_in_parts": lambda a, b, c: (whole(200, a, c, dtype=torch.uint8), b, 3),
    "pixel_shuffle": lambda a, b, c: (real(2, a * 4, b, c, dtype=f16), 2),
    "pixel_unshuffle": lambda a, b, c: (real(1, a, b * 3, c * 3), 3),
    "channel_shuffle": lambda a, b, c: (real(a, b * 3, c), 3),
    "unflatten": lambda a, b, c: (whole(99, b * c, dtype=i32), c),
    "concatenate": lambda a, b, c: (real(a, b, c) > 0, real(a, 2, c) > 0, 1),
    "roll": lambda a, b, c: (whole(99, a, b, c, dtype=torch.int16), -7, 1),
    "tril": lambda a, b, c: (real(a, b, c), a - 2),
    "symmetric": lambda a, b, c: (real(b, c),),
    "triangles": lambda a, b, c: (real(c, c),),
    "cumsum": lambda a, b, c: (real(a, b, c, dtype=bf16), 1, a % 2 == 0),
    "discounted": lambda a, b, c: (real(b, c), 0.5),
    "differences": lambda a, b, c: (real(b, c),),
    "by_twos": lambda a, b, c: (real(b, 2 * c),),
    "argmax": lambda a, b, c: (real(b, c, dtype=f16),),
    "search": lambda a, b, c: (real(b).sort().values, real(c)),
    "distances": lambda a, b, c: (real(a, c), real(b, c), 3.0),
    "one_hot": lambda a, b, c: (whole(b, c), b),
    "embedding_bag": lambda a, b, c: (
        real(7, c, dtype=bf16),
        whole(7, b, dtype=i32),
        rising(b + 1, a + 1, i32),
        real(b),
        "sum",
    ),
    "bilinear_transposed": lambda a, b, c: (real(1, a, b, c, dtype=f16), [3, 5]),
    "masked_mean": lambda a, b, c: (real(b, c), real(b, c) > 0),
    "quantize": lambda a, b, c: (real(b * c, dtype=bf16), 4),
    "histogram": lambda a, b, c: (real(b * c), 4, [-1.0, 1.0] if a % 2 else None),
    "cross": lambda a, b, c: (real(c, 3, dtype=f64), real(c, 3, dtype=f64)),
    "edit_distance": lambda a, b, c: (
        whole(3, c, a, dtype=i32),
        whole(3, c, b, dtype=i32),
    ),
    "recurrence": lambda a, b, c: (real(a, c), real(c, c) / 8),
    "identity": lambda a, b, c: (c, real(a)),
    "awkward": lambda a, b, c: (real(a, b, c).abs(), whole(a, c, dtype=i32), 1, 0.5),
    "group_norm": lambda a, b, c: (real(a, 2 * b, c), 2),
    "rotate": lambda a, b, c: (real(b, 2 * c), a % 2 == 0),
    "blocks": lambda a, b, c: (real(b * c), a + 1),
    "ragged_copy": lambda a, b, c: (real(b, c), whole(c + 1, b)),
    "shift_rows": lambda a, b, c: (real(b, c), whole(99, b, dtype=i32) - 50),
    "diagonal": lambda a, b, c: (real(a, c),),
    "dilate": lambda a, b, c: (real(c), b),
    "repeat": lambda a, b, c: (real(c), b),
    "packed_triangle": lambda a, b, c: (real(c, b, b),),
    "sort_rows": lambda a, b, c: (real(c, b),),
    "normalise_twice": lambda a, b, c: (real(b, c).abs(), a),
    "swap_ends": lambda a, b, c: (real(b * c),),
    "first_apart": lambda a, b, c: (real(b, c),),
    "matmul": lambda a, b, c: (real(a, b, dtype=bf16), real(b, c, dtype=bf16)),
    "any_all": lambda a, b, c: (real(b, c) + 0.4,),
}
