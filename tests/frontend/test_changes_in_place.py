"""A change that Python would show through another name is refused."""

import textwrap

import pytest

from opforge import project
from support.diagnostics import diagnostics
from support.projects import write_project

HELPERS = """
helpers: |
  SIZES = [2, 3]
  def doubled(t):
      t *= 2
      return t
  def longer(items):
      items += [1]
      return items
  def same(value):
      return value
"""


def library(body):
    lines = textwrap.indent(body.replace("; ", "\n"), "    ")
    func = "f(Tensor x, Tensor[] xs, int n, int[] dims) -> Tensor"
    return f"library: lib{HELPERS}ops:\n- func: {func}\n  composite: |\n{lines}\n"


@pytest.mark.parametrize(
    ("body", "underlined"),
    [
        (
            "rows = [[1], [2]]; for r in rows: r.append(3); return x.view(rows[0])",
            "rows",
        ),
        ("a = [1]; b = a; b.append(2); return x.view(a)", "a"),
        ("a = b = []; a.append(2); return x.view(b)", "b"),
        ("a = dims; a += [1]; return x.view(dims)", "dims"),
        ("a = dims; dims[0] = 1; return x.view(a)", "a"),
        ("a = same(dims); del a[0]; return x.view(dims)", "dims"),
        ("a = [1]; rows = [a]; a.extend([2]); return x.view(rows[0])", "rows"),
        ("rows = [[1]]; r = rows[n]; r.insert(0, 1); return x.view(rows[0])", "rows"),
        ("rows = [[1]]; r = list(rows)[0]; r += [1]; return x.view(rows[0])", "rows"),
        ("a = [1]; b = a if n else [2]; b.append(2); return x.view(a)", "a"),
        ("a = [1]; b = a; if n: b.append(2); return x.view(a)", "a"),
        ("a = longer(dims); return x.view(dims)", "dims"),
        ("return x.view(dims + longer(dims))", "dims"),
        ("a = [longer(dims) for _ in range(n)]; return x", "dims"),
        (
            "rows, r = [], []; for i in range(n):;   r.append(i);   rows.append(r); "
            "return x.view(rows[0])",
            "rows.append(r)",
        ),
        ("rows = [[0]] * 2; rows[0] += [1]; return x", "rows[0] += [1]"),
        ("a = SIZES; a.append(1); return x", "a.append(1)"),
        ("for d in dims: dims += [d]; return x", "dims += [d]"),
        ("rows = [[1]]; rows[0].append(2); return x", "rows[0].append"),
        ("y = x + 1; z = y; y += 1; return z", "y += 1"),
        ("y = x + 1; v = y.view(-1); y *= 2; return v.sum()", "y *= 2"),
        ("y = x + 1; row = y[0]; row -= 1; return y", "row -= 1"),
        ("y = x.float(); y += 1; return y + x", "y += 1"),
        ("for t in xs: t += 1; return torch.stack(xs)", "t += 1"),
        ("a = xs[0]; xs[0] += 1; return a", "xs[0] += 1"),
        ("a = [x + 1] * 2; a[0] += 1; return a[1]", "a[0] += 1"),
        ("a = [x for _ in range(2)]; a[0] += 1; return a[1]", "a[0] += 1"),
        ("return doubled(x) + x", "t *= 2"),
        ("return x + doubled(x)", "t *= 2"),
        ("return x.add(doubled(x))", "t *= 2"),
        ("y = doubled(x) if n else x + 1; return y + x", "t *= 2"),
        ("def g(t):;   t += 1;   return x; return g(x)", "t += 1"),
        ("def g(t=x): return t; x += 1; return g()", "x += 1"),
        (
            "y, ys = x + 0, []; for t in xs:;   y += t;   ys.append(y); "
            "return torch.stack(ys)",
            "y += t",
        ),
    ],
)
def test_a_change_that_is_seen_elsewhere(tmp_path, body, underlined):
    [(_, _, text, message)] = diagnostics(tmp_path, library(body))
    assert text == underlined
    assert any(hint in message for hint in ("list()", "a = a + b", "on a name"))


@pytest.mark.parametrize(
    "body",
    [
        "a = list(dims); a.append(1); return x.view(a + dims)",
        "a = dims[:]; a += [1]; return x.view(a + dims)",
        "a = dims; a.append(1); return x.view(a)",
        "a = x.shape; b = a; b += (1,); return x.view(a).view(b)",
        "a = (1, 2); b = a; b += (1,); return x.view(a).view(b)",
        "a = n; a += 1; return x * a * n",
        "return x.view(longer(list(dims)) + dims + list(SIZES))",
        "dims = longer(dims); return x.view(longer(dims))",
        "r = [1]; rows = [r]; rows.append([2]); return x.view(rows[1] + r)",
        "rows = []; for i in range(n):;   r = [];   r.append(i);   rows.append(r); "
        "return x.view(rows[0])",
        "rows = [[] for _ in range(n)]; rows[0] += [1]; return x.view(rows[1])",
        "for i, t in enumerate(xs): xs[i] = t * 2; return xs[0]",
        "for i in range(n): xs[i] += x; return xs[0] + x",
        "for d in list(dims): dims += [d]; return x.view(dims)",
        "y = x.float(); y *= 2; return y.to(x.dtype).view_as(x) + torch.ones_like(x)",
        "y = x.clone(); y += 1; return y + x",
        "y = x[x > 0]; y += 1; return y + x",
        "y = x; if n:;   y += 1;   return y; return x",
        "total = 0; for t in xs: total += t; return total + xs[0]",
        "total = x * 0; for row in x:;   row *= 2;   total += row; return total",
        "ys = []; for t in xs:;   y = t * 2;   y += 1;   ys.append(y); "
        "return torch.stack(ys)",
        "a, b = x + 1, x + 2; for t in xs:;   b += a;   a, b = b, t * 2; return a + b",
        "values, indices = x.max(0); values += 1; return values * indices",
        "x = doubled(x); return doubled(x + 1) + x",
    ],
)
def test_a_change_that_nothing_else_sees(tmp_path, body):
    [op] = project.check(write_project(tmp_path, library(body)))[1]
    assert op.body.body
