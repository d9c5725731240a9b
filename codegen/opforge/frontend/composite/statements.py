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
from opforge.frontend.composite import ir, iteration, sharing, signatures, types
from opforge.frontend.composite.assignments import Assignments
from opforge.frontend.composite.context import Context, Function, Global, Scope, Value
from opforge.frontend.composite.expressions import Facts
from opforge.frontend.composite.types import INT
from opforge.frontend.syntax import Code
from opforge.frontend.values import LoweringError, Unusable
from opforge.spec.diagnostics import Diagnostic, count

_LIST_METHODS = {"append": 1, "extend": 1, "insert": 2}
_UNASSIGNED = Unusable("may be read before it is assigned")

# A type can grow for ever, as in `x = [x]`.
_MAX_TRIALS = 16


@dataclass(frozen=True)
class _Path:
    """The end of a path: its statements, and what the names hold there."""

    block: ir.Block
    names: dict[str, Value]
    jump: ir.Jump | None = None


class Statements(Assignments, ABC):
    def __init__(self, context: Context, code: Code, scope: Scope) -> None:
        super().__init__(context, code, scope)
        self.returns: list[ir.Return] = []
        self.finish: Callable[[ir.Expr], ir.Expr] = lambda value: value
        self._jumps: list[_Path] | None = None

    def run(self, statements: list[ast.stmt]) -> bool:
        """Whether the end can be reached."""
        for node in statements:
            with self.at(node):
                if not self._statement(node):
                    return False
        return True

    def _statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Return(value):
                returned = self.expression(value) if value else ir.NONE
                with self.at(value or node):
                    self.returns.append(ir.Return(self.finish(returned)))
                self.block.append(self.returns[-1])
                return False
            case ast.Break() | ast.Continue():
                if self._jumps is None:
                    raise LoweringError("this is not inside a loop")
                jump = ir.Jump("break" if isinstance(node, ast.Break) else "continue")
                self._jumps.append(_Path(self.block, dict(self.scope.names), jump))
                return False
            case ast.If():
                return self._branch(node)
            case ast.For(orelse=[]) | ast.While(orelse=[]):
                return self._loop(node)
            case ast.Assign([target], value):
                self.assign(target, self.expression(value))
            case ast.Assign(targets, value):
                held = ir.let(self.block, "value", self.expression(value))
                for target in targets:
                    self.assign(target, held)
            case ast.AugAssign():
                self.update(node)
            case ast.Delete([ast.Subscript(ast.Name(name), index)]):
                position = self.converter.expect(self.expression(index), INT)
                self.edit(name, "of::py::remove_at({op}, {0}, {1})", node, position)
            case ast.FunctionDef(name):
                defaults = {
                    word: ir.let(self.block, word, self.expression(default))
                    for word, default in syntax.defaults(node).items()
                }
                self.scope.names[name] = Function(
                    node, self.code, self.scope, defaults, len(self.context.changes)
                )
            case ast.Expr(ast.Call() as call):
                self._call_statement(call)
            case ast.Pass() | ast.Expr(ast.Constant(str())):
                pass
            case ast.Expr():
                raise LoweringError(
                    "this value is not used; did you mean to return it?"
                )
            case ast.Assert() | ast.Raise():
                raise LoweringError('raise an error with check(condition, "message")')
            case _:
                raise LoweringError("the language does not have this kind of statement")
        return True

    def _call_statement(self, node: ast.Call) -> None:
        match node.func:
            case ast.Attribute(ast.Name(name), method) if method in _LIST_METHODS:
                values = signatures.plain(self.arguments(node.args))
                if len(values) != _LIST_METHODS[method] or node.keywords:
                    taken = count(_LIST_METHODS[method], "argument")
                    raise LoweringError(f"{method}() takes {taken}")
                return self.list_method(name, method, values, node)
        function = self.evaluate(node.func)
        if function == Global("check"):
            if len(node.args) != 2 or node.keywords:
                raise LoweringError("check() takes a condition and a message")
            test = self.condition(node.args[0])
            with self.at(node.args[1]):
                message = self.converter.expect(
                    self.expression(node.args[1]), types.STR
                )
            self.block.append(iteration.check(test.value, message))
            self.scope.names |= test.holds
        elif isinstance(function, Function):
            self.block.append(ir.Do(self.expression(node)))
        else:
            raise LoweringError(
                "this value is not used; did you mean to assign or return it?"
            )

    def _path(self, facts: Facts, run: Callable[[], bool]) -> tuple[_Path, bool]:
        """Runs code apart, and says whether its end can be reached."""
        outer, self.block = self.block, []
        with self.assuming(facts):
            continues = run()
            path = _Path(self.block, self.scope.names)
        self.block = outer
        return path, continues

    def _variable(self, name: str, values: list[Value]) -> ir.Var | Unusable:
        """A variable that can hold each of some values."""
        held = [value for value in values if isinstance(value, ir.Expr)]
        if len(held) < len(values):
            return next((v for v in values if isinstance(v, Unusable)), _UNASSIGNED)
        try:
            kind = types.join_all(value.type for value in held)
        except LoweringError as error:
            return Unusable(f"has no one type: {error}")
        return ir.Var(name, kind, ir.origins(*held), True, sharing.joined(held, kind))

    def _store(self, path: _Path, variables: dict[str, ir.Var]) -> None:
        for name, variable in variables.items():
            value = path.names[name]
            assert isinstance(value, ir.Expr)
            if value is not variable:
                widened = self.converter.widen(value, variable.type)
                path.block.append(ir.Assign(variable, widened))

    def _branch(self, node: ast.If) -> bool:
        test = self.condition(node.test)
        if isinstance(test.value, ir.Const):
            self.scope.names |= test.holds if test.value.value else test.fails
            return self.run(node.body if test.value.value else node.orelse)
        sides = [
            (test.holds, *self._path(test.holds, lambda: self.run(node.body))),
            (test.fails, *self._path(test.fails, lambda: self.run(node.orelse))),
        ]
        reached = [(facts, path) for facts, path, continues in sides if continues]
        before, variables = dict(self.scope.names), {}
        for name in dict.fromkeys(name for _, path in reached for name in path.names):
            values = [path.names.get(name, _UNASSIGNED) for _, path in reached]
            if all(
                path.names.get(name) is facts.get(name, before.get(name))
                for facts, path in reached
            ):
                self.scope.names[name] = (
                    values[0] if len(reached) == 1 else before.get(name, _UNASSIGNED)
                )
                continue
            self.scope.names[name] = merged = self._variable(name, values)
            if isinstance(merged, ir.Var):
                variables[name] = merged
                self.block.append(ir.Let(merged, None))
        for _, path in reached:
            self._store(path, variables)
        self.block.append(ir.If(test.value, sides[0][1].block, sides[1][1].block))
        return bool(reached)

    def _loop(self, node: ast.For | ast.While) -> bool:
        """Lowers the body again until the types of what it carries have settled."""
        is_for = isinstance(node, ast.For)
        over = (
            iteration.iterate(self, self.block, node.iter, _edited(node))
            if isinstance(node, ast.For)
            else None
        )
        index = ir.Var("i", INT) if is_for else None
        before, outer_jumps = dict(self.scope.names), self._jumps
        returns, seen, since = (
            len(self.returns),
            len(self.context.changes),
            sharing.now(),
        )
        carried: dict[str, Value] = {}

        def run_body() -> bool:
            if isinstance(node, ast.For):
                assert over and index
                self.assign(node.target, over.item(index))
            else:
                stop = ast.If(node.test, [], [ast.copy_location(ast.Break(), node)])
                if not self._branch(stop):
                    return False
            return self.run(node.body)

        for _ in range(_MAX_TRIALS):
            self._jumps, self.returns[returns:] = [], []
            assumed = _summary(before | carried, since)
            body, continues = self._path(carried, run_body)
            ends = self._jumps + [body] * continues
            is_wider = self._widen_carried(before, carried, ends)
            if not is_wider and _summary(before | carried, since) == assumed:
                break
        else:
            raise LoweringError("a value in this loop changes its type on every pass")
        self._jumps = outer_jumps
        self.refuse_changes(over, seen)

        variables = {name: v for name, v in carried.items() if isinstance(v, ir.Var)}
        for name, variable in variables.items():
            start = before[name]
            assert isinstance(start, ir.Expr)
            self.block.append(
                ir.Let(variable, self.converter.widen(start, variable.type))
            )
        for end in ends:
            self._store(end, variables)
            end.block.extend([end.jump] if end.jump else [])
        self.scope.names |= carried
        self.block.append(ir.Loop(body.block, index, over.count() if over else None))
        return is_for or ir.Jump("break") in [end.jump for end in ends]

    def refuse_changes(self, over: iteration.Iteration | None, seen: int) -> None:
        for change in self.context.changes[seen:]:
            if over and change.identities & over.copies:
                message = "a loop runs over this list; give it a copy, from list()"
                raise Diagnostic(change.span, message)

    def _widen_carried(
        self, before: dict[str, Value], carried: dict[str, Value], ends: list[_Path]
    ) -> bool:
        """Makes `carried` hold what the body leaves. Says whether that changed it."""
        changed = False
        for name, start in (before | carried).items():
            values = [start, *(end.names[name] for end in ends)]
            if isinstance(start, Unusable) or all(value is start for value in values):
                continue
            wider = self._variable(name, values)
            if (
                name in carried
                and isinstance(start, ir.Var)
                and isinstance(wider, ir.Var)
                and (wider.type, wider.origins) == (start.type, start.origins)
            ):
                start.shares = wider.shares
            else:
                carried[name], changed = wider, True
        return changed


def _summary(names: dict[str, Value], since: int) -> object:
    """What an iteration can change in a variable without replacing it."""
    origins = {n: ir.origins(v) for n, v in names.items() if isinstance(v, ir.Var)}
    return origins, sharing.pattern(names, since)


def _edited(loop: ast.For) -> set[str]:
    """The lists that a loop changes by name, and never assigns to that name."""
    found = set()
    for node in ast.walk(loop):
        match node:
            case ast.Attribute(ast.Name(name), method) if method in _LIST_METHODS:
                found.add(name)
            case ast.Subscript(ast.Name(name), ctx=ast.Store() | ast.Del()):
                found.add(name)
    return found - {*syntax.bound_names([loop])}
