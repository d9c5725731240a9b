"""The JSON Schemas take what the loader takes, and refuse what it refuses."""

import json
import re

import jsonschema
import pytest
import yaml

from opforge import project
from opforge.spec import keys
from support.diagnostics import diagnostics, one_op
from support.projects import ROOT, write_project

FILES = sorted(
    path
    for pattern in ("*", "library/*", "tests/fixtures/**/*", "examples/**/*")
    for path in ROOT.glob(f"{pattern}.yaml")
)
OP = one_op("return x", types="f32")


def schema(name):
    return json.loads((ROOT / "generated" / f"{name}.schema.json").read_bytes())


def faults(name, text):
    validator = jsonschema.Draft7Validator(schema(name))
    return [error.message for error in validator.iter_errors(yaml.safe_load(text))]


@pytest.mark.parametrize("name", ["ops", "derivatives"])
def test_each_is_a_schema(name):
    jsonschema.Draft7Validator.check_schema(schema(name))
    assert not faults(name, "")


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(ROOT)))
def test_every_file_of_the_repository_is_valid(path):
    name = "derivatives" if path.stem == "derivatives" else "ops"
    assert not faults(name, path.read_bytes())


@pytest.mark.parametrize(
    "ops",
    [
        OP.replace("ops:", "opps:"),
        OP.replace("lib\n", "[lib]\n"),
        OP.replace("- func", "  func"),
        OP.replace("func: f(Tensor x) -> Tensor", "doc: No schema."),
        OP.partition("  pointwise")[0],
        OP.replace("{T: f32}", "f32"),
        OP + "  docs: Misspelt.",
        OP + "  doc: [a]",
        OP + "  composite: return x",
        OP + "  accumulate: atomic",
        OP + "  autogen: [outt]",
        OP + "  promote: widest",
        OP + "  autocast: [lower]",
        OP + "  static: [n]",
        OP + "  grad_order: 3",
        OP + "grad_order: 1.5",
    ],
    ids=range(16),
)
def test_both_refuse_a_wrong_ops_file(tmp_path, ops):
    assert faults("ops", ops) and diagnostics(tmp_path, ops, "- {name: f, x: grad}")


@pytest.mark.parametrize(
    "derivatives",
    [
        "name: f",
        "- x: grad",
        "- {name: f, x: [grad]}",
        "- {name: f, x: grad, output_differentiability: [maybe]}",
    ],
)
def test_both_refuse_a_wrong_derivatives_file(tmp_path, derivatives):
    assert faults("derivatives", derivatives) and diagnostics(tmp_path, OP, derivatives)


def test_an_editor_is_offered_every_key_with_its_description():
    offered = schema("ops")["properties"]["ops"]["items"]["properties"]
    assert {name: each["description"] for name, each in offered.items()} == {
        name: key.description for name, key in keys.OP.items()
    }


def test_the_docs_example_is_valid_and_merges(tmp_path):
    page = (ROOT / "docs/files.md").read_text("utf-8")
    [example] = re.findall(r"```yaml\n(.*?)```", page, re.S)
    both, either = project.check(write_project(tmp_path, example))[0].ops
    assert not faults("ops", example) and either.autogen == both.autogen != set()


def test_the_lines_that_the_docs_give_name_the_schemas():
    page = (ROOT / "docs/files.md").read_text("utf-8")
    paths = re.findall(r"# yaml-language-server: \$schema=([\w./]+json)", page)
    assert len(paths) == 2 and all((ROOT / path).is_file() for path in paths)
