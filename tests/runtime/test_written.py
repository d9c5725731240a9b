"""Written arguments: values, overlap, bad data, autograd and tracing."""

import random
from contextlib import suppress

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from opforge import project
from opforge.testing.checks import registry
from opforge.testing.op_under_test import ops_under_test
from opforge.testing.outcomes import Inapplicable
from support.projects import BUILT, load_library


@pytest.fixture(scope="session")
def lib():
    return load_library("written")


def normed(x, residual, weight):
    total = x + residual
    scale = torch.rsqrt(total.pow(2).mean(-1) + 1e-6)
    return total * scale[..., None] * weight, total, scale


def clones(*tensors):
    return [tensor.clone() for tensor in tensors]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [6, 4000])
def test_interleaved_halves_of_a_cache_are_written(lib, device, dtype, rows):
    cache = torch.randint(9, (rows, 2, 40), device=device).to(dtype)
    key = torch.randint(9, (4, 40), device=device).to(dtype)
    slots = torch.tensor([5, -1, 0, 5], device=device)
    terms = torch.stack([key, 2 * key], 1)[slots >= 0]
    expected = cache.index_add(0, slots[slots >= 0], terms)
    assert lib.cache_add(cache[:, 0], cache[:, 1], key, slots) is None
    assert_close(cache, expected, rtol=0, atol=0)
    assert cache._version == 2
    lib.cache_add(cache[:, 0], None, -key, slots)
    expected[:, 0].index_add_(0, slots[slots >= 0], -terms[:, 0])
    assert_close(cache, expected, rtol=0, atol=0)


@pytest.mark.parametrize("width", [1, 37, 5000])
@pytest.mark.parametrize(
    "view", [lambda t: t, lambda t: t[:, :2], lambda t: t.mT.contiguous().mT]
)
def test_any_strides_are_written_back(lib, device, view, width):
    x, residual = (view(torch.randn(5, 3, width, device=device)) for _ in range(2))
    weight = torch.randn(width, device=device)
    expected = normed(x, residual, weight)
    returned, scale = lib.add_rms_norm_(x, residual, weight)
    assert returned is x
    assert_close((x, residual, scale), expected)


def test_an_overlap_is_refused_exactly_when_elements_meet(lib):
    draw, memory, refused = random.Random(0), torch.zeros(200), 0
    for _ in range(400):
        shape = draw.randint(1, 4), draw.randint(1, 4)
        places = [
            (shape, (draw.randrange(13), draw.randrange(7)), draw.randrange(30))
            for _ in range(2)
        ]
        addresses = torch.cat([torch.arange(200).as_strided(*p) for p in places])
        views = [memory.as_strided(*place) for place in places]
        call = *views, torch.ones(1, shape[1]), torch.tensor([0])
        if len(addresses.unique()) == addresses.numel():
            lib.cache_add(*call)
        else:
            refused += 1
            with pytest.raises(RuntimeError, match="overlap"):
                lib.cache_add(*call)
    assert 100 < refused < 300


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_an_input_may_not_overlap_what_is_written(lib, where):
    x, residual = torch.ones(2, 3, 4, device=where)
    with pytest.raises(RuntimeError, match="self is written, and overlaps weight"):
        lib.add_rms_norm_(x, residual, x[1])


def test_what_cannot_be_written_is_refused(lib):
    cost = torch.ones(3)
    with pytest.raises(RuntimeError, match="funds must be a tensor, not None"):
        lib.spend(None, None, cost)
    with pytest.raises(RuntimeError, match="expanded"):
        lib.spend(torch.ones(1).expand(3), None, cost)
    with pytest.raises(RuntimeError, match="negated view"):
        lib.spend(torch._neg_view(torch.ones(3)), None, cost)


