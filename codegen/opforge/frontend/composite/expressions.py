"""Names, operators, attributes and conditions."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from opforge.frontend.composite import (
    builtins,
    calls,
    ir,
    operators,
    seeds,
    sharing,
    signatures,
    subscripts,
    table,
    types,
)
from opforge.frontend.composite.context import Context, Global, Scope, TorchName, Value
from opforge.frontend.composite.conversions import mismatch
from opforge.frontend.composite.records import Owner
from opforge.frontend.composite.signatures import Argument, Starred
from opforge.frontend.composite.types import BOOL, Maybe, TupleOf
from opforge.frontend.syntax import Code
from opforge.frontend.values import LoweringError, Unusable, located
from opforge.ir import builtins as scalar
from opforge.spec import dtypes, limits
from opforge.spec.diagnostics import Diagnostic

Facts = dict[str, Value]

_MODULES = {
    (Owner.TORCH, "nn"): Owner.NN,
    (Owner.NN, "functional"): Owner.FUNCTIONAL,
    (Owner.TORCH, "functional"): Owner.TORCH,
    (Owner.TORCH, "special"): Owner.SPECIAL,
    (Owner.TORCH, "linalg"): Owner.LINALG,
}
_PROPERTIES: dict[str, tuple[str, types.Type]] = {
    "shape": ("{0}.sym_sizes().vec()", types.ListOf(types.SYMINT)),
    "ndim": ("{0}.dim()", types.INT),
    "dtype": ("{0}.scalar_type()", types.DTYPE),
    "device": ("{0}.device()", types.DEVICE),
    "is_cuda": ("{0}.device().is_cuda()", BOOL),
    "is_cpu": ("{0}.device().is_cpu()", BOOL),
}
_TRANSPOSES = {"T": "{0}.numpy_T()", "mT": "{0}.mT()"}
_FIELDS = ("values", "indices")


@dataclass(frozen=True)
class Condition:
    """A bool, and what optional names are known to be where it holds and where not."""

    value: ir.Expr
    holds: Facts = field(default_factory=dict)
    fails: Facts = field(default_factory=dict)

    def negated(self) -> Condition:
        return Condition(operators.negation(self.value), self.fails, self.holds)


class Expressions(ABC):
    def __init__(self, context: Context, code: Code, scope: Scope) -> None:
        self.context, self.code, self.scope = context, code, scope
        self.converter = context.converter
        self.first_change, self.first_serial = len(context.changes), sharing.now()

    @abstractmethod
    def call(self, node: ast.Call) -> ir.Expr: ...

    @abstractmethod
    def comprehend(
        self, item: ast.expr, clauses: list[ast.comprehension]
    ) -> ir.Expr: ...

    @abstractmethod
    def global_name(self, name: str) -> Value: ...

    def at(self, node: ast.expr | ast.stmt) -> AbstractContextManager[None]:
        return located(self.code, node)

    @contextmanager
    def assuming(self, facts: Facts) -> Iterator[None]:
        before = self.scope.names
        self.scope.names = before | facts
        try:
            yield
        finally:
            self.scope.names = before

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Shows this scope's names what is changed in place meanwhile."""
        seen = len(self.context.changes)
        yield
        if changes := self.context.changes[seen:]:
            for name, value in self.scope.names.items():
                self.scope.names[name] = sharing.after(changes, value)

    def in_order(self, nodes: Sequence[ast.expr]) -> list[ir.Expr]:
        """A later one may change an earlier one, as `grow(y)` may in `y + grow(y)`."""
        changes = self.context.changes
        found = [(self._unbounded(node), len(changes)) for node in nodes]
        return [
            self.current(node, *pair) for node, pair in zip(nodes, found, strict=True)
        ]

    def current(self, node: ast.expr, value: ir.Expr, seen: int) -> ir.Expr:
        """A value that was worked out when there had been `seen` changes."""
        now = sharing.after(self.context.changes[seen:], value)
        if isinstance(now, Unusable):
            raise Diagnostic(self.code.span(node), f"this {now.reason}")
        return now

    def expressions(self, nodes: Sequence[ast.expr]) -> list[ir.Expr]:
        return list(map(self._fitting, nodes, self.in_order(nodes)))

    def expression(self, node: ast.expr) -> ir.Expr:
        return self._fitting(node, self._unbounded(node))

    def _fitting(self, node: ast.expr, value: ir.Expr) -> ir.Expr:
        with self.at(node):
            return operators.fitting(value)

    def _unbounded(self, node: ast.expr) -> ir.Expr:
        """A value, which may be a literal of more than 64 bits."""
        value = self.evaluate(node)
        if isinstance(value, Global) and value.name in dtypes.BY_NAME:
            return builtins.dtype(dtypes.BY_NAME[value.name])
        if not isinstance(value, ir.Expr):
            raise Diagnostic(self.code.span(node), "expected a value, not a function")
        return value

    def evaluate(self, node: ast.expr) -> Value:
        self.context.steps += 1
        limits.check_steps(self.context.steps)
        with self.at(node), self.watching():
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
                return self.binary(left, op, right)
            case ast.UnaryOp(ast.Not()):
                return self.condition(node).value
            case ast.UnaryOp(op, operand):
                return self._unary(op, self._unbounded(operand))
            case ast.BoolOp(op, operands):
                return self._chain(op, operands, only_bools=True).value
            case ast.Compare():
                return self._comparison(node).value
            case ast.IfExp():
                return self._choice(node)
            case ast.Attribute(base, name):
                return self._attribute(self.evaluate(base), name)
            case ast.Subscript(base, index):
                parts = index.elts if isinstance(index, ast.Tuple) else [index]
                indexed, indices = self.expression(base), list(map(self._index, parts))
                return subscripts.subscript(self.context, indexed, indices)
            case ast.Call():
                return self.call(node)
            case ast.ListComp(item, clauses) | ast.GeneratorExp(item, clauses):
                return self.comprehend(item, clauses)
            case ast.JoinedStr(parts):
                return self._text(parts)
        raise LoweringError("the language does not have this kind of expression")

    def _unary(self, op: ast.unaryop, value: ir.Expr) -> ir.Expr:
        match op, value:
            case ast.USub(), ir.Const(int(number)):
                return ir.constant(-number)
        return operators.unary(self.converter, op, operators.fitting(value))

    def binary(self, left: ast.expr, op: ast.operator, right: ast.expr) -> ir.Expr:
        operands = self.in_order([left, right])
        if known := operators.folded(op, *operands):
            return known
        return self.operate(op, *map(self._fitting, (left, right), operands))

    def operate(self, op: ast.operator, a: ir.Expr, b: ir.Expr) -> ir.Expr:
        if guarded := seeds.product(self.context, op, a, b):
            return sharing.computed(guarded)
        if isinstance(op, ast.Add | ast.Sub):
            a, b = seeds.term(self.context, a), seeds.term(self.context, b)
        if isinstance(op, ast.MatMult):
            # The other operators are elementwise, and so reproducible.
            self.context.uses.functions += table.FUNCTIONS["matmul"]
        return operators.binary(self.converter, op, a, b)

    def _sequence(self, nodes: list[ast.expr], is_list: bool) -> ir.Expr:
        parts = self.arguments(nodes)
        twice = sharing.repeated(
            (
                ir.shares(p.items) - sharing.own(p.items)
                if isinstance(p, Starred)
                else ir.shares(p)
            )
            for p in parts
        )
        return sharing.copied(
            signatures.concatenated(self.converter, parts), is_list, twice
        )

    def lookup(self, name: str) -> Value:
        scope: Scope | None = self.scope
        while scope and name not in scope.names and name not in scope.local:
            scope = scope.parent
        unassigned = Unusable("may be read before it is assigned")
        value = scope.names.get(name, unassigned) if scope else self.global_name(name)
        if scope is not self.scope:
            value = sharing.after(self.context.changes[self.first_change :], value)
        if isinstance(value, Unusable):
            raise LoweringError(f"'{name}' {value.reason}")
        return value

    def arguments(self, nodes: Sequence[ast.expr]) -> list[Argument]:
        found: list[Argument] = []
        inner = [
            node.value if isinstance(node, ast.Starred) else node for node in nodes
        ]
        for node, value in zip(nodes, self.expressions(inner), strict=True):
            if not isinstance(node, ast.Starred):
                found.append(value)
            elif isinstance(value, ir.Pack):
                found += value.items
            else:
                with self.at(node):
                    found.append(Starred(self.converter.as_list(value)[0]))
        return found

    def condition(self, node: ast.expr) -> Condition:
        with self.at(node), self.watching():
            match node:
                case ast.UnaryOp(ast.Not(), operand):
                    return self.condition(operand).negated()
                case ast.BoolOp(op, operands):
                    return self._chain(op, operands, only_bools=False)
                case ast.Compare():
                    found = self._comparison(node)
                    value = self.converter.truth(found.value)
                    return Condition(value, found.holds, found.fails)
            tested = self.expression(node)
            present = self._is_none(node, tested).fails
            return Condition(self.converter.truth(tested), present)

    def _chain(
        self, op: ast.boolop, nodes: list[ast.expr], only_bools: bool
    ) -> Condition:
        if only_bools and self._type_of(nodes[0]) not in (BOOL, *types.TENSORS):
            raise LoweringError(
                "outside a condition, 'and' and 'or' take bools; use 'if'"
            )
        first, is_and = self.condition(nodes[0]), isinstance(op, ast.And)
        if len(nodes) == 1 or first.value == ir.constant(not is_and):
            return first
        known = first.holds if is_and else first.fails
        with self.assuming(known):
            rest = self._chain(op, nodes[1:], only_bools)
        value = rest.value
        if not isinstance(first.value, ir.Const):
            spelling = "{0} && {1}" if is_and else "{0} || {1}"
            value = ir.call(spelling, BOOL, first.value, value)
        if is_and:
            return Condition(value, holds=known | rest.holds)
        return Condition(value, fails=known | rest.fails)

    def _type_of(self, node: ast.expr) -> types.Type:
        """Evaluates an expression without its changes."""
        seen = len(self.context.changes)
        with self.assuming({}):
            kind = self.expression(node).type
        del self.context.changes[seen:]
        return kind

    def _comparison(self, node: ast.Compare) -> Condition:
        values = self.expressions([node.left, *node.comparators])
        found: list[Condition] = []
        for op, a, b in zip(node.ops, values, values[1:], strict=False):
            if isinstance(op, ast.Is | ast.IsNot):
                if b != ir.NONE or len(node.ops) > 1:
                    raise LoweringError(
                        "'is' only tests for None; compare values with '=='"
                    )
                test = self._is_none(node.left, a)
            elif isinstance(op, ast.In | ast.NotIn):
                test = Condition(operators.contains(self.converter, a, b))
            else:
                test = Condition(operators.binary(self.converter, op, a, b))
            found.append(
                test.negated() if isinstance(op, ast.IsNot | ast.NotIn) else test
            )
        whole = found[0]
        for test in found[1:]:
            both = map(self.converter.truth, (whole.value, test.value))
            whole = Condition(ir.call("{0} && {1}", BOOL, *both))
        return whole

    def _is_none(self, node: ast.expr, value: ir.Expr) -> Condition:
        if not isinstance(value.type, Maybe):
            return Condition(ir.constant(value.type is types.NONE))
        is_none = operators.negation(ir.call("{0}.has_value()", BOOL, value))
        if not isinstance(node, ast.Name):
            return Condition(is_none)
        return Condition(
            is_none, fails={node.id: ir.call("*{0}", value.type.inner, value)}
        )

    def _choice(self, node: ast.IfExp) -> ir.Expr:
        test = self.condition(node.test)
        if isinstance(test.value, ir.Const):
            with self.assuming(test.holds if test.value.value else test.fails):
                return self.expression(node.body if test.value.value else node.orelse)
        with self.assuming(test.holds):
            chosen = self.expression(node.body)
        with self.assuming(test.fails):
            other = self.expression(node.orelse)
        return operators.choice(self.converter, test.value, chosen, other)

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

    def _attribute(self, base: Value, name: str) -> Value:
        if isinstance(base, TorchName) and not base.name:
            return _in_torch(base.owner, name)
        if not isinstance(base, ir.Expr):
            raise LoweringError("a function has no attributes")
        if base.type is types.DTYPE and name == "is_floating_point":
            return ir.call("at::isFloatingType({0})", BOOL, base)
        if base.type == TupleOf((types.TENSOR,) * 2) and name in _FIELDS:
            position = ir.constant(_FIELDS.index(name))
            return subscripts.item(self.converter, base, position)
        if isinstance(base.type, types.ListOf | TupleOf):
            raise LoweringError(
                "a list has only append, extend and insert, each as a statement "
                "and on a name, as in rows.append(row)"
            )
        if base.type not in types.TENSORS:
            raise mismatch(base.type, f"a tensor before '.{name}'")
        if name in _PROPERTIES:
            return ir.call(*_PROPERTIES[name], base)
        if name in _TRANSPOSES:
            tensor = self.converter.widen(base, types.TENSOR)
            return ir.call(_TRANSPOSES[name], types.TENSOR, tensor)
        calls.overloads(Owner.TENSOR, name)
        return TorchName(Owner.TENSOR, name, base)

    def _text(self, nodes: list[ast.expr]) -> ir.Expr:
        parts: list[ir.Expr] = []
        for node in nodes:
            if not isinstance(node, ast.FormattedValue):
                parts.append(self.expression(node))
                continue
            value = self.expression(node.value)
            if isinstance(value.type, TupleOf):
                value = self.converter.as_list(value)[0]
            if node.format_spec or node.conversion >= 0:
                raise LoweringError("a value in a message takes no format")
            if not _can_be_shown(value.type):
                raise LoweringError(
                    f"a message cannot show {types.describe(value.type)}"
                )
            parts.append(ir.call("of::py::str({0})", types.STR, value))
        operands = "".join(f", {{{position}}}" for position in range(len(parts)))
        return ir.call(f"{{T}}(c10::str({operands[2:]}))", types.STR, *parts)


def _can_be_shown(kind: types.Type) -> bool:
    match kind:
        case types.ListOf(inner) | Maybe(inner):
            return _can_be_shown(inner)
    return isinstance(kind, types.Base) and kind not in (*types.TENSORS, types.NONE)


def _in_torch(owner: Owner, name: str) -> Value:
    if (owner, name) in _MODULES:
        return TorchName(_MODULES[owner, name])
    if owner is Owner.NN:
        raise LoweringError("of torch.nn, only torch.nn.functional can be used here")
    if name in scalar.CONSTANTS:
        return ir.constant(scalar.CONSTANTS[name])
    if len(named := dtypes.GROUPS.get(name, ())) == 1:
        return builtins.dtype(named[0])
    calls.overloads(owner, name)
    return TorchName(owner, name)
