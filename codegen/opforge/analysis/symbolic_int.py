"""Reads the IR's integers as polynomials, in which equal values are one atom.

Integers wrap, and polynomials do not. Where memory safety rests on the answer, only
arithmetic on sizes and on indices below them is expanded, since that cannot overflow.
Any other sum or product is an atom, about which only the body's own tests say anything.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import permutations

from opforge import ir
from opforge.analysis.polynomials import Atom, Polynomial
from opforge.ir import builtins, trip_counts
from opforge.ir.intrinsics import CLAMP
from opforge.spec.dtypes import DType

# An atom's number is its depth times this, plus a serial number.
_LEVEL = 1 << 24
# The depth of what varies within a stage, which puts it above the host's values.
_INNER = 1 << 10
_SMALL_CONSTANT = 1 << 20
_MAX_TERMS = 24

_RING: dict[builtins.Builtin, Callable[..., Polynomial]] = {
    builtins.ADD: Polynomial.__add__,
    builtins.SUBTRACT: Polynomial.__sub__,
    builtins.MULTIPLY: Polynomial.__mul__,
    builtins.NEGATE: Polynomial.__neg__,
}
_DIVISIONS = (builtins.FLOOR_DIVIDE, builtins.MODULO)


@dataclass
class Meaning:
    """What is known of an atom."""

    is_small: bool = False
    low: Polynomial | None = None
    high: Polynomial | None = None
    operation: builtins.Builtin | None = None
    """A `min`, `max`, `//` or `%` of the operands."""
    operands: tuple[Polynomial, ...] = ()
    condition: tuple[SymbolicInts, ir.Expr] | None = None
    """If given, the atom is the first operand where this holds, and else the second."""


@dataclass(frozen=True, eq=False)
class SymbolicInts:
    definitions: Mapping[ir.Var, ir.Statement]
    sizes: frozenset[ir.Var]
    wraps: bool
    """Whether to expand all arithmetic, which is right modulo 2**64."""
    meanings: dict[Atom, Meaning] = field(default_factory=dict)
    _atoms: dict[Hashable, Atom] = field(default_factory=dict)
    _primed: frozenset[ir.Var] = frozenset()
    _chosen: Mapping[Polynomial, bool] = field(default_factory=dict)
    _values: dict[ir.Expr, Polynomial] = field(default_factory=dict, init=False)
    _views: dict[Hashable, SymbolicInts] = field(default_factory=dict, init=False)
    """Those made from this one, which keep what they have worked out."""

    @staticmethod
    def of(body: ir.Block, sizes: frozenset[ir.Var], *, wraps: bool) -> SymbolicInts:
        ints = SymbolicInts(ir.definitions(*body.statements), sizes, wraps)
        declarations = ir.find(ir.Declare, *body.statements)
        for declared in (each for each in declarations if each.is_authored):
            for size in map(ints.value, declared.sizes):
                if size.lone_atom:
                    ints.meanings[size.lone_atom].is_small = True
        return ints

    def elsewhere(self, variables: Iterable[ir.Var]) -> SymbolicInts:
        """The same code at another point, where these variables have other values."""
        if (primed := frozenset(variables)) not in self._views:
            self._views[primed] = replace(self, _primed=primed)
        return self._views[primed]

    def choosing(self, condition: Polynomial, holds: bool) -> SymbolicInts:
        if (condition, holds) not in self._views:
            chosen = {**self._chosen, condition: holds}
            self._views[condition, holds] = replace(self, _chosen=chosen)
        return self._views[condition, holds]

    def resolved(self, expr: ir.Expr) -> ir.Expr:
        """The expression behind a variable. A branch's result reads as a choice."""
        match self.definitions.get(expr) if isinstance(expr, ir.Var) else None:
            case ir.Let(var, value) if var not in self.sizes:
                return self.resolved(value)
            case ir.If(condition) as branch:
                return ir.Select(condition, *ir.incoming(branch, expr))
        return expr

    def value(self, expr: ir.Expr) -> Polynomial:
        """A float or a bool is always one atom, which serves to tell equal ones."""
        if expr not in self._values:
            self._values[expr] = self._value(self.resolved(expr))
        return self._values[expr]

    def quotient(self, dividend: Polynomial, divisor: Polynomial) -> Polynomial:
        return self._integer(builtins.FLOOR_DIVIDE, (dividend, divisor))

    def _value(self, expr: ir.Expr) -> Polynomial:
        operands = tuple(map(self.value, ir.operands(expr)))
        match expr:
            case ir.Const(int(number), dtype) if dtype.is_int:
                return Polynomial.number(number)
            case ir.Const(number, dtype):
                return self._atom((repr(number), dtype), ())
            case ir.Var():
                return self._variable(expr)
            case ir.Read(position, _, dtype, kind, detail):
                return self._atom((position, dtype, kind, detail), ())
            case ir.Cast(operand, DType.i64) if operand.type.is_int:
                return operands[0]
            case ir.Select() if operands[0] in self._chosen:
                return operands[1 if self._chosen[operands[0]] else 2]
            case ir.Select(condition):
                meaning = Meaning(self._small(*operands[1:]), operands=operands[1:])
                meaning.condition = self, condition
                return self._atom(("select", expr.type), operands, meaning)
            case ir.Call(trip_counts.TRIP_COUNT, bounds) if self._fits(*operands[:2]):
                return self.value(trip_counts.unguarded(*bounds))
            case ir.Call(builtins.ADD, (a, b)) if not self._fits(*operands) and (
                size := self._grouped_size(a, b) or self._grouped_size(b, a)
            ):
                meaning = Meaning(True, Polynomial(), size - 1)
                return self._atom(builtins.ADD, operands, meaning)
            case ir.Call(builtin) if expr.type is DType.i64:
                return self._integer(builtin, operands)
            case ir.Call(builtin, inner):
                return self._atom((builtin, inner[0].type), operands)
            case ir.Cast(_, to):
                return self._atom(to, operands)
        return self._atom(expr, ())

    def _integer(
        self, builtin: builtins.Builtin, operands: tuple[Polynomial, ...]
    ) -> Polynomial:
        is_small, last = self._small(*operands), operands[-1].constant
        if builtin in _RING and (is_small or self.wraps):
            expanded = _RING[builtin](*operands)
            if len(expanded.terms) <= _MAX_TERMS and self._fits(expanded):
                return expanded
        if builtin is builtins.SHIFT_RIGHT and last is not None and 0 <= last < 63:
            power = Polynomial.number(1 << last)
            builtin, operands = builtins.FLOOR_DIVIDE, (operands[0], power)
        elif builtin is builtins.AND and last and last > 0 and not last & (last + 1):
            builtin, operands = builtins.MODULO, (operands[0], operands[1] + 1)
        elif builtin is builtins.ABS and is_small:
            builtin, operands = builtins.MAX, (operands[0], -operands[0])
        if builtin in _DIVISIONS and is_small and (parts := _divided(*operands)):
            return parts[_DIVISIONS.index(builtin)]
        meaning = Meaning()
        if builtin is CLAMP:
            meaning = Meaning(self._small(operands[1]), Polynomial(), operands[1])
        if builtin in (builtins.MIN, builtins.MAX, *_DIVISIONS):
            bounded = builtin is builtins.MODULO and self._small(operands[1])
            meaning = Meaning(is_small or bounded, None, None, builtin, operands)
        return self._atom(builtin, operands, meaning)

    def _grouped_size(self, start: ir.Expr, member: ir.Expr) -> Polynomial | None:
        """`C`, for `g * D + d` over `grid(G, D)`, if one count is `C //` another."""
        product = self.resolved(start)
        if getattr(product, "builtin", None) is not builtins.MULTIPLY:
            return None
        for group, length in permutations(ir.operands(product)):
            counts = self._count(group), self._count(member)
            if counts[1] != self.value(length):
                continue
            for count, other in permutations(counts):
                if count and other and count.lone_atom:
                    meaning = self.meanings[count.lone_atom]
                    if meaning.operation is builtins.FLOOR_DIVIDE:
                        size, divisor = meaning.operands
                        if divisor == other and self._small(size):
                            return size
        return None

    def _count(self, index: ir.Expr) -> Polynomial | None:
        """The iterations of the loop that has an index from zero, if it has any."""
        loop = self.definitions.get(index) if isinstance(index, ir.Var) else None
        for each in ir.ranges(loop) if loop else ():
            if each.index is index and ir.is_number(each.start, 0):
                stop = self.resolved(each.stop)
                if isinstance(stop, ir.Select) and ir.is_number(stop.otherwise, 0):
                    stop = stop.then
                return self.value(stop)
        return None

    def _variable(self, var: ir.Var) -> Polynomial:
        zero, own = Polynomial(), (var, var in self._primed)
        match self.definitions.get(var):
            case _ if var in self.sizes:
                return self._atom(var, (), Meaning(True, zero))
            case ir.Load(_, buffer, subscripts) if buffer.limit:
                limit = self.value(buffer.limit)
                meaning = Meaning(self._small(limit), zero, limit)
                at = (limit, *map(self.value, subscripts))
                return self._atom(buffer, at, meaning, _INNER)
            case ir.Load(_, buffer, subscripts) if buffer.is_read_only:
                meaning = Meaning(low=zero if var.type.is_unsigned else None)
                at = tuple(map(self.value, subscripts))
                return self._atom(buffer, at, meaning, _INNER)
            case ir.For(index, start, stop) if index is var:
                bounds = self.value(start), self.value(stop)
            case ir.Stage(indices, extents):
                bounds = zero, self.value(extents[indices.index(var)])
            case _:
                return self._atom(own, (), None, _INNER)
        return self._atom(own, bounds, Meaning(self._small(*bounds)), _INNER)

    def _atom(
        self,
        label: Hashable,
        operands: tuple[Polynomial, ...],
        meaning: Meaning | None = None,
        floor: int = 0,
    ) -> Polynomial:
        key = label, *[operand.terms for operand in operands]
        if (atom := self._atoms.get(key)) is None:
            depths = (each // _LEVEL for operand in operands for each in operand.atoms)
            atom = (max([floor, *depths]) + 1) * _LEVEL + len(self._atoms)
            self._atoms[key], self.meanings[atom] = atom, meaning or Meaning()
        return Polynomial.atom(atom)

    def _fits(self, *values: Polynomial) -> bool:
        return self.wraps or self._small(*values)

    def _small(self, *values: Polynomial) -> bool:
        return all(
            value.degree <= 2
            and all(abs(c) < _SMALL_CONSTANT for _, c in value.terms)
            and all(self.meanings[atom].is_small for atom in value.atoms)
            for value in values
        )


def _divided(
    dividend: Polynomial, divisor: Polynomial
) -> tuple[Polynomial, Polynomial] | None:
    """The quotient and the remainder, if the remainder does not depend on the atoms."""
    by = divisor.constant
    if not by or any(c % by for monomial, c in dividend.terms if monomial):
        return None
    quotient = Polynomial.of((monomial, c // by) for monomial, c in dividend.terms)
    return quotient, Polynomial.number(dividend.offset % by)
