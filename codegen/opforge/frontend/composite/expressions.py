"""Names, operators and conditions."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import reduce

from opforge.frontend.composite import (
    ir,
    operators,
    seeds,
    sharing,
    subscripts,
    types,
    writes,
)
from opforge.frontend.composite.attributes import attribute
from opforge.frontend.composite.context import Context, Global, Names, Value
from opforge.frontend.composite.objects import dtype
from opforge.frontend.composite.signatures import Argument, Starred, concatenated
from opforge.frontend.composite.table import FUNCTIONS
from opforge.frontend.syntax import Code
from opforge.frontend.values import (
    UNASSIGNED,
    LoweringError,
    Scope,
    Unusable,
    located,
    scoped,
)
from opforge.spec import dtypes, limits


@dataclass(frozen=True)
class Condition:
    """A bool, and what optional names are known to be where it holds and where not."""

    value: ir.Expr
    holds: Names = field(default_factory=dict)
    fails: Names = field(default_factory=dict)

    def negated(self) -> Condition:
        return Condition(operators.negation(self.value), self.fails, self.holds)


class Expressions(ABC):
    def __init__(self, context: Context, code: Code, scope: Scope[Value]) -> None:
        self.context, self.code, self.scope = context, code, scope
        self.converter, self.changes = context.converter, context.changes
        self.first_change, self.first_serial = len(context.changes), sharing.now()
        self.block: ir.Block = []
        self.borrowed: set[str] = set()
        """The parameters. Python would show the caller a change to such a list."""
        self.leading: list[ast.expr] = []
        """The calls that may write. See Note [Writes in tensor code]."""

    @abstractmethod
    def call(self, node: ast.Call) -> ir.Expr: ...

    @abstractmethod
    def comprehend(self, item: ast.expr, fors: list[ast.comprehension]) -> ir.Expr: ...

    @abstractmethod
    def global_name(self, name: str) -> Value: ...

    @contextmanager
    def evaluating(self, node: ast.expr) -> Iterator[None]:
        """Locates errors, and shows this scope what is changed in place meanwhile."""
        seen = len(self.changes)
        with located(self.code, node):
            yield
        self.observe(self.changes[seen:])

    def observe(self, changes: list[sharing.Change], but: str = "") -> None:
        """Makes the names stale whose values have been changed in place."""
        for name in self.scope.names.keys() - {but} if changes else ():
            self.scope.names[name] = sharing.after(changes, self.scope.names[name])

    def assuming(self, facts: Names) -> AbstractContextManager[None]:
        """Whatever happens to the names meanwhile is forgotten afterwards."""
        return scoped(self.scope, names=self.scope.names | facts)

    def current(self, node: ast.expr, value: ir.Expr, seen: int) -> ir.Expr:
        """A value that was worked out when there had been `seen` changes."""
        now = sharing.after(self.changes[seen:], value)
        if isinstance(now, Unusable):
            raise self.code.error(node, f"this {now.reason}")
        return now

    def whole(self, node: ast.expr) -> ir.Expr:
        """The value of a statement."""
        parts = node.elts if isinstance(node, ast.Tuple | ast.List) else []
        if any(map(writes.is_spelt, parts)) and ast.Starred not in map(type, parts):
            items = [ir.let(self.block, "item", self.whole(part)) for part in parts]
            twice = sharing.repeated(item.shares for item in items)
            return sharing.copied(ir.pack(*items), isinstance(node, ast.List), twice)
        self.leading = list(writes.leading(node))
        return self.expression(node)

    def indices(self, node: ast.expr) -> list[subscripts.Index]:
        parts = node.elts if isinstance(node, ast.Tuple) else [node]
        return list(map(self._index, parts))

    def expressions(self, nodes: list[ast.expr], folds: bool = False) -> list[ir.Expr]:
        """A later one may change an earlier one, as `grow(y)` may in `y + grow(y)`."""
        found = [(n, self.expression(n, folds), len(self.changes)) for n in nodes]
        return [self.current(*each) for each in found]

    def expression(self, node: ast.expr, folds: bool = False) -> ir.Expr:
        """Where an operator `folds` literals, one may have more than 64 bits."""
        value = self.evaluate(node)
        if isinstance(value, Global) and value.name in dtypes.BY_NAME:
            return dtype(dtypes.BY_NAME[value.name])
        if not isinstance(value, ir.Expr):
            raise self.code.error(node, "expected a value, not a function")
        return value if folds else self._fitting(node, value)

    def _fitting(self, node: ast.expr, value: ir.Expr) -> ir.Expr:
        with located(self.code, node):
            return operators.fitting(value)

    def evaluate(self, node: ast.expr) -> Value:
        self.context.steps += 1
        limits.check_steps(self.context.steps)
        with self.evaluating(node):
            return self._evaluate(node)

    def _evaluate(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(bool() | int() | float() | str() | None as value):
                return ir.constant(value)
            case ast.Name(name):
                return self.lookup(name)
            case ast.Tuple(items) | ast.List(items):
                return self._sequence(items, is_list=isinstance(node, ast.List))
            case ast.BinOp(left, op, right):
                pair = self.expressions([left, right], folds=True)
                if known := operators.folded(op, *pair):
                    return known
                return self.operate(op, *map(self._fitting, (left, right), pair))
            case ast.UnaryOp(ast.Not()) | ast.BoolOp():
                return self.condition(node, within=node).value
            case ast.UnaryOp(op, operand):
                inner = self.expression(operand, folds=True)
                return operators.unary(self.converter, op, inner)
            case ast.Compare():
                return self._comparison(node).value
            case ast.IfExp():
                return self._choice(node)
            case ast.Attribute(base, name):
                return attribute(self.converter, self.evaluate(base), name)
            case ast.Subscript(base, index):
                indexed, indices = self.expression(base), self.indices(index)
                return subscripts.subscript(self.context, indexed, indices)
            case ast.Call():
                return self.call(node)
            case ast.ListComp(item, clauses) | ast.GeneratorExp(item, clauses):
                return self.comprehend(item, clauses)
            case ast.JoinedStr(parts):
                return ir.call("{T}(c10::str({*}))", types.STR, *map(self._text, parts))
        raise LoweringError("the language does not have this kind of expression")

    def operate(self, op: ast.operator, a: ir.Expr, b: ir.Expr) -> ir.Expr:
        if guarded := seeds.product(self.context, op, a, b):
            return sharing.computed(guarded)
        if isinstance(op, ast.Add | ast.Sub):
            a, b = seeds.term(self.context, a), seeds.term(self.context, b)
        if isinstance(op, ast.MatMult):
            # The other operators are elementwise, and so reproducible.
            self.context.uses.functions += FUNCTIONS["matmul"]
        return operators.binary(self.converter, op, a, b)

    def _sequence(self, nodes: list[ast.expr], is_list: bool) -> ir.Expr:
        parts = self.arguments(nodes)
        twice = sharing.repeated(
            sharing.of_items(p.items) if isinstance(p, Starred) else p.shares
            for p in parts
        )
        return sharing.copied(concatenated(self.converter, parts), is_list, twice)

    def lookup(self, name: str) -> Value:
        scope = self.scope.owner(name)
        value = scope.names.get(name, UNASSIGNED) if scope else self.global_name(name)
        if scope is not self.scope:
            value = sharing.after(self.changes[self.first_change :], value)
        if isinstance(value, Unusable):
            raise LoweringError(f"'{name}' {value.reason}")
        return value

    def callee(self, node: ast.expr) -> Value:
        """A call looks past a value, such as an argument named `max`."""
        value = self.evaluate(node)
        is_data = isinstance(value, ir.Expr) and value.type is not types.DTYPE
        if isinstance(node, ast.Name) and is_data:
            with suppress(LoweringError):
                return self.global_name(node.id)
        return value

    def arguments(self, nodes: list[ast.expr]) -> list[Argument]:
        found: list[Argument] = []
        values = self.expressions(list(map(unstarred, nodes)))
        for node, value in zip(nodes, values, strict=True):
            if not isinstance(node, ast.Starred):
                found.append(value)
            elif isinstance(value, ir.Pack):
                found += value.items
            else:
                with located(self.code, node):
                    found.append(Starred(self.converter.as_list(value)))
        return found

    def condition(self, node: ast.expr, within: ast.expr | None = None) -> Condition:
        """`within` is an `and` or an `or` that has this operand, and gives a value."""
        with self.evaluating(node):
            match node:
                case ast.UnaryOp(ast.Not(), operand):
                    return self.condition(operand).negated()
                case ast.BoolOp(op, operands):
                    return self._chain(op, operands, node if within else None)
                case ast.Compare():
                    found = self._comparison(node)
                    return replace(found, value=self.converter.truth(found.value))
            tested = self.expression(node)
            if within and tested.type not in (types.BOOL, *types.TENSORS):
                message = "outside a condition, 'and' and 'or' take bools; use 'if'"
                raise self.code.error(within, message)
            return Condition(self.converter.truth(tested), _is_none(node, tested).fails)

    def _chain(
        self, op: ast.boolop, nodes: list[ast.expr], within: ast.expr | None
    ) -> Condition:
        first, is_and = self.condition(nodes[0], within), isinstance(op, ast.And)
        if len(nodes) == 1 or first.value == ir.constant(not is_and):
            return first
        known = first.holds if is_and else first.fails
        with self.assuming(known):
            rest = self._chain(op, nodes[1:], within)
        value = rest.value
        if not isinstance(first.value, ir.Const):
            value = operators.logical(self.converter, is_and, first.value, value)
        if is_and:
            return Condition(value, holds=known | rest.holds)
        return Condition(value, fails=known | rest.fails)

    def _comparison(self, node: ast.Compare) -> Condition:
        def compare(op: ast.cmpop, a: ir.Expr, b: ir.Expr) -> Condition:
            if isinstance(op, ast.In | ast.NotIn):
                test = Condition(operators.contains(self.converter, a, b))
            elif not isinstance(op, ast.Is | ast.IsNot):
                test = Condition(operators.binary(self.converter, op, a, b))
            elif b == ir.NONE and len(node.ops) == 1:
                test = _is_none(node.left, a)
            else:
                message = "'is' only tests for None; compare values with '=='"
                raise LoweringError(message)
            return test.negated() if isinstance(op, ast.IsNot | ast.NotIn) else test

        def both(a: Condition, b: Condition) -> Condition:
            return Condition(operators.logical(self.converter, True, a.value, b.value))

        values = self.expressions([node.left, *node.comparators])
        return reduce(both, list(map(compare, node.ops, values, values[1:])))

    def _choice(self, node: ast.IfExp) -> ir.Expr:
        test = self.condition(node.test)

        def side(holds: bool) -> ir.Expr:
            with self.assuming(test.holds if holds else test.fails):
                return self.expression(node.body if holds else node.orelse)

        if isinstance(test.value, ir.Const):
            return side(bool(test.value.value))
        return operators.choice(self.converter, test.value, side(True), side(False))

    def _index(self, node: ast.expr) -> subscripts.Index:
        if isinstance(node, ast.Constant) and node.value is ...:
            return ...
        if not isinstance(node, ast.Slice):
            return self.expression(node)
        return subscripts.Slice(
            self.expression(node.lower) if node.lower else ir.NONE,
            self.expression(node.upper) if node.upper else ir.NONE,
            self.expression(node.step) if node.step else ir.constant(1),
        )

    def _text(self, node: ast.expr) -> ir.Expr:
        """A part of an f-string."""
        if not isinstance(node, ast.FormattedValue):
            return self.expression(node)
        value = self.expression(node.value)
        if isinstance(value.type, types.TupleOf):
            value = self.converter.as_list(value)
        if node.format_spec or node.conversion >= 0:
            raise LoweringError("a value in a message takes no format")
        if not _can_be_shown(value.type):
            raise LoweringError(f"a message cannot show {types.describe(value.type)}")
        return ir.call("of::py::str({0})", types.STR, value)


def unstarred(node: ast.expr) -> ast.expr:
    return node.value if isinstance(node, ast.Starred) else node


def _is_none(node: ast.expr, value: ir.Expr) -> Condition:
    if not isinstance(value.type, types.Maybe):
        return Condition(ir.constant(value.type is types.NONE))
    facts: Names = {node.id: ir.unwrap(value)} if isinstance(node, ast.Name) else {}
    return Condition(ir.call("{0}.has_value()", types.BOOL, value), facts).negated()


def _can_be_shown(kind: types.Type) -> bool:
    match kind:
        case types.ListOf(inner) | types.Maybe(inner):
            return _can_be_shown(inner)
    return isinstance(kind, types.Base) and kind not in (*types.TENSORS, types.NONE)
