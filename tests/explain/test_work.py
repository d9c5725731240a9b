"""What `opforge explain` says of a kernel's work, and that its advice helps."""

import re
import textwrap

import pytest

from opforge import project
from opforge.explain.cliffs import find_cliffs
from opforge.explain.growth import ONE, Formula, Kind, Symbol
from opforge.explain.report import explain
from opforge.explain.work import count_work
from opforge.ir.builtins import Target
from support.projects import write_project


@pytest.fixture
def checked(tmp_path):
    def check(body, arguments="Tensor x", order=0, keys=""):
        ops = f"""
        library: lib
        ops:
        - func: op({arguments}) -> Tensor
          types: {{T: f32}}
          grad_order: {order}
          {keys}
          kernel: |
        """
        body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
        return project.check(write_project(tmp_path, textwrap.dedent(ops) + body))

    return check


@pytest.fixture
def explained(checked):
    def sections(*op, **options):
        _, *parts = explain(*checked(*op, **options), "op").split("\n\n")
        return dict(part.split("\n", 1) for part in parts)

    return sections


def rows(*lines):
    """A kernel from x to result, with these lines in its grid over the rows."""
    head = "x: T[B, L]\nresult: T[B, L]\nfor b in grid(B):\n"
    return head + textwrap.indent("\n".join(lines), "    ")


def each(value, loop="grid"):
    return f"for t in {loop}(L):\n    result[b, t] = {value}"


RECURRENCE = "h = 0\nfor t in range(L):\n    h = {}\n    result[b, t] = h"
SEGMENTS = """
x: T[N]
offsets: i64[S + 1]
result: T[N] = 0
for s in grid(S):
    for t in range(offsets[s], offsets[s + 1]):
        result[t] = sum(x[u] for u in range(offsets[s], t + 1))
"""
STEPS = """
x: T[L, N]
result: T[L, N] = x
for t in range(1, L):
    for n in grid(N):
        result[t, n] = tanh(result[t - 1, (n + 1) % N])
"""
WINDOWS = """
x: T[B, L]
OL = (L - k) // stride + 1
result: T[B, OL]
for b, t in grid(B, OL):
    h = 0
    for u in range(k):
        h = tanh(h + x[b, t * stride + u])
    result[b, t] = h
"""
IMAGES = """
x: T[N, C, H, W]
result: T[C]
for c in grid(C):
    result[c] = sum(x[n, c, i, j] for n, i, j in grid(N, H, W))
"""
PICKED = """
x: T[N]
offsets: i64[S + 1]
result: T[S]
for s in grid(S):
    result[s] = sum(x[t * t] for t in range(offsets[s], offsets[s + 1]))
"""
HALVING = """
x: T[N]
result: T[N]
for n in grid(N):
    h, tries = x[n], 0
    while {}:
        h, tries = h / 2, tries + 1
    result[n] = h
"""


