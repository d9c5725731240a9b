"""Statements, branches and loops.

Each assignment makes a new constant. Where paths meet, after an `if` or at the top of
a loop, a name whose value differs between them becomes one variable of a type that
holds them all.
"""

from __future__ import annotations

import ast
from abc import ABC
from collections.abc import Callable
from dataclasses import dataclass

from opforge.frontend import syntax
from opforge.frontend.composite import (
    conversions,
    ir,
    iteration,
    sharing,
    types,
    writes,
)
from opforge.frontend.composite.assignments import LIST_METHODS, Assignments
from opforge.frontend.composite.context import Context, Global, Names, Value
from opforge.frontend.syntax import Code
from opforge.frontend.values import (
    UNASSIGNED,
    Closure,
    LoweringError,
    Scope,
    Unusable,
    located,
    scoped,
)

_BREAK, _CONTINUE = ir.call("break", types.NONE), ir.call("continue", types.NONE)

# A type can grow for ever, as in `x = [x]`.
_MAX_TRIALS = 16


@dataclass(frozen=True)
class _Path:
    """A run of statements, and what the names hold at its end."""

    block: ir.Block
    names: Names
    continues: bool = True
    jump: ir.Expr | None = None


class Statements(Assignments, ABC):
    def __init__(self, context: Context, code: Code, scope: Scope[Value]) -> None:
        super().__init__(context, code, scope)
        self.returns: list[ir.Return] = []
        self.finish: Callable[[ir.Expr], ir.Expr] = lambda value: value
        self._jumps: list[_Path] | None = None

    def run(self, statements: list[ast.stmt]) -> bool:
        """Whether the end can be reached."""
        for node in statements:
            with located(self.code, node):
                if not self._statement(node):
                    return False
        return True

    def _statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Return(value):
                returned = self.whole(value) if value else ir.NONE
                with located(self.code, value or node):
                    self.returns.append(ir.Return(self.finish(returned)))
                self.block.append(self.returns[-1])
                return False
            case ast.Break() | ast.Continue():
                if self._jumps is None:
                    raise LoweringError("this is not inside a loop")
                jump = _BREAK if isinstance(node, ast.Break) else _CONTINUE
                self._jumps.append(_Path(self.block, dict(self.scope.names), jump=jump))
                return False
            case ast.If():
                return self._branch(node)
            case ast.For(orelse=[]):
                self._for(node)
            case ast.While(test, body, orelse=[]):
                stop = ast.If(test, [], [ast.copy_location(ast.Break(), node)])
                body = [ast.copy_location(stop, node), *body]
                return self._loop(lambda index: self.run(body), lambda: None)
            case ast.Assign([target], value):
                self.assign(target, self.whole(value))
            case ast.Assign(targets, value):
                held = ir.let(self.block, "value", self.whole(value))
                for target in targets:
                    self.assign(target, held)
            case ast.AugAssign():
                self.update(node)
            case ast.Delete([ast.Subscript(ast.Name(name), index)]):
                at = self.converter.expect(self.expression(index), types.INT)
                self.edit(name, node, "of::py::remove_at({op}, {0}, {2})", None, at)
            case ast.FunctionDef(name):
                defaults = {
                    word: ir.let(self.block, word, self.expression(default))
                    for word, default in syntax.defaults(node).items()
                }
                scope, seen = self.scope, len(self.changes)
                scope.names[name] = Closure(node, self.code, scope, defaults, seen)
            case ast.Expr(ast.Call() as call):
                self._call_statement(call)
            case ast.Pass() | ast.Expr(ast.Constant(str())):
                pass
            case ast.Expr():
                message = "this value is not used; did you mean to return it?"
                raise LoweringError(message)
            case ast.Assert() | ast.Raise():
                raise LoweringError('raise an error with check(condition, "message")')
            case _:
                raise LoweringError("the language does not have this kind of statement")
        return True

    def _call_statement(self, node: ast.Call) -> None:
        match node.func:
            case ast.Attribute(ast.Name(name), method) if method in LIST_METHODS:
                return self.list_method(name, method, node)
        written = len(self.context.writes)
        match None if writes.is_spelt(node) else self.callee(node.func), node.args:
            case Global("check"), [condition, text] if not node.keywords:
                test = self.condition(condition)
                with located(self.code, text):
                    message = self.converter.expect(self.expression(text), types.STR)
                self.block.append(iteration.check(test.value, message))
                self.scope.names |= test.holds
            case Global("check"), _:
                raise LoweringError("check() takes a condition and a message")
            case Closure(), _:
                if not isinstance(value := self.whole(node), ir.Var):
                    self.block.append(value)
            case None | Global(), _ if self._has_effect(node, written):
                pass
            case _:
                advice = "did you mean to assign or return it?"
                raise LoweringError(f"this value is not used; {advice}")

    def _has_effect(self, node: ast.Call, written: int) -> bool:
        if not isinstance(value := self.whole(node), ir.Var | ir.Const | ir.Pack):
            self.block.append(value)
        return bool(self.context.writes[written:])

    def _path(self, facts: Names, run: Callable[[], bool]) -> _Path:
        """Runs code apart."""
        with scoped(self, block=[]), self.assuming(facts):
            continues = run()
            return _Path(self.block, self.scope.names, continues)

    def _join(self, ends: list[_Path], merged: Names, start: Names | None) -> None:
        """Declares the variables in which paths meet, and has each path assign them."""

        def held(names: Names, variable: ir.Var) -> ir.Expr:
            value = names[variable.name]
            assert isinstance(value, ir.Expr)
            return self.converter.widen(value, variable.type)

        variables = [each for each in merged.values() if isinstance(each, ir.Var)]
        self.block += [ir.Let(v, held(start, v) if start else None) for v in variables]
        for end in ends:
            changed = (v for v in variables if end.names[v.name] is not v)
            end.block.extend(ir.Assign(v, held(end.names, v)) for v in changed)
            end.block.extend([end.jump] if end.jump else [])
        self.scope.names |= merged

    def _branch(self, node: ast.If) -> bool:
        test = self.condition(node.test)
        if isinstance(test.value, ir.Const):
            self.scope.names |= test.holds if test.value.value else test.fails
            return self.run(node.body if test.value.value else node.orelse)
        then = self._path(test.holds, lambda: self.run(node.body))
        otherwise = self._path(test.fails, lambda: self.run(node.orelse))
        sides = [(test.holds, then), (test.fails, otherwise)]
        reached = [(self.scope.names | f, path) for f, path in sides if path.continues]
        ends = [path for _, path in reached]
        merged: Names = {
            name: _merged(name, [end.names for end in ends])
            for name in dict.fromkeys(name for end in ends for name in end.names)
            if any(end.names.get(name) is not old.get(name) for old, end in reached)
        }
        if len(ends) == 1:  # What the test has shown still holds.
            self.scope.names |= test.holds if then.continues else test.fails
        self._join(ends, merged, None)
        self.block.append(ir.If(test.value, then.block, otherwise.block))
        return bool(ends)

    def _for(self, node: ast.For) -> None:
        over = iteration.iterate(self, node.iter, _edited(node))
        seen = len(self.changes)

        def body(index: ir.Var) -> bool:
            self.assign(node.target, over.item(index))
            return self.run(node.body)

        def count() -> ir.Expr:
            over.refuse(self.changes[seen:])
            return over.count()

        self._loop(body, count)

    def _loop(
        self, body: Callable[[ir.Var], bool], count: Callable[[], ir.Expr | None]
    ) -> bool:
        """Lowers a body until what it carries has settled. Says whether it breaks."""
        before, outer_jumps, returns = self.scope.names, self._jumps, len(self.returns)
        index, since = ir.Var("i", type=types.INT), sharing.now()
        carried: Names = {}
        for _ in range(_MAX_TRIALS):
            self._jumps, self.returns[returns:] = [], []
            assumed = sharing.summary(before | carried, since)
            path = self._path(carried, lambda: body(index))
            ends = self._jumps + [path] * path.continues
            is_wider = _widen_carried(before, carried, ends)
            if not is_wider and sharing.summary(before | carried, since) == assumed:
                break
        else:
            raise LoweringError("a value in this loop changes its type on every pass")
        self._jumps = outer_jumps
        self._join(ends, carried, before)
        self.block.append(ir.Loop(path.block, index, count()))
        return any(end.jump is _BREAK for end in ends)


