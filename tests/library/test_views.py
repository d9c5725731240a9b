"""unbind and stack."""

import itertools

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close

from opforge_ops import stack, unbind


def random(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)


@pytest.mark.parametrize("dim", range(-3, 3))
@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.bfloat16])
def test_each_element_is_where_a_loop_puts_it(device, dim, dtype):
    x = torch.randint(0, 9, (4, 3, 2), device=device).to(dtype).permute(2, 0, 1)
    slices = unbind(x, dim)
    assert isinstance(slices, tuple) and len(slices) == x.size(dim)
    for index in itertools.product(*map(range, x.shape)):
        rest = list(index)
        which = rest.pop(dim)
        assert slices[which][tuple(rest)] == x[index]
    assert_close(stack(slices, dim), x)


def test_slices_share_storage_and_version(device):
    x = torch.zeros(3, 2, device=device)
    slices = unbind(x)
    slices[1].add_(1)
    assert x.tolist() == [[0, 0], [1, 1], [0, 0]]
    assert all(each._base is x and each._version == x._version == 1 for each in slices)


def test_torchs_rules_on_modifying_the_views_hold():
    x = random(3, 2) + 0
    with pytest.raises(RuntimeError, match="returns multiple views"):
        unbind(x)[0].add_(1)
    first = unbind(x)[0]
    x.add_(1)
    with pytest.raises(RuntimeError, match="returns multiple views"):
        first * 2
    with torch.no_grad():
        first = unbind(x)[0]
    with pytest.raises(RuntimeError, match="created in no_grad mode"):
        first.add_(1)
    with torch.inference_mode():
        first = unbind(x)[0]
    with pytest.raises(RuntimeError, match="created in inference mode"):
        first.add_(1)


def test_one_node_serves_every_slice():
    x = random(5, 2)
    slices = unbind(x)
    node = slices[0].grad_fn
    assert all(each.grad_fn is node for each in slices)
    assert node.name() == "UnbindBackward"
    assert [edge.variable for edge, _ in node.next_functions] == [x]
    assert stack(slices).grad_fn.next_functions == tuple((node, i) for i in range(5))


def test_unused_slices_count_as_zeros(device):
    x = random(2, 4, device=device)
    slices = unbind(x, -1)
    (slices[1] + 3 * slices[3]).sum().backward()
    assert x.grad.tolist() == [[0, 1, 0, 3]] * 2


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_derivatives_match_finite_differences(device, dim):
    x, y = random(2, 3, device=device), random(2, 3, device=device)
    for function, inputs in [
        (lambda x: unbind(x, dim), (x,)),
        (lambda x, y: stack([x, y, x], dim), (x, y)),
    ]:
        assert gradcheck(
            function,
            inputs,
            check_forward_ad=True,
            check_batched_grad=True,
            check_batched_forward_grad=True,
        )
        assert gradgradcheck(function, inputs, check_fwd_over_rev=True)


def test_the_tangents_of_views_are_views(device):
    with forward_ad.dual_level():
        x = forward_ad.make_dual(*(torch.ones(3, 2, device=device) for _ in range(2)))
        unbind(x)[1].mul_(4)
        assert forward_ad.unpack_dual(x).tangent[:, 0].tolist() == [1, 4, 1]


def test_stack_promotes_and_each_gradient_has_its_inputs_dtype(device):
    half = torch.ones(2, dtype=torch.half, device=device, requires_grad=True)
    double = random(2, device=device)
    y = stack([half, torch.arange(2, device=device), double])
    assert y.dtype == torch.float64
    (y * y).sum().backward()
    assert_close((half.grad, double.grad), (2 * half.detach(), 2 * double.detach()))


def test_empty_and_0d_tensors(device):
    assert unbind(random(0, 3, device=device)) == ()
    x = random(2, 0, device=device)
    assert torch.autograd.grad(stack(unbind(x), 1).sum(), x)[0].shape == (2, 0)
    assert stack([torch.tensor(1, device=device)] * 2).tolist() == [1, 1]


def test_bad_arguments_are_clear_errors():
    x = torch.ones(2, 3)
    with pytest.raises(IndexError, match="no dimensions"):
        unbind(torch.tensor(1.0))
    with pytest.raises(IndexError, match=r"\[-2, 1\], but got -3"):
        unbind(x, -3)
    with pytest.raises(IndexError, match=r"\[-3, 2\], but got 3"):
        stack([x, x], 3)
    with pytest.raises(RuntimeError, match=r"stack: .* non-empty"):
        stack([])
    with pytest.raises(RuntimeError, match=r"\[2, 3\] at entry 0 and \[3\] at entry 2"):
        stack([x, x, x[0]])


def test_stack_writes_to_out(device):
    x, out = torch.rand(2, 3, device=device), torch.empty(0, device=device)
    assert stack([x[0], x[1]], 1, out=out) is out
    assert_close(out, x.t())
    with pytest.raises(RuntimeError, match=r"out=\.\.\. arguments don't support"):
        stack([x[0], random(3, device=device)], 1, out=out)
    with pytest.raises(RuntimeError, match="single memory location"):
        stack([x[1], x[0]], out=x)


def mixed(unbind, stack):
    def function(x):
        a, b, _ = unbind(x, -1)
        return stack([a * b, a.sin()], 1)

    return function


@pytest.mark.parametrize(
    "transform",
    [
        jacrev,
        jacfwd,
        hessian,
        functionalize,
        lambda f: vmap(f, 1),
        lambda f: vmap(jacrev(f)),
        lambda f: grad(lambda x: vmap(f)(x).square().sum()),
    ],
)
def test_torch_func_composes(device, transform):
    x = random(4, 2, 3, device=device)
    ours, theirs = mixed(unbind, stack), mixed(torch.unbind, torch.stack)
    assert_close(transform(ours)(x), transform(theirs)(x))


@pytest.mark.parametrize(
    "transform",
    [
        vmap,
        functionalize,
        lambda f: torch.compile(f, backend="aot_eager", fullgraph=True),
        lambda f: torch.compile(f, fullgraph=True, dynamic=True),
    ],
)
def test_a_write_to_a_slice_reaches_the_input_under_any_transform(device, transform):
    def function(x):
        slices = unbind(x, -1)
        slices[1].add_(1)
        return slices[0]

    torch.compiler.reset()
    x = torch.zeros(2, 3, device=device)
    first = transform(function)(x)
    assert x.tolist() == [[0, 1, 0]] * 2 and first.tolist() == [0, 0]


def test_compiled_slices_are_views_with_gradients(device):
    torch.compiler.reset()
    x = random(3, 2, device=device)
    slices = torch.compile(unbind, backend="aot_eager", fullgraph=True)(x)
    assert slices[2].data_ptr() == x[2].data_ptr()
    slices[2].sum().backward()
    assert x.grad[:, 0].tolist() == [0, 0, 1]


def test_opcheck_passes(device):
    ops, x = torch.ops.opforge_ops, random(3, 2, device=device)
    plain = x.detach()
    for overload, arguments, keywords in [
        (ops.unbind.int, (x, -1), {}),
        (ops.stack.default, ([x, plain + 1], 1), {}),
        (ops.stack.out, ([plain, plain + 1],), {"out": plain.new_empty(2, 3, 2)}),
    ]:
        assert set(torch.library.opcheck(overload, arguments, keywords).values()) == {
            "SUCCESS"
        }
