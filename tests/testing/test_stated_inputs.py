"""The key `inputs`: its mistakes, and the calls that it gives."""

import math
import re
import textwrap

import pytest
import torch

from opforge import project
from opforge.testing.generate.arguments import Profile
from opforge.testing.outcomes import Failure, Untested
from support.described import calls, subject
from support.diagnostics import diagnostics
from support.projects import ROOT, write_project

KERNEL = """\
- func: f(Tensor x, Tensor index, int k, float p, str mode, int[2] pair) -> Tensor
  types: {T: f32}
  inputs: |
%s
  kernel: |
    x: T[*B, N]
    index: i64[E]
    result: T[*B, N] = x
"""
COMPOSITE = """\
- func: f(Tensor x, Tensor index) -> Tensor
  inputs: |
%s
  composite: return x + 1
"""
CONSTANT = "- {name: f, x: non_differentiable}"


def stating(template, lines):
    return template % textwrap.indent(textwrap.dedent(lines).strip(), "    ")


@pytest.mark.parametrize(
    ("template", "lines", "place", "message"),
    [
        (KERNEL, "indx = below(N)", "indx", "no argument or size 'indx'; did you mean"),
        (
            KERNEL,
            "index = belw(N)",
            "belw",
            "unknown name 'belw'; did you mean 'below'",
        ),
        (KERNEL, "index = below(M)", "M", "unknown name 'M'"),
        (KERNEL, "x = between(1)", "between(1)", "between() takes 2 arguments"),
        (KERNEL, "k = N\nN = 3", "N", "'N' is read before the line that states it"),
        (KERNEL, "k = 1\nk = 2", "k", "'k' is already stated"),
        (KERNEL, "k > 0", "k > 0", "each line of 'inputs' is like"),
        (KERNEL, "x: T[N]", "x", "only a composite op's inputs are declared"),
        (KERNEL, "k = = 1", "=", "invalid syntax"),
        (COMPOSITE, "y: T[N]", "y", "no tensor argument 'y'"),
        (COMPOSITE, "x: f33[N]", "f33", "unknown dtype 'f33'"),
        (COMPOSITE, "x: T[N @ 0]", "N @ 0", "an axis here is a size"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_is_located(tmp_path, template, lines, place, message):
    ops = "library: lib\nops:\n" + stating(template, lines)
    entry = CONSTANT if template is KERNEL else None
    [(file, _, underlined, text)] = diagnostics(tmp_path, ops, entry)
    assert (file, underlined) == ("ops.yaml", place)
    assert message in text


def test_generating_evaluates_nothing(tmp_path):
    marker = tmp_path / "marker"
    ops = stating(KERNEL, f"k = open({str(marker)!r}, 'w').write('ran')")
    project.generate(write_project(tmp_path, "library: lib\nops:\n" + ops, CONSTANT))
    assert not marker.exists()
    assert calls(subject(tmp_path, ops, CONSTANT))[0]["k"] == 3 and marker.exists()


def test_every_call_keeps_to_what_is_stated(tmp_path):
    lines = """
        B = [2, between(1, 3)]
        N = one_of(6, 8)
        x = between(0.25, inf)
        index = rising(1, N)
        k = N // 2
        p = between(-2, -1)
        mode = one_of("up", "down")
        pair = [k, below(2)]
    """
    found = calls(subject(tmp_path, stating(KERNEL, lines), CONSTANT))
    for call in found:
        x, index = call["x"], call["index"].tolist()
        assert x.shape[0] == 2 and x.shape[1] in (1, 2, 3) and (x >= 0.25).all()
        assert index == sorted(index) and index[:1] in ([], [1])
        assert len(index) < 2 or index[-1] == x.shape[2] == 2 * call["k"]
        assert -2 <= call["p"] <= -1
        assert call["pair"] in ([call["k"], 0], [call["k"], 1])
    assert {call["x"].shape[2] for call in found} == {6, 8}
    assert {call["mode"] for call in found} == {"up", "down"}
    assert any(math.inf in call["x"] for call in found)


def test_a_line_may_reshape_the_usual_values(tmp_path):
    lines = "x = x.softmax(-1)\nE = N\nindex = distinct(N)"
    described = subject(tmp_path, stating(KERNEL, lines), CONSTANT)
    for call in calls(described, Profile.ORDINARY):
        sums = call["x"].sum(-1)
        torch.testing.assert_close(sums, torch.ones_like(sums))
        assert sorted(call["index"].tolist()) == list(range(call["x"].shape[-1]))


@pytest.mark.parametrize(
    ("lines", "kind", "message"),
    [
        ("k = 1.5", Failure, r"ops.yaml:6:5: error: 1.5 is no value for int"),
        ("x = None", Failure, "x is not optional"),
        ("N = 'long'", Failure, "'long' is no value for a size"),
        ("N = x.numel()", Failure, "depend on each other"),
        ("k = 1 // 0", Untested, r"ops.yaml:6:5: error: this raises ZeroDivisionError"),
        ("x = between('a', 2)", Untested, "this raises TypeError"),
        ("x = torch.ones(())", Untested, "x cannot be 0-D"),
    ],
)
def test_a_line_that_cannot_be_used_is_reported(tmp_path, lines, kind, message):
    with pytest.raises(kind, match=message):
        calls(subject(tmp_path, stating(KERNEL, lines), CONSTANT))


def test_the_example_in_the_docs_gives_distributions(tmp_path):
    [text] = re.findall(
        r"```yaml\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.S
    )
    ops = text.partition("ops:\n")[2]
    entry = "- {name: entropy, p: non_differentiable}"
    for call in calls(subject(tmp_path, ops, entry), Profile.ORDINARY):
        assert 2 <= call["p"].shape[-1] <= 6 and call["floor"] in (1e-12, 1e-6)
        assert call["p"].sum(-1).sub(1).abs().max() < 1e-12
