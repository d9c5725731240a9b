"""vmap of a kernel is one call, and gives each member what its own call would."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close

from opforge.testing.checks.repeats import threads
from support.projects import assert_identical, load_library
from support.simulator import load_simulated


def add_at(start, index, terms):
    padded = torch.nn.functional.pad(terms, (0, start.size(1) - terms.size(1)))
    return start.float().index_add(0, index, padded.float()).bfloat16()


def summed_at(place):
    def function(x, length):
        index = place(torch.arange(len(x), device=x.device), length)
        return x.new_zeros(length).index_add(0, index, x)

    return function


TORCH = SimpleNamespace(
    norm=lambda x, gain: x * (x.square().sum(-1, keepdim=True) + 1).rsqrt() * gain,
    take=torch.index_select,
    add_at=add_at,
    wrap=summed_at(torch.remainder),
    squeeze=summed_at(lambda n, length: (3 * n // 4).clamp_max(length - 1)),
)


def whole(*shape, dtype=torch.float32):
    """Numbers whose sums are exact in any order."""
    return torch.randint(-3, 4, shape).to(dtype)


def halves(*shape):
    return whole(*shape, dtype=torch.bfloat16)


# Each gives an op's name, and the arguments of one member.
CASES = {
    "rows": lambda: ("norm", torch.randn(3, 64), torch.randn(64)),
    "one odd row": lambda: ("norm", torch.randn(37), torch.randn(37)),
    "gather": lambda: ("take", whole(2, 5, 8), 1, torch.randint(5, (4,))),
    "few sums": lambda: ("add_at", halves(5, 3), torch.randint(5, (9,)), halves(9, 2)),
    "sorted sums": lambda: (
        *("add_at", halves(900, 8)),
        *(torch.randint(900, (40,)), halves(40, 8)),
    ),
    "sorted table": lambda: ("wrap", whole(23), 5),
    "inverted table": lambda: ("squeeze", whole(23), 15),
    "long table": lambda: ("squeeze", whole(4800), 3500),
}


@pytest.fixture(scope="module")
def ops():
    return load_library("batches")


@pytest.fixture(scope="module")
def simulated():
    return load_simulated("batches")


def looped(function, in_dims=0):
    def call(*arguments):
        dims = in_dims if isinstance(in_dims, tuple) else [in_dims] * len(arguments)
        columns = (
            itertools.repeat(x) if dim is None else x.unbind(dim)
            for x, dim in zip(arguments, dims, strict=True)
        )
        return torch.stack([function(*own) for own in zip(*columns, strict=False)])

    return call


def batches_of(case, device, choices):
    """The op's name, and each way to batch three members' arguments."""
    names, *columns = zip(*(CASES[case]() for _ in range(3)), strict=True)
    options = [choices if torch.is_tensor(each[0]) else [None] for each in columns]
    for dims in itertools.product(*options):
        given = (
            each[0] if dim is None else torch.stack(each, dim)
            for each, dim in zip(columns, dims, strict=True)
        )
        if set(dims) != {None}:
            yield names[0], dims, [
                x.to(device) if torch.is_tensor(x) else x for x in given
            ]


def assert_serves_each_member(library, case, device, choices):
    for name, dims, given in batches_of(case, device, choices):
        op = getattr(library, name)
        found = vmap(op, dims)(*given)
        assert_close(found, looped(getattr(TORCH, name), dims)(*given))
        assert_identical(found, looped(op, dims)(*given))


def calls_in(function, *arguments):
    """How many times the dispatcher has been asked for each of the library's ops."""
    with torch.autograd.profiler.profile() as profile:
        function(*arguments)
    return {e.key: e.count for e in profile.key_averages() if "batches::" in e.key}


@pytest.mark.parametrize("case", CASES)
def test_any_arguments_on_any_dimension(ops, device, case):
    assert_serves_each_member(ops, case, device, (None, 0, -1))


@pytest.mark.parametrize("case", CASES)
def test_the_cuda_kernels(simulated, case):
    assert_serves_each_member(simulated, case, "cpu", (None, 0))


def test_the_cuda_backward_of_a_shared_parameter(simulated):
    x, gain = torch.randn(3, 20, 12), torch.randn(12)

    def gradients(lib):
        return vmap(grad(lambda x, g: lib.norm(x, g).sin().sum(), (0, 1)), (0, None))

    assert_close(gradients(simulated)(x, gain), gradients(TORCH)(x, gain))


