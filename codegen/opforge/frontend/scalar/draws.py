"""Lowers `rand()` and `randn()`. See Note [Random numbers].

A stream is a polynomial hash of the calls that lead to the draw, and of the iterations
of the loops around it. Both come from the source, so neither unrolling nor the choice
of a variant changes a number, and a derivative draws what its op did.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import reduce

from opforge import ir
from opforge.frontend import syntax
from opforge.frontend.syntax import Code
from opforge.frontend.values import (
    GroupIndex,
    Literal,
    LoweringError,
    Value,
    leaves,
    scoped,
)
from opforge.ir import builtins
from opforge.ir.philox import PHILOX
from opforge.spec.dtypes import DType

# Knuth's for MMIX. Its lattice is even, so only enormous indices give equal hashes.
_MULTIPLIER = 6364136223846793005
# A float32 holds every multiple of 2**-24 below 1. A float64 takes two such digits.
_BITS = 24


@dataclass
class Draws:
    """Where the code that is being lowered stands, as its random numbers see it."""

    builder: ir.Builder
    key: Callable[[], Value] | None = None
    """Reads the key. Only the body of an op that draws has one."""
    element: Value = None
    """In a pointwise op, the element's position."""
    calls: tuple[tuple[Code, ast.Call], ...] = ()
    iterations: tuple[Value, ...] = ()

    def calling(self, code: Code, node: ast.Call) -> AbstractContextManager[None]:
        return scoped(self, calls=(*self.calls, (code, node)))

    def iterating(self, indices: Value) -> AbstractContextManager[None]:
        """`indices` are integers that no other iteration of the loop has."""
        return scoped(self, iterations=(*self.iterations, *leaves(indices)))

    def draw(self, name: str, real: DType) -> ir.Expr:
        first = self._uniform(0, real)
        if name == "rand":
            return first
        # Box and Muller's transform.
        log, cospi = (builtins.FUNCTIONS[each] for each in ("log", "cospi"))
        squared = ir.call(log, ir.constant(1, real) - first) * -2
        turned = ir.call(cospi, self._uniform(2, real) * 2)
        return self.builder.bind(ir.call(builtins.SQRT, squared) * turned, "normal")

    def _uniform(self, word: int, real: DType) -> ir.Expr:
        """A float64 has the float32 of the same place as its leading digits."""
        value = self._digit(word, real) * 2.0**-_BITS
        if real is DType.f64:
            value += self._digit(word + 1, real) * 2.0 ** (-2 * _BITS)
        return self.builder.bind(value, "uniform")

    def _digit(self, word: int, real: DType) -> ir.Expr:
        if not self.key:
            raise LoweringError(
                "only an op's body draws random numbers; leave this derivative to be "
                "derived, or have the op return the number, and read that result"
            )
        path = [ir.integer(_ordinal(*call)) for call in self.calls]
        indices = [_index(each) for each in (*self.iterations, self.element) if each]
        position = indices.pop() if indices else ir.ZERO
        terms = [*path, ir.integer(word), *indices]
        stream = reduce(lambda total, term: total * _MULTIPLIER + term, terms)
        operands = _index(self.key()), self.builder.bind(stream, "stream"), position
        bits = self.builder.bind(ir.Call(PHILOX, operands), "bits")
        return ir.cast(bits >> 32 - _BITS & 2**_BITS - 1, real)


def numbered(items: Sequence[Value]) -> Sequence[Value]:
    """For each item of an unrolled loop, the index that it would have in a range."""
    constants = (each for each in items if isinstance(each, Literal | ir.Const))
    values = {each.value for each in constants if type(each.value) is int}
    is_range = len(values) == len(items)
    return items if is_range else list(map(Literal, range(len(items))))


def _index(value: Value) -> ir.Expr:
    if isinstance(value, Literal):
        return ir.integer(int(value.value))
    index = value.index if isinstance(value, GroupIndex) else value
    assert isinstance(index, ir.Expr)
    return ir.cast(index, DType.i64)


def _ordinal(code: Code, node: ast.Call) -> int:
    """Among the calls of its body or helper, from 1 and in the order of the text."""
    functions = (s for s in code.statements if isinstance(s, ast.FunctionDef))
    around = [each for each in functions if node in ast.walk(each)]
    calls = (n for n in syntax.walk(around or code.statements) if type(n) is ast.Call)
    return sum(_start(call) <= _start(node) for call in calls)


def _start(call: ast.Call) -> tuple[int, int]:
    """Where its brackets open. In `f(x)(y)`, two calls begin at one place."""
    return call.func.end_lineno or 0, call.func.end_col_offset or 0
