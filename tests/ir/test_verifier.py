"""Each rule of the verifier, with IR that breaks only that rule."""

from dataclasses import replace

import pytest

from opforge import ir
from opforge.ir import builtins
from opforge.ir.programs import Program
from opforge.ir.verifier import InvalidIR, verify
from opforge.spec.dtypes import DType

N, INDEX = ir.index("n"), ir.index("i")
X, Y = ir.Var("x", DType.f32), ir.Var("y", DType.f32)
FLOAT_ZERO = ir.Const(0.0, DType.f32)

DECLARE = ir.declare(ir.scratch("t", DType.f32, [N]))
TEMPORARY = DECLARE.buffer
ARGUMENT = replace(TEMPORARY, name="a", role=ir.Role.ARGUMENT, is_read_only=True)
SUBVIEW = replace(ARGUMENT, name="part", base=ARGUMENT, is_read_only=False)
OUTER = N, X, ARGUMENT


def block(*statements, yields=()):
    return ir.Block(statements, tuple(yields))


def yielding(*values):
    return block(yields=values)


def call(builtin, *operands):
    return ir.Call(builtin, operands)


LET = ir.Let(Y, X)
LOAD = ir.Load(Y, ARGUMENT, (ir.ZERO,))
STORE = ir.Store(TEMPORARY, (ir.ZERO,), X)
BRANCH = ir.If(ir.TRUE, yielding(X), yielding(X), (Y,))
WHILE = ir.Loop((Y,), (X,), yielding(ir.TRUE), yielding(Y))
GRID = ir.For(INDEX, ir.ZERO, N, block(), ir.Order.ANY)
SUM = replace(
    GRID, body=yielding(X), carried=(Y,), initial=(FLOAT_ZERO,), combine=(builtins.ADD,)
)
SCAN = replace(SUM, body=yielding(Y), order=ir.Order.SEQUENTIAL, combine=())
STAGE = ir.Stage((INDEX,), (N,), block())
USE_Y = ir.Check(call(builtins.LESS, Y, X), "")
PREFETCH = ir.Prefetch(ARGUMENT, (N,), N, N)
BY_LANE = ir.ForEachLane(block(LET), (Y,))
TABLE = ir.declare(ir.scratch("table", DType.i64, [N], limit=N))
NARROW_LOAD = ir.Load(ir.Var("k", DType.i32), TABLE.buffer, (N,))


def versioned(*bodies):
    versions = (ir.Version(ir.VersionKind.SCALAR, (), (), each) for each in bodies)
    return ir.Stage((), (), block(LET), versions=tuple(versions))


@pytest.mark.parametrize("statement", [LET, LOAD, BRANCH, WHILE, SUM, SCAN, BY_LANE])
def test_a_well_formed_statement_defines_its_variable(statement):
    verify(block(DECLARE, STORE, statement, USE_Y), OUTER)


def test_the_body_of_a_while_loop_sees_the_variables_of_its_test():
    loop = ir.Loop((), (), block(LET, yields=[ir.TRUE]), block(USE_Y))
    verify(block(loop), OUTER)


def test_each_version_of_a_stage_may_define_the_same_variables():
    lowered = block(replace(SUM, combine=()), NARROW_LOAD)
    verify(block(TABLE, versioned(block(LET), lowered)), OUTER)


