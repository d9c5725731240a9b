"""Tiles, hoisted loads, searches in order and packed operands keep their meaning."""

import math
import random
from collections import Counter
from functools import cache

import pytest
import torch

from opforge import ir
from opforge.analysis.accesses import can_fail, loads
from opforge.analysis.reuse import hot_loops
from opforge.compiled import ShapedOp
from opforge.ir.builtins import Target
from opforge.spec.dtypes import DType
from support import tile_cases as cases
from support import tile_kernels
from support.kernels import FAILED, as_arrays, assert_agrees, planned
from support.passes import verified
from support.plan_machine import PlanMachine
from support.projects import FIXTURES

TARGETS = Target.SIMD, Target.CUDA


@cache
def checked_ops():
    found = (op for op in verified(FIXTURES / "tiles") if isinstance(op, ShapedOp))
    return {op.kernel.op.schema.name: op for op in found}


def versions_of(name, target):
    [plan] = checked_ops()[name].plans.values()
    return [v for stage in plan.launches[target].stages for v in stage.versions]


@pytest.fixture
def tiles_run(monkeypatch):
    """Makes the plan machine prefer tiles, as a launcher does, and counts them."""
    counts, choose = Counter(), PlanMachine._choose_version

    def choose_tile(machine, stage):
        drawn = [choose(machine, stage) for _ in range(3)]
        version = next((each for each in drawn if each.is_tile), drawn[0])
        counts[machine._target] += version.is_tile
        return version

    monkeypatch.setattr(PlanMachine, "_choose_version", choose_tile)
    return counts


def test_random_kernels_keep_their_meaning(tmp_path, tiles_run):
    computed = 0
    for seed in range(36):
        ops, draw = tile_kernels.random_kernel(seed), random.Random(seed)
        program, plan, _ = planned(tmp_path / str(seed), ops)
        for _ in range(4):
            given = tile_kernels.random_arguments(draw)
            computed += assert_agrees(program, plan, given, draw) not in (None, FAILED)
    assert computed >= 100
    assert tiles_run[Target.SIMD] >= 25 and tiles_run[Target.CUDA] >= 5


@pytest.mark.parametrize("has_infinity", [False, True])
@pytest.mark.parametrize("name", ["stencil", "products"])
def test_gradients_in_tiles_keep_their_strong_zeros(tiles_run, name, has_infinity):
    given = {
        "stencil": (torch.randn(1, 2, 5, 3), torch.randn(2, 3, 3), 1, 1),
        "products": (torch.randn(5, 3), torch.randn(6, 3)),
    }[name]
    seed = getattr(cases, name)(*given).normal_().relu()
    if has_infinity:
        given[0].view(-1)[4] = given[1].view(-1)[4] = math.inf
    [(program, plan)] = checked_ops()[f"_{name}_derived_backward"].plans.items()
    arrays, draw = as_arrays([*given, seed, True, True]), random.Random(0)
    for _ in range(3):
        assert assert_agrees(program, plan, arrays, draw, steps=40_000)
    assert tiles_run[Target.SIMD] and tiles_run[Target.CUDA]


@pytest.mark.parametrize(
    ("name", "on_cpu", "on_gpu"),
    [
        ("stencil", ["i", "i"], ["i", "i"]),
        ("products", ["n", "n"], ["n", "n"]),
        ("unpacked_products", ["m"], ["m"]),
        ("nearest", [], []),
    ],
)
def test_the_axis_that_is_jammed(name, on_cpu, on_gpu):
    for target, expected in zip(TARGETS, (on_cpu, on_gpu), strict=True):
        tiles = (v for v in versions_of(name, target) if v.is_tile)
        assert [v.indices[v.jammed_axis].name for v in tiles] == expected


@pytest.mark.parametrize("target", TARGETS)
def test_a_search_has_no_vector_load_or_wide_index_in_its_loop(target):
    version = versions_of("nearest", target)[0]
    [loop] = hot_loops(version.body)
    assert version.vectors.isdisjoint(load.var for load in loads(loop))
    assert [var.type for var in loop.carried] == [DType.f32, DType.i32]


@pytest.mark.parametrize("target", TARGETS)
def test_unpacking_has_no_check_and_no_wide_vector(target):
    for version in versions_of("unpacked_products", target):
        assert not can_fail(*version.body.statements)
        found = loads(*version.body.statements)
        if version.kind is ir.VersionKind.ROWS and len(found) > 1:
            assert DType.i64 not in {var.type for var in version.vectors}
            shared = {s.buffer.name for s in found if s.var not in version.vectors}
            assert shared >= {"scales", *["words"] * (target is Target.CUDA)}
