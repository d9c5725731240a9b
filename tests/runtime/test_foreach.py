"""The forms over lists of tensors."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from opforge import project
from opforge.testing.checks import registry
from opforge.testing.op_under_test import ops_under_test
from support.projects import BUILT, load_library
from support.simulator import load_simulated

SHAPES = [(3, 5), (), (0, 4), (4097,), (2, 3, 4, 8), (1,), (70, 130)]
VIEWS = [
    lambda t: t,
    lambda t: t.permute(list(range(t.dim()))[::-1]),
    lambda t: t.new_zeros(t.numel() + 1)[1:].view(t.shape).copy_(t),
    lambda t: torch.stack([t, t], -1)[..., 1],
]


@pytest.fixture(scope="session")
def lib():
    return load_library("lists")


def drawn(device="cpu", dtype=torch.float64, shapes=SHAPES):
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def clones(tree):
    return tree_map_only(torch.Tensor, torch.clone, tree)


def blended(x, y, weight=0.5, bias=0):
    return (x.double() * y * y * weight + bias).to(x.dtype)


def stepped(p, m, g, lr):
    m = 0.9 * m + g.float()
    return (p.float() - lr * m).to(p.dtype), m


def state(device="cpu", count=3):
    """Members of two dtypes, in every layout."""
    members = []
    for at in range(count):
        dtype = torch.bfloat16 if at % 3 == 1 else torch.float32
        p, m, g = torch.randn(3, *SHAPES[at % len(SHAPES)], device=device)
        view = VIEWS[at // len(SHAPES) % len(VIEWS)]
        members.append([view(t.clone()) for t in (p.to(dtype), m, g.to(dtype))])
    return [list(column) for column in zip(*members, strict=True)]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("rates", ["one", "on the host", "on the device"])
def test_members_of_any_shape_layout_and_dtype(
    lib, device, set_threads, threads, rates
):
    set_threads(threads)
    p, m, g = state(device, count=240)
    where = "cpu" if rates == "on the host" else device
    each = [
        torch.tensor(0.1 + (rates != "one") * at / 999, device=where)
        for at in range(240)
    ]
    expected = list(map(stepped, p, m, g, each))
    versions = [t._version for t in p + m + g]
    assert lib.foreach_momentum(p, m, g, each[0] if rates == "one" else each) is None
    assert_close(list(zip(p, m, strict=True)), expected)
    moved = [t._version - v for t, v in zip(p + m + g, versions, strict=True)]
    assert moved == [1] * 480 + [0] * 240


def test_each_member_is_the_op_itself(lib, device):
    xs = drawn(device) + drawn(device, torch.bfloat16)
    xs[4] = xs[4].contiguous(memory_format=torch.channels_last)
    ys = [torch.randn(x.shape[-1:], device=device).to(x.dtype) for x in xs]
    results = lib.foreach_blend(iter(xs), tuple(ys), 3.0, bias=xs)
    assert isinstance(results, tuple)
    single = [lib.blend(x, y, 3.0, x) for x, y in zip(xs, ys, strict=True)]
    assert_close(results, single, rtol=0, atol=0, check_stride=True)
    assert_close(lib.foreach_blend(xs, 2), [2 * x for x in xs])
    assert_close(lib.foreach_blend(2, xs), [x * x for x in xs])
    expected = [blended(x, x) for x in xs]
    assert lib.foreach_blend_(xs, xs) is None
    assert_close(xs, expected)


def test_a_narrower_target_takes_the_promoted_value(lib, device):
    xs, ys = drawn(device, torch.bfloat16), drawn(device)
    expected = list(map(blended, xs, ys))
    lib.foreach_blend_(xs, ys)
    assert_close(xs, expected)


def test_results_beside_written_lists(lib, device):
    funds = [torch.tensor(each, device=device) for each in ([5.0, 1.0], 3.0)]
    counts = [torch.zeros_like(each, dtype=torch.int64) for each in funds]
    for given in (counts, None):
        paid, is_short = lib.foreach_withdraw_(funds, given, torch.tensor(2.0))
    found = [[t.tolist() for t in each] for each in (paid, is_short, funds, counts)]
    assert found == [[[2, 0], 1], [[False, True], True], [[1, 0], 0], [[1, 1], 1]]


def test_overloads_keep_their_defaults(lib):
    def calls(xs, bound):
        return [
            lib.foreach_floored(xs),
            lib.foreach_floored(xs, 0.5),
            lib.foreach_floored(xs, bound),
            lib.foreach_floored(input=xs, most=[bound, bound]),
        ]

    xs, bound = drawn(dtype=torch.float32, shapes=[9, (4, 2)]), torch.tensor(0.5)
    raised, lowered = [x.clamp(0.5) for x in xs], [x.clamp(max=0.5) for x in xs]
    for function in (calls, torch.compile(calls, backend="aot_eager", fullgraph=True)):
        assert_close(function(xs, bound), [xs, raised, raised, lowered])
    with pytest.raises(TypeError, match="fit no overload"):
        lib.foreach_floored(xs, 0.5, most=bound)


def test_a_shared_tensor_is_converted_once(lib):
    xs, count = drawn(), torch.tensor([2])
    with torch.profiler.profile() as profile:
        results = lib.foreach_blend(xs, count)
    assert [event.name for event in profile.events()].count("aten::_to_copy") == 1
    assert_close(results, [blended(x, count) for x in xs])


def test_empty_lists(lib):
    def calls(x):
        lib.foreach_momentum([], [], [], x)
        lib.foreach_blend_([], x)
        return lib.foreach_blend([], 2), lib.foreach_withdraw_([], None, []), x + 1

    x = torch.zeros(())
    for function in (calls, torch.compile(calls, backend="aot_eager", fullgraph=True)):
        assert function(x) == ((), ([], []), 1)


def test_bad_lists_are_refused_before_any_write(lib):
    p, m, g = state()
    lr, before = torch.tensor(0.1), clones([p, m])
    for message, call in {
        "that of p is 3 and that of g is 1": (p, m, g[:1], lr),
        "that of p is 3 and that of m is 0": (p, None, g, lr),
        r"(?s)m of float64.*at index 2": (p, [*m[:2], m[2].double()], g, lr),
        r"(?s)do not broadcast.*at index 2": (p, m, [*g[:2], g[0]], lr),
        "not implemented for SparseCPU": (p, m, [*g[:2], g[2].to_sparse()], lr),
        r"p\[0\] is written, and overlaps p\[1\]": (
            p[:1] * 2,
            [m[0], m[0] + 1],
            g[0],
            lr,
        ),
        r"m\[1\] is written, and overlaps lr\[": (p, m, g, m[1]),
        r"p\[0\] is written, but its": ([lr.expand(3, 5)], m[:1], g[:1], lr.clone()),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            lib.foreach_momentum(*call)
    with pytest.raises(
        TypeError, match="item 1 of argument 2 must be a tensor, not None"
    ):
        lib.foreach_momentum(p, m, [g[0], None, g[2]], lr)
    with pytest.raises(TypeError, match="at least one list"):
        lib.foreach_momentum(p[0], m[0], g[0], lr)
    assert_close([p, m], before, rtol=0, atol=0)


def test_members_may_interleave_but_not_meet(lib, device):
    whole = torch.randn(6, 50, device=device, dtype=torch.float64)
    columns, expected = [whole[:, at] for at in range(50)], 2 * whole
    lib.foreach_blend_(columns, 2)
    assert_close(whole, expected)
    with pytest.raises(
        RuntimeError, match=r"self\[\d\] is written, and overlaps other"
    ):
        lib.foreach_blend_(columns[:2], columns[1::-1])


@pytest.mark.parametrize("faulty", [3, 4, 6])
def test_a_failed_call_loses_nothing(lib, device, faulty):
    p, m, g = state(device, count=7)
    g[faulty].view(-1)[-1] = 1000
    lr, before = torch.tensor(0.1), clones([p, m])
    expected = list(zip(*map(stepped, p, m, g, [lr] * 7), strict=True))
    place = f".*at index {faulty} of" if device == "cpu" else ""
    with pytest.raises(RuntimeError, match=f"g is not 1000{place}"):
        lib.foreach_momentum(p, m, g, lr)
        lib.synchronize()
    for new, old in zip(expected, before, strict=True):
        new[faulty].view(-1)[-1] = old[faulty].view(-1)[-1]
    assert_close([p, m], before if device == "cpu" else expected)


def test_members_lie_on_their_own_devices(lib, device):
    xs = [*drawn(), *drawn("meta"), *drawn(device)]
    results = lib.foreach_blend(xs, 2)
    assert [y.device for y in results] == [x.device for x in xs]
    assert_close(results[:7] + results[14:], [2 * x for x in xs[:7] + xs[14:]])
    with FakeTensorMode() as mode:
        fakes = lib.foreach_blend([mode.from_tensor(x) for x in xs], 2)
    assert [(y.device, y.shape) for y in fakes] == [(x.device, x.shape) for x in xs]


def test_derivatives_of_every_order(lib, device):
    a, b, shared = (t.requires_grad_() for t in drawn(device, shapes=[(2, 3), 3, ()]))
    constant = torch.ones_like(b)

    def fresh(a, b, shared):
        return lib.foreach_blend([a, b], shared, bias=[b, constant])

    def in_place(a, b, shared):
        targets = [a.clone(), b.clone(), constant.clone()]
        lib.foreach_blend_(targets, [b, targets[1], shared])
        return tuple(targets)

    for function in (fresh, in_place):
        assert torch.autograd.gradcheck(function, (a, b, shared), check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, (a, b, shared))
    results = lib.foreach_blend([a, constant], 2)
    assert [y.requires_grad for y in results] == [True, False]
    slope = torch.func.grad(lambda s: fresh(a, b, s)[1].sum())(shared)
    assert_close(slope, b.sum() * shared)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        lib.foreach_blend_([constant, a], 2)
    assert constant.eq(1).all()


def test_a_write_that_autograd_would_record_is_refused(lib):
    p, m, g = state()
    p[1].requires_grad_()
    with pytest.raises(RuntimeError, match="p requires grad"):
        lib.foreach_momentum(p, m, g, torch.tensor(0.1))


def test_vmap_and_autocast_apply_to_each_member(lib):
    xs, y = drawn(shapes=[(4, 2), (4, 3, 2)]), torch.randn(2, dtype=torch.float64)
    expected = [blended(x, y) for x in xs]
    assert_close(torch.vmap(lib.foreach_blend, (0, None))(xs, y), expected)
    with torch.autocast("cpu"):
        assert lib.foreach_blend([y.float()], 2)[0].dtype is torch.bfloat16
    torch.vmap(lambda xs: lib.foreach_blend_(xs, y) or y)(xs)
    assert_close(xs, expected)


class Step(torch.nn.Module):
    def __init__(self, lib):
        super().__init__()
        self.lib = lib

    def forward(self, p, m, g, lr, xs):
        self.lib.foreach_momentum(p, m, g, lr, beta=0.5)
        self.lib.foreach_blend_(xs, lr)
        return self.lib.foreach_blend(xs, xs), self.lib.foreach_withdraw_(m, None, lr)


def step_arguments():
    return *state(count=2), torch.tensor(0.25), drawn(shapes=[3, (2, 4)])


def assert_same_effects(traced, eager):
    given = step_arguments()
    own = clones(given)
    assert_close((traced(*own), own), (eager(*given), given))


def test_compiled_calls_stay_whole_and_in_place(lib):
    given = step_arguments()
    own = clones(given)
    results, [code] = run_and_get_code(torch.compile(Step(lib), fullgraph=True), *own)
    assert_close((results, own), (Step(lib)(*given), given))
    assert "empty_strided_cpu((" not in code and "cpp_fused" not in code
    assert code.count("    torch.ops.lists._opforge_write_foreach_momentum") == 1


def test_traced_programs_write(lib):
    step = Step(lib)
    program = torch.export.export(step, step_arguments())
    for traced in (
        program.module(),
        program.run_decompositions().module(),
        make_fx(torch.func.functionalize(step))(*step_arguments()),
        torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True),
    ):
        assert_same_effects(traced, step)


def test_a_compiled_call_has_its_gradients(lib):
    def loss(xs):
        ys = list(lib.foreach_blend(xs, xs))
        lib.foreach_blend_(ys, xs)
        return sum(y.sum() for y in ys)

    xs = [x.requires_grad_() for x in drawn(shapes=[3, (2, 4)])]
    total = torch.compile(loss, backend="aot_eager", fullgraph=True)(xs)
    assert_close(torch.autograd.grad(total, xs), [1.25 * x**4 for x in xs])


@pytest.mark.parametrize("blocks", ["3", "65535"])
def test_the_cuda_kernel_on_the_simulator(monkeypatch, blocks):
    """More members than a table holds, with an input of every kind."""
    monkeypatch.setenv("OPFORGE_CUDA_MAX_BLOCKS", blocks)
    lib, (p, m, g) = load_simulated("lists"), state(count=200)
    g[::5] = map(VIEWS[2], g[::5])
    g[3::11] = map(torch.Tensor.contiguous, g[3::11])
    rates = [torch.rand(x.shape) for x in p]
    rates[::3] = [torch.rand([1][: x.dim()]) for x in p[::3]]
    rates[1::3] = [torch.rand(()) for _ in p[1::3]]
    expected = list(map(stepped, p, m, g, rates))
    lib.foreach_momentum(p, m, g, rates)
    assert_close(list(zip(p, m, strict=True)), expected)

    g = [torch.ones(9000), torch.ones(5)]
    p, m = [torch.zeros_like(x) for x in g], [torch.zeros_like(x) for x in g]
    g[0][4101] = 1000
    with pytest.raises(RuntimeError, match=r"g is not 1000 .*g = 1000"):
        lib.foreach_momentum(p, m, g, torch.tensor(2.0))
    assert_close(p, [-2 * x.eq(1).float() for x in g])
    test_each_member_is_the_op_itself(lib, "cpu")
    test_results_beside_written_lists(lib, "cpu")


def test_a_captured_graph_holds_its_table(lib, cuda):
    p, m, g = state(cuda, count=120)
    lr, graph = torch.tensor(0.0, device=cuda), torch.cuda.CUDAGraph()
    lib.foreach_momentum(p, m, g, lr)
    with torch.cuda.graph(graph):
        lib.foreach_momentum(p, m, g, lr)
    expected = list(map(stepped, p, m, g, [lr.fill_(0.5)] * 120))
    graph.replay()
    assert_close(list(zip(p, m, strict=True)), expected)


def test_opforge_test_passes(lib):
    subjects = ops_under_test(*project.check(BUILT / "lists"))
    cases = [c for c in registry.cases(subjects, ["cpu"]) if c.check == "foreach"]
    assert len(cases) == 7
    for case in cases:
        case.run()
