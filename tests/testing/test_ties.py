"""`opforge test` finds a derivative that is wrong only at a tie or a flat row."""

import pytest

from opforge import project
from opforge.testing.op_under_test import ops_under_test
from opforge.testing.outcomes import Failure
from support.described import run
from support.projects import FIXTURES

pytestmark = pytest.mark.compiled


@pytest.fixture(scope="module")
def by_name(singular):
    return {s.op.name: s for s in ops_under_test(*project.check(FIXTURES / "singular"))}


@pytest.mark.parametrize(
    ("name", "check", "words"),
    [
        ("naive_cross_entropy", "backward", r"(?s)derivatives.yaml.* x = 0\.0"),
        ("naive_cross_entropy", "forward_mode", r"(?s)for 'x' is wrong.* x = 0\.0"),
        ("naive_twice_and_root", "backward", "no weight on some.* is nan"),
        ("naive_product", "forward_mode", "(?s)for 'x' is wrong.* is nan"),
        ("naive_cubed_length", "backward", "is nan, but .* by finite differences"),
        ("clamped_cross_entropy", "backward", "by finite differences"),
    ],
)
def test_a_fault_at_a_singular_point_is_seen(by_name, name, check, words):
    with pytest.raises(Failure, match=words):
        run(by_name[name], check)


@pytest.mark.parametrize("check", ["backward", "forward_mode"])
@pytest.mark.parametrize(
    "name",
    [
        "elementwise",
        "looped",
        "normalize",
        "moments",
        "twice_and_root",
        "strict_log",
        "median",
    ],
)
def test_the_derived_gradient_passes_there(by_name, name, check):
    run(by_name[name], check)