@pytest.mark.parametrize(
    ("body", "arguments", "line"),
    [
        (rows(each("2 * x[b, t]")), "", "writes result: B * L in parallel\n"),
        (
            rows("total = sum(x[b, u] for u in range(L))", each("x[b, t] / total")),
            "",
            "writes result: B * L in parallel\n",
        ),
        (
            rows(RECURRENCE.format("tanh(h + x[b, t])")),
            "",
            "writes result: B in parallel, L in order\n",
        ),
        (WINDOWS, ", int k, int stride", ": B * OL in parallel, k in order\n"),
        (STEPS, "", "writes result: N in parallel, in each of L launches\n"),
        (HALVING.format("h > 1 and tries < k"), ", int k", "parallel, k in order\n"),
        (HALVING.format("h > 1"), "", "N in parallel, len(h) in order\n"),
        (
            rows(RECURRENCE.format("h + x[b, t]").replace("range", "scan")),
            "",
            "writes result: B * L in parallel\n",
        ),
        (IMAGES, "", "writes result: C * H * N * W in parallel\n"),
        (IMAGES, "", "workspace f32[C * chunks]: total_parts\n"),
        (PICKED, ", Tensor offsets", "writes result: S * len(t) in parallel\n"),
        (SEGMENTS, ", Tensor offsets", "[quadratic in len(t)]\n"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_launch_has_a_formula(explained, body, arguments, line, device):
    assert line in explained(body, f"Tensor x{arguments}")[f"Work on {device}"] + "\n"


PAIRS = """
x: T[N]
y: T[M]
result: T[N]
{}
for n in grid(N):
    result[n] = max({} for m in range(M))
"""
TABLE = "gaps: T[N, M]\nfor n, m in grid(N, M):\n    gaps[n, m] = x[n] - y[m]"
CHANNELS = """
x: T[B, C, L]
result: T[B, C, L]
for b, c in grid(B, C):
    h = 0
    for t in {}(L):
        h = 0.5 * h + x[b, c, t]
        result[b, c, t] = h
"""
WINDOW = """
x: T[N]
y: T[M]
result: T[N]
for n in grid(N):
    last: T[{}]
    for m in range(M):
        last[m % 8] = x[n] * y[m]
    result[n] = last[n % 8]
"""


@pytest.mark.parametrize(
    ("slow", "warning", "advised"),
    [
        (
            rows(each("x[b, t] * 2", "range").replace("x[b, t]", "x[b, L - 1 - t]")),
            r"serial: B threads each take L steps.*\n.*loop over t with grid\(\)",
            rows(each("x[b, L - 1 - t] * 2")),
        ),
        (
            rows("h = 0\nfor u in range(L):\n    h += x[b, u]", each("h")),
            r"serial: B threads each take L steps.*\n.*loop over u as a reduction",
            rows("h = sum(x[b, u] for u in range(L))", each("h")),
        ),
        (
            rows(each("x[b, t] / sum(x[b, u] for u in range(L))")),
            r"quadratic: the work is B \* L\*\*2\n.*reduction over u once",
            rows("total = sum(x[b, u] for u in range(L))", each("x[b, t] / total")),
        ),
        (
            CHANNELS.format("range"),
            r"serial: B \* C threads each take L steps.*\n.*over t with scan\(\)",
            CHANNELS.format("scan"),
        ),
        (
            PAIRS.format(TABLE, "gaps[n, m]"),
            r"large: M \* N elements.* in gaps\n.*where they are used",
            PAIRS.format("", "x[n] - y[m]"),
        ),
        (
            WINDOW.format("M + 8"),
            r"large: M \* N elements.* in last\n.*static size",
            WINDOW.format("8"),
        ),
    ],
)
def test_a_cliff_is_gone_once_the_advice_is_followed(explained, slow, warning, advised):
    arguments = "Tensor x, Tensor y" if "y: " in slow else "Tensor x"
    assert re.search(warning, explained(slow, arguments)["Slow schedules"])
    kind = warning.partition(":")[0]
    assert f"{kind}:" not in explained(advised, arguments)["Slow schedules"]


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        (RECURRENCE.format("0.5 * h + x[b, t]"), "write the loop over t with scan()"),
        (RECURRENCE.format("tanh(h + x[b, t])"), "give each call a larger batch"),
        (each("sum(x[b, u] for u in range(t + 1))"), "over u in a scan() over t"),
    ],
)
def test_a_scan_is_advised_only_where_it_is_allowed(explained, body, advice):
    assert advice in explained(rows(body))["Slow schedules"]


def test_groups_of_axes_count_as_one_size(explained):
    along = """
    x: T[*A, L @ dim, *Z]
    result: T[*A, L, *Z]
    for a, z in grid(A, Z):
        h = 0
        for t in range(L):
            h = tanh(h + x[a, t, z])
            result[a, t, z] = h
    """
    slow = explained(along, "Tensor x, int dim")["Slow schedules"]
    assert "serial: A * Z threads each take L steps" in slow


def test_the_partial_sums_of_a_few_points_are_not_large(explained):
    many = " + ".join(f"sum(x[b, u] * {k} for u in range(L))" for k in range(2, 20))
    body = f"x: T[B, L]\nresult: T[B]\nfor b in grid(B):\n    result[b] = {many}"
    sections = explained(body)
    assert "[18 * B * chunks]: total_parts" in sections["Work on cuda"]
    assert sections["Slow schedules"] == "  none"


def test_a_derived_kernel_gets_advice_that_the_author_can_follow(explained):
    slow = explained(STEPS, order=1)["Slow schedules"]
    assert re.search(r"forward: each iteration .*\n +to avoid it, put the loop", slow)
    assert re.search(r"backward.*: each iteration .*\n +to avoid it, state the", slow)


def test_a_backward_in_strips_counts_as_a_whole(explained):
    body = """
    x: T[B, L]
    result: T[B]
    for b in grid(B):
        p, q, r = 0, 0, 0
        for t in range(L):
            p, q, r = tanh(q + x[b, t]), tanh(r * p), tanh(p + q * r)
        result[b] = p
    """
    sections = explained(body, order=1)
    work, slow = sections["Work on cuda"], sections["Slow schedules"]
    assert "grad_x in strips: B in parallel, L in order" in work
    assert "quadratic" not in slow and "is a launch" not in slow


def test_work_that_needs_every_pair_is_marked_and_gets_no_advice(explained):
    sections = explained(rows(each("sum(abs(x[b, u] - x[b, t]) for u in range(L))")))
    assert "B * L**2 in parallel  [quadratic in L]" in sections["Work on cuda"]
    assert sections["Slow schedules"] == "  none"


def test_a_backward_is_held_to_its_forward(checked):
    def work(body):
        _, [op] = checked(rows(body))
        [(program, plan)] = op.plans.items()
        return program, count_work(program, plan.launches[Target.CUDA], frozenset())

    _, linear = work(each("x[b, t]"))
    program, square = work(each("sum(x[b, u] * x[b, t] for u in range(L))"))
    [cliff] = find_cliffs(program, square, Target.CUDA, [linear])
    assert cliff.reason.endswith("B * L**2, and the forward's is linear in L")
    assert not list(find_cliffs(program, square, Target.CUDA, [square]))


def test_workspaces_are_listed_with_their_sizes(explained):
    scatter = """
    x: T[E, D]
    index: i64[E]
    result: T[E, D] = 0
    for e, d in grid(E, D):
        result[index[e], d] = x[e, d]
    """
    sections = explained(scatter, "Tensor x, Tensor index")
    assert "workspace i64[E]: keys" in sections["Work on cuda"]
    assert "workspace" not in sections["Work on cpu"]
    work = explained(PAIRS.format(TABLE, "gaps[n, m]"), "Tensor x, Tensor y")
    assert "workspace T[M * N]: gaps" in work["Work on cpu"]


def test_variants_are_told_apart_by_their_static_sizes(explained):
    body = rows(RECURRENCE.format("tanh(h + x[b, t])"))
    work = explained(body, keys="static: {L: [24, any]}")["Work on cuda"]
    assert "(L 24):\n    writes result: B in parallel, 24 in order" in work
    assert "(L any):\n    writes result: B in parallel, L in order" in work


def test_a_formula_keeps_its_leading_terms():
    n, d, k = (Formula.of(Symbol(Kind.SIZE, name)) for name in "NDK")
    assert str(((n + ONE) * (d + d - ONE) + k).leading()) == "2 * D * N + K"
    assert str((n * n + n) / (d + d)) == "N / 2 / D + N**2 / 2 / D"
