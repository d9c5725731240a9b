"""Estimates the integers of a plan, such as trip counts, as formulas of the sizes.

    start = chunk * ceil(N / chunks)
    for n in range(start, min(start + ceil(N / chunks), N)):    # N / chunks
        for k in range(n):                                      # N

An estimate ignores rounding, takes a loop at its longest, and of two alternatives
follows the one that grows.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Hashable, Iterable
from copy import copy
from functools import reduce
from itertools import product
from typing import TypeAlias

from opforge import ir
from opforge.analysis.accesses import loads
from opforge.explain.growth import ONE, ZERO, Formula, Kind, Symbol
from opforge.ir import builtins, intrinsics
from opforge.ir.programs import Program
from opforge.ir.trip_counts import TRIP_COUNT

_MOST_BOUNDS = 8
_QUOTIENTS = (builtins.FLOOR_DIVIDE, intrinsics.TIMES)
_REMAINDERS = (builtins.MODULO, intrinsics.REST)
_FIRST_OPERAND = (intrinsics.INDICES, intrinsics.RAMP, intrinsics.DENSE, intrinsics.ANY)

_CHUNKS = Formula.of(Symbol(Kind.CHOICE, "chunks"))

_Pairs: TypeAlias = Iterable[tuple[Formula, Formula]]


class _NoFormula(Exception):
    """The value is known only by the name of its variable."""


class Counts:
    def __init__(self, program: Program, *code: ir.Statement) -> None:
        """`code` is a plan of the program, or the part of one that is of interest."""
        self._definitions = ir.definitions(*program.body.statements, *code)
        self._fetched = {
            load.var for s in code for load in loads(*ir.without(ir.Stage, s))
        }
        own = (
            b for b in program.buffers if b.role in (ir.Role.ARGUMENT, ir.Role.RESULT)
        )
        axes = (size for b in own for size in b.shape if isinstance(size, ir.Var))
        self._axes = {size.name for size in axes}
        self._sizes = {size.name for size in program.sizes}
        self._symbols: dict[ir.Var, Symbol] = {}
        self._ranges: dict[Symbol, ir.Range] = {}
        self._known: dict[tuple[ir.Var, bool], list[Formula]] = {}
        self._taken: dict[Hashable, bool] = {}
        self._lengths: dict[Formula, Symbol] = {}

    def of_stage(self, stage: ir.Stage) -> Counts:
        """A copy that also knows the variables of one version of a stage."""
        own = copy(self)
        own._definitions = self._definitions | ir.definitions(stage)
        own._known, own._ranges = dict(self._known), dict(self._ranges)
        return own

    def enter(self, axes: Iterable[ir.Range]) -> Formula:
        """The iterations of some loops, whose indices may then bound others."""
        total = ONE
        for axis in axes:
            total *= self._between(axis.start, axis.stop, index_name(axis.index))
            self._ranges[self._symbol(axis.index, Kind.INDEX)] = axis
        return total.leading()

    def trips(self, loop: ir.For | ir.Loop) -> Formula:
        if isinstance(loop, ir.For):
            return self.enter([loop.range])
        if counted := self._counted(loop):
            return self.enter([counted])
        name = index_name(loop.carried[0]) if loop.carried else "while"
        return Formula.of(Symbol(Kind.LENGTH, f"len({name})"))

    def is_cut(self, loop: ir.For) -> bool:
        """Whether it is one chunk of a loop. It then counts as the whole."""
        parts = ir.subexpressions(self._resolved(loop.start))
        calls = (each for each in parts if isinstance(each, ir.Call))
        return any(call.builtin is intrinsics.CHUNK_START for call in calls)

    def elements(self, buffer: ir.Buffer) -> Formula:
        each = (self._between(ir.ZERO, size, buffer.name) for size in buffer.shape)
        return reduce(operator.mul, each, ONE).leading()

    def _counted(self, loop: ir.Loop) -> ir.Range | None:
        """From a variable that moves by a constant, and a limit that it is held to."""
        own = ir.definitions(loop)
        whole = ir.Block(ir.without(ir.Check, loop))
        calls = [
            (each.builtin, *each.operands)
            for each in ir.subexpressions(*ir.all_expressions(whole))
            if isinstance(each, ir.Call) and len(each.operands) == 2
        ]
        steps = {(f, a) for f, a, b in calls if isinstance(b, ir.Const)}
        for builtin, a, b in calls:
            if builtin not in (builtins.LESS, builtins.GREATER_EQUAL):
                continue
            low, high = (a, b) if builtin is builtins.LESS else (b, a)
            for var, first in zip(loop.carried, loop.initial, strict=True):
                ends = (first, high) if var is low else (low, first)
                step = builtins.ADD if var is low else builtins.SUBTRACT
                is_fixed = own.keys().isdisjoint(ir.variables(*ends))
                if var in (low, high) and (step, var) in steps and is_fixed:
                    return ir.Range(var, *ends)
        return None

    def _resolved(self, value: ir.Expr) -> ir.Expr:
        let = self._definitions.get(value) if isinstance(value, ir.Var) else None
        return self._resolved(let.value) if isinstance(let, ir.Let) else value

    def _between(self, start: ir.Expr, stop: ir.Expr, name: str) -> Formula:
        try:
            pairs = product(self._bounds(stop, True), self._bounds(start, False))
            found = [self._over_indices(high - low) for high, low in pairs]
        except _NoFormula:
            return Formula.of(Symbol(Kind.LENGTH, f"len({name})"))
        if known := [each.leading() for each in found if not each.symbols(Kind.DATA)]:
            return min(known, key=lambda each: (each.degree(), len(each.terms)))
        data = (part for part in found[0].parts() if part.symbols(Kind.DATA))
        length = Symbol(Kind.LENGTH, f"len({name})")
        return Formula.of(self._lengths.setdefault(sum(data, ZERO), length))

    def _over_indices(self, count: Formula) -> Formula:
        for index, axis in reversed(list(self._ranges.items())):
            if index in count.symbols():
                low = self._bounds(axis.start, False)[0]
                high = min(self._bounds(axis.stop, True), key=_vagueness)
                count = count.at_most(index, low, high)
        return count

    def _symbol(self, var: ir.Var, kind: Kind) -> Symbol:
        return self._symbols.setdefault(var, Symbol(kind, var.name, len(self._symbols)))

    def _bounds(self, value: ir.Expr, is_upper: bool) -> list[Formula]:
        """Each is a bound on one side of the value."""
        match value:
            case ir.Const(int(number)):
                return [Formula.of(number)]
            case ir.Var():
                if (value, is_upper) not in self._known:
                    self._known[value, is_upper] = self._variable(value, is_upper)
                return self._known[value, is_upper]
            case ir.Cast(operand) if operand.type.is_int:
                return self._bounds(operand, is_upper)
            case ir.Select(condition, then, otherwise):
                return self._either(condition, then, otherwise, is_upper)
            case ir.Call() if value.type.is_int:
                return self._call(value, is_upper)[:_MOST_BOUNDS]
        raise _NoFormula

    def _variable(self, var: ir.Var, is_upper: bool) -> list[Formula]:
        if (symbol := self._symbols.get(var)) in self._ranges:
            return [Formula.of(symbol)] if symbol else []
        try:
            match self._definitions.get(var):
                case ir.Let(_, value) if var.name not in self._sizes:
                    found = self._bounds(value, is_upper)
                case ir.If(condition) as branch:
                    found = self._either(condition, *ir.incoming(branch, var), is_upper)
                case _:
                    raise _NoFormula
        except _NoFormula:
            return [Formula.of(self._named(var))]
        # The author's name for an axis says more than `H / stride + 2 * pad / stride`.
        is_plain = len(found) == 1 and all(
            n > 0 for powers, _ in found[0].terms for _, n in powers
        )
        is_named = var.name in self._axes and not is_plain
        return [Formula.of(Symbol(Kind.SIZE, var.name))] if is_named else found

    def _named(self, var: ir.Var) -> Symbol:
        definition = self._definitions.get(var)
        is_bound = var.name in self._sizes and isinstance(definition, ir.Let | None)
        if is_bound or var in self._fetched:
            return Symbol(Kind.SIZE, var.name)
        if not self._is_known_to_host(var):
            return self._symbol(var, Kind.DATA)
        if var.name in self._axes:
            return Symbol(Kind.SIZE, var.name)
        is_read = isinstance(self._resolved(var), ir.Read)
        return Symbol(Kind.ARGUMENT if is_read else Kind.CHOICE, var.name)

    def _is_known_to_host(self, var: ir.Var) -> bool:
        pending, seen = [var], {var}
        for each in pending:
            definition = self._definitions.get(each)
            if definition and each not in self._fetched:
                if not isinstance(definition, ir.Let | ir.If) or loads(definition):
                    return False
                pending += (new := set(ir.free_variables(definition)) - seen)
                seen |= new
        return True

    def _either(
        self, condition: ir.Expr, then: ir.Expr, otherwise: ir.Expr, is_upper: bool
    ) -> list[Formula]:
        """A condition goes the same way wherever it is tested."""
        key = ir.structural_key(self._resolved(condition))
        first, second = self._bounds(then, is_upper), self._bounds(otherwise, is_upper)
        is_taken = self._taken.setdefault(key, _growth(first) >= _growth(second))
        taken, other = (first, second) if is_taken else (second, first)
        return other if taken == [ZERO] else taken

    def _call(self, call: ir.Call, is_upper: bool) -> list[Formula]:
        def pairs(a: ir.Expr, b: ir.Expr, falls: bool = False) -> _Pairs:
            second = self._bounds(b, is_upper != falls)
            return product(self._bounds(a, is_upper), second)

        match call.builtin, call.operands:
            case builtins.ADD, (a, b):
                return [x + y for x, y in pairs(a, b)]
            case builtins.SUBTRACT, (a, b):
                return [x - y for x, y in pairs(a, b, falls=True)]
            case builtins.NEGATE, (a,):
                return [ZERO - x for x in self._bounds(a, not is_upper)]
            case builtins.MULTIPLY, (a, b):
                return [x * y for x, y in pairs(a, b)]
            case builtin, (a, b) if builtin in _QUOTIENTS:
                leading = [(x, y.leading()) for x, y in pairs(a, b)]
                if found := [x / y for x, y in leading if len(y.terms) == 1]:
                    return found
            case builtins.SHIFT_RIGHT, (a, ir.Const(int(bits))) if 0 <= bits < 63:
                return [x / Formula.of(1 << bits) for x in self._bounds(a, is_upper)]
            case builtins.SHIFT_RIGHT, (a, _):
                return self._bounds(a, True) if is_upper else [ZERO]
            case builtin, (_, b) if builtin in _REMAINDERS:
                return self._bounds(b, True) if is_upper else [ZERO]
            case intrinsics.CLAMP, (_, limit):  # A strip counts as the whole loop.
                return self._bounds(limit, True) if is_upper else [ZERO]
            case builtin, (start, stop, step) if builtin is TRIP_COUNT:
                is_down = isinstance(step, ir.Const) and step.value < 0
                count = (start - stop) // -step if is_down else (stop - start) // step
                return self._bounds(count, is_upper)
            case intrinsics.CHUNKS | intrinsics.SCAN_CHUNKS, _:
                return [_CHUNKS]
            case intrinsics.CHUNK_START, (_, _, count):
                return self._bounds(count, True) if is_upper else [ZERO]
            case builtins.MIN | builtins.MAX, (a, b):
                first, second = self._bounds(a, is_upper), self._bounds(b, is_upper)
                if first == [_CHUNKS]:  # Its limits are part of the choice.
                    return first
                if is_upper == (call.builtin is builtins.MIN):
                    return first + second
                return max(first, second, key=_growth)
            case builtin, (a, *_) if builtin in _FIRST_OPERAND:
                return self._bounds(a, is_upper)
        raise _NoFormula


def index_name(index: ir.Var) -> str:
    """As the author wrote it, before its loop was reversed, cut or vectorized."""
    return re.sub(r"(_back|_start|_first)+$", "", index.name)


def _growth(bounds: list[Formula]) -> tuple[bool, int]:
    return bool(bounds[0].symbols()), bounds[0].degree()


def _vagueness(bound: Formula) -> tuple[int, int]:
    return len(bound.symbols(Kind.DATA)), bound.degree()
