"""The integer rules at their narrowest types, against torch and Python's integers."""

import math
import random
import textwrap
from itertools import product

import pytest
import torch

from opforge import ir, project
from opforge.frontend.environment import environment
from opforge.frontend.kernel.variants import lower_kernel
from opforge.ir import interpreter, kernel_interpreter
from opforge.ir.interpreter import CheckFailed
from opforge.ir.kernel_interpreter import Array
from opforge.spec.diagnostics import Report, UserError
from opforge.spec.dtypes import DType
from opforge.spec.loader import load
from support.diagnostics import one_op
from support.gradients import assert_differentiates, derived_ops
from support.kernels import FAILED, assert_agrees, kernel_op, planned
from support.projects import write_project
from support.range_cases import HIGHEST, LOWEST, SHORT_RANGES, wrapped


def pointwise(folder, body, dtype, arguments="Tensor x"):
    ops = one_op(body, f"f({arguments}) -> Tensor", dtype)
    entry = "- {name: f, x: non_differentiable}" if "f" in dtype else None
    [op] = project.check(write_project(folder, ops, entry))[1]
    function = op.forward.variants[0].function
    return lambda *given: interpreter.run(function, given)[0]


def kernel(folder, body, arguments="Tensor x, Tensor ids", types="{T: i64}"):
    """Gives the result or FAILED, on which the interpreter and every plan agree."""
    ops = kernel_op(body, f"f({arguments}) -> Tensor", types)
    program, plan, _ = planned(folder, ops)

    def run(*given):
        given = [Array.of([len(a)], a) if isinstance(a, list) else a for a in given]
        outcome = assert_agrees(program, plan, given, random.Random(0))
        return outcome if outcome == FAILED else outcome["result"].flat()

    run.program = program
    return run


def edges(dtype):
    values = dtype.range
    wanted = (values[0], values[0] + 1, -3, -1, 0, 1, 2, 7, 8, 100, values[-1])
    return [value for value in dict.fromkeys(wanted) if value in values]


NARROW = [DType.u8, DType.i8, DType.i16]
# Each is both the language and torch.
EXPRESSIONS = [
    *(
        f"a {op} b"
        for op in ["+", "-", "*", "&", "|", "^", "<", "<=", "==", "!=", "<<", ">>"]
    ),
    *("a // (b | 2)", "a % (b | 2)", "a ** (b & 7)", "min(a, b)", "max(a, b)"),
    *("abs(a)", "-a", "~a", "a ** 2", "a ** 5", "a // 4", "a % 4", "a // 7", "a % 7"),
    *("a + 100", "100 - a", "a * 3 // 2", "a >> 1", "1 << a", "a < 0.5", "a / 4 > b"),
    *("fmod(a, b | 2)", "(a > 0) * b", "(a > 0) & (b > 0)", "~(a > 0)"),
]


@pytest.mark.parametrize(("first", "second"), list(product(NARROW, NARROW)), ids=str)
def test_narrow_arithmetic_is_torchs(tmp_path, first, second):
    stores = (f"result[e, {at}] = {text}" for at, text in enumerate(EXPRESSIONS))
    body = (
        f"x: {first}[E]\ny: {second}[E]\nresult: i64[E, {len(EXPRESSIONS)}] = 0\n"
        "for e in range(E):\n  a, b = x[e], y[e]\n  " + "\n  ".join(stores)
    )
    ops = kernel_op(body, "f(Tensor x, Tensor y) -> Tensor")
    columns = list(zip(*product(edges(first), edges(second)), strict=True))
    arrays = [Array.of([len(column)], column) for column in columns]
    library = load(write_project(tmp_path, ops), report := Report())
    lowered = lower_kernel(environment(library, report), library.ops[0], report)
    result = kernel_interpreter.run(lowered.variants[0].program, arrays)["result"]
    found = torch.tensor(result.flat()).view(result.shape)
    names = {"min": torch.minimum, "max": torch.maximum, "fmod": torch.fmod}
    for name, column, dtype in zip("ab", columns, (first, second), strict=True):
        names[name] = torch.tensor(column, dtype=getattr(torch, dtype.torch_name))
    for at, text in enumerate(EXPRESSIONS):
        assert found[:, at].tolist() == eval(text, names).long().tolist(), text


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize(
    "text",
    [
        *("x < 256", "x > -1", "x == 65536", "x != -40000", "0 <= x < 2**40"),
        *("x // 70000 == -1", "x % 70000 > 300", "x % -70000 < 0", "x in (-1, 65537)"),
        *("max(x, -70000) == x", "min(x, 70000) == x", "x >> 70000 == 0"),
    ],
)
def test_a_literal_that_does_not_fit_keeps_its_value(tmp_path, dtype, text):
    run = pointwise(tmp_path, f"return {text}", str(dtype))
    assert [run(x) for x in edges(dtype)] == [
        eval(text, {"x": x}) for x in edges(dtype)
    ]


