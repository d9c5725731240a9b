"""Lowers `while` and `for`. See Note [Jumps are flags]."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import TypeAlias

from opforge import ir
from opforge.frontend import syntax, values
from opforge.frontend.kernel import grids
from opforge.frontend.scalar import lists, scans, sequences, unrolling
from opforge.frontend.scalar.arithmetic import integers
from opforge.frontend.scalar.branches import UNREACHED, same
from opforge.frontend.scalar.draws import numbered
from opforge.frontend.scalar.statements import (
    FLAGS,
    RETURNED,
    SKIP,
    STOP,
    VALUE,
    Statements,
)
from opforge.frontend.values import (
    Literal,
    LoweringError,
    Numeric,
    Range,
    Unusable,
    Value,
    map_leaves,
    scoped,
)
from opforge.ir import builtins, trip_counts
from opforge.spec.diagnostics import Report
from opforge.spec.dtypes import DType

_Names: TypeAlias = dict[str, Value]

_UNASSIGNED = Unusable("is not assigned if the loop does not run")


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


def _run_body(
    frame: Statements, node: ast.While | ast.For, item: Value, index: Value = None
) -> None:
    """`index` tells the iteration from the others, where its item does not."""
    frame.partial = set()
    if isinstance(node, ast.For):
        frame.assign(node.target, item)
    with frame.builder.draws.iterating(index or item):
        frame.run(node.body)
    _end_iteration(frame)


def _end_iteration(frame: Statements) -> None:
    for name in frame.partial or ():
        frame.scope.names[name] = Unusable("is not assigned if a pass ends early")


def _while(frame: Statements, node: ast.While) -> None:
    # Only random numbers need to know which iteration this is.
    scope, draws = frame.scope, frame.builder.draws
    counters = [f"<iteration{' ' * (node.col_offset + 1)}>"] if draws.key else []

    def test() -> ir.Expr:
        with draws.iterating(tuple(scope.names[name] for name in counters)):
            return frame.condition(node.test)

    def iteration() -> None:
        counts = {name: frame.arithmetic.settle(scope.names[name]) for name in counters}
        _run_body(frame, node, tuple(counts.values()))
        scope.names.update({name: count + 1 for name, count in counts.items()})

    scope.names.update(dict.fromkeys(counters, ir.ZERO))
    with frame.builder.block():
        entered = ir.known(test())
    if entered is False:
        return
    assigned = [*_assigned(frame, node.body), *counters]
    loop = _Loop(frame, assigned, test, iteration, bool(entered))
    span = frame.code.span(node.test)
    frame.builder.emit(replace(loop.lower(), span=span, is_while=True))
    if entered and isinstance(node.test, ast.Constant) and not syntax.breaks(node.body):
        if ir.known(frame.scope.names[RETURNED]) is False:
            message = "this loop never ends; it needs a 'break' or a 'return'"
            raise LoweringError(message)
        frame.scope.names[RETURNED] = ir.TRUE


def _assigned(frame: Statements, body: list[ast.stmt], *targets: ast.expr) -> list[str]:
    """The names that a run-time loop may rebind, as `acc[k] = v` does `acc`."""
    names, bound = frame.scope.names, syntax.bound_names([*targets, *body])
    edited = [name for name in lists.edited(names, body) if name not in bound]
    for name in edited:
        lists.forget(names, set(lists.identities(names[name])), but=name)
    return bound + edited


def _walked(node: ast.expr, backward: bool = False) -> Iterator[tuple[ast.expr, bool]]:
    """The sequences that a loop over this reads as it goes, and in which direction."""
    match node:
        case ast.Call(ast.Name("enumerate" | "zip" | "reversed" as name), arguments):
            for argument in arguments:
                yield from _walked(argument, backward != (name == "reversed"))
        case ast.Subscript(slice=ast.Slice()):
            pass
        case ast.Name() | ast.Subscript():
            yield node, backward


def _unchanged(
    frame: Statements, node: ast.For, items: tuple[Value, ...]
) -> Iterator[Value]:
    """The items of an unrolled loop. It is an error to change one ahead of its turn."""

    def current(sequence: ast.expr, backward: bool) -> tuple[Value, ...]:
        with frame.builder.block():
            value = frame.evaluate(sequence)
        found = value[:: -1 if backward else 1] if isinstance(value, tuple) else ()
        return lists.same_as(found, value)

    log, edits = frame.builder.changed_lists, lists.edited(frame.scope.names, node.body)
    first = [(each, current(*each)) for each in _walked(node.iter) if edits]
    earlier = len(log)
    for at, item in enumerate(items):
        changed, turn = log[earlier:], slice(at, at + 1)
        if lists.holds(item, changed) or any(
            lists.holds(old, changed) and not same(old[turn], current(*each)[turn])
            for each, old in first
        ):
            message = "this loop changes an item that it has yet to reach"
            raise LoweringError(f"{message}; loop over the positions, with range()")
        yield item


def _for(frame: Statements, node: ast.For, iterated: Value) -> None:
    def unrolled(items: tuple[Value, ...]) -> None:
        each = zip(_unchanged(frame, node, items), numbered(items), strict=True)
        for item, index in each:
            frame.unless(STOP, partial(_run_body, frame, node, item, index))
            _end_iteration(frame)

    def as_loop(over: Range) -> None:
        """Later code must be able to read all that it could after unrolling."""
        _over_range(frame, node, over)
        assigned, end = syntax.bound_names(node.body), node.end_lineno or 0
        for name in syntax.names_in(*frame.code.statements):
            if name.id in assigned and name.lineno > end:
                frame.lookup(name.id)

    if isinstance(iterated, values.Grid):
        with scoped(frame, started=lists.now()):
            grids.lower(frame, node, iterated, partial(_run_body, frame, node))
    elif isinstance(iterated, values.Scan):
        scans.refuse_jumps(node)
        _over_range(frame, node, iterated)
    elif unrolling.stays_a_loop(iterated, frame, node.target, *node.body, short=0):
        _over_range(frame, node, iterated)
    else:
        unrolling.unroll(frame, iterated, unrolled, as_loop)


def _over_range(frame: Statements, node: ast.For, over: Range) -> None:
    arithmetic, scope = frame.arithmetic, frame.scope
    start, stop, step = grids.bounds(arithmetic, over)
    targets = syntax.bound_names([node.target])
    # No name of the author's, nor that of a loop around this one.
    counter = f"<{'_'.join(targets)}{' ' * (node.col_offset + 1)}>"

    def test() -> ir.Expr:
        index = arithmetic.settle(scope.names[counter])
        rising = ir.call(builtins.GREATER, step, ir.ZERO)
        above = ir.call(builtins.GREATER, index, stop)
        return ir.select(rising, index < stop, above)

    def iteration() -> None:
        _run_body(frame, node, index := arithmetic.settle(scope.names[counter]))
        scope.names[counter] = trip_counts.next_index(index, stop, step)

    scope.names[counter] = start
    assigned = [counter, *_assigned(frame, node.body, node.target)]
    runs_once = bool(sequences.constant_range(over))
    loop = _Loop(frame, assigned, test, iteration, runs_once).lower()
    del scope.names[counter]
    if not frame.context.tensors or syntax.leaves_early(node):
        frame.builder.emit(replace(loop, over=(start, stop, step)))
        return
    # Schedules can use the index of a `For`.
    index, carried, initial = loop.carried[0], loop.carried[1:], loop.initial[1:]
    counted = grids.to_counted_loop(arithmetic, Range(start, stop, step), index.name)
    statements = ir.Let(index, counted.value), *loop.body.statements
    body = ir.Block(statements, loop.body.yields[1:])
    each = replace(counted.loop(), body=body, carried=carried, initial=initial)
    if isinstance(over, values.Scan) and not any(frame.context.report):
        scans.check(frame.code, node, each := replace(each, is_scan=True))
    frame.builder.emit(each)


@dataclass(frozen=True)
class _Trial:
    """A loop lowered with one guess at the types of what it carries."""

    carried: _Names
    body: list[ir.Statement]
    after: _Names
    report: Report


@dataclass
class _Loop:
    """A run-time loop.

    A carried name takes the type in which its first value and its later ones meet, so
    `total = 0` followed by `total += x` is a float. Later values depend on that type,
    so the body is lowered on trial until no type that it can see changes.

    A type here is a dtype or a tuple of types. `Literal(0)` and `Literal(0.0)` stand
    for an integer and a float that have met nothing yet.
    """

    frame: Statements
    assigned: list[str]
    test: Callable[[], ir.Expr]
    iteration: Callable[[], None]
    runs_once: bool

    def __post_init__(self) -> None:
        self._before, self._size = self.frame.scope.names, self.frame.builder.size

    def lower(self) -> ir.Loop:
        log, began = self.frame.builder.changed_lists, lists.now()
        earlier, frame, before, trial = (
            len(log),
            self.frame,
            self._before,
            self._infer(),
        )
        builder, carried, after = frame.builder, trial.carried, trial.after
        for diagnostic in trial.report:
            frame.context.report.add(diagnostic.span, diagnostic.message)
        for name in (name for name in carried if after[name] is not UNREACHED):
            values.usable(after[name], f"'{name}', which this loop carries,")

        seen = scoped(frame.scope, names=before | self._visible(carried))
        with seen, builder.block() as statements, builder.naming("continues"):
            going = ~frame.arithmetic.truth(frame.scope.names[STOP])
            again = frame.choose(going, self.test, lambda: ir.FALSE)
            condition = frame.arithmetic.truth(again)
        initial = self._inputs(carried, before)
        with builder.block() as last:
            yields = tuple(self._inputs(carried, after).values())

        lost = {
            name: value if isinstance(value, Unusable | None) else _UNASSIGNED
            for name, value in after.items()
            if name not in FLAGS and value is not before.get(name, _UNASSIGNED)
        }
        changes = any(identity.made < began for identity in log[earlier:])
        kept = lists.after_loop(carried, before, after, changes, frame.started)
        log += (i for n in carried if changes for i in lists.identities(before.get(n)))
        frame.scope.names = before | lost | kept
        test = ir.Block(tuple(statements), (condition,))
        body = ir.Block((*trial.body, *last), yields)
        return ir.Loop(tuple(initial), tuple(initial.values()), test, body)

    def _infer(self) -> _Trial:
        def seen(types: _Names) -> str:
            """An iteration starts with its flags clear, and cannot read a new name."""
            return repr([t for n, t in self._visible(types).items() if n not in FLAGS])

        first = {name: self._before.get(name) for name in self.assigned}
        types = {n: self._type(v) for n, v in first.items() if _holds_numbers(v)}
        trial = self._trial(types)
        while True:
            widened = types | {
                name: self._widen(name, types.get(name), trial.after[name])
                for name in (*self.assigned, STOP, RETURNED, VALUE)
                if self._is_carried(name, trial.after)
            }
            if repr(widened) == repr(types):
                widened = {n: map_leaves(self._settle, t) for n, t in types.items()}
            if repr(widened) == repr(types):
                return trial
            if seen(widened) == seen(types):
                carried = self._variables(widened) | self._visible(trial.carried)
                trial = replace(trial, carried=carried)
            else:
                trial = self._trial(widened)
            types = widened

    def _trial(self, types: _Names) -> _Trial:
        frame, found, carried = self.frame, Report(), self._variables(types)
        own = {n: lists.renewed(v, self._before.get(n)) for n, v in carried.items()}
        names = self._before | self._visible(own) | dict.fromkeys(FLAGS, ir.FALSE)
        frame.builder.size = self._size
        with scoped(frame.context, report=found), scoped(frame.scope, names=names):
            with frame.builder.block() as body:
                self.iteration()
            return _Trial(carried, body, frame.scope.names, found)

    def _is_new(self, name: str) -> bool:
        return isinstance(self._before.get(name, UNREACHED), Unusable)

    def _visible(self, named: _Names) -> _Names:
        return {name: item for name, item in named.items() if not self._is_new(name)}

    def _is_carried(self, name: str, after: _Names) -> bool:
        if name in FLAGS:
            return ir.known(after[name]) is not False
        if isinstance(after.get(name, UNREACHED), Unusable):
            return False
        if self._is_new(name):
            return (name == VALUE or self.runs_once) and _holds_numbers(after[name])
        return after[name] is not self._before[name]

    def _widen(self, name: str, known: Value, later: Value) -> Value:
        """The type that holds what is `known` so far, and a later value too."""
        first = later if self._is_new(name) or name in FLAGS else self._before[name]
        forms = [first, later] if known is None else [first, later, known]
        nestings = {map_leaves(lambda _: None, form) for form in forms}
        if not _holds_numbers((first, later)) or len(nestings) > 1:
            before, after = map(values.describe, (self._before.get(name), later))
            message = f"'{name}' is {before} before this loop and {after} after a pass"
            raise LoweringError(f"{message}; a loop carries only numbers")
        return map_leaves(self._meet, known or self._type(first), first, later)

    def _meet(self, known: DType | Literal, first: Numeric, later: Numeric) -> Value:
        kinds = known, self._kind(later)
        if isinstance(known, Literal) and isinstance(kinds[1], Literal):
            return known if isinstance(known.value, float) else kinds[1]
        samples = [ir.Undefined(k) if isinstance(k, DType) else k for k in kinds]
        met = self.frame.arithmetic.common(samples)
        # A literal that does not fit widens its variable, as `best = -1` does a u8.
        literals = integers(first) + integers(later) if met.is_int else ()
        return met if all(n in met.range for n in literals) else DType.i64

    def _type(self, value: Value) -> Value:
        return map_leaves(self._kind, value)

    def _kind(self, value: Numeric) -> DType | Literal:
        dtype = self.frame.arithmetic.default(value)
        if isinstance(value, ir.Expr) or not (dtype.is_float or integers(value)):
            return dtype
        return Literal(0.0 if dtype.is_float else 0)

    def _settle(self, kind: DType | Literal) -> DType:
        return kind if isinstance(kind, DType) else self.frame.arithmetic.default(kind)

    def _variables(self, types: _Names) -> _Names:
        def variable(name: str, kind: DType | Literal) -> Value:
            new = partial(ir.Var, self.frame.label(name))
            if isinstance(kind, DType):
                return new(kind)
            return values.Weak(self._settle(kind), new, integers(kind) or None)

        return {n: map_leaves(partial(variable, n), t) for n, t in types.items()}

    def _inputs(self, carried: _Names, names: _Names) -> dict[ir.Var, ir.Expr]:
        """What each carried variable takes from the names, in the variable's type."""
        inputs: dict[ir.Var, ir.Expr] = {}
        for name, variables in carried.items():
            given = values.leaves(names.get(name))
            for var, value in zip_longest(values.leaves(variables), given):
                if isinstance(var, ir.Var):
                    inputs[var] = self.frame.arithmetic.yielded(value, var.type)
        return inputs


def _holds_numbers(value: Value) -> bool:
    return all(isinstance(leaf, Numeric) for leaf in values.leaves(value))
