"""The layout of generated code, which needs no formatter and changes no meaning."""

import ast
import re
import textwrap

import pytest

from opforge import project
from opforge.emit import layout
from support.projects import FIXTURES, write_project
from tools.compare_generated import code_of

NAME = "a_name_of_thirty_characters_xx"


def test_blocks_are_indented_and_namespaces_are_not():
    wanted = """\
        #include "a.h"

        namespace {

        void f() {
          if (a) {
            run({1, 2}, [&] {
              // Or else
              g("{ } else {", [](auto a) { return a; });
            });
          } else {
            h();
          }
        }

        }  // namespace
        """
    wanted = textwrap.dedent(wanted)
    flat = re.sub(r"(?m)^ +", "", wanted).replace("\n\n", "\n\n\n")
    flat = flat.replace("{1, 2}", "{ 1, 2 }").replace("else {\nh", "else\n{\n\nh")
    assert layout.cpp(flat) == wanted


@pytest.mark.parametrize(
    "wanted",
    [
        "const int64_t X =\n    of::add(X, X);",
        "f(X, X, X,\n  X);",
        "if (X < X &&\n    (X || b) && X)\n    return;",
        "const auto X = of::load<float, 2>(\n    g(X, X),\n    h(X, X));",
    ],
)
def test_a_long_line_breaks_at_its_loosest_operator(wanted):
    wanted = wanted.replace("X", NAME)
    flat = re.sub(r"\n +", " ", re.sub(r"\(\n +", "(", wanted))
    assert layout.cpp(flat) == wanted + "\n"


def test_text_is_never_broken_and_any_depth_is_taken():
    text = '"' + r"a, \" (b = { c } // " * 9 + '"'
    assert text in layout.cpp(f"f(a, {text}, b);")
    deep = "x = " + "f(a, -(b + " * 2000 + "c" + "))" * 2000 + ";"
    assert code_of(".cpp", layout.cpp(deep)) == code_of(".cpp", deep)


@pytest.mark.parametrize("name", ["samples", "sized", "handwritten"])
def test_only_white_space_changes_and_lines_fit(name, monkeypatch):
    lay_out, lines = layout.cpp, []

    def compared(source):
        text = lay_out(source)
        assert code_of(".cpp", text) == code_of(".cpp", source)
        lines.extend(line for line in text.split("\n") if '"' not in line)
        return text

    monkeypatch.setattr(layout, "cpp", compared)
    project.render(FIXTURES / name)
    assert len(lines) > 500
    assert sum(len(line) > 100 for line in lines) <= len(lines) // 1000


def test_the_python_is_as_black_would_leave_it(tmp_path):
    black = pytest.importorskip("black")
    ops = f"""
    library: {NAME}
    ops:
    - func: >-
        {NAME}(Tensor self, float large=1e20, float small=1e-7, str mode="a+b, (c",
        str quoted='"', int[2] size=[1, 2], str one="a", bool {NAME}=False) -> Tensor[]
      doc: "Ends in spaces.  \\nOr not."
      composite: return [self.cumsum(0)]
    - func: f.a(Tensor self, int[2] {NAME}) -> Tensor
      autogen: [inplace, out]
      composite: return self + 1
    - func: f.b(Tensor x, Tensor {NAME}, Tensor y) -> (Tensor, Tensor)
      autogen: [out]
      composite: return x + 1, y + 1
    """
    module = project.render(write_project(tmp_path, ops))[1]["__init__.py"]
    assert black.format_str(module, mode=black.Mode()) == module
    [function] = [n for n in ast.parse(module).body if getattr(n, "name", "") == NAME]
    defaults = list(map(ast.literal_eval, function.args.defaults))
    assert defaults[:4] == [1e20, 1e-7, "a+b, (c", '"']
