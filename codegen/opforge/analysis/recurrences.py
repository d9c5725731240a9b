"""Finds how each value that a loop carries is updated, if that is associative.

An iteration maps the old value `h` to a new one. Iterations can be regrouped if those
maps come from one family that is closed under composition:

    h + b      a * h      a * h + b      max(h, b)      min(h, b)      logaddexp(h, b)

`a` and `b` do not read `h`. They may read other carried values that do not read `h`
in turn, since those can be computed first. The analysis is an abstract interpretation:
for each value in the body it finds the family of its dependence on each carried one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce
from typing import NamedTuple, TypeAlias

from opforge import ir
from opforge.analysis.accesses import Site, accesses, sites, stored_buffers
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.value_numbers import ValueNumbers
from opforge.graphs import reachable
from opforge.ir import builtins
from opforge.ir.builtins import Builtin
from opforge.ir.strong_zeros import STRONG_DIVIDE
from opforge.spec.dtypes import DType, promote


class Family(Enum):
    KEPT = auto()
    """`h` itself, which belongs to every family."""
    SUM = auto()
    PRODUCT = auto()
    AFFINE = auto()
    MAX = auto()
    MIN = auto()
    LOGADDEXP = auto()
    AND = auto()
    OR = auto()
    XOR = auto()


class Obstacle(Enum):
    """Why iterations cannot be regrouped."""

    OPERATION = "its update is not associative"
    CONDITION = "a condition that reads a carried value decides its update"
    ELEMENT = "an element's update reads other elements"
    CYCLE = "it and another carried value are each computed from the other"


@dataclass(frozen=True)
class Elements:
    """Those of a buffer that have these subscripts, where None stands for any."""

    buffer: ir.Buffer
    subscripts: tuple[int | None, ...]

    @property
    def name(self) -> str:
        return self.buffer.name


State: TypeAlias = ir.Var | Elements


@dataclass(frozen=True)
class Recurrence:
    family: Family
    resets: bool
    """Whether an iteration may ignore the old value, as at the start of a segment."""
    inputs: frozenset[State]
    """The other carried values that its update reads."""


class NotAssociative(Exception):
    def __init__(self, state: State, obstacle: Obstacle) -> None:
        super().__init__(obstacle.value)
        self.state, self.obstacle = state, obstacle


def find_recurrences(loop: ir.For) -> dict[State, Recurrence]:
    """Of a sequential loop's variables, and of the elements that it carries.

    A buffer that is only written, or only accumulated into in one way, is an output.
    """
    found: dict[State, Recurrence] = {}
    for state, new in _Interpreter(loop).updates().items():
        own = new.get(state, _REPLACED)
        if isinstance(own.family, Obstacle):
            raise NotAssociative(state, own.family)
        found[state] = Recurrence(own.family, own.resets, frozenset(new) - {state})
    for state, recurrence in found.items():
        if state in reachable(recurrence.inputs, lambda other: found[other].inputs):
            raise NotAssociative(state, Obstacle.CYCLE)
    return found


class _Form(NamedTuple):
    """How a value depends on one carried value."""

    family: Family | Obstacle
    resets: bool = False
    element: tuple[int, ...] | None = None
    """The value numbers of the subscripts that it was loaded with."""

    def join(self, other: _Form) -> _Form:
        """The least family that has both, and so their composition too."""
        a, b = self.family, other.family
        if isinstance(a, Obstacle) or isinstance(b, Obstacle):
            return _Form(a if isinstance(a, Obstacle) else b)
        if len({self.element, other.element} - {None}) > 1:
            return _Form(Obstacle.ELEMENT)
        families = {a, b} - {Family.KEPT} or {Family.KEPT}
        if len(families) > 1 and not families <= _LINEAR:
            return _Form(Obstacle.OPERATION)
        family = Family.AFFINE if len(families) > 1 else families.pop()
        element = other.element if self.element is None else self.element
        return _Form(family, self.resets or other.resets, element)


_Forms: TypeAlias = Mapping[State, _Form]

_REPLACED = _Form(Family.KEPT, resets=True)
_LINEAR = {Family.KEPT, Family.SUM, Family.PRODUCT, Family.AFFINE}
_COMMUTATIVE = {
    **{"+": Family.SUM, "*": Family.PRODUCT, "logaddexp": Family.LOGADDEXP},
    **{"strong_multiply": Family.PRODUCT, "scaled": Family.PRODUCT},
    **{"max": Family.MAX, "first_max": Family.MAX},
    **{"min": Family.MIN, "first_min": Family.MIN},
    **{"&": Family.AND, "|": Family.OR, "^": Family.XOR},
}
_FMA = builtins.FUNCTIONS["fma"]


def _opaque(obstacle: Obstacle, *each: _Forms) -> dict[State, _Form]:
    return {state: _Form(obstacle) for forms in each for state in forms}


def _either(a: _Forms, b: _Forms, condition: _Forms | None = None) -> _Forms:
    if condition:
        return _opaque(Obstacle.CONDITION, a, b, condition)
    return {s: a.get(s, _REPLACED).join(b.get(s, _REPLACED)) for s in {**a, **b}}


def _apply(builtin: Builtin, *operands: _Forms) -> _Forms:
    if builtin is builtins.GRAD_AS:
        return operands[0]
    if builtin is _FMA:
        product = _apply(builtins.MULTIPLY, *operands[:2])
        return _apply(builtins.ADD, product, operands[2])
    found = {}
    for state in (state for forms in operands for state in forms):
        forms = [each.get(state) for each in operands]
        step = _Form(_family(builtin, [form is not None for form in forms]))
        found[state] = reduce(_Form.join, [*filter(None, forms), step])
    return found


def _family(builtin: Builtin, reads: list[bool]) -> Family | Obstacle:
    """Of an operation, given which of its operands read the carried value."""
    family = _COMMUTATIVE.get(builtin.name)
    match builtin, reads:
        case builtins.ADD | builtins.SUBTRACT, [True, True]:
            return Family.AFFINE
        case builtins.SUBTRACT, [is_first, _]:
            return Family.SUM if is_first else Family.AFFINE
        case builtins.NEGATE, _:
            return Family.PRODUCT
        case _, [True, False] if builtin in (builtins.DIVIDE, STRONG_DIVIDE):
            return Family.PRODUCT
    is_idempotent = builtin in builtins.EXTREMES
    return (
        family if family and (is_idempotent or not all(reads)) else Obstacle.OPERATION
    )


def _cast(form: _Form, old: DType, new: DType) -> _Form:
    """Rounding is regrouped like any other, and wrapping commutes with `+` and `*`."""
    wraps = old.is_int and new.is_int and form.family in _LINEAR
    is_kept = new.is_float if old.is_float else wraps or promote(old, new) is new
    return form if is_kept else form.join(_Form(Obstacle.OPERATION))


class _Interpreter:
    def __init__(self, loop: ir.For) -> None:
        self._loop, self._numbers = loop, ValueNumbers(loop)
        self._carried = _carried_elements(loop, self._numbers)
        self._values: dict[ir.Var, _Forms] = {
            var: {var: _Form(Family.KEPT)} for var in loop.carried
        }
        self._stored: dict[State, list[_Forms]] = {
            elements: [] for elements in self._carried.values()
        }
        self._scratch: dict[ir.Buffer, _Forms] = {}
        """What this iteration has stored into the buffers that are not carried."""

    def updates(self) -> dict[State, _Forms]:
        yields = self._block(self._loop.body, {})
        found: dict[State, _Forms] = dict(zip(self._loop.carried, yields, strict=True))
        return found | {s: reduce(_either, v) for s, v in self._stored.items() if v}

    def _block(self, block: ir.Block, guard: _Forms) -> list[_Forms]:
        """`guard` is what the conditions around it read."""
        for statement in block.statements:
            found = self._statement(statement, guard)
            self._values.update(zip(ir.defined(statement), found, strict=True))
        return list(map(self._forms, block.yields))

    def _statement(self, statement: ir.Statement, guard: _Forms) -> list[_Forms]:
        match statement:
            case ir.Let(_, value):
                return [self._forms(value)]
            case ir.Load():
                return [self._load(statement)]
            case ir.Store():
                self._store(statement, guard)
            case ir.If(condition, then, otherwise):
                for side in then, otherwise:
                    self._block(side, {**guard, **self._forms(condition)})
                # As a select, `seen or x` folds into an operator.
                pairs = zip(then.yields, otherwise.yields, strict=True)
                return [self._forms(ir.select(condition, *pair)) for pair in pairs]
            case ir.For():
                return self._inner_loop(ir.as_recurrence(statement), guard)
            case ir.Loop():
                return self._inner_loop(statement, guard)
        return []

    def _forms(self, value: ir.Expr) -> _Forms:
        if isinstance(value, ir.Var):
            return self._values.get(value, {})
        operands = list(map(self._forms, ir.operands(value)))
        match value:
            case ir.Call(builtin):
                return _apply(builtin, *operands)
            case ir.Cast(old, to):
                return {s: _cast(f, old.type, to) for s, f in operands[0].items()}
            case ir.Select():
                return _either(operands[1], operands[2], operands[0])
        return {}

    def _reads(self, values: Iterable[ir.Expr]) -> dict[State, _Form]:
        return _opaque(Obstacle.OPERATION, *map(self._forms, values))

    def _load(self, access: ir.Access) -> _Forms:
        place = self._reads(access.subscripts)
        if elements := self._carried.get(access):
            own = _Form(Family.KEPT, element=self._numbers.all(access.subscripts))
            return {elements: own} | place
        return {**self._scratch.get(access.buffer.root, {}), **place}

    def _store(self, store: ir.Store, guard: _Forms) -> None:
        old, new, root = self._load(store), self._forms(store.value), store.buffer.root
        if store.combine:
            new = _apply(store.combine, old, new)
        guard = {**guard, **self._reads(store.subscripts)}
        if not (elements := self._carried.get(store)):
            self._scratch[root] = _opaque(Obstacle.OPERATION, old, new, guard)
        elif guard:
            self._stored[elements].append(_either(old, new, guard))
        else:
            own = old[elements].join(new.get(elements, _REPLACED))
            self._stored[elements].append({**new, elements: own})

    def _inner_loop(self, loop: ir.For | ir.Loop, guard: _Forms) -> list[_Forms]:
        """Iterates to a fixed point."""
        outside = {form.element for form in self._all_forms(ir.free_variables(loop))}

        def handed_on(form: _Form) -> _Form:
            """The subscripts of one iteration mean other elements in the next."""
            is_own = form.element is not None and form.element not in outside
            return _Form(Obstacle.ELEMENT) if is_own else form

        values, private = list(map(self._forms, loop.initial)), self._private(loop)
        while True:
            before = dict(self._scratch)
            self._values.update(zip(loop.carried, values, strict=True))
            if isinstance(loop, ir.For):
                bound: _Forms = self._reads((loop.start, loop.stop))
            else:
                [bound] = self._block(loop.test, guard)
            yields = self._block(loop.body, {**guard, **bound})
            later = ({s: handed_on(f) for s, f in each.items()} for each in yields)
            joined = [_either(a, b, bound) for a, b in zip(values, later, strict=True)]
            scratch = self._scratch | {root: before.get(root, {}) for root in private}
            if joined == values and all(
                before.get(r, {}) == scratch[r] for r in scratch
            ):
                return values
            values, self._scratch = joined, scratch

    def _all_forms(self, variables: Iterable[ir.Var]) -> list[_Form]:
        return [form for var in variables for form in self._forms(var).values()]

    def _private(self, loop: ir.For | ir.Loop) -> list[ir.Buffer]:
        roots = stored_buffers(loop) if isinstance(loop, ir.For) else ()
        return [root for root in roots if _is_private(loop, root, self._numbers)]


def _carried_elements(loop: ir.For, numbers: ValueNumbers) -> dict[ir.Access, Elements]:
    """For each access to a buffer through which one iteration reaches a later one."""
    by_root: dict[ir.Buffer, list[Site]] = defaultdict(list)
    for site in sites(*loop.body.statements):
        by_root[site.access.buffer.root].append(site)
    found: dict[ir.Access, Elements] = {}
    fresh = {declared.buffer for declared in ir.find(ir.Declare, loop)}
    for root, own in by_root.items():
        every = [site.access for site in own]
        ways = {a.combine if isinstance(a, ir.Store) else ir.Load for a in every}
        if root in fresh or len(ways) == 1 or _is_private(loop, root, numbers):
            continue
        if all(_is_rewritten(site, own[:at], numbers) for at, site in enumerate(own)):
            continue
        axes = zip(*(access.subscripts for access in every), strict=True)
        fixed = [all(isinstance(each, ir.Const) for each in axis) for axis in axes]
        parts = {
            a: Elements(root, tuple(map(_constant, a.subscripts, fixed))) for a in every
        }
        written = {parts[a] for a in every if isinstance(a, ir.Store)}
        found |= {access: part for access, part in parts.items() if part in written}
    return found


def _constant(subscript: ir.Expr, is_fixed: bool) -> int | None:
    return (
        int(subscript.value) if is_fixed and isinstance(subscript, ir.Const) else None
    )


def _is_rewritten(site: Site, earlier: list[Site], numbers: ValueNumbers) -> bool:
    """Whether the element that it reads, if any, was stored in the same iteration."""

    def is_plain(access: ir.Access) -> bool:
        return isinstance(access, ir.Store) and not access.combine

    def context(each: Site) -> set[tuple[int, int]]:
        """The conditions and the ranges around an access."""
        return {
            (step.side, numbers.of(value))
            for step in each.path[:-1]
            for value in _deciding(step.statement)
        }

    element = numbers.all(site.access.subscripts)
    return is_plain(site.access) or any(
        numbers.all(other.access.subscripts) == element
        and context(other) <= context(site)
        for other in earlier
        if is_plain(other.access)
    )


def _deciding(statement: ir.Statement) -> tuple[ir.Expr, ...]:
    if isinstance(statement, ir.Loop):
        return statement.test.yields
    is_counted = isinstance(statement, ir.For)
    return ir.introduced(statement)[:1] if is_counted else ir.expressions(statement)


def _is_private(loop: ir.For | ir.Loop, root: ir.Buffer, numbers: ValueNumbers) -> bool:
    """Whether each iteration has its own slice of a buffer, as in `result[b, t]`."""
    flow, written = Dataflow(loop), stored_buffers(loop)

    def is_invariant(value: ir.Expr) -> bool:
        sources = map(flow.definitions.get, flow.sources(value))
        return all(
            isinstance(s, ir.Load) and s.buffer.root not in written for s in sources
        )

    def steps(value: ir.Expr) -> bool:
        match flow.definitions.get(value) if isinstance(value, ir.Var) else value:
            case ir.Let(_, inner):
                return steps(inner)
            case ir.Call(builtins.ADD | builtins.SUBTRACT | builtins.MULTIPLY, (a, b)):
                return (steps(a) and is_invariant(b)) or (steps(b) and is_invariant(a))
        return isinstance(loop, ir.For) and value is loop.index

    every = [a.subscripts for a in accesses(loop) if a.buffer.root is root]
    axes = zip(*every, strict=True)
    return any(len(set(numbers.all(axis))) == 1 and steps(axis[0]) for axis in axes)
