"""Kernel ops on meta and fake tensors, and under torch.compile and torch.export."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from support import strided
from support.shaped_cases import CASE_OF, CASES, as_tuple, eighths, indices, on_tensors


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def describe(results):
    return [(r.shape, r.stride(), r.dtype) for r in as_tuple(results)]


def to_meta(tensor):
    options = {"dtype": tensor.dtype, "device": "meta"}
    return torch.empty_strided(tensor.shape, tensor.stride(), **options)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_meta_results_have_the_real_shapes_and_strides(shaped, device, case):
    op = getattr(shaped, case.op)
    for arrange in (torch.clone, *strided.LAYOUTS):
        arguments = on_tensors(arrange, case.arguments(device))
        results = op(*on_tensors(to_meta, arguments))
        assert all(result.is_meta for result in as_tuple(results))
        assert describe(results) == describe(op(*arguments))


def assert_passes_opcheck(overload, arguments, keywords=None):
    results = torch.library.opcheck(overload, arguments, keywords)
    assert set(results.values()) == {"SUCCESS"}


# Tracing does not depend on the device, and is too slow to repeat for each.
@pytest.mark.parametrize("op", sorted(CASE_OF))
def test_every_op_passes_opcheck(shaped, op):
    arguments = CASE_OF[op].arguments("cpu")
    if op in ("softmax", "matmul", "center", "running_sum", "reflect_pad"):
        arguments[0].requires_grad_()
    assert_passes_opcheck(getattr(torch.ops.shaped, op).default, arguments)


def test_forms_that_write_pass_opcheck(shaped):
    ops, x = torch.ops.shaped, eighths(3, 4)
    assert_passes_opcheck(ops.rotate_.default, CASE_OF["rotate"].arguments("cpu"))
    assert_passes_opcheck(ops.reverse_.default, (x.t(), 0))
    assert_passes_opcheck(ops.transpose.out, (x,), {"out": torch.zeros(4, 3)})
    outs = {"low": torch.zeros(4), "high": torch.zeros(4)}
    assert_passes_opcheck(ops.extremes.out, (x, 0), outs)


def assert_one_graph_serves(function, calls):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    counts = set()
    for arguments in calls:
        actual, expected = compiled(*arguments), function(*arguments)
        torch.testing.assert_close(actual, expected)
        if tracked := [a for a in arguments if getattr(a, "requires_grad", False)]:
            torch.testing.assert_close(
                *(
                    torch.autograd.grad(y.square().sum(), tracked)
                    for y in (actual, expected)
                )
            )
        counts.add(counter.frame_count)
    # The first call may compile twice: torch starts again to settle a float.
    assert counts in ({1}, {2})


def test_one_dynamic_graph_serves_every_size(shaped, device):
    def function(x, weight, index):
        y = shaped.causal_conv(shaped.silu_and_mul(x), weight)
        y = shaped.take(shaped.layer_norm(y)[0], 1, index)
        y = shaped.reverse_(shaped.overlap_add(shaped.spread(y), 3), -1)
        return y, shaped.margins(y), shaped.extremes(y, 0), shaped.total(y)

    def arguments(batch, channels, length, width, count):
        made = eighths(batch, channels, 2 * length), eighths(channels, width)
        return [t.to(device) for t in (*made, indices(channels, count))]

    # The width of 4 has a kernel of its own, which the graph need not know.
    sizes = [(3, 5, 7, 6, 9), (4, 2, 20, 4, 3), (2, 9, 4, 3, 17)]
    assert_one_graph_serves(function, [arguments(*each) for each in sizes])


def test_one_dynamic_graph_serves_every_backward(shaped, device):
    def function(a, b):
        y = shaped.reflect_pad(shaped.center(shaped.matmul(a, b)), 2)
        return shaped.running_sum(shaped.softmax(y, 0), -1)

    def tracked(*shape):
        return torch.rand(shape, dtype=torch.float64, device=device).requires_grad_()

    sizes = [(3, 5, 7), (9, 4, 6), (2, 17, 20)]
    assert_one_graph_serves(
        function, [(tracked(m, k), tracked(k, n)) for m, k, n in sizes]
    )


def test_a_compiled_function_still_refuses_a_misfit(shaped):
    def function(x):
        return shaped.silu_and_mul(x)

    compiled = torch.compile(function, backend="aot_eager", dynamic=True)
    assert compiled(torch.ones(3, 8)).shape == (3, 4)
    with pytest.raises(RuntimeError, match="silu_and_mul"):
        compiled(torch.ones(3, 9))


def test_a_size_that_depends_on_data_needs_no_guard(shaped):
    def function(x):
        return shaped.unit_row_sum(shaped.softmax(x[x[:, 0] > 0], 1))

    x = torch.randn(9, 3)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(compiled(x), function(x))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_names_the_ops_and_takes_other_sizes(shaped, strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            return shaped.transpose(shaped.softmax_(shaped.spread(x), 0))

    shapes = {"x": {0: torch.export.Dim("rows"), 1: torch.export.Dim("columns")}}
    program = torch.export.export(
        Model(), (eighths(4, 7),), dynamic_shapes=shapes, strict=strict
    ).run_decompositions()
    names = {f"shaped.{op}.default" for op in ("spread", "softmax", "transpose")}
    assert names <= {str(node.target) for node in program.graph.nodes}
    x = eighths(11, 3)
    torch.testing.assert_close(program.module()(x), Model()(x))
