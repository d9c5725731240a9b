"""Plain stores that may meet: through indices, of one constant, and within segments."""

import random

import pytest

from opforge import ir
from opforge.ir.builtins import Target
from opforge.ir.interpreter import CheckFailed
from opforge.ir.kernel_interpreter import Array
from opforge.lower.races import insert_offset_checks
from opforge.spec.diagnostics import UserError
from support.gradients import Kink, assert_differentiates, derived_ops, random_like
from support.kernels import FAILED, assert_agrees, kernel_op, planned
from support.plan_machine import Bounded, PlanMachine
from support.store_kernels import random_store_kernel, store_arguments, store_op

COPY = "result: T[S, D] = self;"
ROWS = COPY + "for n, d in grid(N, D):;  "
SEGMENTS = COPY + "for g, d in grid(G, D):;  "

# Each with the number of elections on a GPU.
DIRECTED = {
    "rows": (ROWS + "result[a[n], d] = x[n, d] * x[n, d]", 1),
    "elements": (ROWS + "result[b[n, d], d] = x[n, d]", 1),
    "paged": (ROWS + "result[a[n // 2] // 2 * 2 + n % 2, d] = x[n, d]", 1),
    "masked": (ROWS + "if x[n, d] > 0:;    result[a[n], d] = x[n, d]", 1),
    "two tensors": (
        "t: T[S, D] = 0;" + ROWS + "if a[n] >= 0:;    result[a[n], d] = x[n, d]"
        ";    t[a[n], d] = 2 * x[n, d]"
        ";for s, d in grid(S, D):;  result[s, d] *= t[s, d]",
        1,
    ),
    "two stores": (
        COPY + "for n in grid(N):;  for d in grid(D):;    result[a[n], d] = x[n, d]"
        ";  for e in range(D):;    result[b[n, 0], e] = -x[n, e]",
        1,
    ),
    "after a fill": (
        "result: T[S, D];for d in grid(D):;  for s in grid(S):"
        ";    result[s, d] = self[s, d];  for n in grid(N):"
        ";    result[b[n, d], d] = x[n, d]",
        1,
    ),
    "read by its own point": (
        "t: T[S, D] = self;result: T[D];for d in grid(D):;  for n in grid(N):"
        ";    t[b[n, d], d] = x[n, d]"
        ";  result[d] = sum(t[s, d] ** 2 for s in range(S))",
        0,
    ),
    "beside a sum": (
        "t: T[S, D] = 0;" + ROWS + "result[a[n], d] = x[n, d];  t[a[n], d] += x[n, d]"
        ";for s, d in grid(S, D):;  result[s, d] *= t[s, d]",
        1,
    ),
    "counted": (
        COPY + "for d in grid(D):;  for i in grid(2):;    k = i;    for n in range(N):"
        ";      if a[n] > 0:;        result[(k + a[0] * i) % S, d] = x[n, d] + i"
        ";        k += 1",
        0,
    ),
    "in a loop of the host": (
        COPY + "for i in range(G):;  for n, d in grid(N, D):"
        ";    result[(a[n] + i) % S, d] = x[n, d] * x[n, d] + i",
        1,
    ),
    "from segments": (
        SEGMENTS
        + "for t in range(cuts[g], cuts[g + 1]):;    result[a[t], d] = x[t, d]",
        1,
    ),
    "up to a length": (
        COPY + "for i, d in grid(N, D):;  for t in range(min(a[i], N)):"
        ";    result[(b[i, 0] + t) % S, d] = x[t, d] * x[i, d]",
        1,
    ),
    "a constant": (ROWS + "result[a[n], d] = 3", 0),
    "a constant, anywhere": (ROWS + "if x[n, d] > 0:;    result[0, d // 2] = G", 0),
    "two constants": (ROWS + "result[a[n], d] = 1;  result[b[n, 0], d] = 2", 1),
    "taken and cleared": (
        "t: T[N, D];" + ROWS + "result[a[n], d] = 0;  t[n, d] = self[a[n], d]"
        ";for n, d in grid(N, D):;  result[0, d] += t[n, d] * x[n, d]",
        0,
    ),
}
LOOP = "for t in range(cuts[g], cuts[g + 1]):"
ENDS = "lo = cuts[g];  hi = cuts[g + 1];  "
WITHIN_SEGMENTS = [
    f"{SEGMENTS}{LOOP};    result[t, d] = exp(x[t, d])"
    ";  z = sum(result[t, d] for t in range(cuts[g], cuts[g + 1]))"
    f";  {LOOP};    result[t, d] /= z",
    SEGMENTS + LOOP + ";    result[t, d] = x[t, d] * x[t, d] * g",
    SEGMENTS + ENDS + "for j in range(hi - lo):;    result[lo + j, d] = x[j, d]",
    SEGMENTS + ENDS + "for j in grid(N):;    if j < hi - lo:"
    ";      result[lo + j, d] = x[j, d]",
    SEGMENTS + ENDS + "h = 0.0;  for t in range(hi - 1, lo - 1, -1):"
    ";    h = h * x[t, d] + 1;    result[t, d] = h",
    "e: T[N, D] = 0;" + SEGMENTS + LOOP + ";    e[t, d] = exp(x[t, d])"
    ";  z = sum(e[t, d] for t in range(cuts[g], cuts[g + 1]))"
    ";  " + LOOP + ";    result[t, d] = e[t, d] / z",
    "result: T[N * D] = 0;for g, d in grid(G, D):;  "
    + LOOP
    + ";    result[t * D + d] = x[t, d]",
    COPY + "for g in grid(range(1, G + 1)):;  for t, d in grid(range(cuts[g - 1], "
    "cuts[g]), D):;    result[t, d] = x[t, d]",
    COPY + "for g in grid(G):;  if g != 1:;    " + LOOP + ";      for d in range(D):"
    ";        result[t, d] = x[t, d]",
]


