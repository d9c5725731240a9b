"""Fake tensors, torch.compile, torch.export and torch's own checks of an op."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import opforge_ops
from support.projects import assert_identical


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def sample_arguments(overload, device):
    """Arguments for any pointwise schema of the library."""
    tracks = not overload._schema.is_mutable
    arguments, keywords = [], {}
    for argument in overload._schema.arguments:
        value = {"int": 2, "number": 1.5}.get(str(argument.type))
        if value is None:
            value = (torch.rand(4, 3, device=device).t() + 1).requires_grad_(tracks)
        if argument.kwarg_only:
            keywords[argument.name] = value
        else:
            arguments.append(value)
    return tuple(arguments), keywords


def is_pointwise(name):
    packet = getattr(torch.ops.opforge_ops, name)
    return torch.Tag.pointwise in getattr(packet, packet.overloads()[0]).tags


OVERLOADS = [
    getattr(packet, overload)
    for name in opforge_ops.__all__
    if name not in ("DETERMINISM", "override", "synchronize")
    for packet in [getattr(torch.ops.opforge_ops, name)]
    for overload in packet.overloads()
    if is_pointwise(name.removesuffix("_"))
]


@pytest.mark.parametrize("overload", OVERLOADS, ids=str)
def test_every_pointwise_form_of_the_library_passes_opcheck(device, overload):
    results = torch.library.opcheck(overload, *sample_arguments(overload, device))
    assert set(results.values()) == {"SUCCESS"}


def test_richer_schemas_pass_opcheck(samples, device):
    ops = torch.ops.samples
    x = torch.rand(3, 4, dtype=torch.float64, device=device)
    tracked = x.clone().requires_grad_()
    for overload, arguments, keywords in [
        (ops.polar.default, (tracked, x[0]), {}),
        (ops.polar.out, (x, x), {"x": x.clone(), "y": x.clone()}),
        (ops.split.default, (tracked,), {}),
        (ops.affine.default, (tracked, None, 0.5), {}),
        (ops.penalty.default, (tracked, "l1"), {}),
        (ops.clip_.default, (x.clone(), [0.2, 0.7]), {}),
        (ops.blend.Scalar, (tracked, 2), {"alpha": 0.5}),
        (ops.exceeds.Scalar, (x.float(), 0.5), {}),
    ]:
        assert set(torch.library.opcheck(overload, arguments, keywords).values()) == {
            "SUCCESS"
        }


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_dynamic_graph_serves_every_size(device, backend):
    def function(x, y, divisor):
        z = opforge_ops.remainder(opforge_ops.digamma(x.t() + 1), y)
        z = opforge_ops.polygamma_(z + 1, 2)
        return opforge_ops.fmod(z, divisor) + opforge_ops.remainder(x.shape[0], y)

    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for rows, columns, divisor in ((5, 7, 3), (9, 4, 2), (33, 20, 5)):
        options = {"dtype": torch.float64, "device": device}
        inputs = [
            (torch.rand(s, **options) + 1).requires_grad_()
            for s in ((rows, columns), rows)
        ]
        actual, expected = compiled(*inputs, divisor), function(*inputs, divisor)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(y.sum(), inputs) for y in (actual, expected))
        )
    assert counter.frame_count == 1


def test_a_compiled_function_writes_to_its_inputs(samples, device):
    def function(x, out):
        samples.square_(x[1])
        return samples.blend(x, 2, out=out)

    x = torch.arange(6.0, device=device).reshape(2, 3)
    eager, compiled = ([x.clone(), torch.empty_like(x)] for _ in range(2))
    function(*eager)
    torch.compile(function, backend="aot_eager", fullgraph=True)(*compiled)
    torch.testing.assert_close(compiled, eager)


def test_a_size_that_depends_on_data_needs_no_guard(samples, device):
    def function(x):
        kept = x[x[:, 0] > 0]
        return samples.blend(kept, samples.square(kept))

    x = torch.randn(9, 3, device=device)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
        assert_identical(compiled(x), function(x))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_names_the_ops_and_reloads(device, strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            return opforge_ops.remainder_(opforge_ops.digamma(x), 0.25)

    shapes = {"x": {0: torch.export.Dim("rows")}}
    example = (torch.rand(4, 3, device=device),)
    program = torch.export.export(
        Model(), example, dynamic_shapes=shapes, strict=strict
    )
    program = program.run_decompositions()
    assert {"opforge_ops.digamma.default", "opforge_ops.remainder.Scalar"} <= {
        str(node.target) for node in program.graph.nodes
    }
    stored = io.BytesIO()
    torch.export.save(program, stored)
    stored.seek(0)
    x = torch.rand(11, 3, device=device)
    assert_identical(torch.export.load(stored).module()(x), Model()(x))


def test_compiled_autograd_tells_ops_and_scalars_apart(samples, device):
    x = torch.rand(5, dtype=torch.float64, device=device, requires_grad=True)
    for function, expected in [
        (lambda: samples.square(x), 2 * x),
        (lambda: samples.grow(x), x.exp()),
        (lambda: samples.blend(2, x, alpha=3), 5 + 0 * x),
        (lambda: samples.blend(2, x, alpha=4), 6 + 0 * x),
    ]:
        x.grad, loss = None, function().sum()
        with torch._dynamo.compiled_autograd._enable(
            torch.compile(backend="aot_eager")
        ):
            loss.backward()
        torch.testing.assert_close(x.grad, expected.detach())
