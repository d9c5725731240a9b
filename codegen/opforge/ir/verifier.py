"""Checks that IR is well formed. See Note [The shape of the IR].

A failure is a bug in the pass that made the IR, never a user's error. The rules:

  - A variable is assigned once, and is used only in the scope of its definition.
  - Each operand has the type that its node takes, and each value its variable's type.
  - A block yields one value, of the same type, for each result or carried variable.
  - A buffer is declared once, before its uses, and takes an integer for each axis.
  - A reduction's values start as their identities, and its body never reads them. Any
    other loop that carries a value has an order.
  - Nothing stores into a read-only buffer.
  - A stage launches nothing itself.

A stage's versions are lower-level code. There a reduction has become a loop that
carries its total, and a table of positions may be loaded as narrower integers.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn, assert_never

from opforge import ir
from opforge.ir import builtins, intrinsics, numbers
from opforge.ir.builtins import Builtin, Domain
from opforge.ir.printer import Printer
from opforge.ir.programs import Program
from opforge.spec.diagnostics import count
from opforge.spec.dtypes import DType

_SHOWN_LINES = 12


class InvalidIR(Exception):
    """Says which rule is broken, and shows the statement that breaks it."""


def verify(
    code: Program | ir.Function | ir.Block, outer: Iterable[ir.Var | ir.Buffer] = ()
) -> None:
    """`outer` has the variables and buffers that the code may use without defining.

    For host code that is `Program.buffers`, which the shape function declares.
    """
    if isinstance(code, ir.Function):
        outer = (*outer, *code.inputs.values())
    body = code if isinstance(code, ir.Block) else code.body
    declared = {s.buffer for s in ir.walk(body) if isinstance(s, ir.Declare)}
    outer = [named for named in outer if named not in declared]
    _Verifier(code, outer).block(body, () if isinstance(code, Program) else None)


class _Verifier:
    def __init__(
        self,
        code: Program | ir.Function | ir.Block,
        outer: Iterable[ir.Var | ir.Buffer],
    ) -> None:
        self._code = code
        self._visible = dict.fromkeys(outer)
        """What is in scope, in the order of definition."""
        self._defined = set(self._visible)
        self._path: list[ir.Statement] = []
        """The statement that is being checked, after those that enclose it."""
        self._is_in_version = False

    def block(self, block: ir.Block, results: Sequence[ir.Expr] | None) -> None:
        """Checks a block that yields values like `results`, or with None, any."""
        for statement in block.statements:
            self._path.append(statement)
            self._statement(statement)
            self._path.pop()
        for value in block.yields:
            self._expr(value)
        if results is not None:
            self._match("yield", block.yields, results)

    def _statement(self, statement: ir.Statement) -> None:
        for value in ir.expressions(statement):
            self._expr(value)
        is_launch = isinstance(statement, ir.Launch)
        if is_launch and any(isinstance(s, ir.Stage) for s in self._path[:-1]):
            self._fail("only the host can launch, and this is inside a stage")
        if isinstance(statement, ir.Check | ir.If):
            self._expect("the condition", statement.condition, DType.bool)
        if isinstance(statement, ir.Access | ir.Invoke):
            self._expect("the predicate", statement.where, DType.bool)
        match statement:
            case ir.Let(var, value):
                self._expect("the value", value, var.type)
            case ir.Check() | ir.Invoke() | ir.Barrier():
                pass
            case ir.If(_, then, otherwise, results):
                for side in then, otherwise:
                    self._inner(side, results)
            case ir.Loop(carried, initial, test, body):
                self._match("initial value", initial, carried)
                self._define(*carried)
                with self._scope():
                    self.block(test, [ir.TRUE])
                    self.block(body, carried)
            case ir.For():
                self._for(statement)
            case ir.Declare():
                self._declare(statement)
            case ir.Load(var, buffer):
                self._access(statement)
                if self._is_in_version and buffer.limit:
                    self._integers("the variable", [var])
                else:
                    self._expect("the variable", var, buffer.type)
            case ir.Store(buffer, _, value, combine):
                self._access(statement)
                self._expect("the value", value, buffer.type)
                self._write(buffer)
                if combine:
                    self._combiner(combine)
            case ir.Stage(indices, extents, body):
                self._match("extent", extents, indices)
                self._integers("an index", indices)
                self._inner(body, (), *indices)
                for version in statement.versions:
                    self._version(version)
            case ir.Invert(inverses):
                for inverse in inverses:
                    self._use(inverse.keys, inverse.starts, inverse.order)
                    self._write(inverse.starts)
                    self._write(inverse.order)
            case ir.Routine(_, buffers):
                self._use(*buffers)
            case ir.Allocate(buffer, sizes, home):
                self._integers("a size", sizes)
                self._use(*filter(None, [home]))
                self._define(buffer)
            case ir.Prefetch(index=index):
                self._access(statement)
                self._use(*filter(None, [index]))
            case ir.LookAhead():
                self._access(statement)
            case ir.ForEachLane(body, results):
                with self._scope():
                    self.block(body, ())
                    self._use(*results)
                self._visible.update(dict.fromkeys(results))
            case ir.Prefix(var, first, _, identity, term, scale):
                for value in first, identity, term, scale or term:
                    self._expect("a part of the update", value, var.type)
            case ir.Relay(results, first, body):
                self._match("first value", first, results)
                self._define(*results)
                self._inner(body, results)
            case ir.Speculate(body):
                self._inner(body, ())
            case _:
                assert_never(statement)
        if not isinstance(statement, ir.Loop | ir.For | ir.ForEachLane | ir.Relay):
            self._define(*ir.defined(statement))

    def _inner(self, block: ir.Block, results: Sequence[ir.Expr], *own: ir.Var) -> None:
        with self._scope():
            self._define(*own)
            self.block(block, results)

    def _version(self, version: ir.Version) -> None:
        """It may define again the variables of the stage's body or other versions."""
        defined, self._defined = self._defined, set(self._visible)
        self._is_in_version = True
        with self._scope():
            self.block(version.prologue, ())
            own = (i for n, i in enumerate(version.indices) if n != version.axis)
            self._inner(version.body, (), *own)
        self._defined, self._is_in_version = defined, False

    def _for(self, loop: ir.For) -> None:
        self._integers("an index", [loop.index])
        for bound in loop.start, loop.stop:
            self._expect("a bound", bound, loop.index.type)
        self._match("initial value", loop.initial, loop.carried)
        if loop.combine:
            self._reduction(loop)
        elif loop.carried and loop.order is ir.Order.ANY and not self._is_in_version:
            self._fail("a loop in any order can carry a value only as a reduction")
        # A reduction's value exists only after the loop.
        self._define(*(() if loop.combine else loop.carried))
        self._inner(loop.body, loop.carried, loop.index)
        self._define(*(loop.carried if loop.combine else ()))

    def _reduction(self, loop: ir.For) -> None:
        if len(loop.carried) != len(loop.combine):
            wanted = count(len(loop.combine), "value")
            self._fail(f"this reduction carries {wanted}, not {len(loop.carried)}")
        before = (None, *loop.combine)
        for way, initial, last in zip(loop.combine, loop.initial, before, strict=False):
            if way not in ir.FOLLOWERS:
                self._combiner(way)
            elif way is not ir.WINNER:
                if last not in (builtins.MAX, ir.RATE):
                    self._fail(f"a {way} follows a peak")
            elif last not in (*builtins.EXTREMES, ir.WINNER):
                self._fail("a winner follows an extreme, or another winner")
            identity = ir.identity(way, initial.type).value
            if not isinstance(initial, ir.Const) or initial.value != identity:
                self._fail(f"a reduction with '{way}' starts at {identity}")

    def _combiner(self, combine: Builtin) -> None:
        if combine not in intrinsics.COMBINERS:
            self._fail(f"'{combine}' cannot combine values in any order")

    def _declare(self, declare: ir.Declare) -> None:
        buffer, start = declare.buffer, declare.start
        if len(buffer.groups) != len(buffer.shape):
            self._fail("a buffer has a group, or None, for each axis")
        self._integers("a size", declare.sizes)
        if buffer.base:
            self._use(buffer.base)
        if isinstance(start, ir.Buffer):
            self._use(start)
        elif start:
            self._expect("the initial value", start, buffer.type)
        self._define(buffer)

    def _access(self, access: ir.Access | ir.Prefetch | ir.LookAhead) -> None:
        buffer, given = access.buffer, len(access.subscripts)
        self._use(buffer)
        if given != len(buffer.shape):
            wanted = count(len(buffer.shape), "subscript")
            self._fail(f"'{{}}' takes {wanted}, not {given}", buffer)
        self._integers("a subscript", access.subscripts)

    def _write(self, buffer: ir.Buffer) -> None:
        if buffer.root.is_read_only:
            self._fail("'{}' is read-only", buffer)

    def _expr(self, root: ir.Expr) -> None:
        # Operands come first, since a node's type follows from theirs.
        for operand in ir.operands(root):
            self._expr(operand)
        match root:
            case ir.Var():
                self._use(root)
            case ir.Const(value, dtype):
                held = numbers.convert(value, dtype.compute)
                if repr(held) != repr(value) or dtype is not dtype.compute:
                    self._fail(f"{value!r} is not a value of the compute type {dtype}")
            case ir.Call(builtin, operands):
                self._call(builtin, operands)
            case ir.Select(condition, then, otherwise):
                self._expect("the condition of a select", condition, DType.bool)
                self._expect("the last operand of a select", otherwise, then.type)

    def _call(self, builtin: Builtin, operands: tuple[ir.Expr, ...]) -> None:
        if len(operands) != builtin.arity:
            wanted = count(builtin.arity, "operand")
            self._fail(f"'{builtin}' takes {wanted}, not {len(operands)}")
        dtype = operands[0].type
        # A key has its tensor's width, but a guess at a later one always has 64 bits.
        for operand in operands[: 1 if builtin is intrinsics.KEY else None]:
            self._expect(f"an operand of '{builtin}'", operand, dtype)
        if not _accepts(builtin, dtype):
            self._fail(f"'{builtin}' takes {builtin.domain.name.lower()}, not {dtype}")

    def _expect(self, what: str, value: ir.Expr, dtype: DType) -> None:
        if value.type is not dtype:
            self._fail(f"{what} is {value.type}, not {dtype}")

    def _integers(self, what: str, values: Iterable[ir.Expr]) -> None:
        for value in values:
            if not value.type.is_int:
                self._fail(f"{what} is {value.type}, not an integer")

    def _match(
        self, what: str, values: Sequence[ir.Expr], targets: Sequence[ir.Expr]
    ) -> None:
        if len(values) != len(targets):
            self._fail(f"expected {count(len(targets), what)}, not {len(values)}")
        for position, (value, target) in enumerate(zip(values, targets, strict=True)):
            self._expect(f"{what} {position}", value, target.type)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        outer = len(self._visible)
        yield
        while len(self._visible) > outer:
            self._visible.popitem()

    def _define(self, *every: ir.Var | ir.Buffer) -> None:
        for named in every:
            if named in self._defined:
                self._fail("'{}' is defined twice", named)
            if named.type is not named.type.compute:
                problem = f"{named.type}, which is not a compute type"
                self._fail(f"'{{}}' is {problem}", named)
            self._defined.add(named)
            self._visible[named] = None

    def _use(self, *every: ir.Var | ir.Buffer) -> None:
        for named in every:
            if named not in self._visible:
                problem = "out of scope" if named in self._defined else "not defined"
                self._fail(f"'{{}}' is {problem} here", named)

    def _fail(self, message: str, named: ir.Var | ir.Buffer | None = None) -> NoReturn:
        """Puts the name of `named` at the message's `{}`."""
        printer = Printer()
        whole = printer.lines(self._code)  # This numbers the names as a dump does.
        last = [line.strip() for line in whole[-1:]]  # The outermost block's yields.
        lines = list(printer.statement(self._path[-1])) if self._path else last
        if len(lines) > _SHOWN_LINES:
            lines[_SHOWN_LINES // 2 : -_SHOWN_LINES // 2] = ["    ..."]
        if named:
            message = message.format(printer.name(named))
        raise InvalidIR("\n    ".join([f"{message}:", *lines]))


def _accepts(builtin: Builtin, dtype: DType) -> bool:
    match builtin.domain:
        case Domain.FLOATS:
            return dtype.is_float
        case Domain.INTEGERS:
            return dtype.is_int
        case Domain.NUMBERS:
            return dtype is not DType.bool or builtin.is_predicate
        case Domain.BITS:
            return not dtype.is_float
    return True
