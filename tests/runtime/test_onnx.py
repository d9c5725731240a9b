"""torch.onnx.export, with values from ONNX's own reference evaluator."""

import re

import pytest
import torch
import torch.nn.functional as F

from support.projects import ROOT, load_library

onnxscript = pytest.importorskip("onnxscript")
reference = pytest.importorskip("onnx.reference")

pytestmark = pytest.mark.xdist_group("exported")

FLOATS = torch.linspace(-3, 3, 24).view(2, 1, 3, 4)
INTEGERS = torch.arange(-6, 6).view(3, 4)


@pytest.fixture(scope="module")
def ops():
    return load_library("exported")


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, x):
        return self.function(x)


def evaluated(program, x):
    model = program.model_proto
    feeds = {model.graph.input[0].name: x.numpy()}
    return torch.from_numpy(reference.ReferenceEvaluator(model).run(None, feeds)[0])


@pytest.mark.parametrize(
    ("ours", "theirs", "x"),
    [
        (lambda o, x: o.modulo(x, x * x + 2), lambda x: x % (x * x + 2), INTEGERS),
        (lambda o, x: o.modulo(x, 5), lambda x: x % 5, INTEGERS),
        (lambda o, x: o.modulo_(x + 1, 5), lambda x: (x + 1) % 5, INTEGERS),
        (lambda o, x: o.leaky(x), lambda x: F.leaky_relu(x, 0.25), FLOATS),
        (lambda o, x: o.enlarge(x, 12), lambda x: F.interpolate(x, (12, 12)), FLOATS),
        (
            lambda o, x: o.gated(x),
            lambda x: F.leaky_relu(x, 0.25) * x.sigmoid(),
            FLOATS,
        ),
        (lambda o, x: o.straight_through(x), torch.floor, FLOATS),
    ],
    ids=["tensors", "number", "in place", "default", "list", "composite", "formula"],
)
def test_an_op_is_written_as_the_one_it_replaces_or_as_its_body(ops, ours, theirs, x):
    model, batch = Model(lambda x: ours(ops, x)), {0: torch.export.Dim.DYNAMIC}
    program = torch.onnx.export(model, (x,), dynamic_shapes=[batch], verbose=False)
    longer = torch.cat([x, x + 1])
    torch.testing.assert_close(evaluated(program, longer), theirs(longer))
    torch.testing.assert_close(model(longer), theirs(longer))


def test_torch_export_keeps_the_op_and_its_program_converts_later(ops):
    exported = torch.export.export(Model(ops.leaky), (FLOATS,)).run_decompositions()
    assert "exported.leaky" in str(exported.graph)
    program = torch.onnx.export(exported, verbose=False)
    torch.testing.assert_close(evaluated(program, FLOATS), F.leaky_relu(FLOATS, 0.25))


def test_a_translation_of_the_users_comes_first(ops):
    def negated(x, negative_slope: float = 0.25):
        return onnxscript.opset18.Neg(x)

    table = {torch.ops.exported.leaky.default: negated}
    program = torch.onnx.export(
        Model(ops.leaky), (FLOATS,), custom_translation_table=table, verbose=False
    )
    assert torch.equal(evaluated(program, FLOATS), -FLOATS)


def test_any_other_op_is_named_in_the_error(ops):
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"exported\.squareplus"):
        torch.onnx.export(Model(ops.squareplus), (FLOATS,), verbose=False)


def test_the_manuals_translation_gives_the_ops_values(ops):
    page = (ROOT / "docs/integration.md").read_text().partition("## ONNX")[2]
    code, names = re.search(r"```python\n(.*?)```", page, re.S)[1], {}
    exec(code.replace("my_ops", "exported"), names)
    x = torch.linspace(-3, 3, 8)
    torch.testing.assert_close(evaluated(names["program"], x), ops.squareplus(x))