@pytest.mark.parametrize(
    "body",
    [
        "total = sum(x for _ in range(300))",
        "total = sum(x for _ in range(3))",
        "total = sum((x, x, x))",
        "total = sum([x for _ in (1, 2)])",
        "total = sum((x > 0,)) - 2",
        "total = prod((x, x, x))",
        "total = prod(x for _ in range(4))",
        "total = 0\nfor _ in range(300):\n  total += x",
        "total = 0\nfor _ in range(300):\n  total = x + total",
        "total = 200\nfor c in (x, x):\n  total -= c",
        "total = 1\nfor _ in range(4):\n  if x:\n    total *= x",
        "total, n = 0, 0\nwhile n < 3:\n  total, n = total * 10 + x, n + 1",
    ],
)
@pytest.mark.parametrize(("dtype", "x"), [("u8", 255), ("i8", -128), ("i16", 32767)])
def test_a_sum_or_a_product_of_integers_is_an_i64(tmp_path, body, dtype, x):
    names = {"x": x, "prod": math.prod}
    exec(body, names)
    test = f"{body}\nreturn i64(total) == {names['total']}"
    assert pointwise(tmp_path, test, dtype)(x) == 1
    head = f"x0: {dtype}[N]\nresult: i64[()]\nx = x0[0]\n"
    run = kernel(tmp_path, f"{head}{body}\nresult[()] = total", "Tensor x0")
    assert run([x]) == [names["total"]]


@pytest.mark.parametrize(
    "body",
    [
        "y = -1\nfor _ in range(x):\n  y = max(y, x)",
        "y = 1000\nfor _ in range(x):\n  y = min(y, x)",
        "y = x\nfor _ in range(x):\n  y = -1",
        "p = (-1, 0)\nfor _ in range(x):\n  p = (max(p[0], x), x)\ny = p[0]",
    ],
)
def test_a_loop_carries_a_literal_that_does_not_fit(tmp_path, body):
    run = pointwise(tmp_path, f"{body}\nreturn (i64(y) + 1) // 4", "u8")
    for x in (0, 7, 250):
        exec(body, names := {"x": x})
        assert run(x) == (names["y"] + 1) // 4


def test_a_total_that_starts_with_a_type_keeps_it(tmp_path):
    body = "total = T(0)\nfor _ in range(300):\n  total += x\nreturn total // 2"
    assert pointwise(tmp_path, body, "u8")(255) == 76500 % 256 // 2


