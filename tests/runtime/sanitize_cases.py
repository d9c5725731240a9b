"""Runs every kernel on small odd inputs, for compute-sanitizer to watch.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck \\
        python tests/runtime/sanitize_cases.py

Without that variable, a stray access may land in memory that torch's allocator holds.
"""

import argparse
import contextlib
import importlib
import itertools
import sys
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

TESTS = Path(__file__).resolve().parent.parent
FIXTURES = ("shaped", "scatters", "real_ops")
BUILT = [TESTS / ".built" / name / "generated" for name in FIXTURES]
sys.path[:0] = map(str, [TESTS, TESTS.parent, TESTS.parent / "generated", *BUILT])

from support import drawn_calls, real_cases, scatter_cases, strided  # noqa: E402
from support.comparisons import gradients, of_floats  # noqa: E402
from support.shaped_cases import CASES, on_tensors  # noqa: E402


def run_shaped(shaped, device):
    for case in CASES:
        op = getattr(shaped, case.op)
        op(*case.arguments(device, (3, 37, 1)))
        op(*on_tensors(strided.transposed, case.arguments(device, (5, 67, 35))))
        if case.op in ("softmax", "total", "margins", "layer_norm", "unit_row_sum"):
            op(*case.arguments(device, (1, 70_001, 1)))
        if in_place := getattr(shaped, f"{case.op}_", None):
            in_place(*on_tensors(strided.misaligned, case.arguments(device)))
    shaped.synchronize()


def run_bad_indices(shaped, device):
    x = torch.ones(5, 7, device=device)
    index = torch.tensor([-1, 2, 7, 2**40], device=device)
    for op, *arguments in (
        (shaped.take, 0, index),
        (shaped.pick, 1, index.expand(5, 4)),
        (shaped.segments, index[:3]),
    ):
        with contextlib.suppress(RuntimeError, IndexError):
            op(x, *arguments)
            shaped.synchronize()
            sys.exit(f"{op.__name__} accepted a bad index")


def run_scatters(scatters, device):
    for name, dtype in scatter_cases.TYPED:
        for sizes in ((3, 700, 1), (9000, 90, 2), (70, 3000, 67)):
            op, arguments, _ = scatter_cases.case(name, dtype, sizes, "skewed")
            getattr(scatters, op)(*scatter_cases.moved(arguments, device))
    scatters.synchronize()


def run_derived(real_ops, device):
    for name in real_cases.CALLS:
        for dtype in (torch.float32, torch.bfloat16):
            op, _, arguments = real_cases.case(real_ops, name, device, dtype)
            gradients(*of_floats(op, arguments))
    real_ops.synchronize()


def run_upsampling(library, device):
    for sizes, output in (
        ([37], [74]),
        ([5, 8], [10, 16]),
        ([7, 13], [11, 5]),
        ([3, 5, 7], [4, 11, 9]),
    ):
        op = getattr(library, f"upsample_nearest{len(sizes)}d")
        for dtype, channels in ((torch.float32, 3), (torch.bfloat16, 8)):
            for arrange in (torch.clone, strided.channels_last, strided.misaligned):
                x = arrange(torch.ones(3, channels, *sizes, dtype=dtype, device=device))
                for scale in (None, 1.3):
                    y = op(x.requires_grad_(), output, *[scale] * len(sizes))
                    torch.autograd.grad(y, x, arrange(y.detach()))
    library.synchronize()


def run_replaced(library, device):
    """Twenty calls of each family, and a loss of strings, both ways."""

    def moved(x):
        return x.to(device).requires_grad_(x.is_floating_point())

    logits = moved(torch.randn(9, 3, 5))
    calls = [("ctc_loss", logits, torch.arange(1, 5), [9, 4, 7], [3, 0, 1])]
    for family, seed in itertools.product(drawn_calls.FAMILIES, range(20)):
        calls.append(family(drawn_calls.Draw(seed)))
    with library.override(strict=True):
        for name, *arguments in calls:
            given = tree_map_only(torch.Tensor, moved, arguments)
            with contextlib.suppress(RuntimeError, IndexError):  # Some are refused.
                results = tree_leaves(getattr(torch.ops.aten, name)(*given))
                results[0].sum().backward()


def fixture(name):
    try:
        # The copy that the tests have built, since generating it again takes a while.
        return importlib.import_module(name)
    except ModuleNotFoundError:
        return importlib.import_module("support.projects").load_library(name)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda")
    device = parser.parse_args().device
    torch.manual_seed(0)
    # torch's autograd thread aborts the process if it frees a gradient during the exit.
    torch.autograd.set_multithreading_enabled(False)
    shaped = fixture("shaped")
    run_shaped(shaped, device)
    run_bad_indices(shaped, device)
    run_scatters(fixture("scatters"), device)
    run_derived(fixture("real_ops"), device)
    library = importlib.import_module("opforge_ops")
    run_upsampling(library, device)
    run_replaced(library, device)
    if device != "cpu":
        torch.cuda.synchronize()
    print("ran every case")


if __name__ == "__main__":
    main()
