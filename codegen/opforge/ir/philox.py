"""Philox4x32-10, the counter-based generator of Salmon, Moraes, Dror and Shaw (2011).

Note [Random numbers]
A random number is a pure function of a key, a stream and a position, so passes move,
repeat and differentiate around it as they do any expression.
  - An op that draws has a hidden tensor argument, the key. Its public forms take one
    from torch's generator, and call its keyed forms, which are deterministic. Autograd
    saves the key, and tracers see torch's own random op. See frontend/keyed.py.
  - The position is the element's number in a pointwise op, and the innermost loop's
    index in a kernel. Four neighbouring positions share one block of Philox.
  - The stream tells apart the call sites, and the iterations of the other loops. See
    frontend/scalar/draws.py.
"""

from __future__ import annotations

from functools import lru_cache

from opforge.ir.builtins import Builtin, Domain, Target, runtime_function, spelt
from opforge.spec.dtypes import DType

OP_NAME = "_opforge_philox"
"""The private op through which a formula draws when it runs as tensor ops."""

_WORD = 2**32 - 1
_ON_TENSORS = (
    f'call.invoke("{OP_NAME}", "", of::i64, {{{{0}}, {{1}}, {{2}}}})[0].to(at::kInt)'
)


@lru_cache(maxsize=64)
def _block(key: int, stream: int, number: int) -> tuple[int, int, int, int]:
    k0, k1, a, b, c, d = (
        half & _WORD for whole in (key, stream, number) for half in (whole, whole >> 32)
    )
    for _ in range(10):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (
            right >> 32 ^ b ^ k0,
            right & _WORD,
            left >> 32 ^ d ^ k1,
            left & _WORD,
        )
        k0, k1 = k0 + 0x9E3779B9 & _WORD, k1 + 0xBB67AE85 & _WORD
    return a, b, c, d


PHILOX = Builtin(
    "philox",
    3,
    Domain.INTEGERS,
    lambda key, stream, position: _block(key, stream, position >> 2)[position & 3],
    runtime_function("philox", 3) | {Target.TENSOR: spelt(_ON_TENSORS)[Target.TENSOR]},
    cost=20,
    result=DType.i32,
)
"""32 random bits, given a key, a stream and a position."""
