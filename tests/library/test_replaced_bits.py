"""At sizes that threads share, the order-dependent ops are right and reproducible."""

import pytest

from benchmarks import replaced
from benchmarks.measure import compare
from support.projects import assert_identical

NAMES = [row.name for row in replaced.rows("cpu")]


@pytest.mark.filterwarnings("ignore:.*is in beta")
@pytest.mark.parametrize("name", NAMES)
def test_results_and_gradients_on_any_threads(device, name, set_threads):
    [row] = [row for row in replaced.rows(device, batch=1) if row.name == name]
    inputs, runs = row.inputs(), []
    for threads in (3, 1):
        set_threads(threads)
        runs.append(row.ours(*inputs))
    for first, second in zip(*runs, strict=True):
        assert_identical(first, second)
    compare(runs[0], row.reference(*inputs), noisy=True)
