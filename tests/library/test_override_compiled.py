"""`override()` holds in compiled code, and in deterministic mode."""

import pytest
import torch
import torch.nn.functional as F
from torch._decomp import decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses import FakeTensorMode

import opforge_ops
from support.profiling import ours_in


def index(x):
    return torch.tensor([2, 0, 2, -1], device=x.device)


def stored(x):
    y = x.clone()
    y[:, index(x)] = x[:, :1] * 2
    y[x[:, 0, 0, 0] > 0] = x[0]
    return y.index_put_((index(x).remainder(2),), x[:1], accumulate=True)


def recognised(x):
    targets = index(x).abs().view(2, 2) + 1
    return F.ctc_loss(
        x[0].transpose(1, 2)[:, :2].log_softmax(2), targets, [4, 3], [2, 1]
    )


# Each takes a (2, 4, 5, 6) tensor. After it comes a kernel that it must reach.
CALLS = {
    "bilinear": (
        lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
        "_bilinear",
    ),
    "trilinear": (
        lambda x: F.interpolate(x[None], (3, 4, 5), mode="trilinear"),
        "upsample_trilinear3d",
    ),
    "nearest": (lambda x: F.interpolate(x, scale_factor=2), "upsample_nearest2d"),
    "antialiased": (
        lambda x: F.interpolate(x, (3, 3), mode="bicubic", antialias=True),
        "_resize_smoothly",
    ),
    "adaptive": (lambda x: F.adaptive_avg_pool2d(x, 3), "_adaptive_mean"),
    "max pool": (lambda x: F.max_pool3d(x, 2, 1), "_max_pool"),
    "unpool": (
        lambda x: F.max_unpool2d(*F.adaptive_max_pool2d(x, (1, 3), True), (5, 2)),
        "_max_unpool",
    ),
    "sample": (
        lambda x: F.grid_sample(x, x[..., :2].tanh(), align_corners=True),
        "_sample_images",
    ),
    "pad": (lambda x: F.pad(x, [1, 2, 0, 3], "replicate"), "_pad"),
    "loss": (
        lambda x: F.cross_entropy(x, x.argmax(1), ignore_index=1),
        "_total_pixel_loss",
    ),
    "ctc": (recognised, "_ctc_loss"),
    "amax": (
        lambda x: x.scatter_reduce(1, x.argsort(1) // 2, x * 2, "amax"),
        "_scatter_reduce",
    ),
    "index_add": (lambda x: x.index_add(1, index(x).abs(), x), "index_add"),
    "subscript": (lambda x: x[:, index(x), :, index(x)], "index_add"),
    "stored": (stored, "_index_copy"),
    "bags": (
        lambda x: F.embedding_bag(index(x).abs(), x[0, 0], index(x)[1:3]),
        "_embedding_bag_sum",
    ),
    "cumsum": (lambda x: x.cumsum(2), "_cumsum"),
    "median": (lambda x: x.median(3).values, "_median_position"),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def draw(device, batch=2):
    return torch.randn(batch, 4, 5, 6, device=device).double().requires_grad_()


def both_ways(function, x):
    y = function(x)
    return y, *torch.autograd.grad(y.sin().sum(), x)


def recording_backend():
    """Takes a program apart as Inductor does, and notes the ops that are left."""
    names = set()

    def note(graph, _):
        # An op that writes is the first argument of the node that makes it functional.
        names.update(str(x) for n in graph.graph.nodes for x in (n.target, *n.args[:1]))
        return graph

    return aot_autograd(fw_compiler=note, decompositions=select_decomp_table()), names


@pytest.mark.filterwarnings("ignore:.*make_boxed_func")
@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("case", CALLS)
def test_a_compiled_call_is_ours_with_the_eager_bits(device, case, is_dynamic):
    (function, kernel), x = CALLS[case], draw(device)
    backend, names = recording_backend()
    compiled = torch.compile(
        function, backend=backend, fullgraph=True, dynamic=is_dynamic
    )
    with opforge_ops.override(strict=True):
        expected = both_ways(function, x)
        torch.testing.assert_close(both_ways(compiled, x), expected, rtol=0, atol=1e-12)
    assert any(name.startswith("opforge_ops.") and kernel in name for name in names)
    atomics = "index_put", "scatter_add", "scatter_reduce", "index_add"
    assert not [
        n for n in names if n.startswith("aten.") and any(map(n.count, atomics))
    ]


# torch cannot batch a store through a mask, or its own CTC loss.
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("case", sorted(CALLS.keys() - {"stored", "ctc"}))
def test_the_transforms_of_torch_func_give_torchs_results(device, case):
    def loss(x):
        return CALLS[case][0](x).sin().sum()

    def transformed():
        x = torch.randn(3, 2, 4, 5, 6, generator=torch.Generator().manual_seed(0))
        return torch.func.vmap(torch.func.grad(loss))(x.double().to(device))

    expected = transformed()
    with opforge_ops.override(strict=True):
        torch.testing.assert_close(transformed(), expected)


def test_a_ctc_loss_has_a_gradient_for_each_sample_of_a_batch(device):
    batch = torch.stack([draw(device), draw(device)]).detach()
    expected = [
        torch.autograd.grad(recognised(x), x)[0]
        for x in batch.requires_grad_().unbind()
    ]
    with opforge_ops.override(strict=True):
        found = torch.func.vmap(torch.func.grad(recognised))(batch)
    torch.testing.assert_close(found, torch.stack(expected))


def test_compiled_code_follows_the_blocks_through_inductors_caches(device):
    def function(x):
        return F.interpolate(x, scale_factor=2, mode="bilinear")

    x, compiled = draw(device), torch.compile(function)
    expected = both_ways(function, x)

    def is_ours():
        torch.testing.assert_close(both_ways(compiled, x), expected)
        return bool(ours_in(lambda: both_ways(compiled, x)))

    for _ in range(2):  # The second time, the programs come from the disk.
        assert not is_ours()
        with opforge_ops.override():
            assert is_ours()
        assert not is_ours()
        torch.compiler.reset()


def test_it_holds_for_compiled_inference(device):
    x, (backend, names) = draw(device).detach(), recording_backend()
    compiled = torch.compile(lambda x: x.cumsum(1), backend=backend)
    with opforge_ops.override(), torch.inference_mode():
        torch.testing.assert_close(compiled(x.clone()).cpu(), x.cpu().cumsum(1))
    assert "opforge_ops._cumsum.default" in names


def test_a_strict_block_does_not_reuse_code_that_fell_back():
    compiled, z = (
        torch.compile(lambda z: z.cumsum(0), backend="eager"),
        torch.ones(2) * 1j,
    )
    with opforge_ops.override() as fallbacks:
        assert compiled(z).tolist() == [1j, 2j]
    assert [each.op for each in fallbacks] == ["aten::cumsum"]
    with opforge_ops.override(strict=True), pytest.raises(RuntimeError, match="strict"):
        compiled(z)


def test_an_exported_program_keeps_torchs_ops():
    model, x = torch.nn.Upsample(scale_factor=2, mode="bilinear"), draw("cpu").detach()
    with opforge_ops.override(strict=True):
        program = torch.export.export(model, (x,)).run_decompositions()
    assert "opforge_ops" not in program.graph_module.code
    torch.testing.assert_close(program.module()(x), model(x))


@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_resizing_on_a_gpu_is_autocast_as_in_torch(mode, is_autocast):
    """Fake tensors stand in for the GPU."""

    def dtype():
        x = torch.empty(1, 2, 3, 4, dtype=torch.half, device="cuda")
        return F.interpolate(x, scale_factor=2, mode=mode).dtype

    torch.set_autocast_enabled("cuda", is_autocast)
    try:
        with FakeTensorMode():
            expected = dtype()
            with opforge_ops.override(strict=True):
                assert (
                    dtype() == expected == (torch.float if is_autocast else torch.half)
                )
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("case", CALLS)
def test_deterministic_mode_changes_no_kernel(device, case, deterministic):
    (function, kernel), x = CALLS[case], draw(device)
    with opforge_ops.override(strict=True):
        reached = ours_in(lambda: both_ways(function, x))
        torch.use_deterministic_algorithms(False)
        assert ours_in(lambda: both_ways(function, x)) == reached
    assert any(kernel in name for name in reached)


# What torch.nn.functional calls in that mode, for a tensor on a GPU.
DECOMPOSED = {
    "_bilinear": ("_upsample_linear_vec", [7, 8], False, None),
    "_pad": ("_replication_pad", (1, 0, 2, 2)),
    "_max_pool": ("max_pool3d_with_indices", 2, [], 0, 1, False),
}


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("kernel", DECOMPOSED)
def test_torchs_decompositions_give_way_only_in_a_block(kernel, is_compiled):
    (name, *rest), x = DECOMPOSED[kernel], draw("cpu").detach()
    if not hasattr(decompositions, name):
        pytest.skip("this torch has no such decomposition")

    def function(x):
        return getattr(decompositions, name)(x, *rest)

    if is_compiled:
        function = torch.compile(function, backend="aot_eager", fullgraph=True)
    with opforge_ops.override():
        ours = function(x)
        assert kernel in ours_in(lambda: function(x))
    if not is_compiled:
        torch.testing.assert_close(ours, function(x))
        assert not ours_in(lambda: function(x))