def elections(plan):
    host = plan.launches[Target.CUDA].host
    return [s for s in ir.find(ir.Routine, *host.statements) if s.name == "flag_last"]


def assert_right(folder, ops, draw, calls=4):
    """The plans give the meaning, and the derivatives its slopes. Counts the latter."""
    derived, compared = derived_ops(folder, ops), 0
    [(program, plan)] = derived.primal.plans.items()
    for call in range(3 * calls):
        if call >= calls and compared:
            break
        assert_agrees(program, plan, store_arguments(draw, wild=True), draw)
        arguments = store_arguments(draw)
        if assert_agrees(program, plan, arguments, draw) not in (None, FAILED):
            try:
                assert_differentiates(derived, arguments, draw, plans=not compared)
                compared += bool(arguments[1].size)
            except Kink:
                pass
    return plan, compared


@pytest.mark.parametrize("name", DIRECTED)
def test_the_last_store_wins_and_alone_gets_a_gradient(tmp_path, name):
    body, count = DIRECTED[name]
    plan, compared = assert_right(tmp_path, store_op(body), random.Random(name))
    assert compared and len(elections(plan)) == count


@pytest.mark.parametrize("body", WITHIN_SEGMENTS)
def test_segments_need_no_order_but_must_not_fall(tmp_path, body):
    draw = random.Random(1)
    plan, compared = assert_right(tmp_path, store_op(body), draw)
    assert compared
    arguments = store_arguments(draw)
    while not arguments[1].size:
        arguments = store_arguments(draw)
    arguments[4] = Array.of((4,), [0, 1, 0, 0])
    for target, launches in plan.launches.items():
        written = ir.find(ir.Store, *launches.host.statements)
        assert not any(store.collides for store in written) and not elections(plan)
        with pytest.raises(CheckFailed, match="cuts must not fall, but 0 follows 1"):
            PlanMachine(plan, arguments, draw, target).run()
    program = planned(tmp_path, store_op(body))[0]
    with pytest.raises(CheckFailed, match="cuts must not fall, but 0 follows 1"):
        Bounded(arguments).block(insert_offset_checks(program.body, program.sizes))


