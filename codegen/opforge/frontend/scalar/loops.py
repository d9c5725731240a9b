"""Lowers `while` and `for`. See Note [Jumps are flags]."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias, TypeVar

from opforge import ir
from opforge.frontend import syntax
from opforge.frontend.kernel import grids
from opforge.frontend.scalar import sequences
from opforge.frontend.scalar.arithmetic import integers
from opforge.frontend.scalar.branches import UNREACHED
from opforge.frontend.scalar.expressions import usable
from opforge.frontend.scalar.statements import (
    FLAGS,
    RETURNED,
    SKIP,
    STOP,
    VALUE,
    Statements,
)
from opforge.frontend.values import (
    Grid,
    Literal,
    LoweringError,
    Numeric,
    Range,
    Unusable,
    Value,
    Weak,
    describe,
    number,
)
from opforge.ir import builder as build
from opforge.ir import builtins, trip_counts
from opforge.spec.diagnostics import Report, Span
from opforge.spec.dtypes import DType


def lower(frame: Statements, node: ast.While | ast.For) -> None:
    if node.orelse:
        raise LoweringError("a loop takes no 'else'")
    outer, frame.partial = frame.partial, set()
    try:
        if isinstance(node, ast.While):
            _while(frame, node)
        else:
            _for(frame, node, frame.evaluate(node.iter))
    finally:
        frame.partial = outer
        names = frame.scope.names
        names[SKIP] = names[STOP] = names[RETURNED]


def _while(frame: Statements, node: ast.While) -> None:
    with frame.builder.block():
        entered = build.known(frame.condition(node.test))
    if entered is False:
        return
    _Loop(
        frame,
        syntax.bound_names(node.body),
        partial(frame.condition, node.test),
        partial(_run_body, frame, node.body),
        runs_once=bool(entered),
    ).lower()
    _annotate_loop(frame, span=frame.code.span(node.test))
    if entered and isinstance(node.test, ast.Constant) and not syntax.breaks(node.body):
        if build.known(frame.scope.names[RETURNED]) is False:
            raise LoweringError(
                "this loop never ends; it needs a 'break' or a 'return'"
            )
        frame.scope.names[RETURNED] = ir.TRUE


def _for(frame: Statements, node: ast.For, iterated: Value) -> None:
    if isinstance(iterated, Grid):
        grids.lower(frame, node, iterated, partial(_run_body, frame, node.body))
        return
    indices = sequences.constant_range(iterated)
    if isinstance(iterated, Range) and (
        indices is None
        or (indices and not grids.indexes_a_tuple(frame, node.target, node.body))
    ):
        _over_range(frame, node, iterated, runs_once=bool(indices))
        return

    def iteration(item: Value) -> None:
        frame.assign(node.target, item)
        _run_body(frame, node.body)

    for item in sequences.items(iterated):
        frame.unless(STOP, partial(iteration, item))


def _run_body(frame: Statements, body: list[ast.stmt]) -> None:
    frame.run(body)
    for name in frame.partial or ():
        frame.scope.names[name] = Unusable("is not assigned if a pass ends early")
    frame.partial = set()


def _over_range(frame: Statements, node: ast.For, over: Range, runs_once: bool) -> None:
    arithmetic = frame.arithmetic
    start, stop, step = grids.bounds(arithmetic, over)
    rising = build.call(builtins.GREATER, step, build.constant(0, DType.i64))
    # No name of the author's, nor that of a loop around this one.
    counter = (
        f"<{'_'.join(syntax.bound_names([node.target]))}{' ' * (node.col_offset + 1)}>"
    )

    def test() -> ir.Expr:
        index = arithmetic.settle(number(frame.scope.names[counter]))
        below, above = (
            build.call(compare, index, stop)
            for compare in (builtins.LESS, builtins.GREATER)
        )
        return build.select(rising, below, above)

    def iteration() -> None:
        index = arithmetic.settle(number(frame.scope.names[counter]))
        frame.assign(node.target, index)
        _run_body(frame, node.body)
        frame.scope.names[counter] = trip_counts.next_index(index, stop, step)

    frame.scope.names[counter] = start
    assigned = [counter, *syntax.bound_names([node.target, *node.body])]
    _Loop(frame, assigned, test, iteration, runs_once).lower()
    del frame.scope.names[counter]
    if frame.context.tensors and not (
        syntax.breaks(node.body) or syntax.returns(node.body)
    ):
        _make_counted(frame, Range(start, stop, step))
    else:
        _annotate_loop(frame, over=(start, stop, step))


def _annotate_loop(
    frame: Statements,
    span: Span | None = None,
    over: tuple[ir.Expr, ir.Expr, ir.Expr] | None = None,
) -> None:
    """Says how the loop just emitted was written, which differentiation asks."""
    loop = frame.builder.statements.pop()
    assert isinstance(loop, ir.Loop)
    frame.builder.emit(replace(loop, span=span, over=over, is_while=span is not None))


def _make_counted(frame: Statements, over: Range) -> None:
    """Restates the loop just emitted as a `For`, whose index schedules can use."""
    loop = frame.builder.statements.pop()
    assert isinstance(loop, ir.Loop)
    counter, *carried = loop.carried
    span = grids.to_counted_loop(frame.arithmetic, over, counter.name)
    body = ir.Block(
        (ir.Let(counter, span.value), *loop.body.statements), loop.body.yields[1:]
    )
    order, initial = ir.Order.SEQUENTIAL, loop.initial[1:]
    frame.builder.emit(
        ir.For(span.index, span.start, span.stop, body, order, tuple(carried), initial)
    )


# The types of a carried value. `Literal(0)` and `Literal(0.0)` stand for an integer
# and a float that have met nothing yet.
_CarriedType: TypeAlias = "DType | Literal | tuple[_CarriedType, ...]"
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class _Trial:
    """A loop lowered with one guess at the types of what it carries."""

    carried: dict[str, Value]
    body: list[ir.Statement]
    after: dict[str, Value]
    report: Report


@dataclass
class _Loop:
    """A run-time loop.

    A carried name takes the type in which its first value and its later ones meet, so
    `total = 0` followed by `total += x` is a float. Later values depend on that type,
    so the body is lowered on trial until no type that it can see changes.
    """

    frame: Statements
    assigned: list[str]
    test: Callable[[], ir.Expr]
    iteration: Callable[[], None]
    runs_once: bool

    def lower(self) -> None:
        frame = self.frame
        before = frame.scope.names
        trial = self._infer(before)
        carried, after = trial.carried, trial.after
        for diagnostic in trial.report:
            frame.context.report.add(diagnostic.span, diagnostic.message)
        for name in (name for name in carried if after[name] is not UNREACHED):
            usable(after[name], f"'{name}', which this loop carries,")

        test = self._test(before, carried)
        variables = tuple(var for value in carried.values() for var in _leaves(value))
        initial = self._values(carried, before)
        with frame.builder.block() as last:
            yields = self._values(carried, after)
        body = ir.Block((*trial.body, *last), yields)
        frame.builder.emit(ir.Loop(variables, initial, test, body))

        unassigned = Unusable("is not assigned if the loop does not run")
        lost = {
            name: (
                after[name] if isinstance(after[name], Unusable | None) else unassigned
            )
            for name in (*self.assigned, VALUE)
            if name in after and after[name] is not before.get(name, unassigned)
        }
        frame.scope.names = before | lost | carried

    def _test(self, before: dict[str, Value], carried: dict[str, Value]) -> ir.Block:
        frame = self.frame
        frame.scope.names = before | _assigned_before(carried, before)
        try:
            with frame.builder.block() as statements, frame.builder.naming("again"):
                going = build.negation(frame.arithmetic.truth(frame.scope.names[STOP]))
                condition = frame.arithmetic.truth(
                    frame.choose(going, self.test, lambda: ir.FALSE)
                )
            return ir.Block(tuple(statements), (condition,))
        finally:
            frame.scope.names = before

    def _infer(self, before: dict[str, Value]) -> _Trial:
        def seen(types: dict[str, _CarriedType]) -> str:
            """An iteration starts with its flags clear, and cannot read a new name."""
            visible = _assigned_before(types, before)
            return repr({name: visible[name] for name in visible if name not in FLAGS})

        types = {
            name: kind
            for name in self.assigned
            if name in before and (kind := self._type_of(before[name])) is not None
        }
        trial = self._trial(before, types)
        while True:
            after, widened = trial.after, dict(types)
            for name in (*self.assigned, STOP, RETURNED, VALUE):
                if self._is_carried(name, before, after):
                    widened[name] = self._widen(name, types.get(name), before, after)
            if repr(widened) == repr(types):
                widened = {name: self._settle(kind) for name, kind in types.items()}
            if repr(widened) == repr(types):
                return trial
            if seen(widened) == seen(types):
                kept = _assigned_before(trial.carried, before)
                trial = replace(trial, carried=self._carried(widened) | kept)
            else:
                trial = self._trial(before, widened)
            types = widened

    def _trial(
        self, before: dict[str, Value], types: dict[str, _CarriedType]
    ) -> _Trial:
        frame, found, carried = self.frame, Report(), self._carried(types)
        report, frame.context.report = frame.context.report, found
        frame.scope.names = before | _assigned_before(carried, before)
        frame.scope.names.update(dict.fromkeys(FLAGS, ir.FALSE))
        try:
            with frame.builder.block() as body:
                self.iteration()
            return _Trial(carried, body, frame.scope.names, found)
        finally:
            frame.context.report, frame.scope.names = report, before

    def _carried(self, types: dict[str, _CarriedType]) -> dict[str, Value]:
        return {name: self._variables(name, kind) for name, kind in types.items()}

    def _is_carried(
        self, name: str, before: dict[str, Value], after: dict[str, Value]
    ) -> bool:
        if name in FLAGS:
            return build.known(after[name]) is not False
        if name not in after or isinstance(after[name], Unusable):
            return False
        if name in before and not isinstance(before[name], Unusable):
            return after[name] is not before[name]
        wanted = name == VALUE or self.runs_once
        return wanted and self._type_of(after[name]) is not None

    def _widen(
        self,
        name: str,
        kind: _CarriedType | None,
        before: dict[str, Value],
        after: dict[str, Value],
    ) -> _CarriedType:
        def meet(a: _CarriedType | None, b: _CarriedType | None) -> _CarriedType:
            if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
                return tuple(map(meet, a, b))
            if isinstance(a, tuple | None) or isinstance(b, tuple | None):
                raise LoweringError(
                    f"'{name}' is {describe(before.get(name))} before this loop and "
                    f"{describe(after[name])} after a pass; a loop carries only numbers"
                )
            if isinstance(a, Literal) and isinstance(b, Literal):
                return a if isinstance(a.value, float) else b
            values = [s if isinstance(s, Literal) else ir.Undefined(s) for s in (a, b)]
            return self.frame.arithmetic.common(values)

        later = self._type_of(after[name])
        is_new = isinstance(before.get(name, Unusable()), Unusable) or name in FLAGS
        met = meet(later if is_new and kind is None else kind, later)
        return _widen_for_literals(
            _widen_for_literals(met, before.get(name)), after[name]
        )

    def _type_of(self, value: Value) -> _CarriedType | None:
        if isinstance(value, tuple):
            items = [self._type_of(item) for item in value]
            return None if None in items else tuple(s for s in items if s is not None)
        if not isinstance(value, Numeric):
            return None
        dtype = self.frame.arithmetic.default(value)
        if isinstance(value, ir.Expr) or not (dtype.is_float or integers(value)):
            return dtype
        return Literal(0.0 if dtype.is_float else 0)

    def _settle(self, kind: _CarriedType) -> _CarriedType:
        if isinstance(kind, tuple):
            return tuple(map(self._settle, kind))
        return kind if isinstance(kind, DType) else self.frame.arithmetic.default(kind)

    def _variables(self, name: str, kind: _CarriedType) -> Value:
        name = self.frame.result_name if name == VALUE else name.strip("<> ")
        if isinstance(kind, tuple):
            return tuple(self._variables(name, item) for item in kind)
        if isinstance(kind, DType):
            return ir.Var(name, kind)
        default = self.frame.arithmetic.default(kind)
        return Weak(default, partial(ir.Var, name), integers(kind) or None)

    def _values(
        self, carried: dict[str, Value], names: dict[str, Value]
    ) -> tuple[ir.Expr, ...]:
        """What each carried variable takes from the names, in the variable's type."""

        def flatten(variables: Value, value: Value) -> Iterator[ir.Expr]:
            if isinstance(variables, tuple):
                for index, inner in enumerate(variables):
                    yield from flatten(
                        inner, value[index] if isinstance(value, tuple) else None
                    )
            elif isinstance(variables, ir.Var) and isinstance(value, Numeric):
                yield self.frame.arithmetic.coerce(value, variables.type)
            elif isinstance(variables, ir.Var):
                yield ir.Undefined(variables.type)

        return tuple(e for n, v in carried.items() for e in flatten(v, names.get(n)))


def _widen_for_literals(kind: _CarriedType, value: Value) -> _CarriedType:
    """A literal that does not fit widens its variable, as `best = -1` does a u8."""
    if isinstance(kind, tuple) and isinstance(value, tuple):
        return tuple(map(_widen_for_literals, kind, value))
    if isinstance(kind, DType) and kind.is_int and isinstance(value, Numeric):
        return kind if all(n in kind.range for n in integers(value)) else DType.i64
    return kind


def _assigned_before(
    named: dict[str, _Item], before: dict[str, Value]
) -> dict[str, _Item]:
    return {
        name: item
        for name, item in named.items()
        if not isinstance(before.get(name, UNREACHED), Unusable)
    }


def _leaves(value: Value) -> Iterator[ir.Var]:
    if isinstance(value, ir.Var):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _leaves(item)
