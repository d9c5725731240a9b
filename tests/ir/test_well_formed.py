"""The IR of real ops passes the verifier, and can be printed."""

import pytest

from opforge import ir, project
from opforge.compiled import ShapedOp
from opforge.ir.printer import to_text
from opforge.ir.verifier import verify
from support import float_kernels, kernels, scatter_kernels
from support.lowered import lowered
from support.passes import verified, verifying
from support.projects import ROOT, copy_project, write_project

FIXTURES = ["calls", "derived", "integers", "scalar_code", "shaped", "singular"]
RANDOM = {
    "integers": kernels.random_kernel,
    "scatters": scatter_kernels.random_scatter,
    "floats": float_kernels.random_kernel,
}


def assert_well_formed(folder):
    every = lowered(folder)
    assert every
    for code in every:
        verify(code)
        assert len(to_text(code).splitlines()) >= len(list(ir.walk(code.body)))


@pytest.mark.parametrize("name", FIXTURES)
def test_a_fixture_is_well_formed(tmp_path, name):
    copy_project(name, tmp_path)
    assert_well_formed(tmp_path)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", RANDOM)
def test_a_random_kernel_is_well_formed(tmp_path, kind, seed):
    assert_well_formed(write_project(tmp_path, RANDOM[kind](seed)))


@pytest.mark.parametrize("name", ["scatters", "shaped", "sized"])
def test_a_fixture_is_well_formed_after_every_pass(tmp_path, name):
    copy_project(name, tmp_path)
    ops = [op for op in verified(tmp_path) if isinstance(op, ShapedOp)]
    assert ops
    for plan in (plan for op in ops for plan in op.plans.values()):
        for launches in plan.launches.values():
            assert to_text(launches.host).count("stage(") == len(launches.stages)


def test_the_library_is_well_formed_after_every_pass_and_up_to_date():
    with verifying() as snapshots:
        _, changes = project.generate(ROOT)
    assert not list(changes.describe()), "run 'opforge generate'"
    assert ("polygamma", "predicate") in {(s.op.name, s.pass_name) for s in snapshots}