def test_a_written_argument_is_checked_first_and_never_copied(tmp_path):
    body = (
        "cache: T[S, D]\nx: T[N, D]\na: i64[N]\n"
        "for n, d in grid(N, D):\n  cache[a[n], d] = x[n, d]"
    )
    schema = "f(Tensor(a!) cache, Tensor x, Tensor a) -> ()"
    program, plan, _ = planned(tmp_path, kernel_op(body, schema))
    assert plan.launches[Target.SIMD].can_overwrite
    assert plan.launches[Target.CUDA].routines == {"flag_last"}
    cache, x = Array.of((2, 1), [7, 8]), Array.of((3, 1), [1, 2, 3])
    arguments = [cache, x, Array.of((3,), [1, 1, 1])]
    found = assert_agrees(program, plan, arguments, random.Random(0))
    assert found["cache"].flat() == [7, 3]


def test_groups_of_axes_may_be_part_of_a_key(tmp_path):
    body = """
        self: T[*A, S @ dim, *Z]
        index: i64[*A, E @ dim, *Z]
        x: T[*A, E @ dim, *Z]
        result: T[*A, S @ dim, *Z] = self
        for a, e, z in grid(A, E, Z):
            result[a, index[a, e, z], z] = x[a, e, z] * x[a, e, z]
    """
    schema = "f(Tensor self, Tensor index, Tensor x, int dim) -> Tensor"
    derived = derived_ops(tmp_path, kernel_op(body, schema, "{T: f64}"))
    draw = random.Random(0)
    index = Array.of((2, 3, 2), draw.choices([0, 1], k=12))
    floats = [random_like(index, draw) for _ in range(2)]
    assert_differentiates(derived, [floats[0], index, floats[1], 1], draw)


def test_the_workspace_follows_the_keys_alone(tmp_path):
    plan = planned(tmp_path, store_op(DIRECTED["rows"][0]))[1]
    arguments = store_arguments(random.Random(0))
    arguments[:4] = (
        Array.of((40, 3), [0.0] * 120),
        Array.of((2, 3), [1.0] * 6),
        Array.of((2,), [7, 7]),
        Array.of((2, 3), [0] * 6),
    )
    for target, sizes in ((Target.SIMD, set()), (Target.CUDA, {2})):
        machine = PlanMachine(plan, arguments, random.Random(0), target)
        machine.run()
        made = machine._arrays.items()
        assert {a.size for b, a in made if b.role is ir.Role.SCRATCH} == sizes


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (ROWS + "result[0, d] = x[n, d]", "differ in 'n' may store .* a race"),
        (ROWS + "result[a[0], d] = x[n, d]", "differ in 'n' may store .* a race"),
        (ROWS + "result[a[n], d // 2] = x[n, d]", "differ in 'd' may store .* a race"),
        (ROWS + "if a[n] > 0:;    result[0, d] = x[n, d]", "a race"),
        (ROWS + "result[0, d] = 1;  result[0, 0] = 2", "a race"),
        (ROWS + "result[a[n], d] = 1;  result[a[n], d] += 1", "a race"),
        (ROWS + "result[a[n], d] = result[n, d]", "may write and read"),
        (SEGMENTS + LOOP + ";    result[t, d] = result[t + 1, d]", "write and read"),
        (SEGMENTS + LOOP + ";    result[t, 0] = x[t, d]", "differ in 'd' .* a race"),
    ],
)
def test_a_race_is_still_refused(tmp_path, body, message):
    with pytest.raises(UserError, match=message):
        planned(tmp_path, store_op(body))


def test_random_stores_agree_with_their_meaning(tmp_path):
    compared = 0
    for seed in range(8):
        (folder := tmp_path / str(seed)).mkdir()
        ops = random_store_kernel(seed)
        try:
            compared += bool(assert_right(folder, ops, random.Random(seed), 2)[1])
        except UserError as error:
            assert "is a race" in str(error), ops
    assert compared >= 4