def _merged(name: str, paths: list[Names]) -> ir.Var | Unusable:
    """A variable that can hold what a name has on each of some paths."""
    values = [names.get(name, UNASSIGNED) for names in paths]
    held = [value for value in values if isinstance(value, ir.Expr)]
    if len(held) < len(values):
        return next((v for v in values if isinstance(v, Unusable)), UNASSIGNED)
    try:
        return conversions.variable(name, held)
    except LoweringError as error:
        return Unusable(f"has no one type: {error}")


def _widen_carried(before: Names, carried: Names, ends: list[_Path]) -> bool:
    """Makes `carried` hold what the body leaves. Says whether that changed it."""
    changed, paths = False, [before | carried, *(end.names for end in ends)]
    for name, start in paths[0].items():
        if isinstance(start, Unusable) or all(names[name] is start for names in paths):
            continue
        old, wider = carried.get(name), _merged(name, paths)
        if (
            isinstance(old, ir.Var)
            and isinstance(wider, ir.Var)
            and (old.type, old.origins) == (wider.type, wider.origins)
        ):
            old.shares = wider.shares
        else:
            carried[name], changed = wider, True
    return changed


def _edited(loop: ast.For) -> set[str]:
    """The lists that a loop changes by name, and never assigns to that name."""
    found = set()
    for node in ast.walk(loop):
        match node:
            case ast.Attribute(ast.Name(name), method) if method in LIST_METHODS:
                found.add(name)
            case ast.Subscript(ast.Name(name), ctx=ast.Store() | ast.Del()):
                found.add(name)
    return found - {*syntax.bound_names([loop])}
