"""Dynamic programs generate in each usual spelling, with all their derivatives."""

import random

import pytest
import torch

from opforge import ir
from opforge.ir.builtins import Target
from support import lattice_cases as cases
from support.diagnostics import diagnostics
from support.gradients import assert_differentiates, derived_ops, run
from support.kernels import as_arrays, kernel_op


def check(folder, body, schema, oracle, *arguments):
    ops, draw = derived_ops(folder, kernel_op(body, schema, "{T: f64}")), random.Random(
        0
    )
    [result] = run(ops.primal, as_arrays(arguments), draw)
    assert result.flat() == pytest.approx(oracle(*arguments).tolist())
    assert_differentiates(ops, as_arrays(arguments), draw)


@pytest.mark.parametrize("name", cases.TRANSDUCERS)
def test_a_transducer_runs_to_each_samples_lengths(tmp_path, name):
    body = cases.TRANSDUCER_HEAD + cases.TRANSDUCERS[name]
    scores, lengths = torch.randn(2, 2, 3, 3).double(), torch.tensor([[3, 2], [2, 0]])
    check(tmp_path, body, cases.TRANSDUCER, cases.transducer, *scores, *lengths)


@pytest.mark.parametrize("name", cases.WARPINGS)
def test_time_warping_runs_along_diagonals(tmp_path, name):
    body, cost = cases.WARPING_HEAD + cases.WARPINGS[name], torch.rand(1, 3, 4).double()
    check(tmp_path, body, cases.WARPING, cases.warping, cost)


@pytest.mark.parametrize("name", cases.CHAINS)
def test_viterbi_runs_to_each_samples_length(tmp_path, name):
    body, lengths = cases.CHAIN_HEAD + cases.CHAINS[name], torch.tensor([3, 1])
    emit, move = torch.randn(2, 3, 2).double(), torch.randn(2, 2).double()
    check(tmp_path, body, cases.CHAIN, cases.viterbi, emit, move, lengths)


@pytest.mark.parametrize("name", [n for n in cases.WARPINGS if n != "moving bounds"])
def test_the_backward_of_a_diagonal_is_parallel(tmp_path, name):
    ops = kernel_op(
        cases.WARPING_HEAD + cases.WARPINGS[name], cases.WARPING, "{T: f64}"
    )
    [plan] = derived_ops(tmp_path, ops).backward.plans.values()
    stages = ir.find(ir.Stage, *plan.launches[Target.CUDA].host.statements)
    assert stages and not ir.contains(ir.For, *stages)


def test_a_read_from_the_same_diagonal_is_a_race(tmp_path):
    body = cases.WARPINGS["a guard"].replace("i - 1, j],", "i - 1, j + 1],")
    ops = kernel_op(cases.WARPING_HEAD + body, cases.WARPING, "{T: f64}")
    [(*_, message)] = diagnostics(tmp_path, ops)
    assert "differ in 'i' may write and read one element of 'r'" in message
