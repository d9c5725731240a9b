"""What a GPU leaves in the results after bad data: NaN, and never a plausible float."""

import random
from math import nan

import pytest

from opforge import ir
from opforge.ir.builtins import Target
from opforge.ir.interpreter import CheckFailed
from opforge.ir.kernel_interpreter import Array
from opforge.target.fault_attribution import raises_alarm
from support.kernels import kernel_op, planned
from support.plan_machine import PlanMachine

SCHEMA = "f(Tensor self, Tensor w, Tensor ids) -> Tensor"
DECLARATIONS = "self: T[N]\nw: T[N]\nids: i64[N]\n"
SELF, W, IDS = [1, 2, 3], [10, 20, 30], [2, 7, 0]
ALL = [nan] * 3

# Each body, with what is left in a new result and in an in-place target.
TRACED = {
    "a read": (
        "result: T[N]\nfor n in grid(N):\n result[n] = w[ids[n]]",
        [30, nan, 10],
        [30, 2, 10],
    ),
    "a check": (
        "result: T[N]\nfor n in grid(N):\n check(ids[n] < 5, 'big')\n result[n] = w[n]",
        [10, nan, 30],
        [10, 2, 30],
    ),
    "a division": (
        "result: T[N]\nfor n in grid(N):\n result[n] = w[n] * (14 // ids[n])",
        [70, 40, nan],
        [70, 40, 3],
    ),
    "a read in a branch": (
        "result: T[N]\nfor n in grid(N):\n if ids[n] > 0:\n  result[n] = w[ids[n]]\n"
        " else:\n  result[n] = 5",
        [30, nan, 5],
        [30, 2, 5],
    ),
    "a start that is replaced": (
        "result: T[N] = self\nfor n in grid(N - 1):\n result[n] = w[ids[n]] * self[n]",
        [30, nan, 3],
        [30, 2, 3],
    ),
    "a start that is added to": (
        "result: T[N] = self\nfor n in grid(N):\n result[n] += w[ids[n]]",
        [31, nan, 13],
        [31, 2, 13],
    ),
    "a sum": (
        "result: T[N] = self\nfor n in grid(N):\n"
        " result[n] += sum(w[ids[k]] for k in range(N) if k <= n)",
        [31, nan, nan],
        [31, 32, 43],
    ),
    "a max": (
        "result: T[N]\nfor n in grid(N):\n"
        " result[n] = max((w[ids[k]] for k in range(n)), default=0)",
        [0, 30, nan],
        [0, 30, nan],
    ),
    "a sum that the author carries": (
        "result: T[N]\nfor n in grid(N):\n total = 0\n for k in range(n):\n"
        "  total += w[ids[k]]\n result[n] = total",
        [0, 30, nan],
        [0, 30, 3],
    ),
}
UNTRACED = {
    "a term with no cell": (
        "result: T[N] = self\nfor n in grid(N):\n result[ids[n]] += w[n]",
        [31, 2, 13],
    ),
    "a faulty term of a scatter": (
        "result: T[N] = self\nfor n in grid(N):\n result[ids[n] % N] += w[ids[n]]",
        [11, 2, 33],
    ),
    "an extreme with no cell": (
        "result: T[N] = self\nfor n in grid(N):\n"
        " result[ids[n]] = max(result[ids[n]], w[n])",
        [30, 2, 10],
    ),
    "a store with no cell": (
        "result: T[N] = self\nfor n in range(N):\n result[ids[n]] = w[n]",
        [30, 2, 10],
    ),
    "a cell that is found after the fault": (
        "result: T[N] = self\nfor n in range(N):\n value = w[ids[n]]\n"
        " result[ids[N - 1 - n] % N] = value",
        [30, 2, 10],
    ),
    "a branch after the fault": (
        "result: T[N] = self\nfor n in grid(N):\n if w[ids[n]] > 0:\n  result[n] = 5",
        [5, 2, 5],
    ),
    "a stage that only checks": (
        "result: T[N]\nfor n in grid(N):\n check(ids[n] < 5, 'big')\n"
        "for n in grid(N):\n result[n] = w[n]",
        None,
    ),
    "a check after the store": (
        "result: T[N]\nfor n in grid(N):\n result[n] = w[n]\n check(ids[n] < 5, 'big')",
        None,
    ),
    "an integer temporary": (
        "result: T[N]\nhop: i64[N]\nfor n in grid(N):\n hop[n] = ids[ids[n]]\n"
        "for n in grid(N):\n result[n] = w[hop[n]]",
        None,
    ),
    "a count": (
        "result: T[N]\nfor n in grid(N):\n"
        " result[n] = w[n] * sum(1 for k in range(n + 1) if w[ids[k]] > 0)",
        None,
    ),
    "a sum that is compared": (
        "result: T[N]\nfor n in grid(N):\n"
        " result[n] = 1 if sum(w[ids[k]] for k in range(n + 1)) > 0 else 2",
        None,
    ),
}


def plan_of(folder, body, dtype="f32"):
    ops = kernel_op(
        DECLARATIONS + body, SCHEMA, f"{{T: {dtype}}}", "autogen: [inplace]"
    )
    return planned(folder, ops)[1]


def assert_leaves(plan, expected, in_place):
    """The seeds draw each form, and each way to scatter."""
    for seed in range(12):
        arguments = [Array.of([3], values) for values in (SELF, W, IDS)]
        draw = random.Random(seed)
        machine = PlanMachine(plan, arguments, draw, Target.CUDA, in_place)
        with pytest.raises(CheckFailed):
            machine.run()
        assert machine.results()["result"].flat() == pytest.approx(
            expected, nan_ok=True
        )


@pytest.mark.parametrize("name", TRACED)
def test_only_the_faulty_elements_are_nan_and_no_launch_is_added(tmp_path, name):
    body, fresh, overwritten = TRACED[name]
    plan = plan_of(tmp_path, body)
    assert_leaves(plan, fresh, in_place=False)
    assert_leaves(plan, overwritten, in_place=True)
    host = plan.launches[Target.CUDA].host
    assert not any(raises_alarm(s) for s in ir.walk(host) if isinstance(s, ir.Stage))


@pytest.mark.parametrize("name", UNTRACED)
def test_a_fault_of_no_one_element_spoils_all_but_a_target(tmp_path, name):
    body, overwritten = UNTRACED[name]
    plan = plan_of(tmp_path, body)
    assert_leaves(plan, ALL, in_place=False)
    if overwritten:
        assert_leaves(plan, overwritten, in_place=True)


@pytest.mark.parametrize(
    ("name", "fresh", "overwritten"),
    [
        ("a read", [30, 0, 10], [30, 2, 10]),
        ("a start that is replaced", [30, 2, 3], [30, 2, 3]),
        ("a sum", [31, 32, 43], [31, 32, 43]),
    ],
)
def test_a_faulty_integer_is_zero_or_its_start(tmp_path, name, fresh, overwritten):
    plan = plan_of(tmp_path, TRACED[name][0], "i64")
    assert_leaves(plan, fresh, in_place=False)
    assert_leaves(plan, overwritten, in_place=True)
