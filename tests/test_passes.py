"""Observers see every pass, and the tests' verifier blames the one that is wrong."""

import pytest

from opforge import ir, pipeline
from opforge.ir.builtins import Target
from opforge.ir.verifier import InvalidIR
from opforge.passes import observing
from support.kernels import DECLARATIONS, kernel_op, planned

OPS = kernel_op(
    f"{DECLARATIONS}result: T[N] = 0\nfor j in grid(M):\n  result[y[j]] += 1"
)


def test_an_observer_follows_the_code_from_the_source_to_the_plan(tmp_path):
    seen = []
    with observing(seen.append):
        program, plan, _ = planned(tmp_path / "observed", OPS)
    assert seen[0].code.statements == program.body.statements
    for phase, target in ("cpu", Target.SIMD), ("cuda", Target.CUDA):
        last = [each for each in seen if each.phase == phase][-1]
        assert last.code.statements == plan.launches[target].host.statements
    count = len(seen)
    planned(tmp_path / "unobserved", OPS)
    assert len(seen) == count


def test_a_pass_that_breaks_the_ir_is_named(tmp_path, monkeypatch):
    def forget_indices(stage):
        return [ir.Stage((), (), stage.body)]

    monkeypatch.setattr(pipeline, "drop_unused_axes", forget_indices)
    with pytest.raises(InvalidIR, match=r"(?s)is not defined.*after forget_indices"):
        planned(tmp_path, OPS)


def test_a_remark_names_its_pass_and_reaches_only_its_own_device(tmp_path):
    _, plan, _ = planned(tmp_path, OPS)
    for target, launches in plan.launches.items():
        assert {remark.target for remark in launches.remarks} == {target}
        atomic = [r.pass_name for r in launches.remarks if "atomics" in r.choice]
        assert atomic == ["schedule_scatters_on_gpu"] * (target is Target.CUDA)
