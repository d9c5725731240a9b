"""The in-place and out= forms follow torch's rules."""

import pytest
import torch

from support.projects import assert_identical

OVERLAP = "refers? to a single memory location"


@pytest.fixture
def x(device):
    return torch.arange(1.0, 25, device=device).reshape(4, 6)


def test_the_target_is_written_and_returned(samples, x):
    expected, out = x * x, torch.empty_like(x)
    assert samples.square(x, out=out) is out
    assert samples.square_(x) is x
    assert_identical(out, expected)
    assert_identical(x, expected)


def test_a_strided_target_keeps_its_neighbours(samples, x):
    expected = x.clone()
    expected[:, ::2] **= 2
    samples.square_(x[:, ::2])
    assert_identical(x, expected)


def test_several_results_go_to_a_tuple(samples, x):
    out = torch.empty_like(x), torch.empty(0, dtype=torch.float64, device=x.device)
    returned = samples.polar(x, x, out=out)
    assert returned[0] is out[0] and returned[1] is out[1]
    torch.testing.assert_close(
        out, (x * x.cos(), (x * x.sin()).double()), rtol=1e-6, atol=0
    )
    with pytest.raises(RuntimeError, match=OVERLAP):
        samples.polar(x, x, out=(out[0], out[0]))


def test_the_result_is_computed_in_the_promoted_dtype_and_then_cast(samples, x):
    third = torch.full_like(x, 1 / 3, dtype=torch.float64)
    expected = (x * third + third).half()
    assert_identical(samples.blend_(x.half(), third), expected)


def test_a_float_result_cannot_go_into_integers(samples, x):
    with pytest.raises(
        RuntimeError, match=r"result type Float can't be cast to .* Long"
    ):
        samples.grow_(x.long())
    with pytest.raises(RuntimeError, match="can't be cast"):
        samples.square(x, out=x.int())


def test_an_empty_out_is_resized_to_the_inputs_layout(samples, x):
    out = samples.square(x.t(), out=x.new_empty(0))
    assert_identical(out, (x * x).t())
    assert out.stride() == x.t().stride()


def test_resizing_a_filled_out_warns(samples, x):
    with pytest.warns(UserWarning, match="was resized"):
        assert_identical(samples.square(x, out=x.new_empty(3)), x * x)


def test_an_input_is_never_resized(samples, x):
    row = x[0].clone()
    for write in (
        lambda: samples.blend_(row, x),
        lambda: samples.blend(row, x, out=row),
    ):
        with pytest.raises(
            RuntimeError, match=r"shape \[6\] doesn't match .* \[4, 6\]"
        ):
            write()


def test_partial_overlap_is_refused(samples, x):
    flat, before = x.flatten(), x.clone()
    for write in (
        lambda: samples.square(flat[:-1], out=flat[1:]),
        lambda: samples.blend_(x, x[0]),
        lambda: samples.square_(x[0].expand(4, 6)),
    ):
        with pytest.raises(RuntimeError, match=OVERLAP):
            write()
    assert_identical(x, before)


def test_overlap_that_torch_cannot_see_reads_the_old_values(samples, device):
    x = torch.randint(9, (3000, 40), device=device).double()
    expected = x * x[:, :1] + x[:, :1]
    assert_identical(samples.blend_(x, x[:, :1]), expected)


def test_each_write_bumps_the_version_once(samples, x):
    view, version = x[0], x._version
    samples.square_(view)
    samples.square(x.double(), out=x)
    assert x._version == version + 2


def test_overwriting_a_saved_tensor_is_caught(samples, x):
    y = x.requires_grad_().sqrt()
    samples.square_(y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_out_refuses_what_needs_a_gradient(samples, x):
    tracked = x.clone().requires_grad_()
    for source, out in ((tracked, x), (x, tracked)):
        with pytest.raises(
            RuntimeError, match="don't support automatic differentiation"
        ):
            samples.square(source, out=out)
    with torch.no_grad():
        assert_identical(samples.square(tracked, out=x), tracked * tracked)


def test_a_leaf_that_needs_a_gradient_is_not_overwritten(samples, x):
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        samples.square_(x.requires_grad_())


def test_an_inference_tensor_is_written_only_in_inference_mode(samples, x):
    with torch.inference_mode():
        y = samples.square_(x + 0)
    with pytest.raises(RuntimeError, match="inference tensor"):
        samples.square_(y)
    assert_identical(y, x * x)


def test_a_call_that_fails_on_the_cpu_changes_nothing(samples):
    x = torch.full([100_000], 4.0, dtype=torch.float64)
    x[-1] = -3
    before, version = x.clone(), x._version
    with pytest.raises(
        RuntimeError, match=r"iterated_root: x must be positive \(self = -3\)"
    ):
        samples.iterated_root_(x)
    assert_identical(x, before)
    assert x._version == version
