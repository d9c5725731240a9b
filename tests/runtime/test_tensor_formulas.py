"""Autograd, the transforms and the compilers, for ops that are not pointwise."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

INDEX = torch.tensor([2, 0, 2])

# Each op, the same in plain torch, and the shapes of its inputs.
CASES = {
    "normalize": (
        lambda c, x: c.normalize(x),
        lambda x: 2 * x / (x.square().sum(-1, keepdim=True) + 2**-10).sqrt(),
        [(3, 4)],
    ),
    "halves": (lambda c, x: c.halves(x), lambda x: x.chunk(2, -1), [(3, 4)]),
    "affine": (
        lambda c, *xs: c.affine(*xs),
        torch.nn.functional.linear,
        [(2, 3, 4), (5, 4), (5,)],
    ),
    "affine without bias": (
        lambda c, *xs: c.affine(*xs),
        torch.nn.functional.linear,
        [(3, 4), (5, 4)],
    ),
    "grown": (lambda c, r, x: c.grown(r, x), lambda r, x: x * r.exp(), [(4,), (3, 4)]),
    "grown_": (
        lambda c, r, x: c.grown_(x * r * r, r),
        lambda r, x: x * r * r * r.exp(),
        [(4,), (3, 4)],
    ),
    "normalize_": (
        lambda c, x: c.normalize_(x + 0),
        lambda x: 2 * x / (x.square().sum(-1, keepdim=True) + 2**-10).sqrt(),
        [(3, 4)],
    ),
    "joined": (
        lambda c, a, b: c.joined([a, b, a], -1),
        lambda a, b: torch.cat([a, b, a], -1),
        [(3, 2), (3, 4)],
    ),
    "pieces": (
        lambda c, x: (lambda parts, total: (*parts, total))(*c.pieces(x, 2)),
        lambda x: (*(2 * x).split(2), x.sum()),
        [(5, 2)],
    ),
    "largest": (lambda c, x: c.largest(x, 1)[0], lambda x: x.amax(1), [(3, 4)]),
    "lookup": (
        lambda c, x: c.lookup(x, INDEX.to(x.device)),
        lambda x: x[INDEX],
        [(3, 4)],
    ),
    "first_row": (lambda c, x: c.first_row(x), lambda x: x[0], [(3, 4)]),
    "product": (lambda c, a, b: c.product(a, b), torch.mul, [(3, 1), (4,)]),
}


@pytest.fixture(params=CASES)
def case(request, composites, device):
    ours, theirs, shapes = CASES[request.param]
    torch.compiler.reset()
    inputs = [random(*shape, device=device) for shape in shapes]
    return (lambda *xs: ours(composites, *xs)), theirs, inputs


def random(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)


def loss(function):
    def total(*inputs):
        results = function(*inputs)
        results = results if isinstance(results, tuple) else [results]
        return sum((i + 1) * result.sin().sum() for i, result in enumerate(results))

    return total


def test_every_mode_and_order_matches_finite_differences(case):
    ours, theirs, inputs = case
    assert_close(ours(*inputs), theirs(*inputs))
    assert gradcheck(ours, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(ours, inputs, check_fwd_over_rev=True)


def test_torch_func_composes(case):
    ours, theirs, inputs = case
    every = tuple(range(len(inputs)))
    for transform in (
        lambda f: jacrev(f, every),
        lambda f: jacfwd(f, every),
        lambda f: hessian(loss(f), every),
        lambda f: jacrev(jacfwd(loss(f))),
        lambda f: jacfwd(jacfwd(loss(f))),
        lambda f: functionalize(f),
    ):
        assert_close(transform(ours)(*inputs), transform(theirs)(*inputs))


@pytest.mark.parametrize("tracked", [False, True])
def test_vmap_matches_a_loop(case, tracked):
    ours, theirs, (first, *rest) = case
    batch = torch.stack([first, first * 2, -first], -1).detach().requires_grad_(tracked)
    rest = [each.detach() for each in rest]
    axes = (-1, *[None] * len(rest))
    for transform in (
        lambda f: vmap(f, axes),
        lambda f: vmap(grad(loss(f)), axes),
        lambda f: grad(loss(vmap(f, axes))),
    ):
        assert_close(transform(ours)(batch, *rest), transform(theirs)(batch, *rest))


def test_compiled_code_has_the_same_gradients(case):
    ours, theirs, inputs = case
    compiled = torch.compile(
        loss(ours), backend="aot_eager", fullgraph=True, dynamic=True
    )
    expected = torch.autograd.grad(loss(theirs)(*inputs), inputs)
    assert_close(torch.autograd.grad(compiled(*inputs), inputs), expected)

    total = loss(ours)(*inputs)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        total.backward()
    assert_close(tuple(each.grad for each in inputs), expected)


def test_inference_mode_and_meta_tensors(case):
    ours, theirs, inputs = case
    with torch.inference_mode():
        assert_close(ours(*inputs), theirs(*inputs))
        assert_close(ours(*(each.clone() for each in inputs)), theirs(*inputs))
    metas = [each.to("meta") for each in inputs]
    assert_close(ours(*metas), theirs(*metas))


def test_opcheck_passes(composites, device):
    ops, x = torch.ops.composites, random(3, 4, device=device)
    plain = x.detach()
    for overload, arguments, keywords in [
        (ops.normalize.default, (x,), {"weight": x[0].detach()}),
        (ops.normalize_.default, (plain.clone(),), {}),
        (ops.normalize.out, (plain,), {"out": plain.clone()}),
        (ops.halves.default, (x,), {}),
        (ops.same_twice.default, (x,), {}),
        (ops.affine.default, (x, plain + 1), {}),
        (ops.grown_.default, (plain.clone(), plain), {}),
        (ops.joined.default, ([x, plain + 1], 1), {}),
        (ops.pieces.default, (x, 2), {}),
        (ops.largest.default, (x, 0), {}),
        (ops.first_row.default, (x,), {}),
        (ops.reverse_gradient.default, (x,), {}),
    ]:
        assert set(torch.library.opcheck(overload, arguments, keywords).values()) == {
            "SUCCESS"
        }


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_dynamic_graph_serves_every_size(composites, device, backend):
    def function(x, weight):
        y = composites.affine(composites.resized(x, [2, 1]), weight)
        return composites.joined([composites.normalize(y), y], -1)

    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    for h, w, n in ((6, 5, 7), (10, 8, 3), (13, 4, 9)):
        inputs = random(h, w, device=device), random(n, w, device=device)
        actual, expected = compiled(*inputs), function(*inputs)
        assert_close(actual, expected)
        assert_close(
            *(torch.autograd.grad(y.sum(), inputs) for y in (actual, expected))
        )


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_takes_other_sizes(composites, device, strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            return composites.grown_(
                composites.joined([x, composites.normalize(x)], 1), x[:, :1]
            )

    program = torch.export.export(
        Model(),
        (torch.rand(4, 3, device=device),),
        dynamic_shapes={"x": {0: torch.export.Dim("rows")}},
        strict=strict,
    )
    assert "composites.joined.default" in {str(n.target) for n in program.graph.nodes}
    x = torch.rand(11, 3, device=device)
    assert_close(program.run_decompositions().module()(x), Model()(x))


def test_an_entry_makes_one_node(composites):
    x, weight = random(3, 4), random(5, 4)
    node = composites.affine(x, weight).grad_fn
    assert node.name() == "AffineBackward"
    assert [edge.variable for edge, _ in node.next_functions] == [x, weight]


@pytest.mark.parametrize(("name", "slope"), [("rounded", 5), ("reverse_gradient", -1)])
def test_no_transform_bypasses_a_formula(composites, device, name, slope):
    op, x = getattr(composites, name), random(2, 3, device=device)
    expected = torch.full_like(x, slope)
    compiled = torch.compile(lambda x: op(x) + 0, backend="aot_eager", fullgraph=True)
    for function in (op, vmap(op), vmap(vmap(op)), functionalize(op), compiled):
        assert_close(torch.autograd.grad(function(x).sum(), x)[0], expected)
    for function in (op, vmap(op)):
        assert_close(grad(lambda x, f=function: f(x).sum())(x), expected)
        assert_close(jvp(function, (x,), (torch.ones_like(x),))[1], expected)


def test_only_what_a_wanted_formula_reads_is_saved(composites):
    def saved(op, *inputs):
        found = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: found.append(tuple(t.shape)) or t, lambda t: t
        ):
            op(*inputs)
        return found

    x, weight, bias = random(3, 4), random(5, 4), random(5)
    assert saved(composites.affine, x, weight, bias) == [(3, 4), (5, 4)]
    assert saved(composites.affine, x, weight.detach(), bias) == [(5, 4)]
    assert saved(composites.affine, x.detach(), weight.detach(), bias) == []
    assert saved(composites.joined, [x, weight], 0) == []
    assert saved(composites.largest, x, 0) == [(4,)]
    assert saved(composites.lookup, x, INDEX) == [(3,)]


def test_a_saved_tensor_may_not_be_overwritten(composites):
    a = random(3) + 0
    y = composites.product(a, random(3))
    composites.rounded_(a)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_in_place_on_a_view_reaches_its_base(composites, device):
    def function(x, rate):
        base = x + 0
        composites.first_row(base).mul_(rate)
        composites.grown_(base[1], rate)
        return base

    inputs = random(3, 4, device=device), random(4, device=device)
    assert gradcheck(function, inputs, check_forward_ad=True)


def test_writes_follow_torchs_rules(composites, device):
    x, out = random(3, 4, device=device), torch.empty(
        0, dtype=torch.float64, device=device
    )
    for op in (composites.normalize_, composites.rounded_):
        with pytest.raises(RuntimeError, match="leaf Variable"):
            op(x)
    for call in (
        lambda: composites.normalize(x, out=out),
        lambda: composites.grown(x, x, out=out),
    ):
        with pytest.raises(RuntimeError, match=r"out=\.\.\. arguments don't support"):
            call()
    x = x.detach()
    assert composites.grown(x, x, out=out) is out and out._version == 1
    assert_close(out, x * x.exp())
    with pytest.raises(RuntimeError, match="doesn't match the result's shape"):
        composites.grown_(x[0].clone(), x)
    with pytest.raises(RuntimeError, match="single memory location"):
        composites.normalize(x[:2], out=x[1:])


def test_what_is_not_differentiable_has_no_history(composites):
    values, indices = composites.largest(random(3, 4), 0)
    assert values.requires_grad and not indices.requires_grad
    assert not composites.frozen(random(3)).requires_grad


def test_a_gradient_is_never_dropped_in_silence(composites):
    with pytest.raises(NotImplementedError, match="no derivative for index"):
        composites.lookup(random(3, 4), torch.zeros(2, requires_grad=True))
    with (
        forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match="once: forward mode"),
    ):
        composites.once(forward_ad.make_dual(torch.ones(2), torch.ones(2)))


def test_a_gradient_may_be_sparse(composites, device):
    weight = random(4, 2, device=device)
    composites.lookup(weight, INDEX.to(device), sparse=True).sum().backward()
    assert weight.grad.is_sparse
    assert weight.grad.to_dense()[:, 0].tolist() == [1, 0, 2, 0]


def test_autocast_follows_the_key(composites, device):
    x = torch.rand(3, 4, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        y = composites.affine(x, x)
        assert y.dtype == torch.bfloat16
        assert composites.joined([y, x], 1).dtype == torch.float32
        assert composites.joined([y, y], 1).dtype == torch.bfloat16
    y.sum().backward()
    assert_close(x.grad, 2 * x.detach().sum(0).expand(3, 4), atol=0.05, rtol=0.02)