@pytest.mark.parametrize(
    "body",
    [
        "result[0] = x[ids[0] + ids[1]]",
        "result[0] = x[ids[1] * 3]",
        "result[0] = x[ids[2] * 257]",
        "result[0] = x[ids[2] + 256]",
        "result[0] = x[ids[2] << 8 | ids[2]]",
        "result[0] = x[abs(ids[2] - ids[0])]",
        "result[0] = x[ids[2] * 17 * 17]",
        "result[0] = x[(ids[2] + ids[2]) ** 8]",
        "result[0] = x[(ids[0] + ids[1]) // 2]",
        "result[0] = x[i64(ids[0] + ids[1])]",
        "result[0] = x[i16(ids[0] * ids[1]) * 9 // 1000]",
        "result[0] = x[sum(ids[e] * 2 for e in range(1, E))]",
        "j = ids[0] + ids[1]\nresult[0] = x[j] + j",
        "def at(a, b):\n  return a + b\nresult[0] = x[at(ids[0], ids[1])]",
        "j = ids[0] + ids[1] if ids[2] else ids[0]\nresult[0] = x[j]",
        "j = ids[2]\nfor e in range(2):\n  j += ids[e]\nresult[0] = x[j]",
        "if ids[0] + ids[0] < N:\n  result[0] = x[ids[0] + ids[0]] + 1",
        "t: i64[1]\nt[0] = ids[0] + ids[1]\nresult[0] = x[t[0]]",
        "result[0] = sum(x[j] for j in range(ids[0], ids[0] + ids[2] * 99))",
        "for j in range(ids[0] + ids[1]):\n  result[0] += 1",
        "j = 0\nwhile j < ids[0] + ids[1]:\n  result[0] += x[j]\n  j += 1",
        "result[0] = sum(1 for j in range(N) if ids[0] <= j < ids[0] + ids[1])",
        "for j in range(ids[0] + ids[1]):\n  if j > 400:\n    break\n  result[0] += 1",
    ],
)
def test_an_index_made_of_bytes_is_pythons(tmp_path, body):
    x, ids = list(range(0, 960, 3)), [200, 100, 1]
    names = {"x": x, "ids": ids, "result": [0], "t": [0], "N": len(x), "E": len(ids)}
    exec(body.replace("t: i64[1]\n", ""), names | {"i64": int, "i16": int})
    run = kernel(tmp_path, f"x: i64[N]\nids: u8[E]\nresult: i64[1] = 0\n{body}")
    assert run(x, ids) == names["result"]


def test_a_size_made_of_a_byte_is_pythons(tmp_path):
    body = """
    x: u8[E]
    top = max(x[e] for e in range(E))
    result: i64[top + 1] = 0
    for e in grid(E):
        result[x[e]] += 1
    """
    assert kernel(tmp_path, body, "Tensor x")([255, 0]) == [1, *[0] * 254, 1]


def test_a_pointwise_bound_or_tuple_subscript_does_not_wrap(tmp_path):
    assert pointwise(tmp_path, "return len(range(x + 1)) // 2", "u8")(255) == 128
    with pytest.raises(CheckFailed, match="out of range"):
        pointwise(tmp_path, "return (5, 6)[x + 1]", "u8")(255)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("x[u8(ids[0] + ids[1])]", 44),
        ("x[ids[0]] + (ids[0] + ids[1]) // 2", 222),
        ("x[~ids[0]]", 55),
        ("ids[0] + ids[1] < x[45]", 1),
    ],
)
def test_other_arithmetic_on_bytes_still_wraps(tmp_path, value, expected):
    body = f"x: i64[N]\nids: u8[E]\nresult: i64[1]\nresult[0] = {value}"
    assert kernel(tmp_path, body)(list(range(256)), [200, 100]) == [expected]


@pytest.mark.parametrize(
    "subscript",
    [
        *("a * 4194304", "a * b", "a + b", "a - b + 1", "(a + 1) % N", "a * b // 4"),
        *("min(max(a + b, 0), N - 1)", "(a << 2) + 1", "abs(a) % N", "-a % N"),
        *("a * b % N if b > 0 else 0", "(i * a + b) % N", "(i - a) % N", "a**3 % N"),
    ],
)
@pytest.mark.parametrize("source", ["p[0], p[1]", "m, n"])
def test_i64_overflow_in_a_subscript_is_never_a_value(tmp_path, subscript, source):
    body = f"""
    x: i64[N]
    p: i64[2]
    result: i64[3]
    for i in grid(3):
        a, b = {source}
        result[i] = x[{subscript}]
    """
    run, x = kernel(tmp_path, body, "Tensor x, Tensor p, int m, int n"), list(range(7))
    values = (0, 1, -1, 4, 2**42, 2**62, HIGHEST, LOWEST)
    for a, b in product(values, values):
        exact = [eval(subscript, {"a": a, "b": b, "i": i, "N": 7}) for i in range(3)]
        found = run(x, [a, b], a, b)
        is_small = max(abs(a), abs(b)) < 5
        if found != FAILED or (is_small and set(exact) <= set(x)):
            assert found == exact, (a, b)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("sum(x[j] for j in range(max(i - k, 0), i + 1))", [1, 3, 7]),
        ("x[i + k] if k < N else 0", [0, 0, 0]),
        ("x[ids[i] * 2] if ids[i] < 2 else 0", [1, 0, 4]),
        ("x[ids[i] * k & 1]", [1, 2, 2]),
    ],
)
def test_a_huge_number_that_wraps_no_subscript_is_accepted(tmp_path, value, expected):
    head = "x: i64[N]\nids: i64[N]\nresult: i64[N]\nfor i in grid(N):\n"
    run = kernel(
        tmp_path, f"{head}  result[i] = {value}", "Tensor x, Tensor ids, int k"
    )
    assert run([1, 2, 4], [0, HIGHEST, 1], HIGHEST) == expected


