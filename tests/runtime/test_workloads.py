"""The benchmark's untuned ops beside torch, at small and awkward sizes."""

from functools import partial

import pytest
import torch

from benchmarks import workloads
from benchmarks.workloads import cases, peers
from support.projects import assert_identical, load_large
from support.simulator import load_simulated

F32 = torch.float32
CALLS = [
    ("layer_norm", cases.layer_norm, 70, 771, F32),
    ("layer_norm", cases.layer_norm, 3, 4096, torch.bfloat16),
    ("softmax", cases.softmax, 37, 130, F32),
    ("softmax", cases.softmax, 2, 70001, F32),
    ("cross_entropy", cases.cross_entropy, 9, 5003, F32),
    ("topk_softmax", cases.topk_softmax, 67, 50),
    ("linear_recurrence", cases.linear_recurrence, 2, 9001),
    ("linear_recurrence_scan", cases.linear_recurrence, 2, 9001),
    ("linear_recurrence", cases.linear_recurrence, 301, 70),
    ("cumsum_scan", cases.cumsum, 3, 20003),
    ("cumsum", cases.cumsum, 513, 40),
    ("selective_scan", cases.selective_scan, 2, 19, 150),
    ("ctc_loss", cases.ctc_loss, 60, 3, 11, 20),
    ("gemv_int4", cases.gemv_int4, 35, 1152, F32),
    ("grid_sample", cases.grid_sample, 2, 5, 21),
    ("upsample_bilinear2d", cases.bilinear, 2, 3, 19, False),
    ("upsample_bilinear2d", cases.bilinear, 2, 20, 9, True),
    ("bicubic", cases.bicubic, 2, 3, 11),
    ("max_pool2d_with_indices", cases.max_pool, 2, 3, 23),
    ("nll_loss2d_forward", cases.nll_loss2d, 2, 5, 67, 130),
    ("scatter_softmax", cases.scatter_softmax, 5000, 90),
    ("chamfer", cases.chamfer, 2, 300),
    ("depthwise_conv2d", cases.depthwise, 2, 5, 21, 7, False),
    ("depthwise_conv2d", cases.depthwise, 3, 20, 13, 3, True),
    ("attention", cases.attention, 2, 70),
]
IDS = ["-".join(map(str, [name, *sizes])) for name, _, *sizes in CALLS]


def check(library, device, name, draw, *sizes):
    given = draw(*sizes)
    wide = workloads.with_precision(given, torch.float64)
    arguments = workloads.converted(given, lambda x: x.to(device))
    run = partial(workloads.both_ways, getattr(library, name), *arguments)
    expected = workloads.both_ways(getattr(peers, name), *wide)
    for ours, again, theirs in zip(run(), run(), expected, strict=True):
        assert_identical(ours, again)
        unit = 1e-2 if ours.dtype == torch.bfloat16 else 3e-5
        allowed = unit * theirs.abs().max().item() * ours.is_floating_point()
        torch.testing.assert_close(
            ours.cpu(), theirs, rtol=0, atol=allowed, check_dtype=False
        )


@pytest.mark.parametrize("call", CALLS, ids=IDS)
def test_results_and_gradients_are_torchs_and_repeat(call, device):
    check(load_large(workloads.FOLDER), device, *call)


@pytest.mark.parametrize("call", CALLS, ids=IDS)
def test_so_are_those_of_the_cuda_kernels_on_the_simulator(call):
    check(load_simulated(workloads.FOLDER), "cpu", *call)
