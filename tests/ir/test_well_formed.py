"""The IR of real ops passes the verifier, and can be printed."""

import pytest

from opforge import ir, project
from opforge.compiled import ShapedOp
from opforge.ir.printer import to_text
from opforge.ir.verifier import verify
from support import float_kernels, kernels, scatter_kernels
from support.lowered import lowered
from support.projects import copy_project, write_project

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


@pytest.mark.parametrize("name", ["scatters", "shaped"])
def test_the_final_programs_of_a_fixture_are_well_formed(tmp_path, name):
    copy_project(name, tmp_path)
    ops = [op for op in project.check(tmp_path)[1] if isinstance(op, ShapedOp)]
    assert ops
    for program, plan in (pair for op in ops for pair in op.plans.items()):
        verify(plan.shapes)
        for launches in plan.launches.values():
            verify(launches.host, program.buffers)
            assert to_text(launches.host).count("stage(") == len(launches.stages)