ILL_FORMED = [
    # Single assignment and scopes.
    ([LET, LET], "'y' is defined twice"),
    ([ir.If(ir.TRUE, block(LET), block(LET), ())], "'y' is defined twice"),
    ([GRID, STAGE], "'i' is defined twice"),
    ([ir.Let(X, FLOAT_ZERO)], "'x' is defined twice"),
    ([USE_Y, LET], "'y' is not defined here"),
    ([ir.Let(Y, Y)], "'y' is not defined here"),
    ([replace(BRANCH, then=yielding(Y))], "'y' is not defined here"),
    ([replace(WHILE, initial=(Y,))], "'y' is not defined here"),
    ([ir.If(ir.TRUE, block(LET), block(USE_Y), ())], "'y' is out of scope here"),
    ([replace(GRID, body=block(LET)), USE_Y], "'y' is out of scope here"),
    ([GRID, replace(LOAD, subscripts=(INDEX,))], "'i' is out of scope here"),
    ([STAGE, replace(LOAD, subscripts=(INDEX,))], "'i' is out of scope here"),
    # Types.
    ([ir.Let(Y, N)], "the value is i64, not f32"),
    ([ir.Let(Y, call(builtins.ADD, X, N))], "an operand of '+' is i64, not f32"),
    ([ir.Let(Y, call(builtins.ADD, X))], "'+' takes 2 operands, not 1"),
    ([ir.Let(INDEX, call(builtins.SQRT, N))], "'sqrt' takes floats, not i64"),
    ([ir.Let(Y, call(builtins.XOR, X, X))], "'^' takes bits, not f32"),
    ([ir.Let(Y, call(builtins.SHIFT_LEFT, X, X))], "'<<' takes integers, not f32"),
    ([ir.Check(call(builtins.NEGATE, ir.TRUE), "")], "'-' takes numbers, not bool"),
    ([ir.Let(Y, ir.Select(N, X, X))], "the condition of a select is i64, not bool"),
    (
        [ir.Let(Y, ir.Select(ir.TRUE, X, N))],
        "the last operand of a select is i64, not f32",
    ),
    (
        [ir.Let(Y, ir.Const(0.1, DType.f32))],
        "0.1 is not a value of the compute type f32",
    ),
    (
        [ir.Let(ir.Var("h", DType.f16), ir.Undefined(DType.f16))],
        "'h' is f16, which is not a compute type",
    ),
    ([ir.Check(N, "")], "the condition is i64, not bool"),
    ([replace(BRANCH, condition=X)], "the condition is f32, not bool"),
    ([replace(GRID, stop=X)], "a bound is f32, not i64"),
    ([replace(GRID, index=Y)], "an index is f32, not an integer"),
    ([replace(STAGE, extents=())], "expected 1 extent, not 0"),
    # Yields.
    ([replace(BRANCH, otherwise=block())], "expected 1 yield, not 0"),
    ([replace(BRANCH, then=yielding(N))], "yield 0 is i64, not f32"),
    ([replace(WHILE, test=yielding(N))], "yield 0 is i64, not bool"),
    ([replace(WHILE, body=yielding(X, X))], "expected 1 yield, not 2"),
    ([replace(WHILE, initial=())], "expected 1 initial value, not 0"),
    ([replace(SCAN, initial=(N,))], "initial value 0 is i64, not f32"),
    ([replace(GRID, body=yielding(X))], "expected 0 yields, not 1"),
    ([replace(STAGE, body=yielding(X))], "expected 0 yields, not 1"),
    # Buffers.
    ([STORE, DECLARE], "'t' is not defined here"),
    ([DECLARE, DECLARE], "'t' is defined twice"),
    ([ir.If(ir.TRUE, block(DECLARE), block(), ()), STORE], "'t' is out of scope here"),
    ([ir.Declare(replace(SUBVIEW, base=TEMPORARY), ())], "'t' is not defined here"),
    ([replace(DECLARE, start=SUBVIEW)], "'part' is not defined here"),
    ([ir.Routine("fill", (TEMPORARY,))], "'t' is not defined here"),
    ([replace(DECLARE, start=ir.ONE)], "the initial value is i64, not f32"),
    ([replace(DECLARE, sizes=(X,))], "a size is f32, not an integer"),
    (
        [replace(DECLARE, buffer=replace(TEMPORARY, groups=()))],
        "a buffer has a group, or None, for each axis",
    ),
    ([replace(LOAD, subscripts=(N, N))], "'a' takes 1 subscript, not 2"),
    ([replace(LOAD, subscripts=(X,))], "a subscript is f32, not an integer"),
    ([replace(LOAD, var=INDEX)], "the variable is i64, not f32"),
    ([replace(LOAD, where=N)], "the predicate is i64, not bool"),
    ([DECLARE, replace(STORE, value=N)], "the value is i64, not f32"),
    ([replace(STORE, buffer=ARGUMENT)], "'a' is read-only"),
    ([ir.Declare(SUBVIEW, ()), replace(STORE, buffer=SUBVIEW)], "'part' is read-only"),
    (
        [DECLARE, ir.Invert((ir.Inverse(TEMPORARY, TEMPORARY, ARGUMENT),))],
        "'a' is read-only",
    ),
    # What the last passes make.
    ([TABLE, NARROW_LOAD], "the variable is i32, not i64"),
    ([versioned(block(LET, LET))], "'y' is defined twice"),
    ([versioned(block(LET), block(USE_Y))], "'y' is not defined here"),
    ([ir.Speculate(block(ir.Allocate(TEMPORARY))), STORE], "'t' is out of scope here"),
    ([ir.Allocate(TEMPORARY, home=SUBVIEW)], "'part' is not defined here"),
    ([replace(PREFETCH, index=INDEX)], "'i' is not defined here"),
    ([replace(PREFETCH, subscripts=())], "'a' takes 1 subscript, not 0"),
    ([ir.LookAhead(INDEX, ARGUMENT, (X,))], "a subscript is f32, not an integer"),
    ([replace(BY_LANE, body=block())], "'y' is not defined here"),
    ([replace(BY_LANE, results=()), USE_Y], "'y' is out of scope here"),
    # Reductions and stages.
    ([replace(SUM, carried=(), initial=())], "this reduction carries 1 value, not 0"),
    ([replace(SUM, initial=(X,))], "a reduction with '+' starts at 0.0"),
    ([replace(SUM, combine=(builtins.MAX,))], "a reduction with 'max' starts at -inf"),
    (
        [replace(SUM, combine=(ir.WINNER,))],
        "a winner follows an extreme, or another winner",
    ),
    ([replace(SUM, body=yielding(Y))], "'y' is not defined here"),
    (
        [replace(SUM, combine=(builtins.DIVIDE,))],
        "'/' cannot combine values in any order",
    ),
    (
        [DECLARE, replace(STORE, combine=builtins.SUBTRACT)],
        "'-' cannot combine values in any order",
    ),
    (
        [replace(SUM, combine=())],
        "a loop in any order can carry a value only as a reduction",
    ),
    (
        [replace(STAGE, body=block(ir.Stage((), (), block())))],
        "only the host can launch, and this is inside a stage",
    ),
]


