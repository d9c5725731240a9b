"""Lowers statements, turning assignments and jumps into single assignments and flags.

Note [Jumps are flags]
A running function keeps three flags among its names. `continue` sets SKIP, `break`
sets SKIP and STOP, and `return` sets all three and VALUE. They are joined after a
branch like any other name, so they stay constants until a jump depends on a run-time
condition. Statements then run under `if not SKIP`, and a loop tests `not STOP`.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Self

from opforge import ir
from opforge.frontend import syntax, values
from opforge.frontend.scalar import lists, sequences
from opforge.frontend.scalar.branches import UNREACHED, Branch
from opforge.frontend.scalar.expressions import OPERATORS, Context, Expressions
from opforge.frontend.syntax import Code
from opforge.frontend.values import LoweringError, Scope, Unusable, Value, located
from opforge.ir import builtins
from opforge.ir.builtins import Builtin
from opforge.spec.diagnostics import AlreadyReported, Diagnostic
from opforge.spec.dtypes import DType

SKIP, STOP, RETURNED, VALUE = "<skip>", "<stop>", "<returned>", "<value>"
FLAGS = (SKIP, STOP, RETURNED)


class Statements(Expressions):
    """The part of a running function that carries out statements."""

    def __init__(self, context: Context, code: Code, scope: Scope[Value]) -> None:
        super().__init__(context, code, scope)
        self.partial: set[str] | None = None
        """In a loop, the names that an iteration leaves unassigned if it ends early."""
        self.result_name = "result"
        self.results: Collection[str] = ()
        """In a kernel's own body, the names of the op's results."""
        self.finish: Callable[[Value], Value] = lambda value: value
        """Checks and converts each returned value."""
        self.started = lists.now()
        """When the function or the innermost grid did. It changes no older list."""
        self._may_have_returned = False
        """Whether a statement with an error was meant to, so that none is missing."""
        scope.names.update(dict.fromkeys(FLAGS, ir.FALSE))

    def child(self) -> Self:
        """A function that sees this one's names."""
        return type(self)(self.context, self.code, Scope(self.scope))

    def run_function(self, statements: list[ast.stmt], subject: str) -> Value:
        """What a function's statements return."""
        self.started = lists.now()
        self.run(statements)
        names = self.scope.names
        if self._may_have_returned:
            raise AlreadyReported
        if names.get(VALUE) is None and not syntax.returns_a_value(statements):
            return None
        with located(self.code, statements[-1]):
            if not ir.known(names[RETURNED]):
                raise LoweringError(f"missing return: {subject} can end without one")
            return values.usable(names[VALUE], f"what {subject} returns")

    def run(self, statements: list[ast.stmt]) -> None:
        rest = iter(statements)
        for statement in rest:
            if isinstance(statement, ast.If):
                self._if(statement, rest)
            else:
                with self.recovering(statement):
                    self.statement(statement)
            may_have_jumped = ir.known(self.scope.names[SKIP]) is not False
            if may_have_jumped and (guarded := list(rest)):
                self.unless(SKIP, partial(self.run, guarded))

    @contextmanager
    def recovering(self, node: ast.stmt | ast.expr) -> Iterator[None]:
        """Reports an error, and marks what the statement would have assigned."""
        try:
            with located(self.code, node):
                yield
        except (Diagnostic, AlreadyReported) as error:
            if self.code.is_builtin or self.builder.is_speculating:
                raise
            if isinstance(error, Diagnostic):
                self.context.report.add(error.span, error.message)
            names = self.scope.names
            names.update(dict.fromkeys(syntax.bound_names([node]), Unusable()))
            if isinstance(node, ast.AnnAssign):
                sizes = syntax.size_names([node])
                names.update({name: Unusable() for name in sizes if name not in names})
            if isinstance(node, ast.Return):
                names.update(dict.fromkeys(FLAGS, ir.TRUE) | {VALUE: Unusable()})
            elif isinstance(node, ast.stmt) and syntax.returns_a_value([node]):
                self._may_have_returned = True

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign([target], value) if self._is_item(target):
                self._assign_item(target, self._new_item(target, value))
            case ast.AugAssign(target, op, value) if self._is_item(target):
                old, term = self.evaluate(target), self._new_item(target, value)
                self._assign_item(target, self._updated(target, old, op, term))
            case ast.Assign() | ast.AugAssign() if update := _as_update(node):
                self._update(*update)
            case ast.Assign(targets, value):
                self.labels.update(_labels(targets[0], value))
                assigned = self._assigned(syntax.bound_names(targets[:1]), value)
                self._assign_each(targets, [assigned] * len(targets))
            case ast.AugAssign(ast.Name(name) as target, op, value):
                total, term = self.lookup(name), self._assigned([name], value)
                with self.builder.naming(name):
                    updated = self._updated(target, total, op, term)
                self.assign(target, updated)
            case ast.Return(value):
                with self.builder.naming(self.result_name):
                    returned = self.finish(self.evaluate(value) if value else None)
                self.scope.names[VALUE] = returned
                self.scope.names.update(dict.fromkeys(FLAGS, ir.TRUE))
            case ast.Break() | ast.Continue() if self.partial is None:
                raise LoweringError("this is not inside a loop")
            case ast.Break():
                self.scope.names.update({SKIP: ir.TRUE, STOP: ir.TRUE})
            case ast.Continue():
                self.scope.names[SKIP] = ir.TRUE
            case ast.FunctionDef(name):
                defaults = {
                    word: self.named(self.evaluate(default), word)
                    for word, default in syntax.defaults(node).items()
                }
                closure = values.Closure(node, self.code, self.scope, defaults)
                self.scope.names[name] = closure
            case ast.Expr(value):
                if not isinstance(self.evaluate(value), str | None):
                    self._may_have_returned |= not self.builder.is_speculating
                    message = "this value is not used; is a 'return' missing?"
                    raise LoweringError(message)
            case ast.Pass():
                pass
            case ast.Assert() | ast.Raise():
                message = 'to raise an error, write check(condition, "message")'
                raise LoweringError(message)
            case _:
                raise LoweringError("the language has no such statement")

    def _assigned(self, names: list[str], value: ast.expr) -> Value:
        with values.scoped(self, assigning=names), self.builder.naming("_".join(names)):
            return self.evaluate(value)

    def _updated(
        self, target: ast.expr, old: Value, op: ast.operator, by: Value
    ) -> Value:
        """On a list, `+=` and `*=` are changes in place."""
        new = self.binary(op, old, self.term_of(old, op, by))
        if not isinstance(old, lists.List) or not isinstance(new, tuple):
            return new
        self._note_change(ast.unparse(lists.root_and_path(target)[0]), old.identities)
        return lists.same_as(new, old)

    def _is_item(self, target: ast.expr) -> bool:
        if not isinstance(target, ast.Subscript):
            return False
        with self.builder.block():
            return isinstance(self.evaluate(target.value), tuple)

    def _new_item(self, target: ast.expr, value: ast.expr) -> Value:
        name, item = ast.unparse(lists.root_and_path(target)[0]), ast.unparse(target)
        with values.scoped(self, assigning=[item]), self.builder.naming(name):
            return self.evaluate(value)

    def _assign_item(self, target: ast.expr, value: Value) -> None:
        """See Note [A list is changed by rebinding its name]."""
        root, path = lists.root_and_path(target)
        if not isinstance(root, ast.Name) or ast.Slice in map(type, path):
            message = "assign to one item of a named list, as in 'a[k] = v'"
            raise self.code.error(target, message)
        with located(self.code, target):
            name, changed = root.id, set[lists.Identity]()
            at, value = list(map(self.evaluate, path)), self.named(value, name)
            new = sequences.with_item(
                self.arithmetic, self.lookup(name), at, value, changed
            )
            is_older = any(identity.made < self.started for identity in changed)
            if is_older or name not in self.scope.names:
                raise LoweringError(
                    f"'{name}' is a list from outside this function or grid loop; "
                    f"change a copy, as in 'own = list({name})'"
                )
            counts = Counter(lists.identities(new))
            if any(counts[identity] > 1 for identity in changed):
                raise LoweringError(
                    f"'{name}' holds this list more than once; make each row apart, "
                    "as in '[[0.0] * K for _ in range(J)]'"
                )
        self._note_change(name, changed)
        self.scope.names[name] = new

    def _note_change(self, name: str, changed: Collection[lists.Identity]) -> None:
        self.builder.changed_lists += changed
        lists.forget(self.scope.names, changed, but=name)

    def _assign_each(self, targets: list[ast.expr], items: Sequence[Value]) -> None:
        log = self.builder.changed_lists
        earlier = len(log)
        for target, item in zip(targets, items, strict=True):
            if lists.holds(item, log[earlier:]):
                message = "this takes a list that the same statement changes"
                raise self.code.error(target, f"{message}; write two statements")
            self.assign(target, item)

    def assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(name) if name in self.results:
                message = f"'{name}' is a tensor; store into its elements, as in"
                raise self.code.error(target, f"{message} '{name}[i] = ...'")
            case ast.Name(name):
                self.scope.names[name] = self.named(value, name)
            case ast.Tuple(targets) | ast.List(targets):
                self._assign_each(targets, self._unpack(targets, value))
            case ast.Starred(inner):
                self.assign(inner, value)
            case _ if self._is_item(target):
                self._assign_item(target, value)
            case _:
                self._store(target, value, None)

    def _update(
        self, target: ast.Subscript, op: ast.operator | str, by: ast.expr
    ) -> None:
        value = self.evaluate(by)
        if isinstance(op, str):
            self._store(target, value, builtins.FUNCTIONS[op])
        elif isinstance(op, ast.Add | ast.Sub | ast.Mult) or (
            isinstance(op, ast.BitOr | ast.BitAnd)
            and isinstance(whole := self.evaluate(target.value), ir.Buffer)
            and whole.type is self.arithmetic.default(value) is DType.bool
        ):
            self._store(target, value, OPERATORS[type(op)])
        else:
            self._store(target, self.binary(op, self.evaluate(target), value), None)

    def _store(self, target: ast.expr, value: Value, combine: Builtin | None) -> None:
        tensors = self.context.tensors
        if not tensors or not isinstance(target, ast.Subscript):
            raise self.code.error(target, "only a name can be assigned to")
        whole = self.evaluate(target.value)
        is_whole = sequences.is_static_array(whole) and ast.unparse(target.slice) == ":"
        at = () if is_whole else self.evaluate(target.slice)
        with located(self.code, target):
            if is_whole or sequences.is_static_array(value):
                value = sequences.items(value)
            tensors.store(whole, at, value, combine, self.code.span(target))

    def _unpack(self, targets: list[ast.expr], value: Value) -> tuple[Value, ...]:
        for star, target in enumerate(targets):
            if isinstance(target, ast.Starred):
                items = sequences.items(value)
                end = max(star, len(items) - (len(targets) - star - 1))
                value = (*items[:star], lists.new(items[star:end]), *items[end:])
        return sequences.unpack(self.arithmetic, value, len(targets))

    def _if(self, node: ast.If, rest: Iterator[ast.stmt]) -> None:
        """Where one side always jumps, the other takes the statements that follow."""
        condition: ir.Expr = ir.Var("unknown", DType.bool)
        with self.recovering(node.test), self.builder.naming("condition"):
            condition = self.condition(node.test)
        then, orelse = node.body, node.orelse
        if ir.known(condition) is None and syntax.always_exits(then):
            orelse = [*orelse, *rest]
        elif ir.known(condition) is None and syntax.always_exits(orelse):
            then = [*then, *rest]
        self.branch(condition, partial(self.run, then), partial(self.run, orelse))

    def unless(self, flag: str, action: Callable[[], None]) -> None:
        """Runs `action` where the flag is not set."""

        def jumped() -> None:
            implied = FLAGS if self.partial is None else (SKIP, flag)
            self.scope.names.update(dict.fromkeys(implied, ir.TRUE))

        def running() -> None:
            self.scope.names.update(dict.fromkeys(FLAGS, ir.FALSE))
            self.scope.names.pop(VALUE, None)
            action()

        self.branch(~self.arithmetic.truth(self.scope.names[flag]), running, jumped)

    def branch(
        self, condition: ir.Expr, then: Callable[[], None], orelse: Callable[[], None]
    ) -> None:
        if (decided := ir.known(condition)) is not None:
            (then if decided else orelse)()
            return
        before, branch = self.scope.names, Branch(self.arithmetic, condition)
        sides = []
        for action in (then, orelse):
            self.scope.names = dict(before)
            branch.side(action is then, action)
            sides.append(self.scope.names)
        first, second = sides
        names = first | second
        kept = {n for n, old in before.items() if first.get(n) is second.get(n) is old}
        changed = [name for name in names if name not in kept]
        for name in changed:
            a, b = self._reaching(first, name), self._reaching(second, name)
            names[name] = branch.join(a, b, self.label(name))
        branch.emit()
        for name in changed:
            if names[name] is not before.get(name) and name != VALUE:
                names[name] = self.named(names[name], self.label(name))
        self.scope.names = names

    def label(self, name: str) -> str:
        """What to call a variable that holds the value of a name, or of a flag."""
        return self.result_name if name == VALUE else name.strip("<> ")

    def _reaching(self, names: dict[str, Value], name: str) -> Value:
        """The value that one side of a branch hands on."""
        if name == VALUE or name in FLAGS:
            return names.get(name, UNREACHED)
        if ir.known(names[RETURNED]):
            return UNREACHED
        if name not in names and ir.known(names[SKIP]) and self.partial is not None:
            self.partial.add(name)
            return UNREACHED
        return names.get(name, Unusable("is not assigned on every path to here"))


def _as_update(
    node: ast.Assign | ast.AugAssign,
) -> tuple[ast.Subscript, ast.operator | str, ast.expr] | None:
    """The element, operation and operand of `t[i] += e` or `t[i] = max(t[i], e)`."""
    op: ast.operator | str
    match node:
        case ast.AugAssign(ast.Subscript() as element, operator, value):
            return element, operator, value
        case ast.Assign(
            [ast.Subscript() as element],
            ast.BinOp(a, ast.Add() as op, b)
            | ast.Call(ast.Name("max" | "min" as op), [a, b], []),
        ):
            others = [e for e in (a, b) if ast.unparse(e) != ast.unparse(element)]
            return (element, op, others[0]) if len(others) == 1 else None
    return None


def _labels(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, str]]:
    match target, value:
        case ast.Name(name), _:
            yield value, name
        case ast.Tuple(targets), ast.Tuple(items) if len(targets) == len(items):
            yield from chain.from_iterable(map(_labels, targets, items))
