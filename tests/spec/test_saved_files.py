"""A file means the same however it was saved, or a message names the cause."""

import json

import pytest
import yaml

from opforge import project
from opforge.spec.diagnostics import UserError
from support.diagnostics import diagnostics, one_op
from support.projects import write_project

FUNC = "f(Tensor x, float by=2.0) -> Tensor"
OPS = f"""\
library: lib
ops:
- func: {FUNC}
  doc: Zweimal so groß 😀.
  types: {{T: f32}}
  composite: |
    y = x * by
    return y
- func: g(Tensor x) -> Tensor
  types: {{T: f32}}
  composite: return -x
"""
DERIVATIVES = "- name: f\n  x: grad * by\n"

ENCODINGS = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 BE": lambda text: f"\ufeff{text}".encode("utf-16-be"),
}
REWRITES = {
    "comments": lambda text: f"# One\n{text}\n  # Two".replace("lib\n", "lib  # 3\n"),
    "markers": lambda text: f"%YAML 1.2\n---\n{text}...\n",
    "closing marker": lambda text: f"---\n{text}---\n",
    "no last newline": str.rstrip,
    "JSON": lambda text: json.dumps(yaml.safe_load(text)),
    "dumped": lambda text: yaml.dump(yaml.safe_load(text), width=20),
    "canonical": lambda text: yaml.dump(yaml.safe_load(text), canonical=True),
    "folded": lambda text: text.replace(FUNC, ">\n    " + FUNC.replace(" ", "\n    ")),
    "quoted": lambda text: text.replace(FUNC, f"'{FUNC}'").replace(
        "grad * by", '" grad * by "'
    ),
    "alias": lambda text: text.replace("{T: f32}", "&t {T:  f32}", 1).replace(
        "{T: f32}", "*t"
    ),
    "anchor set twice": lambda text: text.replace("{T: f32}", "&t {T: f32}"),
    "merge": lambda text: text.replace("- func: f", "- &f\n  func: f").replace(
        "- func: g", "- <<: [*f]\n  doc: ~\n  func: g"
    ),
    "empty keys": lambda text: text.replace("ops:", "include:\nhelpers: null\nops:"),
}


def save(folder, ops, derivatives=None):
    (folder / "ops.yaml").write_bytes(ops)
    if derivatives is not None:
        (folder / "derivatives.yaml").write_bytes(derivatives)
    return folder


def output(folder):
    return project.render(folder)[1]


def error(folder):
    with pytest.raises(UserError) as raised:
        project.check(folder)
    return str(raised.value)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    return output(save(folder, OPS.encode(), DERIVATIVES.encode()))


@pytest.mark.parametrize("way", ENCODINGS)
def test_an_encoding_changes_nothing(tmp_path, clean, way):
    assert output(save(tmp_path, *map(ENCODINGS[way], (OPS, DERIVATIVES)))) == clean


@pytest.mark.parametrize("way", REWRITES)
def test_another_spelling_changes_nothing(tmp_path, clean, way):
    ops, derivatives = map(REWRITES[way], (OPS, DERIVATIVES))
    assert ops != OPS
    assert output(save(tmp_path, ops.encode(), derivatives.encode())) == clean


@pytest.mark.parametrize("text", ["", "\ufeff", "\r\n", "# None yet\n", "---\n", "[]"])
def test_an_empty_derivatives_file_is_like_none(tmp_path, text):
    library, ops = project.check(save(tmp_path, OPS.encode(), text.encode()))
    assert len(ops) == 2 and not library.derivatives


def test_a_broken_link_is_not_taken_for_no_derivatives(tmp_path):
    (save(tmp_path, OPS.encode()) / "derivatives.yaml").symlink_to("moved.yaml")
    assert error(tmp_path).startswith("derivatives.yaml:1:1: error: cannot read")


def test_included_paths_may_hold_spaces(tmp_path, clean):
    folder = tmp_path / "my ops (2)" / "größe"
    write_project(folder, OPS.replace("library: lib\n", ""))
    ops = b"library: lib\ninclude: my ops (2)/" + "größe/ops.yaml".encode()
    assert output(save(tmp_path, ops, DERIVATIVES.encode())) == clean


@pytest.mark.parametrize("way", ENCODINGS)
def test_the_caret_stands_under_the_mistake(tmp_path, way):
    ops = OPS.replace("y = x * by", "漢字 = é = x; y = oops").replace("lib\n", "1x\n")
    assert error(save(tmp_path, ENCODINGS[way](ops))).splitlines() == [
        "ops.yaml:1:10: error: '1x' cannot name a Python package",
        "library: 1x",
        "         ^^",
        "ops.yaml:7:21: error: unknown name 'oops'",
        "    漢字 = é = x; y = oops",
        "                      ^^^^",
    ]


