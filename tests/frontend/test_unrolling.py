"""Which loops with constant bounds unroll, and that both ways give Python's result."""

import random

import pytest

from opforge import ir
from opforge.frontend.environment import environment
from opforge.frontend.kernel.variants import lower_kernel
from opforge.ir import kernel_interpreter
from opforge.ir.kernel_interpreter import Array
from opforge.spec.diagnostics import Report
from opforge.spec.loader import load
from support.diagnostics import diagnostics, one_op
from support.kernels import assert_agrees, kernel_op, planned
from support.projects import write_project

X = [(7 * i) % 31 - 15 for i in range(130)]
WEIGHTS = "w = (3, -1, 4, 1, -5, 9, 2)"


def reading(lines):
    """A kernel that runs `lines` for each of two points, and stores their `v`."""
    body = "".join(f"  {line}\n" for line in lines.split(";"))
    text = f"x: T[N]\nresult: T[2]\nfor i in grid(2):\n{body}  result[i] = v"
    return kernel_op(text, "f(Tensor x) -> Tensor")


def as_python(lines):
    def point(i):
        exec(lines.replace(";", "\n"), names := {"x": X, "i": i})
        return names["v"]

    return [point(0), point(1)]


def lowered(folder, ops):
    """The program alone, since planning a long one is slow."""
    library = load(write_project(folder, ops), report := Report())
    kernel = lower_kernel(environment(library, report), library.ops[0], report)
    return kernel.variants[0].program


def count(program, kind):
    return sum(isinstance(statement, kind) for statement in ir.walk(program.body))


def stencil(side, term="x[i + 8 * a + b]"):
    return f"v = sum({term} for a in range({side}) for b in range({side}))"


@pytest.mark.parametrize(
    ("lines", "loads"),
    [
        (stencil(3), 9),
        (stencil(4), 1),
        (stencil(7), 1),
        ("v = sum(x[a + 5 * b] for a in range(3) for b in range(4))", 12),
        ("v = max(x[a + 7 * b] for a in range(7) for b in range(7) if a != b + i)", 1),
        # A long loop never unrolls, so it takes nothing from the budget.
        ("v = sum(x[a + b] for a in range(100) for b in range(3))", 3),
        # Helpers, tuples and comprehensions share it.
        (
            "def row(a): return sum(x[7 * a + b] for b in range(7));"
            "v = sum(row(a) for a in range(7))",
            1,
        ),
        ("v = sum(x[a + b] for a in (0, 10, 20, 30, 40) for b in range(5))", 5),
        ("v = [sum(x[a + b] for b in range(5)) for a in range(5)][3]", 5),
        # Arithmetic takes nothing from it.
        (
            f"{WEIGHTS};def f(y): return sum([c * y for c in w]);"
            "v = sum(f(x[a]) for a in range(8))",
            8,
        ),
        # Only the loops whose indices must be constants unroll.
        (f"{WEIGHTS};{stencil(7, 'w[b] * x[8 * a + b]')}", 7),
        (f"{WEIGHTS};{stencil(7, 'w[a] * w[b] * x[8 * a + b]')}", 49),
        (f"{WEIGHTS};def f(k): return w[k - 7];{stencil(7, 'f(a) * x[a + b]')}", 7),
        (stencil(4, "len([0 for _ in range(a)]) * x[a + b]"), 4),
        # A helper's parameter may be a tensor or a tuple.
        ("def f(t):;  s = 0;  for k in range(40): s += t[k];  return s;v = f(x)", 1),
        ("def f(t):;  s = 0;  for k in range(4): s += t[k];  return s;v = f(x)", 4),
        (
            "def f(t):;  for k in range(20):;    if k == 1: s = t[k];"
            "    elif k > 1: u = t[k];  return s;v = f(x)",
            19,
        ),
    ],
)
def test_loops_unroll_within_one_budget(tmp_path, lines, loads):
    program = lowered(tmp_path, reading(lines))
    assert count(program, ir.Load) == loads
    result = kernel_interpreter.run(program, [Array.of([len(X)], X)])["result"]
    assert result.flat() == as_python(lines)


def test_a_stencil_that_stays_a_loop_is_planned_as_it_means(tmp_path):
    program, plan, _ = planned(tmp_path, reading(stencil(7)))
    found = assert_agrees(program, plan, [Array.of([len(X)], X)], random.Random(0))
    assert found["result"].flat() == as_python(stencil(7))


def test_an_error_in_a_loop_on_trial_is_reported_once(tmp_path):
    [(_, _, place, message)] = diagnostics(tmp_path, reading(stencil(7, "x[a, b]")))
    assert place == "x[a, b]" and "takes 1 subscript" in message


def test_a_wrong_constant_is_reported_though_a_trial_meets_it_first(tmp_path):
    body = "total = 0\nfor i in range(x):\n    total += BAD\nreturn total"
    ops = one_op(body, helpers="BAD = 1 // 0")
    [(_, _, place, message)] = diagnostics(tmp_path, ops)
    assert place == "1 // 0" and "division by zero" in message


def test_a_name_that_an_early_break_skips_cannot_be_read(tmp_path):
    lines = "for c in (1, 2):;  if c == 2: y = x + 1;  elif x: break;return y"
    [(_, _, place, message)] = diagnostics(tmp_path, one_op(lines.replace(";", "\n")))
    assert place == "y" and "ends early" in message


def storing(stores, form):
    """Each store takes a factor from a tuple, so that a loop over them must unroll."""
    store = "result[n, {0}] = x[n, {0}] * w[{0} % 7] + total"
    if form == "unrolled":
        lines = [f"for k in range({stores}): {store.format('k')}"]
    else:
        lines = [store.format(k) for k in range(stores)]
    # The loop around them is lowered on trial until `total` has its type.
    body = "".join(f"  {line}\n" for line in lines)
    return kernel_op(
        f"x: T[N, M]\nresult: T[N, {stores}] = 0\n{WEIGHTS}\ntotal = 0\n"
        f"for n in range(N):\n{body}  total += x[n, 0]",
        "f(Tensor x) -> Tensor",
        "{T: f32}",
    )


@pytest.mark.parametrize("form", ["written", "unrolled"])
def test_a_thousand_stores_are_lowered(tmp_path, form):
    assert count(lowered(tmp_path, storing(1000, form)), ir.Store) == 1000


@pytest.mark.parametrize(
    ("stores", "limit"),
    [(2600, "5,000 loads and stores"), (10**9, "50,000 operations")],
)
def test_too_much_unrolling_is_refused_with_advice(tmp_path, stores, limit):
    [(_, _, _, message)] = diagnostics(tmp_path, storing(stores, "unrolled"))
    assert f"the limit is {limit}; use a loop over range()" in message
