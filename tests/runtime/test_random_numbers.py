"""Compiled ops draw the documented numbers, and follow torch's generator everywhere."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.utils.checkpoint import checkpoint

from opforge import project
from opforge.testing.checks import registry
from opforge.testing.op_under_test import ops_under_test
from support import philox
from support.projects import FIXTURES, assert_identical, load_library
from support.simulator import load_simulated

pytestmark = [pytest.mark.compiled, pytest.mark.xdist_group("draws")]

LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
    "padded": lambda x: torch.cat([x, x[..., :1]], -1)[..., :-1],
}


@pytest.fixture(scope="module")
def draws():
    return load_library("draws")


def thinned(x, scale, key, p=0.5):
    value = x * x * scale
    kept = philox.pointwise(key, 1, value.shape, dtype=value.dtype) >= p
    return value.where(kept.to(x.device), 0)


def jittered(x, key):
    rows, columns = np.arange(math.prod(x.shape[:-1])), np.arange(x.shape[-1])
    drawn = philox.uniform(key, [2], rows[:, None], columns)
    return x * drawn.view(x.shape).to(x.device)


def calls(draws):
    """For each kind of body, an op of one tensor and its oracle."""
    return {
        "pointwise": (lambda x: draws.thin(x, 3), lambda x, key: thinned(x, 3, key)),
        "kernel": (draws.jitter, jittered),
    }


@pytest.fixture(params=["pointwise", "kernel"])
def pair(request, draws):
    return calls(draws)[request.param]


@pytest.mark.parametrize("counter, key, block", philox.KNOWN_ANSWERS)
def test_the_known_answers_of_philox(draws, device, counter, key, block):
    key, stream, first = (
        torch.tensor(n, device=device) for n in philox.operands(counter, key)
    )
    positions = first + torch.arange(4, device=device)
    found = torch.ops.draws._opforge_philox(key, stream, positions)
    assert (found % 2**32).tolist() == block


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 1), (3, 5, 7), (2, 9, 64), (3, 1031), (0, 4)])
def test_a_number_follows_the_position_alone(pair, device, shape, layout):
    (op, oracle), x = pair, torch.randn(shape, device=device)
    key = philox.next_key(device)
    assert_identical(op(LAYOUTS[layout](x)), oracle(x, key))


def test_threads_change_no_number(pair, set_threads):
    (op, oracle), x, key = pair, torch.randn(7, 10007), philox.next_key()
    set_threads(3)
    assert_identical(op(x), oracle(x, key))


@pytest.mark.parametrize("shapes", [((), ()), ((5, 1), (48,)), ((48,), (2, 1, 1))])
def test_each_element_of_a_broadcast_draws(draws, device, shapes):
    x, scale = (
        torch.randn(each, device=device, dtype=torch.float64) for each in shapes
    )
    key = philox.next_key(device)
    assert_identical(draws.thin(x, scale), thinned(x, scale, key))


@pytest.mark.parametrize("kind", ["pointwise", "kernel"])
def test_the_cuda_kernels_draw_the_same(kind):
    op, oracle = calls(load_simulated("draws"))[kind]
    for shape in [(1, 1), (3, 5, 7), (2, 9, 64), (3, 1031), (2, 3, 2, 3, 2, 3, 2, 8)]:
        x = torch.randn(shape)
        reversed_axes = list(range(x.dim()))[::-1]
        turned = x.permute(reversed_axes).contiguous().permute(reversed_axes)
        for given in [*(layout(x) for layout in LAYOUTS.values()), turned]:
            key = philox.next_key()
            assert_identical(op(given), oracle(x, key))
    x, keys = torch.randn(16, 8), next_keys(16, "cpu")
    found = vmap(op, randomness="different")(x)
    assert_identical(found, each_member(oracle, x, keys))


def test_uniform_numbers_are_even_and_independent(draws, device):
    ones, count = torch.ones(512, 1024, device=device), 2**19
    first, second = draws.jitter(ones), draws.jitter(ones)
    assert first.min() >= 0 and first.max() < 1
    pairs = [(first, second), (first, first.roll(1, 0)), (first, first.roll(1, 1))]
    for a, b in pairs:
        cells = ((a * 16).long() * 16 + (b * 16).long()).flatten().bincount()
        chi_squared = ((cells - count / 256) ** 2).sum() / (count / 256)
        assert abs(chi_squared - 255) < 5 * math.sqrt(2 * 255)


def test_normal_numbers_have_the_normal_distribution(draws, device):
    x = torch.empty(2**19, device=device)
    draws.fill_normal(x)
    levels = torch.special.ndtr(x.double().sort().values).cpu()
    assert (levels - torch.linspace(0, 1, len(x))).abs().max() < 2 / math.sqrt(len(x))
    assert abs(x.pow(4).mean() - 3) < 0.07 and abs((x * x.roll(1)).mean()) < 0.007


def test_a_generator_is_used_in_place_of_the_default(draws, device):
    x, generator = torch.randn(4, 40, device=device), torch.Generator(
        device
    ).manual_seed(5)
    default, key = philox.next_key(device), philox.next_key(device, generator)
    assert_identical(draws.thin(x, x, generator=generator), thinned(x, x, key))
    key = philox.next_key(device, generator)
    assert_identical(draws.jitter(x, generator), jittered(x, key))
    assert philox.next_key(device) == default


def test_the_forms_that_write(draws, device):
    x, out = torch.randn(4, 40, device=device), torch.empty(0, device=device)
    key = philox.next_key(device)
    assert draws.thin(x, x, out=out) is out
    assert_identical(out, thinned(x, x, key))
    key, target = philox.next_key(device), x.clone()
    assert draws.thin_(target, 2) is target and target._version == 1
    assert_identical(target, thinned(x, 2, key))
    key = philox.next_key(device)
    assert_identical(draws.jitter_(x.clone()), jittered(x, key))


def normal(key, shape):
    u, v = (philox.pointwise(key, 1, shape, word=word).double() for word in (0, 2))
    return ((-2 * (-u).log1p()).sqrt() * (2 * math.pi * v).cos()).float()


def assert_members_draw(fill, device):
    shapes = [(), (5,), (3, 4099), (0, 2), (2, 3, 8)] * 30
    members = [torch.empty(shape, device=device) for shape in shapes]
    members[-1] = LAYOUTS["transposed"](members[-1])
    keys = next_keys(len(members), device)
    fill(members)
    torch.testing.assert_close(
        members, list(map(normal, keys, shapes)), check_device=False
    )


def test_each_member_of_a_list_has_a_key(draws, device):
    assert_members_draw(draws.foreach_fill_normal, device)
    draws.foreach_fill_normal([])


def test_the_cuda_kernel_over_lists_draws_the_same():
    assert_members_draw(load_simulated("draws").foreach_fill_normal, "cpu")


def test_members_of_several_ranks_under_vmap(draws):
    members, keys = [torch.empty(2, 5), torch.empty(2, 3, 4)], next_keys(2, "cpu")
    vmap(lambda xs: draws.foreach_fill_normal(xs) or xs, randomness="same")(members)
    for member, key in zip(members, keys, strict=True):
        torch.testing.assert_close(
            member, normal(key, member.shape[1:]).expand_as(member)
        )


def test_the_backward_draws_again_and_saves_no_mask(draws, device):
    x, saved = torch.randn(4, 40, device=device, requires_grad=True), []
    key = philox.next_key(device)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: saved[0]):
        y = draws.jitter(x)
    assert [each.numel() for each in saved] == [1]
    torch.rand(3, device=device)
    y.sum().backward()
    assert_identical(x.grad, jittered(torch.ones_like(x), key))


def test_every_mode_and_order(draws, device):
    def seeded(*tensors):
        torch.manual_seed(1)
        return draws.thin(*tensors)

    options = {"device": device, "dtype": torch.float64, "requires_grad": True}
    tensors = torch.randn(3, 4, **options), torch.randn(4, **options)
    assert torch.autograd.gradcheck(seeded, tensors, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(seeded, tensors, check_fwd_over_rev=True)


def test_forward_mode(pair, device):
    (op, oracle), (x, along) = pair, torch.randn(2, 4, 40, device=device)
    expected = jvp(partial(oracle, key=philox.next_key(device)), (x,), (along,))
    torch.testing.assert_close(jvp(op, (x,), (along,)), expected)


def gradient(function, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x).square().sum(), x)[0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_again(pair, device, reentrant):
    (op, oracle), x = pair, torch.randn(4, 40, device=device, requires_grad=True)
    key = philox.next_key(device)
    checkpoint(lambda x: op(x).square(), x, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(x.grad, gradient(lambda x: oracle(x, key), x.detach()))


def each_member(oracle, x, keys):
    return torch.stack(list(map(oracle, x, keys)))


def next_keys(count, device):
    with torch.random.fork_rng():
        return torch.randint(2**62, (count,), device=device).tolist()


def test_vmap_follows_its_randomness(pair, device):
    (op, oracle), x = pair, torch.randn(3, 2, 40, device=device)
    with pytest.raises(RuntimeError, match="randomness error mode"):
        vmap(op)(x)
    key = philox.next_key(device)
    same = vmap(op, in_dims=1, randomness="same")(x)
    assert_identical(same, torch.stack([oracle(each, key) for each in x.unbind(1)]))
    keys = next_keys(3, device)
    different = vmap(op, randomness="different")(x)
    assert_identical(different, each_member(oracle, x, keys))
    keys = next_keys(3, device)
    unbatched = vmap(lambda _: op(x[0]), randomness="different")(x)
    assert_identical(unbatched, torch.stack([oracle(x[0], key) for key in keys]))


def test_gradients_under_and_over_vmap(pair, device):
    (op, oracle), x = pair, torch.randn(3, 40, device=device)
    for run in (
        vmap(grad(lambda x: op(x).square().sum()), randomness="different"),
        lambda x: gradient(vmap(op, randomness="different"), x),
    ):
        keys = next_keys(3, device)
        members = partial(each_member, oracle, keys=keys)
        torch.testing.assert_close(run(x), gradient(members, x))


def test_a_composite_draws_for_each_call(draws):
    x = torch.ones(40)
    assert draws.twice(x).all()
    assert torch.Tag.nondeterministic_seeded in torch.ops.draws.twice.default.tags
    assert "generator" in draws.DETERMINISM["twice"]["cpu"]["forward"]
    first, second = vmap(lambda _: draws.twice(x), randomness="different")(x[:2])
    assert (first != second).all()


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_compiled_calls_stay_apart_and_the_backward_agrees(
    draws, device, is_checkpointed
):
    def both(x):
        return (draws.jitter(x) - draws.jitter(x)) * draws.thin(x, 1, 0.25)

    def run(x):
        return checkpoint(both, x, use_reentrant=False) if is_checkpointed else both(x)

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
    x = torch.ones(5, 80, device=device, requires_grad=True)
    y = compiled(x)
    assert 0.6 < y.count_nonzero() / y.numel() < 0.9
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 3 * y)
    assert not torch.equal(compiled(x), y)


def test_compiled_writes(draws, device):
    def write(x, y):
        draws.foreach_fill_normal([x, y])
        draws.thin_(y, 2)

    def written(run):
        tensors = [torch.ones(40, device=device) for _ in "xy"]
        torch.manual_seed(2)
        run(*tensors)
        return torch.stack(tensors)

    found = written(torch.compile(write, backend="aot_eager", fullgraph=True))
    assert_identical(found, written(write))
    assert (found != 1).all()


def test_an_exported_program_draws_at_each_run(draws):
    class Model(torch.nn.Module):
        def forward(self, x):
            return draws.thin(x, 3)

    x = torch.randn(4, 40)
    exported = torch.export.export(Model(), (x,))
    for program in (exported, exported.run_decompositions()):
        for module in [program.module()] * 2:
            key = philox.next_key()
            assert_identical(module(x), thinned(x, 3, key))


def test_each_replay_of_a_cuda_graph_draws(pair, cuda):
    (op, oracle), x, graph = (
        pair,
        torch.randn(4, 40, device=cuda),
        torch.cuda.CUDAGraph(),
    )
    op(x)
    with torch.cuda.graph(graph):
        y = op(x)
    for _ in range(2):
        key = philox.next_key(cuda)
        graph.replay()
        assert_identical(y, oracle(x, key))


def test_opcheck_of_the_public_forms(draws):
    x = torch.randn(3, 5, requires_grad=True)
    torch.library.opcheck(torch.ops.draws.thin.default, (x, x))
    torch.library.opcheck(torch.ops.draws.fill_normal.default, (x.detach(),))


def test_the_checks_of_opforge_test_pass(draws):
    subjects = ops_under_test(*project.check(FIXTURES / "draws"))
    cases = [c for c in registry.cases(subjects, ["cpu"]) if c.typing.precision == 32]
    for case in cases:
        case.run()
    assert sum(case.check == "draws" for case in cases) == 3