def test_threads_divide_the_members(ops):
    x, gain = torch.randn(7, 301, 130), torch.randn(7, 130)
    with threads(3):
        assert_identical(vmap(ops.norm)(x, gain), looped(ops.norm)(x, gain))


def loss(lib):
    def function(x, gain):
        index = torch.tensor([1, 1, 0], device=x.device)
        return lib.take(lib.norm(x, gain), 0, index).sin().sum()

    return function


def norm_loss(lib):
    return lambda x, gain: lib.norm(x, gain).sin().sum()


def over_rows(f):
    return lambda x, gain: vmap(f, (0, None))(x, gain).square().sum()


def both(transform):
    return lambda f: transform(f, argnums=(0, 1))


FIRST_ORDER = {
    "vmap of grad": lambda f: vmap(grad(f, (0, 1)), (0, None)),
    "grad of vmap": lambda f: grad(over_rows(f), (0, 1)),
    "jacrev of vmap": lambda f: both(jacrev)(vmap(f, (1, None))),
    "jacfwd of vmap": lambda f: both(jacfwd)(vmap(f, (1, None))),
    "jacrev": both(jacrev),
    "jacfwd": both(jacfwd),
}
SECOND_ORDER = {
    "hessian": both(hessian),
    "hessian of vmap": lambda f: both(hessian)(over_rows(f)),
    "vmap of hessian": lambda f: vmap(both(hessian)(f), (0, None)),
    "jacrev twice, of vmap": lambda f: both(jacrev)(both(jacrev)(over_rows(f))),
    "jacfwd twice": lambda f: both(jacfwd)(both(jacfwd)(f)),
    "jacrev of jacfwd": lambda f: both(jacrev)(both(jacfwd)(f)),
}


@pytest.mark.parametrize("name", FIRST_ORDER | SECOND_ORDER)
def test_derivatives_take_as_many_calls_for_any_batch(ops, device, name):
    transform = (FIRST_ORDER | SECOND_ORDER)[name]
    function = loss if name in FIRST_ORDER else norm_loss
    small, large = (
        (torch.randn(n, n, n + 3).to(device), torch.randn(n + 3).to(device))
        for n in (2, 3)
    )
    ours = transform(function(ops))
    assert_close(ours(*large), transform(function(TORCH))(*large), rtol=1e-4, atol=1e-4)
    assert calls_in(ours, *large) == calls_in(ours, *small) != {}


def test_autograd_outside_torch_func(ops, device):
    def derivatives(lib):
        torch.manual_seed(0)
        x, gain = (torch.randn(s).to(device).requires_grad_() for s in [(4, 3, 9), 9])
        mapped = vmap(lib.norm, (1, None))
        first = torch.autograd.grad(
            mapped(x, gain).sin().sum(), (x, gain), create_graph=True
        )
        second = torch.autograd.grad(sum(g.square().sum() for g in first), (x, gain))
        with forward_ad.dual_level():
            dual = mapped(x, forward_ad.make_dual(gain, gain.cos()))
            return first, second, forward_ad.unpack_dual(dual).tangent

    assert_close(derivatives(ops), derivatives(TORCH), rtol=1e-4, atol=1e-4)


def test_a_large_shared_tensor_has_few_gradients_at_once(ops):
    table = torch.zeros(6_000_000, requires_grad=True)
    index, seed = torch.randint(9, (5, 4)), whole(5, 4)
    picked = vmap(ops.take, (None, None, 0))(table, 0, index)
    calls = calls_in(picked.backward, seed)
    assert calls["batches::_opforge_batched__take_derived_backward"] == 2
    assert_identical(
        table.grad, torch.zeros_like(table).index_put((index,), seed, True)
    )


def test_a_formula_that_vmap_refuses_runs_for_each_member(ops, device):
    x, factors = whole(3, 4).to(device), whole(3).to(device)
    for dims, given in ((0, 0), (x, factors)), ((None, 0), (x[0], factors)):

        def gradients(op, dims=dims):
            return grad(lambda *xs: vmap(op, dims)(*xs).square().sum(), (0, 1))

        assert_close(gradients(ops.scaled)(*given), gradients(torch.mul)(*given))


def test_a_sparse_gradient_stays_sparse(ops):
    table, index = torch.zeros(4, requires_grad=True), torch.tensor([[0, 3], [3, 3]])
    vmap(ops.rows, (None, 0))(table, index).sum().backward()
    assert table.grad.is_sparse
    assert table.grad.to_dense().tolist() == [1, 0, 0, 3]


