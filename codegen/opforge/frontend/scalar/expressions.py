"""Lowers expressions, and resolves the names in them."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from opforge import ir
from opforge.frontend import values
from opforge.frontend.environment import (
    BUILT_IN,
    KERNEL_NAMES,
    UNRESERVED_SPECIALS,
    Constant,
    Environment,
    definitions,
    torch_functions,
    unreserved,
)
from opforge.frontend.kernel import accesses
from opforge.frontend.scalar import lists, sequences
from opforge.frontend.scalar.arithmetic import Arithmetic, integers
from opforge.frontend.scalar.branches import Branch
from opforge.frontend.syntax import Code
from opforge.frontend.values import UNASSIGNED, LoweringError, Numeric, Scope, Value
from opforge.ir import builtins
from opforge.spec import dtypes
from opforge.spec.declarations import BodyKind, Op
from opforge.spec.diagnostics import AlreadyReported, Report, suggestion
from opforge.spec.dtypes import DType
from opforge.spec.schema import REDUCTIONS

OPERATORS: dict[type[ast.AST], builtins.Builtin] = {
    ast.Add: builtins.ADD,
    ast.Sub: builtins.SUBTRACT,
    ast.Mult: builtins.MULTIPLY,
    ast.Div: builtins.DIVIDE,
    ast.FloorDiv: builtins.FLOOR_DIVIDE,
    ast.Mod: builtins.MODULO,
    ast.Pow: builtins.POWER,
    ast.BitAnd: builtins.AND,
    ast.BitOr: builtins.OR,
    ast.BitXor: builtins.XOR,
    ast.LShift: builtins.SHIFT_LEFT,
    ast.RShift: builtins.SHIFT_RIGHT,
    ast.USub: builtins.NEGATE,
    ast.Invert: builtins.INVERT,
    ast.Eq: builtins.EQUAL,
    ast.NotEq: builtins.NOT_EQUAL,
    ast.Lt: builtins.LESS,
    ast.LtE: builtins.LESS_EQUAL,
    ast.Gt: builtins.GREATER,
    ast.GtE: builtins.GREATER_EQUAL,
}
_NEGATED = {ast.NotEq: ast.Eq(), ast.IsNot: ast.Is(), ast.NotIn: ast.In()}
_INSTEAD: dict[type[ast.AST], str] = {
    ast.Lambda: "; define a function with def",
    ast.Slice: "; loop over that axis, or leave it out if it is last and static",
}
_FUNCTIONS = (
    *(values.Closure, values.Special, values.OpName, values.Method),
    *(builtins.Builtin, DType),
)

Results: TypeAlias = tuple[ir.Expr, ...]
RunOp: TypeAlias = Callable[["Context", dict[str, Value], bool], Results]
"""Lowers a call of an op with these arguments, inlined or not."""
AroundCall: TypeAlias = Callable[["Context", Op, dict[str, Value], RunOp], Results]
"""Takes over each call of one of the library's ops."""


@dataclass
class Context:
    """What stays the same through one body at one dtype, and all that it inlines."""

    environment: Environment
    arithmetic: Arithmetic
    types: dict[str, DType]
    report: Report
    inline_ops: bool = True
    around_calls: AroundCall | None = None
    stack: tuple[object, ...] = ()
    """What is being inlined, outermost first."""
    constants: dict[str, Value] = field(default_factory=dict)
    """Those of `helpers` that have been evaluated."""
    tensors: accesses.Tensors | None = None
    """In a shaped kernel."""