@pytest.mark.parametrize(
    "scalar",
    [
        r'"y =\x20x\nreturn \"\ud83d\ude00\", oops"',
        "&body  # A comment\n    return x + oops",
        "'  return x + oops'",
    ],
)
def test_escapes_and_anchors_do_not_shift_the_caret(tmp_path, scalar):
    ops = one_op("").replace("pointwise: |\n\n", f"pointwise: {scalar}\n")
    assert [found[2] for found in diagnostics(tmp_path, ops)] == ["oops"]


def test_only_part_of_a_very_long_line_is_shown(tmp_path):
    ops = json.dumps({"helpers": "#" * 9999, "library": "1x"})
    _, line, carets = error(save(tmp_path, ops.encode())).splitlines()
    assert len(line) < 500 and line[carets.index("^") : len(carets)] == '"1x"'


@pytest.mark.parametrize(
    ("saved", "place", "cause"),
    [
        (OPS.encode("cp1252", "ignore"), "4:22", "save the file as UTF-8"),
        (one_op("return x").encode("utf-16-le"), "1:2", "with a byte-order mark"),
        (OPS.replace("so ", "so\x1b"), "4:18", "no character U+001B"),
        (OPS.replace("  doc", "\tdoc"), "4:1", "no tab"),
        (OPS.replace("doc: ", "doc:\t"), "4:7", "no tab"),
        (OPS.replace("    y =", "\ty ="), "7:1", "no tab"),
        (OPS.replace("    return y", "    \treturn y"), "8:6", "with a tab"),
        (OPS.replace("  doc", "\xa0\xa0doc"), "4:1", "U+00A0 only looks like a space"),
        (OPS.replace("library: ", "library:\xa0"), "1:9", "U+00A0"),
        (OPS.replace("doc", "d\u200boc"), "4:3", "unknown key 'd\\u200boc'"),
        (f"```yaml\n{OPS}```\n", "1:1", "Markdown"),
        (f"{OPS}---\nops: []\n", "12:1", "one YAML document"),
        (OPS.replace("composite: |", "composite: >"), "8:5", "start them with '|'"),
        (OPS.replace("so ", "so: "), "4:18", "needs quotes"),
        (OPS.replace("Zweimal", "!Zweimal"), "4:8", "for a tag"),
        (OPS.replace("Zweimal", "*Zweimal*"), "4:16", "alias"),
        (OPS.replace("{T: f32}", "*t"), "5:10", "no anchor '&t'"),
        (OPS.replace("Zweimal so groß 😀.", r'"\ud83d"'), "4:8", "half of a character"),
        (OPS.replace("func: f", "func: aten::f"), "3:9", "leave out the namespace"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_what_cannot_be_read_is_located_and_named(tmp_path, saved, place, cause):
    saved = saved if isinstance(saved, bytes) else saved.encode()
    first = error(save(tmp_path, saved)).splitlines()[0]
    assert first.startswith(f"ops.yaml:{place}: error: ") and cause in first


@pytest.mark.parametrize(
    ("formula", "underlined", "advice"),
    [
        ("at::mul(grad, x)", "at::", "torch.f(x)"),
        ("x > 0 ? grad : 0", ":", "'a if c else b'"),
        ("'x > 0 ? grad : 0'", "?", "'a if c else b'"),
        ("grad * (x > 0 && x < 1)", "&&", "'and'"),
        ("grad * !x", "!", "'not'"),
        ("grad * 0.5f", "0.5f", "without a suffix"),
        ("grad * (double) by", "(double) ", "f64(x)"),
        ("grad.sum(0, /*keepdim=*/true)", "/*", "'#'"),
        ("grad.sum({0, 1})", "{0, 1}", "[a, b]"),
        ("grad.reshape(x.sizes())", "x.sizes()", "x.shape"),
        ("grad.to(x.scalar_type())", "x.scalar_type()", "x.dtype"),
        ("grad * by.toDouble()", "by.toDouble()", "the value itself"),
        ("grad * M_PI", "M_PI", "pi"),
        ("some_backward(grad, x)", "some_backward", "PyTorch's own helpers"),
        ("|\n    auto y = grad;\n    y", "auto ", "without a type"),
    ],
)
@pytest.mark.parametrize("body", ["pointwise", "composite"])
def test_pasted_cpp_is_recognised(tmp_path, formula, underlined, advice, body):
    ops = one_op("return x", FUNC, "f32").replace("pointwise", body)
    [found] = diagnostics(tmp_path, ops, f"- name: f\n  x: {formula}\n")
    assert found[2] == underlined and "C++" in found[3] and advice in found[3]


@pytest.mark.parametrize("body", ['check(x, "a ? b && c") +', "x // y if x != 0  # ?"])
def test_wrong_python_is_not_taken_for_cpp(tmp_path, body):
    [found] = diagnostics(tmp_path, one_op(body))
    assert found[3].startswith("invalid syntax") and "C++" not in found[3]
