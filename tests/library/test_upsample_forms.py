"""Nearest upsampling's schemas, layouts, out= form, derivatives and refusals."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import gradcheck, gradgradcheck

import opforge_ops
from support import strided
from support.projects import assert_identical
from support.upsample_oracle import exact_forward, exact_gradient, gradient, upsample

every_rank = pytest.mark.parametrize(
    ("sizes", "size"),
    [([5], [8]), ([3, 4], [7, 3]), ([2, 3, 4], [3, 2, 9])],
    ids=["1d", "2d", "3d"],
)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("overload", ["default", "out"])
def test_the_schemas_are_atens(rank, overload):
    def schema(namespace):
        packet = getattr(namespace, f"upsample_nearest{rank}d")
        return str(getattr(packet, overload)._schema).partition("::")[2]

    assert schema(torch.ops.opforge_ops) == schema(torch.ops.aten)


@pytest.mark.parametrize(
    ("size", "memory_format"),
    [([7, 9], torch.channels_last), ([3, 7, 9], torch.channels_last_3d)],
    ids=["2d", "3d"],
)
def test_the_result_has_the_inputs_memory_format(device, size, memory_format):
    for place in (device, "meta"):
        x = torch.ones(2, 3, *[4] * len(size), device=place)
        assert upsample(x, size).is_contiguous()
        x = x.contiguous(memory_format=memory_format)
        assert upsample(x, size).is_contiguous(memory_format=memory_format)
        assert upsample(x[..., ::2], size).is_contiguous(memory_format=memory_format)


def test_an_unchanged_size_gives_a_copy(device):
    x = torch.ones(1, 2, 3, 3, device=device)
    upsample(x, [3, 3]).zero_()
    assert x.eq(1).all()


@every_rank
def test_out_is_written_in_any_layout_or_resized(device, sizes, size):
    x = torch.randn(2, 3, *sizes, device=device)
    expected = exact_forward(x, size)
    assert_identical(upsample(x, size, out=x.new_empty(0)), expected)
    for arrange in strided.WRITABLE:
        out = arrange(torch.zeros_like(expected))
        assert upsample(x, size, out=out) is out
        assert_identical(out, expected)
        strided.assert_surroundings_untouched(out)


@every_rank
def test_an_empty_batch_goes_both_ways(device, sizes, size):
    x = torch.ones(0, 3, *sizes, device=device)
    y = upsample(x, size)
    assert y.shape == (0, 3, *size)
    assert gradient(x, y).shape == x.shape


@every_rank
@pytest.mark.parametrize("scale", [None, 1.3])
def test_derivatives_agree_with_finite_differences(device, sizes, size, scale):
    def function(x):
        return upsample(x, size, [scale] * len(size))

    x = torch.randn(2, 2, *sizes, dtype=torch.float64, device=device).requires_grad_()
    options = {"fast_mode": True, "check_batched_grad": True}
    assert gradcheck(function, x, check_forward_ad=True, **options)
    assert gradgradcheck(function, x, check_fwd_over_rev=True, **options)


def test_the_backward_saves_no_tensor():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        y = upsample(torch.ones(1, 1, 2, 2, requires_grad=True), [4, 4])
    assert y.requires_grad and not saved


def test_vmap_adds_an_axis(device):
    x = torch.randn(2, 3, 4, 5, 6, device=device)
    expected = torch.stack([exact_forward(each, [7, 9]) for each in x.unbind(2)])
    assert_identical(torch.func.vmap(lambda x: upsample(x, [7, 9]), 2)(x), expected)


def test_one_dynamic_graph_serves_every_size(device):
    def function(x):
        return opforge_ops.upsample_nearest2d(x, [2 * x.shape[2], x.shape[3] + 3])

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for shape in ((2, 3, 5, 7), (4, 2, 9, 6)):
        x = torch.randint(9, shape, device=device).float().requires_grad_()
        y = compiled(x)
        assert_identical(y, exact_forward(x, [2 * shape[2], shape[3] + 3]))
        upstream = y.detach()
        assert_identical(
            *torch.autograd.grad(y, x, upstream), exact_gradient(x, upstream)
        )
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("rank", "shape", "size"),
    [
        (1, (2, 3), [4]),
        (1, (2, 3, 4, 4), [4]),
        (2, (2, 3, 4), [4, 4]),
        (3, (2, 3, 4, 4), [4, 4, 4]),
        (2, (2, 3, 4, 4), []),
        (2, (2, 3, 4, 4), [4, 4, 4]),
        (1, (2, 3, 4), [0]),
        (2, (2, 3, 4, 4), [4, -1]),
        (3, (2, 3, 4, 4, 4), [4, 0, 4]),
        (1, (2, 3, 0), [4]),
        (2, (0, 3, 0, 4), [4, 4]),
        (2, (2, 0, 4, 4), [4, 4]),
    ],
    ids=str,
)
def test_what_torch_refuses_is_refused(device, rank, shape, size):
    name = f"upsample_nearest{rank}d"
    with pytest.raises(RuntimeError):
        getattr(torch.ops.aten, name).default(torch.ones(shape), size)
    for place in (device, "meta"):
        with pytest.raises(RuntimeError, match=name):
            getattr(opforge_ops, name)(torch.ones(shape, device=place), size)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.complex64], ids=str)
def test_other_dtypes_are_refused(device, dtype):
    with pytest.raises(RuntimeError, match="upsample_nearest1d"):
        upsample(torch.ones(1, 1, 2, dtype=dtype, device=device), [4])


@pytest.mark.parametrize(
    "arrange", [torch.clone, strided.channels_last, strided.stepped]
)
def test_only_the_result_and_small_tables_are_allocated(cuda, arrange):
    def extra_bytes(call):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        size = call().nbytes
        return torch.cuda.max_memory_allocated() - before - size

    # Results stay under 1 MiB, above which the allocator may hand out larger blocks.
    x = torch.ones(4, 16, 40, 40, dtype=torch.bfloat16, device=cuda)
    x = arrange(x).requires_grad_()
    y = upsample(x, [80, 61])
    upstream = arrange(y.detach())
    assert extra_bytes(lambda: upsample(x, [80, 61])) <= 16 << 10
    assert extra_bytes(lambda: torch.autograd.grad(y, x, upstream)[0]) <= 16 << 10
