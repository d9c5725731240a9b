"""Kernels in which a tensor's size depends on data."""

from itertools import groupby

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from support import strided

ROWS, COLUMNS = [0, 2, 2], [1.5, 0.0, 0.5]
PICTURE = [[0, 1], [0, 0], [2, 0]]


def integers(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int64, device=device)


def points(device="cpu"):
    return integers(ROWS, device).int(), torch.tensor(COLUMNS, device=device)


@pytest.mark.parametrize("count", [0, 1, 300])
def test_two_results_share_a_length(sized, device, count):
    x = torch.randint(-1, 2, (count,), device=device)
    expected = [(value, len(list(run))) for value, run in groupby(x.tolist())]
    values, counts = sized.runs(x)
    assert list(zip(values.tolist(), counts.tolist(), strict=True)) == expected


@pytest.mark.parametrize("repeats", [[0, 0, 0], [1, 0, 0], [2, 0, 40]])
def test_the_length_may_stand_between_groups(sized, device, repeats):
    x = strided.cropped(torch.randn(2, 2, 3, 5, dtype=torch.float64, device=device))
    owners = [n for n, times in enumerate(repeats) for _ in range(times)]
    assert torch.equal(
        sized.repeat(x, integers(repeats, device), dim=-2), x[:, :, owners]
    )


def test_such_an_op_is_differentiable(sized, device):
    x = torch.randn(3, 2, dtype=torch.float64, device=device, requires_grad=True)
    arguments = x, integers([2, 0, 3], device)
    assert torch.autograd.gradcheck(sized.repeat, arguments, check_forward_ad=True)


def test_two_lengths_are_found_and_checked(sized, device):
    assert sized.raster(*points(device)).tolist() == PICTURE
    with pytest.raises(RuntimeError, match="raster: the picture is too large"):
        sized.raster(*points(device), limit=5)


def test_bad_data_behind_a_length_raises_in_the_call(sized, device):
    x = torch.ones(2, dtype=torch.float64, device=device)
    with pytest.raises(RuntimeError, match="repeats must not be negative"):
        sized.repeat(x, integers([3, -1], device))
    with pytest.raises(RuntimeError, match=r"shape \[2 \* half\], but 2 \* half is -6"):
        sized.count_up(integers([-3], device), True)
    assert sized.count_up(integers([2], device), True).tolist() == [0, 0, 1, -1]


def test_out_is_resized_or_written_in_any_layout(sized, device):
    x = integers([7, 7, 8], device)
    out = x.new_empty(0), strided.stepped(x.new_zeros(2))
    sized.runs(x, out=out)
    assert [each.tolist() for each in out] == [[7, 8], [2, 1]]
    strided.assert_surroundings_untouched(out[1])
    with pytest.raises(RuntimeError, match="must have dtype int64"):
        sized.runs(x, out=(x.new_empty(0), x.new_empty(0).float()))


def test_a_temporary_alone_leaves_the_op_an_ordinary_one(sized, device):
    x = integers([5, 0, 5], device)
    assert sized.frequencies(x).tolist() == [2, 1, 2]
    assert sized.frequencies(x.to("meta")).shape == (3,)
    assert sized.frequencies_(x).tolist() == x.tolist() == [2, 1, 2]
    assert (
        torch.Tag.dynamic_output_shape not in torch.ops.sized.frequencies.default.tags
    )


def test_a_meta_tensor_has_no_data_to_size_a_result_by(sized):
    assert torch.Tag.dynamic_output_shape in torch.ops.sized.runs.default.tags
    with pytest.raises(RuntimeError, match="data-dependent"):
        sized.runs(integers([1], "meta"))


def test_fake_results_get_a_symbol_for_each_length(sized):
    with FakeTensorMode(shape_env=ShapeEnv()):
        x = integers([1, 2, 3])
        values, counts = sized.runs(x)
        assert (str(values.shape[0]), str(counts.shape[0])) == ("u0", "u0")
        assert list(map(str, sized.raster(*points()).shape)) == ["u1", "u2"]
        assert sized.count_up(x, False).shape == (6,)
        with pytest.raises(RuntimeError, match="self must have shape"):
            sized.runs(x[None])


def test_opcheck_passes(sized, device):
    x = torch.randn(2, 3, dtype=torch.float64, device=device, requires_grad=True)
    ops, counts = torch.ops.sized, integers([2, 2, 0], device)
    torch.library.opcheck(ops.runs.default, (counts,))
    torch.library.opcheck(ops.repeat.dim, (x, counts), {"dim": 1})
    torch.library.opcheck(ops.raster.default, points(device))
    for to_value in (False, True):
        torch.library.opcheck(ops.count_up.default, (counts, to_value))


@pytest.mark.parametrize("captures", [False, True])
def test_compiling_breaks_the_graph_or_keeps_the_length_open(sized, device, captures):
    def function(x):
        values, counts = sized.runs(x + 1)
        return values * counts

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=counter, fullgraph=captures)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=captures):
        assert compiled(integers([1, 1, 2], device)).tolist() == [4, 3]
        assert compiled(integers([1, 2, 3], device)).tolist() == [2, 3, 4]
    assert (counter.frame_count == 1) == captures


def test_an_exported_program_serves_other_lengths(sized):
    class Picture(torch.nn.Module):
        def forward(self, rows, columns):
            return sized.raster(rows, columns)

    rows, columns = points()
    program = torch.export.export(Picture(), (rows * 0, columns + 3))
    assert program.module()(rows, columns).tolist() == PICTURE
