"""What a forward saves reaches its backward, however the op is called."""

import io
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo import compiled_autograd
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from support.comparisons import (
    SECOND_DERIVATIVES,
    assert_alike,
    gradients,
    placed,
    saved_by,
)
from support.projects import assert_identical, load_library

pytestmark = pytest.mark.xdist_group("residuals")


@pytest.fixture(scope="module")
def ops():
    return load_library("residuals")


def recurrence(x):
    rows = [x[0]]
    for row in x[1:]:
        rows.append(row + rows[-1].sin())
    return torch.stack(rows)


CASES = {
    "softmax": (lambda x: x.softmax(-1), torch.float32, [(2, 3, 301)]),
    "two_largest": (
        lambda x, scale: (x * scale).topk(2).values.prod(-1),
        torch.float64,
        [(19, 7), (7,)],
    ),
    "recurrence": (recurrence, torch.float64, [(5, 19)]),
}


@pytest.fixture(params=CASES)
def case(request, ops, device):
    formula, dtype, shapes = CASES[request.param]
    arguments = placed(map(torch.randn, shapes), dtype, device)
    return getattr(ops, request.param), formula, arguments


def leaves(tensors):
    return [x.detach().requires_grad_() for x in tensors]


def test_gradients_and_the_same_bits_with_and_without_them(case):
    op, _, arguments = case
    assert_alike(gradients, *case)
    assert_identical(op(*leaves(arguments)).detach(), op(*arguments))
    assert op(*leaves(arguments)).grad_fn.name().lower() == (
        op.__name__.replace("_", "") + "backward"
    )


def test_hooks_get_the_residuals_only_if_a_gradient_is_wanted(ops):
    x, scale = torch.randn(5, 9).double(), torch.ones(9).double()
    assert saved_by(ops.two_largest, x, scale) == []
    saved = saved_by(ops.two_largest, x.requires_grad_(), scale)
    winners = [each.tolist() for each in saved if each.dtype == torch.int64]
    assert winners == x.topk(2).indices.T.tolist()


def test_the_backward_uses_what_the_hooks_give_back(ops):
    x, scale = torch.randn(5, 9).double().requires_grad_(), torch.ones(9).double()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: saved if saved.is_floating_point() else saved * 0, lambda x: x
    ):
        ops.two_largest(x, scale).sum().backward()
    assert x.grad[:, 0].all() and not x.grad[:, 1:].any()


@pytest.mark.parametrize(
    "hooks",
    [nullcontext, lambda: torch.autograd.graph.saved_tensors_hooks(*[lambda x: x] * 2)],
    ids=["plain", "with hooks"],
)
def test_a_result_may_be_overwritten(case, hooks):
    op, formula, arguments = case
    with hooks():
        assert_alike(
            gradients, lambda *x: op(*x).mul_(3), lambda *x: 3 * formula(*x), arguments
        )


def test_in_place(ops, device):
    x = torch.randn(3, 40, device=device)
    assert_alike(gradients, lambda x: ops.softmax_(x * 1), lambda x: x.softmax(-1), [x])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(case, reentrant):
    op, _, arguments = case
    own, plain = leaves(arguments), leaves(arguments)
    checkpoint(op, *own, use_reentrant=reentrant).sin().sum().backward()
    op(*plain).sin().sum().backward()
    assert_identical(own[0].grad, plain[0].grad)


def test_torch_compile_saves_them_too(case):
    op, formula, arguments = case
    graphs = []

    def keep(graph, _):
        graphs.append(graph.code)
        return make_boxed_func(graph.forward)

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=keep)
    compiled = torch.compile(op, backend=backend, fullgraph=True, dynamic=True)
    assert_alike(gradients, compiled, formula, arguments)
    assert ["_opforge_saving" in code for code in graphs] == [True, False]


def test_gradients_of_each_member_of_a_batch(case):
    def per_member(call, inputs):
        loss = torch.func.grad(lambda *x: call(*x)[0].sin().sum())
        return torch.func.vmap(loss)(*(torch.stack([x, -x]) for x in inputs))

    assert_alike(per_member, *case)


@pytest.mark.parametrize("modes", SECOND_DERIVATIVES)
@pytest.mark.parametrize("case", ["two_largest", "recurrence"], indirect=True)
def test_second_derivatives(case, modes):
    assert_alike(SECOND_DERIVATIVES[modes], *case)


@pytest.mark.parametrize("case", ["two_largest", "recurrence"], indirect=True)
def test_second_derivatives_without_torch_func(case):
    op, _, arguments = case
    small = leaves(x[..., :3] for x in arguments)
    assert torch.autograd.gradgradcheck(
        op, small, check_fwd_over_rev=True, check_batched_grad=True, fast_mode=True
    )


def test_opcheck(case):
    op, _, arguments = case
    overload = getattr(torch.ops.residuals, op.__name__).default
    checks = torch.library.opcheck(overload, leaves(arguments))
    assert set(checks.values()) == {"SUCCESS"}


def test_compiled_autograd(case):
    op, _, arguments = case

    def gradient(context):
        own = leaves(arguments)
        loss = (op(*own) + op(*own).mul_(3)).sin().sum()
        with context:
            loss.backward()
        return own[0].grad

    torch.compiler.reset()
    compiled = compiled_autograd._enable(partial(torch.compile, backend="eager"))
    assert_identical(gradient(compiled), gradient(nullcontext()))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_names_only_the_op_and_has_gradients(ops, strict):
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.randn(9))

        def forward(self, x):
            return torch.ops.residuals.softmax(x * self.scale)

    module, x = Scaled(), torch.randn(3, 9)
    program = torch.export.export(module, (x,), strict=strict).run_decompositions()
    assert [
        n.target.name() for n in program.graph.nodes if "residuals" in str(n.target)
    ] == ["residuals::softmax"]
    scale = module.scale.detach().double()
    assert_alike(gradients, program.module(), lambda x: (x * scale).softmax(-1), [x])


def test_halves_are_as_accurate_as_torchs(ops, device):
    x = 3 * torch.randn(64, 300).bfloat16()
    exact = gradients(lambda x: (x.softmax(-1),), [x.double()])[1][0]
    ours, theirs = (
        (gradients(call, [x.to(device)])[1][0].cpu() - exact).abs().mean()
        for call in (lambda x: (ops.softmax(x),), lambda x: (x.softmax(-1),))
    )
    assert ours <= 1.05 * theirs


def test_traces_with_a_gradient_inside_name_no_residual(ops):
    class Force(torch.nn.Module):
        def forward(self, x):
            return torch.autograd.grad(ops.softmax(x)[0].sin().sum(), x)[0]

    x, other = leaves(torch.randn(2, 3, 9))
    graph = make_fx(Force(), pre_dispatch=True)(x)
    torch.testing.assert_close(graph(other), Force()(other))

    file = io.BytesIO()
    torch.export.save(torch.export.export(Force(), (x,), strict=False), file)
    program = torch.export.load(file)
    calls = [node for node in program.graph.nodes if "residuals" in str(node.target)]
    assert [(node.target.name(), len(node.args)) for node in calls] == [
        ("residuals::softmax", 1),
        ("residuals::_softmax_derived_backward", 2),
    ]
    torch.testing.assert_close(program.module()(other), Force()(other))