def failure(code, outer=OUTER):
    with pytest.raises(InvalidIR) as raised:
        verify(code, outer)
    return str(raised.value).splitlines()


@pytest.mark.parametrize(("statements", "message"), ILL_FORMED)
def test_ill_formed_ir_is_refused(statements, message):
    assert failure(block(*statements))[0] == f"{message}:"


def test_a_function_defines_its_inputs():
    function = ir.Function(DType.f32, {0: X}, yielding(X))
    verify(function)
    assert failure(replace(function, inputs={}), ()) == [
        "'x' is not defined here:",
        "    yield x",
    ]


def test_a_program_yields_nothing():
    program = Program(yielding(ir.ONE), (), frozenset())
    assert failure(program) == ["expected 0 yields, not 1:", "    yield 1"]


def test_the_error_shows_the_innermost_statement_with_the_names_of_a_dump():
    other = ir.Var("y", DType.f32)
    loop = replace(GRID, body=block(ir.Let(ir.Var("z", DType.f32), other)))
    assert failure(block(LET, loop)) == [
        "'y.1' is not defined here:",
        "    z: f32 = y.1",
    ]


def test_the_error_leaves_out_the_middle_of_a_long_statement():
    lets = (ir.Let(ir.Var("z", DType.f32), X) for _ in range(50))
    lines = failure(block(replace(GRID, body=block(*lets, yields=[X]))))
    assert len(lines) < 20
    assert lines[1].strip() == "for i in grid(0, n):"
    assert lines[-1].strip() == "yield x"