@pytest.mark.parametrize("width", [5, 20_000])
@pytest.mark.parametrize("outer", [(0, None), (None, 0), (1, 0)])
@pytest.mark.parametrize("inner", [(0, None), (None, 0), (0, 0)])
def test_nested_vmaps(ops, device, inner, outer, width):
    def argument(position):
        shape = [3] * (inner[position] is not None) + [width]
        if outer[position] is not None:
            shape.insert(outer[position], 2)
        return torch.randn(shape).to(device)

    given = argument(0), argument(1)
    expected = looped(looped(TORCH.norm, inner), outer)(*given)
    assert_close(vmap(vmap(ops.norm, inner), outer)(*given), expected)


@pytest.mark.parametrize("shape", [(0,), (1,), (70_000,), (300, 300), (2, 0), (0, 2)])
def test_batches_of_any_size(ops, device, shape):
    x, factors = whole(*shape, 3).to(device), whole(*shape).to(device)
    mapped = vmap(ops.scaled) if len(shape) == 1 else vmap(vmap(ops.scaled))
    assert_identical(mapped(x, factors), x * factors[..., None])


def test_each_result_has_the_layout_of_its_member(ops, device):
    x = whole(4, 6, 3).to(device).transpose(0, 1)
    found = vmap(ops.take, (2, None, None))(x, 0, torch.tensor([5, 0], device=device))
    assert found.stride() == (8, 1, 2)
    assert_identical(found, x[[5, 0]].movedim(2, 0))


def test_a_number_on_the_cpu_goes_with_any_device(ops, device):
    x, factors = whole(3, 4).to(device), whole(3)
    assert_close(vmap(ops.scaled)(x, factors), x * factors[:, None].to(device))
    assert_close(vmap(ops.scaled, (0, None))(x, factors[0]), x * factors[0])


def test_errors_speak_of_the_op_and_of_one_member(ops, simulated):
    x, index = whole(3, 5, 1), torch.tensor([[0], [1], [7]])
    for library in ops, simulated:
        with pytest.raises(
            RuntimeError, match=r"^take: index 7 is out of range .* is 5"
        ):
            vmap(library.take, (0, None, 0))(x, 0, index)
    with pytest.raises(RuntimeError, match=r"^norm: gain must .* with shape \[5, 1\]"):
        vmap(ops.norm)(x, x)
    with pytest.raises(IndexError, match=r"^take: .* \[-2, 1\], but got 2"):
        vmap(ops.take, (0, None, 0))(x, 2, index)


@pytest.mark.parametrize("shape", [(3,), (2, 3), (70_000,)])
def test_writes_reach_every_member_or_none(ops, shape):
    table = whole(4, *shape).movedim(0, -1)
    at, amount = torch.randint(4, shape), whole(*shape)
    mapped = vmap(ops.bump) if len(shape) == 1 else vmap(vmap(ops.bump))
    old = table.gather(-1, at[..., None])[..., 0]
    expected = table.scatter_add(-1, at[..., None], amount[..., None])
    assert_identical(mapped(table, at, amount), old)
    assert_identical(table, expected)

    at.view(-1)[-1] = 4
    with pytest.raises(RuntimeError, match="bump: index 4 is out of range"):
        mapped(table, at, amount + 4)
    assert_identical(table, expected)


def test_a_traced_write_reaches_every_member(ops):
    table, at, amount = torch.zeros(2, 2), torch.tensor([1, 0]), torch.tensor([3.0, 4])
    func.functionalize(vmap(ops.bump))(table, at, amount)
    torch.compile(vmap(ops.bump), backend="aot_eager", fullgraph=True)(
        table, at, amount
    )
    assert table.tolist() == [[0, 6], [8, 0]]


def test_sizes_from_data_take_a_call_for_each_member(ops, device):
    values = torch.tensor([[0, 2, 2], [2, 1, 1]], device=device)
    assert vmap(ops.counts)(values).tolist() == [[1, 0, 2], [0, 2, 1]]


def test_one_compiled_program_serves_any_batch(ops, device):
    def function(lib):
        return lambda x, gain: vmap(loss(lib), (0, None))(x, gain)

    torch.compiler.reset()
    compiled = torch.compile(
        function(ops), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for members, stance in (4, "default"), (7, "fail_on_recompile"):
        given = [
            torch.randn(s).to(device).requires_grad_() for s in [(members, 2, 5), 5]
        ]
        with torch.compiler.set_stance(stance):
            found, expected = compiled(*given), function(TORCH)(*given)
        assert_close(found, expected)
        assert_close(*(torch.autograd.grad(y.sum(), given) for y in (found, expected)))
