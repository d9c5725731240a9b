"""Under `override(strict=True)`, torch's own calls give torch's results on its samples.

A strict block raises where torch's kernel would run, so the results are ours.
"""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import opforge_ops
from support.opinfos import infos_by_name
from support.profiling import ours_in

# Loading the samples takes seconds, so one worker does it.
pytestmark = [
    pytest.mark.xdist_group("opinfo"),
    pytest.mark.filterwarnings("ignore:.*(is deprecated|is in beta)"),
]

FUNCTIONAL = [
    *(f"adaptive_{way}_pool{rank}d" for way in ("avg", "max") for rank in (1, 2, 3)),
    *("avg_pool3d", "max_pool3d", "fractional_max_pool2d", "fractional_max_pool3d"),
    *(f"max_unpool{rank}d{kind}" for rank in (1, 2, 3) for kind in ("", ".grad")),
    *(f"interpolate.{mode}" for mode in ("linear", "bilinear", "bicubic", "trilinear")),
    *("interpolate.area", "upsample_bilinear", "grid_sample"),
    *("pad.reflect", "pad.replicate", "pad.replicate_negative"),
    *("nll_loss", "cross_entropy", "ctc_loss", "embedding_bag"),
]
NAMES = [
    *(f"nn.functional.{name}" for name in FUNCTIONAL),
    *("_upsample_bilinear2d_aa", "grid_sampler_2d", "grid_sampler_3d"),
    *(f"scatter_reduce.{way}" for way in ("sum", "prod", "mean", "amax", "amin")),
    *(f"index_reduce.{way}" for way in ("prod", "mean", "amax", "amin")),
    *("put", "index_put", "__getitem__", "cumsum", "histc", "median", "nanmedian"),
]
TOLERANCES = {
    torch.float16: 2**-9,
    torch.bfloat16: 2**-6,
    torch.float32: 5e-5,
    torch.float64: 1e-9,
}
FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def on_tensors(function, tree):
    return tree_map_only(torch.Tensor, function, tree)


def widen(tensor):
    return tensor.double() if tensor.dtype in (torch.half, torch.bfloat16) else tensor


def calls(name, dtype, most):
    """Some of the samples, spread over all, each also as channels-last."""
    samples = infos_by_name()[name].sample_inputs("cpu", dtype)
    samples = [sample for sample in samples if sample.input.numel() < 50_000]
    assert samples
    for sample in samples[:: len(samples) // most + 1]:
        keywords = dict(sample.kwargs)
        if "max_norm" in keywords:  # It rescales the table before the op is called.
            continue
        yield (sample.input, *sample.args), keywords
        # torch itself refuses these.
        is_odd = sample.input.dim() < 5 or not dtype.is_floating_point
        is_refused = "nll_loss" in name or ("pool3d" in name and is_odd)
        if (layout := FORMATS.get(sample.input.dim())) and not is_refused:
            x = sample.input.contiguous(memory_format=layout)
            yield (x, *sample.args), keywords


def run(name, call, device):
    arguments, keywords = on_tensors(lambda t: t.to(device), call)
    if "fractional" in name and "_random_samples" not in keywords:
        x, rank = arguments[0], int(name[-2])
        shape = (len(x) if x.dim() > rank + 1 else 1, x.size(-rank - 1), rank)
        drawn = torch.randint(8, shape, generator=torch.Generator().manual_seed(0))
        keywords |= {"_random_samples": (drawn / 8).to(x)}
    if name.endswith("ctc_loss"):  # torch's gradient is right only through one.
        arguments = (F.log_softmax(arguments[0], -1), *arguments[1:])
    return tree_leaves(infos_by_name()[name](*arguments, **keywords))


def assert_agree(ours, theirs, call):
    for actual, expected in zip(ours, theirs, strict=True):
        finite = expected.double().nan_to_num(0, 0, 0)
        largest = max(finite.abs().max().item(), 1) if expected.numel() else 1
        torch.testing.assert_close(
            actual.cpu(),
            expected.to(actual.dtype),
            rtol=0,
            atol=TOLERANCES.get(actual.dtype, 0) * largest,
            equal_nan=True,
            msg=lambda details: f"{details}\n{call}",
        )


@pytest.mark.parametrize("name", NAMES)
def test_values_agree_in_every_dtype_that_torch_takes(device, name):
    dtypes = infos_by_name()[name].supported_dtypes("cpu")
    for dtype in sorted((each for each in dtypes if not each.is_complex), key=str):
        for call in calls(name, dtype, 80 if dtype == torch.float32 else 12):
            native = run(name, call, "cpu")
            with opforge_ops.override(strict=True):
                ours = run(name, call, device)
            assert [y.dtype for y in ours] == [y.dtype for y in native]
            for actual, expected in zip(ours, native, strict=True):
                is_plain = call[0][0].is_contiguous() and expected.is_contiguous()
                assert actual.is_contiguous() or not is_plain, call
            wide = on_tensors(widen, call)
            if "dtype" in call[1] and dtype in TOLERANCES:
                wide = call
            assert_agree(ours, run(name, wide, "cpu"), call)


def gradients(name, call, device):
    def track(tensor):
        return tensor.detach().to(device).requires_grad_(tensor.is_floating_point())

    (arguments, keywords), generator = call, torch.Generator().manual_seed(0)
    arguments = on_tensors(track, arguments)
    if "per_sample_weights" in keywords:
        keywords = on_tensors(track, keywords)
    results = [y for y in run(name, (arguments, keywords), device) if y.requires_grad]
    leaves = filter(torch.is_tensor, tree_leaves((arguments, keywords)))
    inputs = [x for x in leaves if x.requires_grad]
    seeds = [torch.randn(y.shape, generator=generator).to(y) for y in results]
    found = torch.autograd.grad(results, inputs, seeds, materialize_grads=True)
    return [gradient.to_dense() for gradient in found]


def is_wrong_in_torch(name, arguments, keywords):
    """docs/library.md lists these, and test_differences.py has their true gradients."""
    if "unpool" in name:
        return not name.endswith(".grad")
    return keywords.get("scale_grad_by_freq", False)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "histc"])
def test_gradients_agree(device, name):
    for call in calls(name, torch.float64, 40):
        if not is_wrong_in_torch(name, *call):
            with opforge_ops.override(strict=True):
                ours = gradients(name, call, device)
            assert_agree(ours, gradients(name, call, "cpu"), call)


@pytest.mark.parametrize("name", NAMES)
def test_the_samples_reach_the_library(name):
    samples = list(calls(name, torch.float32, 12))
    with opforge_ops.override():
        assert ours_in(lambda: [run(name, call, "cpu") for call in samples])


def test_what_torch_refuses_is_refused():
    count = 0
    for info in map(infos_by_name().get, NAMES):
        for error in info.error_inputs("cpu") if info.error_inputs_func else ():
            call = error.sample_input
            refusals = RuntimeError, error.error_type
            with pytest.raises(refusals), opforge_ops.override(strict=True):
                info(call.input, *call.args, **call.kwargs)
                pytest.fail(f"{info.full_name} takes {call}")
            count += 1
    assert count > 25
