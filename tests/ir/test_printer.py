"""The text of the IR."""

import textwrap
from dataclasses import replace

import pytest

from opforge import ir
from opforge.ir import builtins
from opforge.ir.printer import Printer, to_text
from opforge.spec.dtypes import DType
from support.diagnostics import one_op
from support.kernels import kernel_op
from support.lowered import lowered
from support.projects import write_project

A, B = ir.index("a"), ir.index("b")
NORM = """
    x: T[*M, N]
    result: T[*M]
    for m in grid(M):
      result[m] = sqrt(sum(x[m, n] * x[m, n] for n in range(N)))
"""


def text(block):
    return textwrap.dedent(block).strip("\n")


def call(builtin, *operands):
    return ir.Call(builtin, operands)


def norm(folder):
    ops = kernel_op(NORM, "f(Tensor x) -> Tensor", "{T: f32}")
    return lowered(write_project(folder, ops))


def test_a_kernel_shows_its_buffers_loops_and_types(tmp_path):
    assert to_text(norm(tmp_path)[0]) == text("""
        argument x: T[*M, N]
        M: i64 = x.size(0)
        N: i64 = x.size(1)
        result result: T[*M]
        for m in grid(0, M):
            for n in grid(0, N) reducing(+, total: f32 = 0.0):
                x_value: f32 = x[m, n]
                x_value.1: f32 = x[m, n]
                yield x_value * x_value.1
            result[m] = sqrt(total)
        """)


def test_a_function_shows_its_branches_and_what_its_loops_carry(tmp_path):
    body = "while x > 1:\n  if x & 1:\n    check(x < 99, 'big')\n  x >>= 1\nreturn x"
    [function] = lowered(write_project(tmp_path, one_op(body)))
    assert to_text(function) == text("""
        def element[i32](x: i32):
            while carrying(x.1: i32 = x):
                yield x.1 > 1
            do:
                if (x.1 & 1) != 0:
                    check(x.1 < 99, 'big')
                x.2: i32 = x.1 >> 1
                yield x.2
            yield x.1
        """)


def test_the_text_does_not_depend_on_the_identity_of_nodes(tmp_path):
    first, second = (list(map(to_text, norm(tmp_path))) for _ in range(2))
    assert first == second
    assert len(set(first)) == 5  # The kernel, and its four derivatives.


def test_variables_and_buffers_that_share_a_name_are_numbered():
    declared, other = ir.declare(ir.scratch("a", DType.i64, [A])), ir.index("a")
    block = ir.Block(
        (ir.Let(A, ir.ONE), declared, ir.Load(other, declared.buffer, (A,))), (other, A)
    )
    assert to_text(block) == text("""
        a: i64 = 1
        scratch a.1: i64[a]
        a.2: i64 = a.1[a]
        yield a.2, a
        """)


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        (call(builtins.ADD, A, call(builtins.ADD, B, ir.ONE)), "a + (b + 1)"),
        (call(builtins.POWER, ir.integer(-2), A), "(-2) ** a"),
        (call(builtins.NEGATE, call(builtins.MAX, A, B)), "-max(a, b)"),
        (call(builtins.INVERT, A), "~a"),
        (call(builtins.INVERT, call(builtins.LESS, A, B)), "not (a < b)"),
        (ir.Select(ir.TRUE, A, ir.Undefined(DType.i64)), "select(True, a, undefined)"),
        (ir.Cast(ir.Const(-0.0, DType.f32), DType.bf16), "bf16(-0.0)"),
        (ir.Read(1, "alpha", DType.f32), "args.alpha"),
        (ir.Read(1, "x_size", DType.i64, ir.Field.STRIDE, 2), "args[1].stride(2)"),
        (ir.Read(3, "pad_last", DType.i64, ir.Field.ITEM, -1), "args[3][-1]"),
        (ir.Read(2, "how", DType.bool, ir.Field.EQUALS, "up"), "equals(args[2], 'up')"),
    ],
)
def test_an_expression(expr, expected):
    assert Printer().expr(expr) == expected


def test_what_a_schedule_adds():
    keys, starts, order = (
        ir.declare(ir.scratch(name, DType.i64, [A], limit=B))
        for name in ("keys", "starts", "order")
    )
    i, j, key = (ir.Var(name, DType.i32) for name in ("i", "j", "key"))
    store = ir.Store(starts.buffer, (key,), ir.ONE, builtins.ADD, is_atomic=True)
    lanes = (
        ir.Load(key, keys.buffer, (j,), call(builtins.LESS, j, i)),
        replace(store, collides=frozenset([j, i])),
    )
    loop = ir.For(j, ir.ZERO, A, ir.Block(lanes), ir.Order.LANES)
    host = (
        keys,
        ir.Stage((i,), (call(builtins.ADD, A, ir.ONE),), ir.Block((loop,))),
        ir.Stage((), (), ir.Block()),
        ir.Invert((ir.Inverse(keys.buffer, starts.buffer, order.buffer),)),
        ir.Routine("fill", (order.buffer,), (ir.ZERO,)),
    )
    assert to_text(ir.Block(host)) == text("""
        scratch keys: i64[a] up to b
        stage(i: i32 < (a + 1)):
            for j: i32 in lanes(0, a):
                key: i32 = keys[j] where j < i
                starts[key] += 1  # atomic; collides along i, j
        stage():
            pass
        starts, order = invert(keys)
        runtime.fill(order, 0)
        """)


def test_a_stage_with_versions_shows_those_in_place_of_its_body():
    rows = ir.scratch("rows", DType.i64, [A])
    shared = replace(rows, space=ir.MemorySpace.SHARED)
    i, later = ir.index("i"), ir.index("later")
    store = ir.Store(shared, (i,), B, is_watched=True)
    body = (
        ir.Allocate(shared, home=rows),
        ir.Prefetch(rows, (i,), i, A),
        ir.LookAhead(later, rows, (i,)),
        ir.ForEachLane(ir.Block((ir.Let(B, later),)), (B,)),
        ir.Speculate(ir.Block((store,))),
    )
    versions = (
        ir.Version(ir.VersionKind.ROWS, (i,), (A,), ir.Block(body)),
        ir.Version(ir.VersionKind.SCALAR, (i,), (A,), ir.Block()),
    )
    schedule = ir.Schedule(vector_axes=(i,), inner_length=A)
    stage = ir.Stage((i,), (A,), ir.Block((store,)), schedule, versions)
    assert to_text(ir.Block((ir.Allocate(rows, (A,)), stage))) == text("""
        allocate global rows: i64[a]
        stage(i < a) schedule(vector_axes=[i], inner_length=a):
            version rows(i < a):
                allocate shared rows.1: i64 for rows
                prefetch rows[i] at i + 1 < a
                later: i64 = look_ahead(rows[i])
                b: i64 = for each lane:
                    b: i64 = later
                speculate:
                    rows.1[i] = b  # watched
            version scalar(i < a):
                pass
        """)