@pytest.mark.parametrize(
    "subscript",
    ["i * N + 1", "ids[i] + 1", "ids[i] - i", "small[i] * N + i", "i * k + k"],
)
def test_common_subscripts_get_no_overflow_check_in_their_loop(tmp_path, subscript):
    head = "x: i64[N]\nids: i64[N]\nsmall: i32[N]\nresult: i64[N]\nfor i in grid(N):\n"
    arguments = "Tensor x, Tensor ids, Tensor small, int k"
    body = kernel(
        tmp_path, f"{head}  result[i] = x[{subscript}]", arguments
    ).program.body
    assert not any(isinstance(s, ir.Check) for s in ir.within(body.statements[-1]))


@pytest.mark.parametrize(
    "lines",
    [
        "j = sum(ids[e] * 4 for e in range(2))",
        "j = 0\nfor e in range(2):\n  j = j * 4 + ids[e]",
        "j = 0\nfor e in range(2):\n  j += ids[e] * 4\n  if j > N:\n    break",
        "j = i64(f64(ids[0])) * 4",
    ],
)
def test_overflow_is_found_through_loops_and_floats(tmp_path, lines):
    head = "x: i64[N]\nids: i64[2]\nresult: i64[()]\n"
    run = kernel(tmp_path, f"{head}{lines}\nresult[()] = x[j]")
    assert run(list(range(9)), [1, 0]) == [4]
    assert run(list(range(9)), [2**62, 0]) == FAILED


def test_a_hash_that_a_loop_carries_may_wrap(tmp_path):
    body = """
    x: i64[N]
    ids: i64[E]
    result: i64[()]
    h = 0
    for e in range(E):
        h = h * 31 + ids[e]
    result[()] = x[h % N]
    """
    expected = wrapped(sum(99 * 31**power for power in range(20))) % 7
    assert kernel(tmp_path, body)(list(range(7)), [99] * 20) == [expected]


def test_a_scalar_in_a_subscript_does_not_wrap(tmp_path):
    body = "x: i64[N]\nids: T[E]\nresult: i64[()]\nresult[()] = x[ids[0] + a * 2]"
    run = kernel(tmp_path, body, "Tensor x, Tensor ids, Scalar a", "{T: u8}")
    assert run(list(range(320)), [10], 150) == [310]


def test_a_long_chain_of_choices_gets_a_check_for_each(tmp_path):
    body = """
    x: i64[N]
    ids: i64[2]
    result: i64[()]
    low, high = ids[0], ids[1]
    for _ in tuple(range(24)):
        middle = (low + high) // 2
        low, high = (middle, high) if x[middle] <= 50 else (low, middle)
    result[()] = low
    """
    assert kernel(tmp_path, body)(list(range(0, 99, 7)), [0, 14]) == [7]


def test_a_size_that_overflows_is_an_error(tmp_path):
    run = kernel(tmp_path, "x: i64[N]\nresult: i64[n * 4] = 0", "Tensor x, int n")
    assert (run([], 1), run([], 2**62)) == ([0] * 4, FAILED)


