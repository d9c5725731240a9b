"""Lowers statements, turning assignments and jumps into single assignments and flags.

Note [Jumps are flags]
A running function keeps three flags among its names. `continue` sets SKIP, `break`
sets SKIP and STOP, and `return` sets all three and VALUE. They are joined after a
branch like any other name, so they stay constants until a jump depends on a run-time
condition. Statements then run under `if not SKIP`, and a loop tests `not STOP`.
"""

from __future__ import annotations

import ast
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from opforge import ir
from opforge.frontend import syntax
from opforge.frontend.scalar import sequences
from opforge.frontend.scalar.branches import UNREACHED, Branch
from opforge.frontend.scalar.expressions import OPERATORS, Context, Expressions, usable
from opforge.frontend.syntax import Code
from opforge.frontend.values import (
    Closure,
    LoweringError,
    Scope,
    Unusable,
    Value,
    located,
    number,
)
from opforge.ir import builder as build
from opforge.ir import builtins
from opforge.ir.builtins import Builtin
from opforge.spec.diagnostics import AlreadyReported, Diagnostic
from opforge.spec.dtypes import DType

SKIP, STOP, RETURNED, VALUE = "<skip>", "<stop>", "<returned>", "<value>"
FLAGS = (SKIP, STOP, RETURNED)