class Expressions(ABC):
    """The part of a running function that evaluates expressions."""

    def __init__(self, context: Context, code: Code, scope: Scope[Value]) -> None:
        self.context, self.code, self.scope = context, code, scope
        self.arithmetic, self.builder = context.arithmetic, context.arithmetic.builder
        self.assigning: Collection[str] = ()
        """The names, or the item of a list, that the running statement assigns."""
        self.labels: dict[ast.expr, str] = {}
        """The author's names for the expressions that are assigned whole."""

    @abstractmethod
    def call(self, node: ast.Call) -> Value: ...

    @abstractmethod
    def comprehend(
        self, item: ast.expr, clauses: list[ast.comprehension]
    ) -> tuple[Value, ...]: ...

    @abstractmethod
    def define(self, constant: Constant) -> None:
        """Evaluates a constant of `helpers` into `context.constants`."""

    def evaluate(self, node: ast.expr) -> Value:
        self.builder.step()
        try:  # As `located` does, but this runs for every node.
            return self._evaluate(node)
        except LoweringError as error:
            raise self.code.error(node, str(error)) from None

    def condition(self, node: ast.expr) -> ir.Expr:
        with values.located(self.code, node):
            return self.arithmetic.truth(self.evaluate(node))

    def choose(
        self, condition: ir.Expr, then: Callable[[], Value], orelse: Callable[[], Value]
    ) -> Value:
        """A conditional expression. Only the side that is taken runs."""
        if (decided := ir.known(condition)) is not None:
            return then() if decided else orelse()
        branch = Branch(self.arithmetic, condition)
        a, b = branch.side(True, then), branch.side(False, orelse)
        value = values.usable(branch.join(a, b, self.builder.hint), "this")
        branch.emit()
        return value

    def lookup(self, name: str) -> Value:
        scope = self.scope.owner(name)
        value = scope.names.get(name, UNASSIGNED) if scope else self._global(name)
        match value:
            case values.OptionalArgument(present) if present in self.builder.presence:
                return value.value if self.builder.presence[present] else None
        return values.usable(value, f"'{name}'")

    def callee(self, node: ast.expr) -> Value:
        """A call looks past a number or a tensor, such as an argument named `max`."""
        value = self.evaluate(node)
        if isinstance(node, ast.Name) and not isinstance(value, _FUNCTIONS):
            with suppress(LoweringError):
                return self._global(node.id)
        return value

    def named(self, value: Value, name: str) -> Value:
        return sequences.named(self.arithmetic, value, name)

    def _global(self, name: str) -> Value:
        context, environment = self.context, self.context.environment
        if self.code.is_builtin:
            own: dict[str, Value] = {"T": self.arithmetic.dtype, **definitions()}
            return own.get(name) or BUILT_IN.get(name) or unreserved()[name]
        if name in context.types:
            return context.types[name]
        if isinstance(helper := environment.helpers.get(name), Constant):
            if name not in context.constants:
                self.define(helper)
            return context.constants[name]
        if helper or name in BUILT_IN:
            return helper or BUILT_IN[name]
        if name in KERNEL_NAMES and context.tensors:
            return values.Special(name)
        overloads = environment.library.overloads.get(name, ())
        special = values.Special(name) if name in UNRESERVED_SPECIALS else None
        built_in = unreserved().get(name, special)
        if built_in and name not in environment.library.broken:
            callable_ops = (op for op in overloads if op.kind is BodyKind.POINTWISE)
            if all(op in context.stack for op in callable_ops):
                return built_in
        if overloads:
            return values.OpName(name)
        if name in REDUCTIONS:
            return values.Literal(REDUCTIONS[name])
        if name in environment.library.broken or not environment.complete:
            raise AlreadyReported
        raise LoweringError(f"unknown name '{name}'")

    def _evaluate(self, node: ast.expr) -> Value:
        evaluate, arithmetic = self.evaluate, self.arithmetic
        match node:
            case ast.Constant(int() | float() | str() | None as value):
                return values.constant(value)
            case ast.Name(name):
                return self.lookup(name)
            case ast.Tuple(items):
                return tuple(self.evaluate_all(items))
            case ast.List(items):
                return lists.new(self.evaluate_all(items))
            case ast.UnaryOp(ast.Not(), operand):
                return ~self.condition(operand)
            case ast.UnaryOp(ast.UAdd(), operand):
                return values.number(evaluate(operand))
            case ast.UnaryOp(op, operand):
                return arithmetic.apply(OPERATORS[type(op)], evaluate(operand))
            case ast.BinOp(left, op, right):
                a, b = evaluate(left), evaluate(right)
                if self._is_assigned(left):
                    b = self.term_of(a, op, b)
                elif self._is_assigned(right):
                    a = self.term_of(b, op, a)
                return self.binary(op, a, b)
            case ast.BoolOp(op, operands):
                return self._short_circuit(op, operands)
            case ast.Compare(left, ops, rights):
                return self._chain(evaluate(left), ops, rights)
            case ast.IfExp(test, then, orelse):
                sides = partial(evaluate, then), partial(evaluate, orelse)
                return self.choose(self.condition(test), *sides)
            case ast.Subscript(base, ast.Slice(lower, upper, step)):
                parts = [evaluate(n) if n else None for n in (lower, upper, step)]
                whole, tensors = evaluate(base), self.context.tensors
                if tensors and sequences.is_static_array(whole):
                    whole = tensors.load(whole, (), None)
                return sequences.sliced(whole, parts)
            case ast.Subscript(base, index):
                whole, at = evaluate(base), evaluate(index)
                if isinstance(whole, ir.Buffer) and self.context.tensors:
                    return self.context.tensors.load(whole, at, self.labels.get(node))
                return sequences.item(arithmetic, whole, at)
            case ast.Attribute(base, name):
                return self._attribute(evaluate(base), name)
            case ast.GeneratorExp(item, clauses):
                return self.comprehend(item, clauses)
            case ast.ListComp(item, clauses):
                return lists.new(self.comprehend(item, clauses))
            case ast.Call():
                return self.call(node)
        hint = _INSTEAD.get(type(node), "")
        raise LoweringError(f"the language has no such expression{hint}")

    def _is_assigned(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Subscript) and any("[" in n for n in self.assigning):
            return ast.unparse(node) in self.assigning
        return isinstance(node, ast.Name) and node.id in self.assigning

    def evaluate_all(self, nodes: list[ast.expr]) -> list[Value]:
        found: list[Value] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                found += sequences.items(self.evaluate(node.value))
            else:
                found.append(self.evaluate(node))
        return found

    def term_of(self, total: Value, op: ast.operator, value: Value) -> Value:
        """After `total = 0`, `total += x` is a sum, and so an i64 even for a u8."""
        is_sum = integers(total) and isinstance(op, ast.Add | ast.Sub | ast.Mult)
        return self.arithmetic.term(value) if is_sum else value

    def binary(self, op: ast.operator, a: Value, b: Value) -> Value:
        if isinstance(op, ast.Add) and isinstance(a, tuple) and isinstance(b, tuple):
            return lists.derived(a + b, a, b)
        for sequence, times in ((a, b), (b, a)) if isinstance(op, ast.Mult) else ():
            if isinstance(sequence, tuple):
                return sequences.repeated(sequence, times)
        if type(op) not in OPERATORS:
            raise LoweringError("the language has no such operator")
        return self.arithmetic.apply(OPERATORS[type(op)], a, b)

    def _short_circuit(self, op: ast.boolop, operands: list[ast.expr]) -> Value:
        first = self.evaluate(operands[0])
        if len(operands) == 1:
            return first
        is_bool = isinstance(first, ir.Expr) and first.type is DType.bool
        if not is_bool:
            first = self.named(first, self.builder.hint)
        truth = self.arithmetic.truth(first)
        rest = partial(self._short_circuit, op, operands[1:])
        if isinstance(op, ast.And):
            return self.choose(truth, rest, lambda: ir.FALSE if is_bool else first)
        return self.choose(truth, lambda: ir.TRUE if is_bool else first, rest)

    def _chain(self, left: Value, ops: list[ast.cmpop], later: list[ast.expr]) -> Value:
        right = self.evaluate(later[0])
        if len(ops) == 1:
            return self._compare(ops[0], left, right)
        right = self.arithmetic.name(right, "middle")
        rest = partial(self._chain, right, ops[1:], later[1:])
        return self.choose(self._compare(ops[0], left, right), rest, lambda: ir.FALSE)

    def _compare(self, op: ast.cmpop, a: Value, b: Value) -> ir.Expr:
        if isinstance(a, Numeric) and isinstance(b, Numeric) and type(op) in OPERATORS:
            return self.arithmetic.test(OPERATORS[type(op)], a, b)
        if type(op) in _NEGATED:
            return ~self._compare(_NEGATED[type(op)], a, b)
        if isinstance(op, ast.In):
            a, items = self.arithmetic.name(a, "candidate"), sequences.items(b)
            return ir.disjunction(self._compare(ast.Eq(), a, item) for item in items)
        if isinstance(op, ast.Eq) and isinstance(a, tuple) and isinstance(b, tuple):
            differences = map(partial(self._compare, ast.NotEq()), a, b)
            return ~ir.disjunction(differences) if len(a) == len(b) else ir.FALSE
        if isinstance(a, ir.Group) and isinstance(b, ir.Group):
            return accesses.compare_groups(op, a, b)
        if isinstance(a, DType) and isinstance(b, DType) and a.compute is b.compute:
            own = self.context.types.values()
            self.builder.depends_on_half |= a in own or b in own
        if isinstance(op, ast.Eq | ast.Is):
            match (b, a) if isinstance(a, str | None) else (a, b):
                case values.OptionalArgument(present), None:
                    return ~present
                case values.TextArgument(position, name), str(text):
                    return ir.Read(position, name, DType.bool, ir.Field.EQUALS, text)
                case (_, None) | (None, _) | (DType(), DType()) | (str(), str()):
                    return ir.TRUE if a == b else ir.FALSE
        operands = " with ".join(map(values.describe, (a, b)))
        raise LoweringError(f"cannot compare {operands} like this")

    def _attribute(self, base: Value, name: str) -> Value:
        is_torch = isinstance(base, values.Namespace)
        if isinstance(base, Numeric) and name == "dtype":
            return self.arithmetic.default(base)
        if isinstance(base, ir.Buffer):
            message = "a tensor has no attributes here; its declaration names its sizes"
            raise LoweringError(message)
        if not is_torch and not isinstance(base, Numeric):
            hint = "; write 'a = a + [x]'" if name in ("append", "extend") else ""
            raise LoweringError(f"{values.describe(base)} has no attributes{hint}")
        if is_torch and (name in dtypes.BY_NAME or name in builtins.CONSTANTS):
            return BUILT_IN.get(name) or unreserved()[name]
        known: dict[str, Value] = {**builtins.FUNCTIONS, **torch_functions()}
        if name not in known:
            message = f"'{name}' is not an elementwise function that opforge has"
            raise LoweringError(message + suggestion(name, known))
        return known[name] if is_torch else values.Method(known[name], base)