def test_a_bound_that_is_no_i64_is_a_mistake(tmp_path):
    with pytest.raises(UserError, match="9223372036854775808 does not fit in i64"):
        pointwise(tmp_path, "return len(range(x, 2**63))", "i64")


@pytest.mark.parametrize(
    "body",
    [
        "y = x * 2 ** -n",
        "y = 2 ** -n",
        "y = x / 10**n",
        "y = x * (1 - 2 ** -n)",
        "y = x * (n * 3 ** (n - 5))",
        "y = x * (2 ** -n) ** 2",
        "y = x * (-1) ** n",
        "step = 2 ** -n\ny = max(x, step) + step",
        "step = 2 ** -n if n else n\ny = x * step",
        "y = 2 ** -n\nfor _ in range(3):\n  y *= x",
        "y = sum(x * 2 ** -k for k in range(n))",
        "y = sum([x * 2 ** -k for k in range(3)])",
    ],
)
def test_a_power_of_integers_is_pythons_where_it_meets_a_float(tmp_path, body):
    run = pointwise(tmp_path, f"{body}\nreturn y", "f64", "Tensor x, int n")
    for n in (-70, -3, 0, 3, 70):
        exec(body, names := {"x": 1.5, "n": n})
        assert run(1.5, n) == pytest.approx(names["y"], rel=1e-15, abs=0), n


@pytest.mark.parametrize(
    "value", ["x * 2**n", "x**n", "i64(2**n)", "floor(2**n)", "x % 2**n", "2**n > x"]
)
def test_a_negative_exponent_is_an_error_where_an_integer_is_needed(tmp_path, value):
    run = pointwise(tmp_path, f"return {value}", "i64", "Tensor x, int n")
    assert run(5, 3) == eval(value, {"x": 5, "n": 3, "i64": int, "floor": int})
    with pytest.raises(CheckFailed, match="the exponent is negative"):
        run(5, -3)


@pytest.mark.parametrize("value", ["2 ** -e", "2.0 ** (e - 127)", "2 ** (e * 3)"])
def test_an_exponent_from_a_byte_does_not_wrap(tmp_path, value):
    body = f"x: u8[N]\nresult: f64[()]\ne = x[0]\nresult[()] = {value}"
    assert kernel(tmp_path, body, "Tensor x")([100]) == [eval(value, {"e": 100})]


def test_a_negative_exponent_on_a_side_not_taken_is_no_error(tmp_path):
    run = pointwise(tmp_path, "return 2**x if x >= 0 else x", "i8")
    assert (run(3), run(-3)) == (8, -3)


@pytest.mark.parametrize(
    ("declared", "types"),
    [
        ("x: f64[N]\nresult: f64[1]", "{T: floats}"),
        ("x: i64[N]\nresult: f64[1]", "{T: floats}"),
        ("x: I[N]\nresult: f64[1]", "{I: i32}"),
        ("x: T[N]\nresult: f64[1]", "{T: f32}"),
        ("x: A[N]\nresult: B[1]", "{A: f32, B: f64}"),
    ],
)
@pytest.mark.parametrize(
    "value", ["x[0] / sqrt(N)", "1 / N", "N * 0.1", "N * a", "exp(-a * N)", "N ** -1"]
)
def test_a_kernel_with_an_f64_tensor_computes_in_f64(tmp_path, declared, types, value):
    body = f"{declared}\nresult[0] = {value}"
    run = kernel(tmp_path, body, "Tensor x, float a", types)
    names = {"x": [1], "N": 3, "a": 0.1, "sqrt": math.sqrt, "exp": math.exp}
    assert run([1, 1, 1], 0.1) == [eval(value, names)]


LOOPS = [
    "total = 0\nfor i in OVER:\n  total += i + 1000",
    "total = 0\nfor i in OVER:\n  if total == 1:\n    break\n  total += i + 1000",
    "total = sum(i + 1000 for i in OVER)",
    "total = len(OVER)",
]


def in_python(loop, over, bounds):
    exec(loop.replace("OVER", over), names := dict(zip("abc", bounds, strict=True)))
    return wrapped(names["total"])