class Statements(Expressions):
    """The part of a running function that carries out statements."""

    def __init__(self, context: Context, code: Code, scope: Scope) -> None:
        super().__init__(context, code, scope)
        self.partial: set[str] | None = None
        """In a loop, the names that an iteration leaves unassigned if it ends early."""
        self.result_name = "result"
        self.finish: Callable[[Value], Value] = lambda value: value
        """Checks and converts each returned value."""
        self._may_have_returned = False
        """Whether a statement with an error was meant to, so that none is missing."""
        scope.names.update(dict.fromkeys(FLAGS, ir.FALSE))

    @abstractmethod
    def loop(self, node: ast.While | ast.For) -> None: ...

    @abstractmethod
    def declare(self, node: ast.AnnAssign) -> None: ...

    @abstractmethod
    def child(self) -> Statements:
        """A function that sees this one's names."""

    def run_function(self, statements: list[ast.stmt], subject: str) -> Value:
        """What a function's statements return."""
        self.run(statements)
        names = self.scope.names
        if self._may_have_returned:
            raise AlreadyReported
        if VALUE not in names and not syntax.returns_a_value(statements):
            return None
        with located(self.code, statements[-1]):
            if not build.known(names[RETURNED]):
                raise LoweringError(f"missing return: {subject} can end without one")
            return usable(names[VALUE], f"what {subject} returns")

    def run(self, statements: list[ast.stmt]) -> None:
        for position, statement in enumerate(statements):
            rest = statements[position + 1 :]
            if isinstance(statement, ast.If) and self._if(statement, rest):
                return
            if not isinstance(statement, ast.If):
                with self.recovering(statement):
                    self.statement(statement)
            if build.known(self.scope.names[SKIP]) is not False:
                if rest:
                    self.unless(SKIP, partial(self.run, rest))
                return

    @contextmanager
    def recovering(self, node: ast.stmt | ast.expr) -> Iterator[None]:
        """Reports an error, and marks what the statement would have assigned."""
        try:
            with located(self.code, node):
                yield
        except (Diagnostic, AlreadyReported) as error:
            if self.code.is_builtin:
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
            case ast.Assign() | ast.AugAssign() if update := syntax.update(node):
                self._update(*update)
            case ast.AnnAssign():
                self.declare(node)
            case ast.Assign(targets, value):
                assigned = self._assigned(syntax.bound_names(targets[:1]), value)
                for target in targets:
                    self.assign(target, assigned)
            case ast.AugAssign(ast.Name(name) as target, op, value):
                total, term = self.lookup(name), self._assigned([name], value)
                with self.builder.naming(name):
                    updated = self.binary(op, total, self.term_of(total, op, term))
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
            case ast.While() | ast.For():
                self.loop(node)
            case ast.FunctionDef(name):
                defaults = {
                    word: self.arithmetic.name(self.evaluate(default), word)
                    for word, default in syntax.defaults(node).items()
                }
                self.scope.names[name] = Closure(node, self.code, self.scope, defaults)
            case ast.Expr(value):
                if not isinstance(self.evaluate(value), str | None):
                    self._may_have_returned = True
                    raise LoweringError(
                        "this value is not used; is a 'return' missing?"
                    )
            case ast.Pass():
                pass
            case ast.Assert() | ast.Raise():
                raise LoweringError(
                    'to raise an error, write check(condition, "message")'
                )
            case _:
                raise LoweringError("the language has no such statement")

    def _assigned(self, names: list[str], value: ast.expr) -> Value:
        self.assigning = names
        try:
            with self.builder.naming("_".join(names)):
                return self.evaluate(value)
        finally:
            self.assigning = ()

    def assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(name) if self._is_result(name):
                message = f"'{name}' is a tensor; store into its elements, as in"
                raise Diagnostic(self.code.span(target), f"{message} '{name}[i] = ...'")
            case ast.Name(name):
                self.scope.names[name] = self.arithmetic.name(value, name)
            case ast.Tuple(targets) | ast.List(targets):
                items = self._unpack(targets, value)
                for inner, item in zip(targets, items, strict=True):
                    self.assign(inner, item)
            case ast.Starred(inner):
                self.assign(inner, value)
            case _:
                self._store(target, value, None)

    def _is_result(self, name: str) -> bool:
        tensors = self.context.tensors
        return (
            tensors is not None
            and self.scope is tensors.scope
            and tensors.is_result(name)
        )

    def _update(
        self, target: ast.Subscript, op: ast.operator | str, by: ast.expr
    ) -> None:
        value = self.evaluate(by)
        combine = builtins.FUNCTIONS[op] if isinstance(op, str) else None
        if isinstance(op, ast.Add | ast.Sub | ast.Mult) or (
            isinstance(op, ast.BitOr | ast.BitAnd) and self._holds_bools(target, value)
        ):
            combine = OPERATORS[type(op)]
        elif not isinstance(op, str):
            value = self.binary(op, self.evaluate(target), value)
        self._store(target, value, combine)

    def _holds_bools(self, target: ast.Subscript, value: Value) -> bool:
        whole = self.evaluate(target.value)
        return (
            isinstance(whole, ir.Buffer)
            and whole.type is self.arithmetic.default(number(value)) is DType.bool
        )

    def _store(self, target: ast.expr, value: Value, combine: Builtin | None) -> None:
        span, tensors = self.code.span(target), self.context.tensors
        if not tensors or not isinstance(target, ast.Subscript):
            raise Diagnostic(span, "only a name can be assigned to")
        whole, at = self.evaluate(target.value), self.evaluate(target.slice)
        with located(self.code, target):
            tensors.store(self.arithmetic, whole, at, value, combine, span)

    def _unpack(self, targets: list[ast.expr], value: Value) -> tuple[Value, ...]:
        for star, target in enumerate(targets):
            if isinstance(target, ast.Starred):
                items = sequences.items(value)
                end = max(star, len(items) - (len(targets) - star - 1))
                value = (*items[:star], items[star:end], *items[end:])
                break
        return sequences.unpack(self.arithmetic, value, len(targets))

    def _if(self, node: ast.If, rest: list[ast.stmt]) -> bool:
        """Lowers an `if`, and says whether the statements after it went into it."""
        condition: ir.Expr = ir.Var("unknown", DType.bool)
        with self.recovering(node.test), self.builder.naming("condition"):
            condition = self.condition(node.test)
        then, orelse, absorbed = node.body, node.orelse, True
        if build.known(condition) is not None:
            absorbed = False
        elif syntax.always_exits(then):
            orelse = orelse + rest
        elif syntax.always_exits(orelse):
            then = then + rest
        else:
            absorbed = False
        self.branch(condition, partial(self.run, then), partial(self.run, orelse))
        return absorbed

    def unless(self, flag: str, action: Callable[[], None]) -> None:
        """Runs `action` where the flag is not set."""

        def jumped() -> None:
            implied = FLAGS if self.partial is None else (SKIP, flag)
            self.scope.names.update(dict.fromkeys(implied, ir.TRUE))

        def running() -> None:
            self.scope.names.update(dict.fromkeys(FLAGS, ir.FALSE))
            self.scope.names.pop(VALUE, None)
            action()

        clear = build.negation(self.arithmetic.truth(self.scope.names[flag]))
        self.branch(clear, running, jumped)

    def branch(
        self, condition: ir.Expr, then: Callable[[], None], orelse: Callable[[], None]
    ) -> None:
        if (decided := build.known(condition)) is not None:
            (then if decided else orelse)()
            return
        before = self.scope.names
        blocks, sides = [], []
        for action in (then, orelse):
            self.scope.names = dict(before)
            with self.builder.side(condition, action is then) as statements:
                action()
            blocks.append(statements)
            sides.append(self.scope.names)
        branch = Branch(self.arithmetic, condition, blocks[0], blocks[1])
        joined = {
            name: branch.join(
                self._reaching(sides[0], name),
                self._reaching(sides[1], name),
                self.result_name if name == VALUE else name,
            )
            for name in sides[0] | sides[1]
        }
        branch.emit()
        self.scope.names = {
            name: (
                value
                if value is before.get(name) or name == VALUE
                else self.arithmetic.name(value, name.strip("<>"))
            )
            for name, value in joined.items()
        }

    def _reaching(self, names: dict[str, Value], name: str) -> Value:
        """The value that one side of a branch hands on."""
        if name == VALUE or name in FLAGS:
            return names.get(name, UNREACHED)
        if build.known(names[RETURNED]):
            return UNREACHED
        if name not in names and build.known(names[SKIP]) and self.partial is not None:
            self.partial.add(name)
            return UNREACHED
        return names.get(name, Unusable("is not assigned on every path to here"))