def fails(lib, function, *arguments):
    with pytest.raises(RuntimeError, match="out of range"):
        function(*arguments)
        lib.synchronize()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_bad_index_loses_nothing(lib, device, dtype):
    keys, values, key = torch.ones(3, 3, 40, device=device, dtype=dtype)
    slots = torch.tensor([0, 7, 2], device=device)
    fails(lib, lib.cache_add, keys, values, key, slots)
    expected = torch.ones(2, 3, 40, dtype=dtype)
    if device == "cuda":
        expected[0, ::2], expected[1, ::2] = 2, 3
    assert_close(torch.stack([keys, values]).cpu(), expected)


def test_a_check_of_what_was_written_loses_nothing(lib, device):
    places, table = torch.tensor([0, 1], device=device), torch.rand(3, device=device)
    seen = torch.zeros(2, device=device)
    lib.advance(places, seen, table)
    fails(lib, lib.advance, places, seen, table)
    assert places.tolist() == [1, 2]
    assert_close(seen, table[1:].sum().expand(2))


def test_a_write_that_autograd_would_record_is_refused(lib):
    x, residual, weight = torch.ones(2, 4), torch.ones(2, 4), torch.ones(4)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(weight, weight)
        with pytest.raises(NotImplementedError, match="weight has a tangent"):
            lib.add_rms_norm_(x, residual, dual)
    with pytest.raises(RuntimeError, match="write to self, but weight requires grad"):
        lib.add_rms_norm_(x, residual, weight.requires_grad_())
    assert residual.eq(1).all()
    loss = (residual * weight).sum()
    with torch.no_grad():
        lib.add_rms_norm_(x, residual, weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_vmap_writes_each_member(lib, device):
    x, residual = torch.randn(2, 3, 5, 4, device=device)
    weight = torch.randn(4, device=device)
    expected = normed(x, residual, weight)
    mapped = torch.vmap(lib.add_rms_norm_, (1, 1, None), 1)
    _, scale = mapped(x, residual, weight)
    assert_close((x, residual, scale), expected)
    assert mapped(x[:, :0], residual[:, :0], weight)[1].shape == (3, 0)
    with pytest.raises(RuntimeError, match="residual, which is not batched"):
        torch.vmap(lib.add_rms_norm_, (1, None, None))(x, residual[:, 0], weight)


class Block(torch.nn.Module):
    def __init__(self, lib):
        super().__init__()
        self.lib = lib

    def forward(self, x, residual, weight, cache, slots):
        y, scale = self.lib.add_rms_norm_(x * 2, residual, weight)
        self.lib.cache_add(cache[0], cache[1], y, slots)
        return y + scale[:, None]


def block_arguments(device="cpu"):
    floats = (torch.randn(s) for s in [(3, 4), (3, 4), (4,), (2, 1001, 4)])
    return [each.to(device) for each in (*floats, torch.tensor([7, -1, 0]))]


def assert_same_effects(traced, eager, given):
    own = clones(*given)
    assert_close((traced(*own), own), (eager(*given), given))


def test_functionalize_leaves_no_write_but_to_the_inputs(lib):
    graph = make_fx(torch.func.functionalize(Block(lib)))(*block_arguments())
    calls = [node.target for node in graph.graph.nodes if node.op == "call_function"]
    assert {
        str(op) for op in calls if getattr(op, "_schema", 0) and op._schema.is_mutable
    } == {"aten.copy_.default"}
    assert_same_effects(graph, Block(lib), block_arguments())


def test_an_exported_program_writes(lib, tmp_path):
    program = torch.export.export(Block(lib), tuple(block_arguments()))
    torch.export.save(program, tmp_path / "block.pt2")
    for each in (
        torch.export.load(tmp_path / "block.pt2"),
        program.run_decompositions(),
    ):
        assert_same_effects(each.module(), Block(lib), block_arguments())


def test_compiled_writes_copy_no_target(lib):
    def step(cache, keys, key, slots, x, residual, weight):
        lib.cache_add(cache[0], cache[1], key, slots)
        lib.shift_(keys, weight)
        lib.adamw(key, x, residual, weight, 0.1, 0.9, 0.99, 1e-8, 0.2)
        return lib.add_rms_norm_(x, residual, weight)[1]

    x, residual, weight, cache, slots = block_arguments()
    given = [cache, torch.randn(1001, 4), x.clone(), slots, x, residual.abs(), weight]
    compiled, own = torch.compile(step, fullgraph=True), clones(*given)
    scale, [code] = run_and_get_code(compiled, *own)
    assert_close((scale, own), (step(*given), given))
    assert "empty_strided_cpu((" not in code and "cpp_fused" not in code


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_in_place_form_has_its_gradient(lib, dynamic):
    def loss(x, by):
        y = x + 1
        lib.shift_(y[1:], by)
        return y.sin().sum()

    x, by = torch.randn(5, requires_grad=True), torch.randn(4, requires_grad=True)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    plain = torch.cat([x[:1] + 1, (x[1:] + 1) ** 2 + by]).sin().sum()
    gradients = (torch.autograd.grad(y, [x, by]) for y in (compiled(x, by), plain))
    assert_close(*gradients)


def test_a_clone_keeps_a_compiled_target_apart_from_an_input(lib):
    def step(x):
        y = x * 2
        return lib.add_rms_norm_(y.clone(), x + 1, y[0])

    x = torch.randn(4, 5)
    assert_close(torch.compile(step, fullgraph=True)(x), step(x))


def test_compiled_writes_take_any_size(lib):
    compiled = torch.compile(
        Block(lib), backend="aot_eager", fullgraph=True, dynamic=True
    )
    assert_same_effects(compiled, Block(lib), block_arguments())


def test_compiled_views_stay_dynamic_until_they_overlap(lib):
    def step(fused, slots):
        width = fused.shape[1] // 3
        key = fused[:, width : 2 * width]
        lib.cache_add(fused[:, :width], None, key, slots)

    def slide(rows, slots):
        lib.cache_add(rows[:5], None, rows[-len(slots) :], slots)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(step, backend=counter, fullgraph=True, dynamic=True)
    for rows, width in [(4, 9), (7, 15)]:
        given = [torch.randn(rows, width), torch.arange(rows).flip(0)]
        assert_same_effects(compiled, step, given)
    assert counter.frame_count == 1
    compiled = torch.compile(slide, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_effects(compiled, slide, [torch.randn(9, 2), torch.arange(3)])
    with pytest.raises(RuntimeError, match="keys is written, and overlaps key"):
        compiled(torch.randn(7, 2), torch.arange(3))


def test_a_cache_takes_the_last_row_for_each_slot(lib, device):
    cache, rows = torch.ones(5, 40, device=device), torch.rand(4, 40, device=device)
    lib.cache_write(cache, rows, torch.tensor([3, 0, -1, 3], device=device))
    expected = torch.ones_like(cache)
    expected[0], expected[3] = rows[1], rows[3]
    assert torch.equal(cache, expected)
    fails(lib, lib.cache_write, cache, rows, torch.tensor([9, 9, -1, 9], device=device))
    assert torch.equal(cache, expected)


VIEWS = [
    lambda t: t,
    lambda t: t[:, :36],
    lambda t: t[:, 1::2],
    lambda t: t.T,
    lambda t: t[2, 3],
    lambda t: t[:0],
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("view", VIEWS)
def test_moments_stay_float32_beside_any_parameter(lib, device, dtype, view):
    p, g = map(view, torch.randn(2, 301, 40, device=device).to(dtype))
    m, v = map(view, torch.rand(2, 301, 40, device=device))
    new_m, new_v = m.lerp(g.float(), 0.1), v.lerp(g.float().square(), 0.01)
    new_p = p.float() * (1 - 0.1 * 0.2) - 0.1 * new_m / (new_v.sqrt() + 1e-8)
    assert lib.adamw(p, m, v, g, 0.1, 0.9, 0.99, 1e-8, 0.2) is None
    assert_close((p, m, v), (new_p.to(dtype), new_m, new_v))


def test_declared_dtypes_need_no_temporary(lib):
    (p, g), (m, v) = torch.ones(2, 99, dtype=torch.bfloat16), torch.ones(2, 99)
    with torch.profiler.profile(profile_memory=True) as profile:
        lib.adamw(p, m, v, g, 0.1, 0.9, 0.99, 1e-8, 0.2)
    assert [event.name for event in profile.events()] == ["written::adamw"]
    with pytest.raises(NotImplementedError, match="m of bfloat16; it takes float32"):
        lib.adamw(p, m.bfloat16(), v, g, 0.1, 0.9, 0.99, 1e-8, 0.2)


def test_a_pointwise_op_writes_beside_its_results(lib, device):
    funds = torch.tensor([[5.0, 1.0, 3.0]] * 2, device=device)
    count = torch.zeros(2, 3, dtype=torch.int64, device=device)
    spent, same = lib.spend(funds, count, torch.tensor(2.0))
    assert same is funds and spent.tolist() == [[2, 0, 2]] * 2
    assert funds.tolist() == [[3, 1, 1]] * 2 and count.tolist() == [[1, 0, 1]] * 2
    torch.vmap(lib.spend, (1, None, 0))(funds, None, torch.ones(3, device=device))
    assert funds.tolist() == [[2, 0, 0]] * 2
    assert lib.spend(funds, None, funds)[0].sum() == 4 and not funds.any()
    with pytest.raises(RuntimeError, match="overlaps cost"):
        lib.spend(funds, None, funds[0])
    with pytest.raises(RuntimeError, match="doesn't match the broadcast shape"):
        lib.spend(funds, count[0], torch.tensor(2.0))


def test_a_faulty_element_is_not_written(lib, device):
    funds, cost = torch.full([9001], 4.0, device=device), torch.ones(
        9001, device=device
    )
    cost[-2] = -1
    with pytest.raises(RuntimeError, match=r"is not negative .*cost = -1"):
        lib.spend(funds, None, cost)
        lib.synchronize()
    assert funds[-2] == 4 and funds.sum() == 4 * 9001 - 9000 * (device == "cuda")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_declared_dtypes_have_their_derivatives(lib, device, dtype):
    x = (4 * torch.randn(7, 33, device=device)).to(dtype).requires_grad_()
    scale = torch.rand(7, 33, device=device, requires_grad=True)
    keep = torch.rand(33, device=device) < 0.7
    product, code = lib.scaled(x, scale, keep)
    assert torch.equal(code, x.clamp(-9, 9).to(torch.int8))

    def plain(x, scale):
        return torch.where(keep, x * scale * scale, 0).to(dtype)

    def derivatives(function):
        first = torch.autograd.grad(function(x, scale).sum(), [x, scale])
        [slope] = torch.autograd.grad(
            function(x, scale).sum(), scale, create_graph=True
        )
        _, tangent = torch.func.jvp(lambda s: function(x, s), (scale,), (scale,))
        return first, torch.autograd.grad(slope.sum(), [x, scale]), tangent

    close = {"rtol": 2e-2 if dtype is torch.bfloat16 else 1e-5, "atol": 1e-6}
    assert_close(product, plain(x, scale), **close)
    own = derivatives(lambda x, scale: lib.scaled(x, scale, keep)[0])
    assert_close(own, derivatives(plain), **close)


def test_opforge_test_passes(lib):
    subjects = ops_under_test(*project.check(BUILT / "written"))
    cases = list(registry.cases(subjects, ["cpu"]))
    assert {"values", "reference", "opcheck"} <= {case.check for case in cases}
    for case in cases:
        with suppress(Inapplicable):
            case.run()
