"""Lowers expressions, and resolves the names in them."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TypeAlias

from opforge import ir
from opforge.frontend.environment import (
    BUILT_IN,
    KERNEL_NAMES,
    Constant,
    Environment,
    torch_functions,
)
from opforge.frontend.kernel import accesses
from opforge.frontend.scalar import sequences
from opforge.frontend.scalar.arithmetic import Arithmetic, integers
from opforge.frontend.scalar.branches import Branch
from opforge.frontend.syntax import Code
from opforge.frontend.values import (
    Closure,
    Literal,
    LoweringError,
    Method,
    Namespace,
    Numeric,
    OpName,
    OptionalArgument,
    Scope,
    Special,
    TextArgument,
    Unusable,
    Value,
    describe,
    located,
    number,
)
from opforge.ir import builder as build
from opforge.ir import builtins
from opforge.spec import dtypes
from opforge.spec.declarations import Op
from opforge.spec.diagnostics import AlreadyReported, Diagnostic, Report, suggestion
from opforge.spec.dtypes import DType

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


RunOp: TypeAlias = Callable[["Context", dict[str, Value], bool], tuple[ir.Expr, ...]]
"""Lowers a call of an op with these arguments, inlined or not."""
AroundCall: TypeAlias = Callable[
    ["Context", Op, dict[str, Value], RunOp], tuple[ir.Expr, ...]
]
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
    constants: Scope = field(default_factory=Scope)
    tensors: accesses.Tensors | None = None
    """In a shaped kernel."""


class Expressions(ABC):
    """The part of a running function that evaluates expressions."""

    def __init__(self, context: Context, code: Code, scope: Scope) -> None:
        self.context = context
        self.arithmetic = context.arithmetic
        self.builder = context.arithmetic.builder
        self.code = code
        self.scope = scope
        self.assigning: Collection[str] = ()
        """The names that the running statement gives new values."""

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
            raise Diagnostic(self.code.span(node), str(error)) from None

    def condition(self, node: ast.expr) -> ir.Expr:
        with located(self.code, node):
            return self.arithmetic.truth(self.evaluate(node))

    def choose(
        self, condition: ir.Expr, then: Callable[[], Value], orelse: Callable[[], Value]
    ) -> Value:
        """A conditional expression. Only the side that is taken runs."""
        if (decided := build.known(condition)) is not None:
            return then() if decided else orelse()
        with self.builder.side(condition, True) as first:
            a = then()
        with self.builder.side(condition, False) as second:
            b = orelse()
        branch = Branch(self.arithmetic, condition, first, second)
        value = usable(branch.join(a, b, self.builder.hint), "this")
        branch.emit()
        return value

    def lookup(self, name: str) -> Value:
        scope: Scope | None = self.scope
        while scope and name not in scope.names and name not in scope.local:
            scope = scope.parent
        if scope is None:
            return self._global(name)
        unassigned = Unusable("may be read before it is assigned")
        value = usable(scope.names.get(name, unassigned), f"'{name}'")
        if (
            isinstance(value, OptionalArgument)
            and value.present in self.builder.presence
        ):
            return value.value if self.builder.presence[value.present] else None
        return value

    def _global(self, name: str) -> Value:
        context, environment = self.context, self.context.environment
        if self.code.is_builtin:
            return BUILT_IN[name]
        if name in context.types:
            return context.types[name]
        if helper := environment.helpers.get(name):
            if isinstance(helper, Closure):
                return helper
            if name not in context.constants.names:
                self.define(helper)
            return usable(context.constants.names[name], f"'{name}'")
        if name in BUILT_IN:
            return BUILT_IN[name]
        if name in KERNEL_NAMES and context.tensors:
            return Special(name)
        if name in environment.library.overloads:
            return OpName(name)
        if name in environment.library.broken or not environment.complete:
            raise AlreadyReported
        raise LoweringError(f"unknown name '{name}'")

    def _evaluate(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(bool() as value):
                return ir.TRUE if value else ir.FALSE
            case ast.Constant(int() | float() as value):
                return Literal(value)
            case ast.Constant(str() | None as value):
                return value
            case ast.Name(name):
                return self.lookup(name)
            case ast.Tuple(items) | ast.List(items):
                return tuple(self.evaluate_all(items))
            case ast.UnaryOp(ast.Not(), operand):
                return build.negation(self.condition(operand))
            case ast.UnaryOp(ast.UAdd(), operand):
                return number(self.evaluate(operand))
            case ast.UnaryOp(op, operand):
                return self.arithmetic.apply(
                    OPERATORS[type(op)], self.evaluate(operand)
                )
            case ast.BinOp(left, op, right):
                a, b = self.evaluate(left), self.evaluate(right)
                if self._is_assigned(left):
                    return self.binary(op, a, self.term_of(a, op, b))
                if self._is_assigned(right):
                    return self.binary(op, self.term_of(b, op, a), b)
                return self.binary(op, a, b)
            case ast.BoolOp(op, operands):
                return self._short_circuit(op, operands)
            case ast.Compare(left, ops, rights):
                return self._chain(self.evaluate(left), ops, rights)
            case ast.IfExp(test, then, orelse):
                return self.choose(
                    self.condition(test),
                    lambda: self.evaluate(then),
                    lambda: self.evaluate(orelse),
                )
            case ast.Subscript(base, ast.Slice(lower, upper, step)):
                parts = [
                    self.evaluate(part) if part else None
                    for part in (lower, upper, step)
                ]
                return sequences.sliced(self.evaluate(base), parts)
            case ast.Subscript(base, index):
                whole, at = self.evaluate(base), self.evaluate(index)
                if isinstance(whole, ir.Buffer) and self.context.tensors:
                    return self.context.tensors.load(self.arithmetic, whole, at)
                return sequences.item(self.arithmetic, whole, at)
            case ast.Attribute(base, name):
                return self._attribute(self.evaluate(base), name)
            case ast.GeneratorExp(item, clauses) | ast.ListComp(item, clauses):
                return self.comprehend(item, clauses)
            case ast.Call():
                return self.call(node)
        raise LoweringError("the language has no such expression")

    def evaluate_all(self, nodes: list[ast.expr]) -> list[Value]:
        values: list[Value] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values += sequences.items(self.evaluate(node.value))
            else:
                values.append(self.evaluate(node))
        return values

    def _is_assigned(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and node.id in self.assigning

    def term_of(self, total: Value, op: ast.operator, value: Value) -> Value:
        """After `total = 0`, `total += x` is a sum, and so an i64 even for a u8."""
        is_literal = isinstance(total, Numeric) and integers(total)
        if is_literal and isinstance(op, ast.Add | ast.Sub | ast.Mult):
            return self.arithmetic.term(value)
        return value

    def binary(self, op: ast.operator, a: Value, b: Value) -> Value:
        if isinstance(op, ast.Add) and isinstance(a, tuple) and isinstance(b, tuple):
            return a + b
        if type(op) not in OPERATORS:
            raise LoweringError("the language has no such operator")
        return self.arithmetic.apply(OPERATORS[type(op)], a, b)

    def _short_circuit(self, op: ast.boolop, operands: list[ast.expr]) -> Value:
        first = self.evaluate(operands[0])
        if len(operands) == 1:
            return first
        is_bool = isinstance(first, ir.Expr) and first.type is DType.bool
        if not is_bool:
            first = self.arithmetic.name(first, self.builder.hint)
        truth = self.arithmetic.truth(first)

        def rest() -> Value:
            return self._short_circuit(op, operands[1:])

        if isinstance(op, ast.And):
            return self.choose(truth, rest, lambda: ir.FALSE if is_bool else first)
        return self.choose(truth, lambda: ir.TRUE if is_bool else first, rest)

    def _chain(
        self, left: Value, ops: list[ast.cmpop], rights: list[ast.expr]
    ) -> Value:
        right = self.evaluate(rights[0])
        if len(ops) == 1:
            return self._compare(ops[0], left, right)
        right = self.arithmetic.name(right, "middle")
        return self.choose(
            self._compare(ops[0], left, right),
            lambda: self._chain(right, ops[1:], rights[1:]),
            lambda: ir.FALSE,
        )

    def _compare(self, op: ast.cmpop, a: Value, b: Value) -> ir.Expr:
        if isinstance(a, Numeric) and isinstance(b, Numeric) and type(op) in OPERATORS:
            return self.arithmetic.truth(
                self.arithmetic.apply(OPERATORS[type(op)], a, b)
            )
        match op:
            case ast.NotEq():
                return build.negation(self._compare(ast.Eq(), a, b))
            case ast.IsNot():
                return build.negation(self._compare(ast.Is(), a, b))
            case ast.NotIn():
                return build.negation(self._compare(ast.In(), a, b))
            case ast.In():
                a = self.arithmetic.name(a, "candidate")
                tests = [
                    self._compare(ast.Eq(), a, item) for item in sequences.items(b)
                ]
                return build.disjunction(tests)
        if isinstance(op, ast.Eq) and isinstance(a, tuple) and isinstance(b, tuple):
            if len(a) != len(b):
                return ir.FALSE
            differ = (
                self._compare(ast.NotEq(), *pair) for pair in zip(a, b, strict=True)
            )
            return build.negation(build.disjunction(list(differ)))
        if isinstance(a, ir.Group) and isinstance(b, ir.Group):
            return accesses.compare_groups(op, a, b)
        if isinstance(a, DType) and isinstance(b, DType) and a.compute is b.compute:
            self.builder.depends_on_half |= not {a, b}.isdisjoint(
                self.context.types.values()
            )
        for optional, other in ((a, b), (b, a)):
            if isinstance(optional, OptionalArgument):
                if other is not None or not isinstance(op, ast.Eq | ast.Is):
                    raise LoweringError("this may be None")
                return build.negation(optional.present)
        if isinstance(op, ast.Eq | ast.Is):
            if (
                a is None
                or b is None
                or (type(a) is type(b) and type(a) in (DType, str))
            ):
                return ir.TRUE if a == b else ir.FALSE
            for argument, text in ((a, b), (b, a)):
                if isinstance(argument, TextArgument) and isinstance(text, str):
                    position, name = argument.position, argument.name
                    return ir.Read(position, name, DType.bool, ir.Field.EQUALS, text)
        raise LoweringError(
            f"cannot compare {describe(a)} with {describe(b)} like this"
        )

    def _attribute(self, base: Value, name: str) -> Value:
        if isinstance(base, Numeric) and name == "dtype":
            return self.arithmetic.default(base)
        if isinstance(base, ir.Buffer):
            raise LoweringError(
                "a tensor has no attributes here; its declaration names its sizes"
            )
        if not isinstance(base, Numeric | Namespace):
            raise LoweringError(f"{describe(base)} has no attributes")
        if isinstance(base, Namespace) and name in (
            *dtypes.BY_NAME,
            *builtins.CONSTANTS,
        ):
            return BUILT_IN[name]
        known: dict[str, Value] = {**builtins.FUNCTIONS, **torch_functions()}
        if name not in known:
            hint = suggestion(name, known)
            raise LoweringError(
                f"'{name}' is not an elementwise function that opforge has{hint}"
            )
        return known[name] if isinstance(base, Namespace) else Method(known[name], base)


def usable(value: Value, subject: str) -> Value:
    if not isinstance(value, Unusable):
        return value
    raise (
        LoweringError(f"{subject} {value.reason}") if value.reason else AlreadyReported
    )
