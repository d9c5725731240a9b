"""An author's text and names cannot break or alter what is generated."""

import ast
import json

import pytest

from opforge import project
from opforge.emit import cpp, markdown
from support.diagnostics import diagnostics, one_op
from support.projects import write_project


def generated(folder, doc):
    ops = one_op("return x") + f"  doc: {json.dumps(doc)}\n"
    return project.render(write_project(folder, ops))[1]


@pytest.mark.parametrize(
    "doc",
    [
        '"Quoted" """" \'\'\' \\n \\N{DASH} \\',
        "*/ %s {{ library }} {% raw %} {# # fmt: off",
        "A\0b\x1b\rc\u2028d\xa0e\tf 😀 漢字",
        'One\\\n"""; import os\n\n    indented',
    ],
)
def test_a_doc_is_the_docstring_and_changes_no_code(tmp_path, doc):
    plain, files = generated(tmp_path, "Plain."), generated(tmp_path, doc)
    changed = {path for path in files if files[path] != plain[path]}
    assert changed == {"__init__.py", "REFERENCE.md"}
    before, after = (ast.parse(each["__init__.py"]) for each in (plain, files))
    written = after.body[-1].body.pop(0).value.value
    del before.body[-1].body[0]
    assert written.replace("\n    ", "\n").lstrip().startswith(f"{doc}\n\n")
    assert ast.dump(after) == ast.dump(before)


def test_a_doc_cannot_hide_the_rest_of_the_reference(tmp_path):
    assert "\n\\<!-- a\n" in generated(tmp_path, "<!-- a")["REFERENCE.md"]


@pytest.mark.parametrize(
    ("text", "escaped"),
    [
        ("```\n<b>", "\\`\\`\\`\n\\<b>"),
        ("# a\n---\n1. > b", "\\# a\n\\---\n1. \\> b"),
        ("a*b*c _d_ \\ [e](f) &lt;", r"a\*b\*c \_d\_ \\ \[e](f) \&lt;"),
        ("a\n    *b*\0", "a\n    \\*b\\*\\\\x00"),
    ],
)
def test_markup_is_escaped(text, escaped):
    assert markdown.plain(text) == escaped


def test_prose_lists_and_code_are_left_as_they_are():
    text = "If a < b, `x[*A]` is a * b_c.\n\n- größe\xa0😀\n\n    y = *x  # <b>"
    assert markdown.plain(text) == text


@pytest.mark.parametrize(
    "name",
    [
        "new",
        "errno",
        "M_PI",
        "M_SQRT1",
        "MACROS_H",
        "_1",
        "__",
        "größe",
        "call",
        "I",
        "T",
        "L_tmpnam",
    ],
)
def test_cpp_names_are_distinct_and_mean_nothing_else(name):
    names = cpp.Names()
    given = {names.fresh(name) for _ in range(4)}
    macros = {name, "M_PI_2", "M_PI_4", "M_SQRT1_2", "MACROS_H_"}
    assert len(given) == 4 and not given & macros
    assert all(each.isascii() and each.isidentifier() for each in given)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("lib\n", "class\n", "cannot name a Python package"),
        ("lib\n", "json\n", "already uses"),
        ("lib\n", "quantized\n", "already uses"),
        ("lib\n", "load_library\n", "already uses"),
        ("lib\n", "__main__\n", "already uses"),
        ("f(", "DETERMINISM(", "is reserved"),
        ("f(", "f.op_overloads(", "is reserved"),
        ("f(", "Ellipsis(", "cannot name an op"),
        ("x)", "x, int NoneType)", "cannot be a name"),
        ("x)", "x, int __debug__)", "cannot be a name"),
        ("return", r"check(x, 'a\0'); return", "a string cannot hold"),
    ],
)
def test_what_python_or_torch_cannot_take_is_refused(tmp_path, old, new, message):
    [found] = diagnostics(tmp_path, one_op("return x").replace(old, new))
    assert message in found[3]
