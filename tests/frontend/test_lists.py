"""A list gives what Python does, or is refused where another name sees a change."""

import pytest

from opforge import project
from opforge.ir import interpreter
from support.diagnostics import diagnostics, one_op
from support.projects import write_project
from support.scan_kernels import in_rows, op_of

HELPERS = "TABLE = [1, 2]"
SETTER = "def put(v):;  v[0] = 9;  return v;"


def source(text):
    return text.replace(";", "\n")


@pytest.mark.parametrize(
    "body",
    [
        "a = [x] * 2 + 2 * [1] + [5] * -1;a[-1] += x;a[0] *= 3;return sum(a) + len(a)",
        "a = [0] * 3;for t in range(x):;  for k in range(3): a[k] += t * k;return a[2]",
        "a = [0] * 3;for t in range(x): a[t % 3] += t;return a[0] - 2 * a[1]",
        "a = [0, 1];while a[0] < x: a[0], a[1] = a[1], a[0] + a[1];return a[0]",
        "a = [1, 2];if x > 2: a[0] = x;"
        "else: a[1] = max(x, a[1]);return 9 * a[0] + a[1]",
        "m = [[0] * 2 for _ in range(2)];m[x % 2][1] = x;return m[0][1] - m[1][1]",
        "a = [1, 2];b = list(a);c = a[:];a[0] = x;c[1] = 7;return b[0] + c[0] + a[1]",
        "a = [1, 2];t = tuple(a);_, *r = a;r[0] = x;a[0] = 4;return t[0] + r[0] + a[1]",
        "a = [1, x];for k, v in enumerate(a): a[k] = 2 * v;return a[0] + a[1]",
        "a = [1, 2];b = [3, 4];for t in range(x):;"
        "  a[0] += b[1];  a, b = b, a;return a[0]",
        "h = [1, 1];for t in range(x):;  g = [0] * 2;"
        "  g[t % 2] = sum(h);  h = g;return h[0]",
        "a = [0, 0];b = a;for t in range(x): b[1] += t;return b[1]",
        "a = [];for k in (1, 2): a += [k];a += [x];a *= 2;return a[1]",
        "def f(v):;  v = list(v);  v[0] += x;  return v;"
        "a = f(f(TABLE));a[1] = 0;return sum(a)",
        "a = [1];def f(): return a[0];a[0] = x;return f()",
        "return sum((t for t in range(x)), 4) + sum([x, x], start=1)",
    ],
)
def test_a_list_gives_what_python_does(tmp_path, body):
    ops = one_op(source(body), types="i64", helpers=HELPERS)
    [op] = project.check(write_project(tmp_path, ops))[1]
    names = {}
    exec(f"{HELPERS}\ndef f(x):\n " + body.replace(";", "\n "), names)
    for x in range(6):
        assert interpreter.run(op.forward.variants[0].function, [x]) == (names["f"](x),)


@pytest.mark.parametrize(
    ("body", "place", "cause"),
    [
        ("a = [1];b = a;a[0] = x;return b[0]", "b", "shares a list that 'a'"),
        ("a = b = [1];a += [x];return len(b)", "b", "shares a list"),
        ("a = [1];t = (a, 2);a[0] = x;return t[0][0]", "t", "shares a list"),
        (
            "a, b = [1], [1];c = a if x else b;c[0] = x;return b[0]",
            "b",
            "shares a list",
        ),
        ("m = [[1], [2]];r = m[x];r[0] = 5;return m[0][0]", "m", "shares a list"),
        (
            "def f(v): return v;a = [1];b = f(a);b[0] = x;return a[0]",
            "a",
            "shares a list",
        ),
        (
            "def f(v): v += [1];a = [1];f(a);return len(a)",
            "a",
            "shares a list that 'f'",
        ),
        (
            "a = [1];b = a;for t in range(x): a[0] += b[0];return 0",
            "b",
            "shares a list",
        ),
        (
            "a, b = [1], [2];for t in range(x): b = a;a[0] = 3;return b[0]",
            "b",
            "shares",
        ),
        (
            "a, b = [1], [2];for t in range(x):;  a[0] += b[0];  b = a;return 0",
            "for t in range(x):",
            "between passes",
        ),
        ("a = [1, 2];for v in a:;  a[1] += v;return 0", "for v in a:", "yet to reach"),
        (
            "a = [1];for r in (a, a):;  r[0] += 1;return 0",
            "for r in (a, a):",
            "yet to reach",
        ),
        ("a = [1];a[0], b = 2, a;return b[0]", "b", "two statements"),
        ("m = [[0] * 2] * 2;m[0][0] = x;return 0", "m[0][0]", "more than once"),
        (SETTER + "return put([x])[0]", "v[0]", "change a copy"),
        ("a = TABLE;a[0] = x;return 0", "a[0]", "change a copy"),
        ("a = (1, 2);a[0] = x;return 0", "a[0]", "make it a list"),
        ("a = [1, 2];a[2] = x;return 0", "a[2]", "out of range"),
        ("a = [1, 2];a[:1] = [x];return 0", "a[:1]", "one item"),
        ("return ([0] * x)[0]", "[0] * x", "known while generating"),
        ("for t in scan(x): pass;return 0", "scan(x)", "use range()"),
    ],
)
def test_what_python_would_do_otherwise_is_refused(tmp_path, body, place, cause):
    ops = one_op(source(body), types="i64", helpers=HELPERS)
    [(_, _, underlined, message)] = diagnostics(tmp_path, ops)
    assert underlined == place and cause in message


def test_a_grid_changes_no_list_from_outside(tmp_path):
    body = "a = [0.0]\n" + in_rows("a[0] += self[i]")
    [(_, _, underlined, message)] = diagnostics(tmp_path, op_of(body))
    assert underlined == "a[0]" and "outside this function or grid" in message