@pytest.mark.parametrize("loop", LOOPS)
def test_a_pointwise_range_is_pythons(tmp_path, loop):
    body = loop.replace("OVER", "range(a, b, c)") + "\nreturn total"
    run = pointwise(tmp_path, body, "i64", "Tensor a, Tensor b, int c")
    for bounds in SHORT_RANGES:
        assert run(*bounds) == in_python(loop, "range(a, b, c)", bounds), bounds


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("step", ["c", "1", "-1", "2**62"])
@pytest.mark.parametrize("source", ["", "a, b, c = p[0], p[1], p[2]\n"])
def test_a_kernels_range_is_pythons(tmp_path, loop, step, source):
    over = f"range(a, b, {step})"
    body = f"p: i64[3]\nresult: i64[()]\n{source}{loop}\nresult[()] = total + 0 * p[0]"
    run = kernel(tmp_path, body.replace("OVER", over), "Tensor p, int a, int b, int c")
    for bounds in SHORT_RANGES:
        if bounds[2] == eval(step, {"c": bounds[2]}):
            assert run(list(bounds), *bounds) == [in_python(loop, over, bounds)], bounds


@pytest.mark.parametrize("over", ["range(a, b)", "range(a, b, c)"])
def test_a_grid_and_a_reduction_of_data_over_such_a_range(tmp_path, over):
    body = f"""
    x: i64[N]
    result: i64[N] = 0
    for i in grid({over}):
        result[i % N] += 1
    result[0] += 10 * sum(x[i % N] for i in {over})
    """
    run = kernel(tmp_path, body, "Tensor x, int a, int b, int c")
    for a, b, c in SHORT_RANGES:
        if c == 1 or "c" in over:
            cells = [i % 3 for i in range(a, b, c)]
            expected = [cells.count(0) + 10 * sum(cells), *map(cells.count, (1, 2))]
            assert run([0, 1, 2], a, b, c) == expected, (a, b, c)


@pytest.mark.parametrize(
    "bounds",
    [
        (2, 5, HIGHEST),
        (0, HIGHEST, 2**62),
        (-(2**62), 2**62 + 1, 2**62),
        (5, 2, LOWEST),
    ],
)
def test_a_range_of_literals_is_pythons(tmp_path, bounds):
    loop = f"total = 0\nfor i in range{bounds}:\n  total += 1\n"
    expected = len(range(*bounds))
    assert pointwise(tmp_path, f"{loop}return total", "i64")(0) == expected
    body = f"x: i64[N]\nresult: i64[()]\n{loop}result[()] = total"
    assert kernel(tmp_path, body, "Tensor x")([]) == [expected]


@pytest.mark.parametrize(
    ("over", "rest"),
    [
        ("range(a, b, c)", ""),
        ("range(a, b, c)", "if i % 2:\n  break"),
        ("range(a, b)", ""),
        ("reversed(range(n + N - abs(a % 2)))", ""),
        ("range(2 * N)", "if x[(i + a // 8) % N] > 0.5:\n  break"),
    ],
)
def test_the_derivatives_of_a_scan_over_such_a_range(tmp_path, over, rest):
    step = textwrap.indent(f"state = sin(state * x[i % N])\n{rest}", "    ")
    body = (
        "x: T[N]\nresult: T[N]\nfor n in grid(N):\n  state = x[n]\n"
        f"  for i in {over}:\n{step}\n  result[n] = state"
    )
    schema = "f(Tensor x, int a, int b, int c) -> Tensor"
    ops = derived_ops(tmp_path, kernel_op(body, schema, "{T: f64}"))
    chosen = [r for r in SHORT_RANGES if "c" in over or r[2] == 1]
    for bounds in random.Random(0).sample(chosen, 25):
        arguments = [Array.of([2], [0.3, 0.9]), *bounds]
        assert_differentiates(ops, arguments, random.Random(0))


def test_a_loop_that_could_never_end_is_an_error_and_not_skipped(tmp_path):
    body = "x: i64[N]\nresult: i64[()]\nresult[()] = sum(x[0] for i in range(a, b))"
    assert kernel(tmp_path, body, "Tensor x, int a, int b")([1], LOWEST, 1) == FAILED
