"""Each mistake in a kernel is reported once, where it is made, by its cause."""

import pytest

from support.diagnostics import diagnostics
from support.kernels import kernel_op

# A semicolon ends a line.
X = "x: T[N];"
ZEROS = X + "result: T[N] = 0;"
EACH = X + "result: T[N];for i in grid(N):;  "
ADDING = ZEROS + "for i in grid(N):;  "
GROUP = "x: T[*B, N];result: T[*B, N];"
ROWS = GROUP + "for b, i in grid(B, N):;  "
SCALAR = ";result: T[()] = 0"

CASES = [
    (X, "Tensor", "'result' needs a declaration"),
    ("x: T" + SCALAR, "x: T", "a declaration reads"),
    ("x: T[N + M]" + SCALAR, "N + M", "only one new size"),
    ("x: T[N // 2]" + SCALAR, "N // 2", "a new size stands alone"),
    ("x: T[..., N]" + SCALAR, "...", "name a group"),
    ("x: T['N']" + SCALAR, "'N'", "a bare name"),
    ("x: T[*A, *B]" + SCALAR, "*B", "where this group starts"),
    ("x: T[*A @ n]" + SCALAR, "*A @ n", "one axis, not a group"),
    ("x: T[*A, N @ n + 1, *Z]" + SCALAR, "N @ n + 1", "in brackets"),
    ("x: T[N] = 0;result: T[N] = x", "0", "its own values"),
    ("x: T[*A];result: T[A] = 0", "A", "write '*A'"),
    (X + ZEROS, "x: T[N]", "already declared"),
    (X + "result: T[M] = 0;result[M - 1] = 1", "M", "has given 'M'"),
    (X + "result: T[N / 2] = 0", "N / 2", "expected an integer"),
    (X + "result: T[N, N] = x", "x", "other axes"),
    (X + "result: T[N @ x[0]] = 0", "result", "only its length may depend"),
    (X + "n = x[0];result: T[n @ n] = 0", "result", "only its length may depend"),
    (ZEROS + "n: T[N]", "n: T[N]", "not a tensor"),
    (ZEROS + "if n:;  x: T[N]", "x: T[N]", "at the top of the body"),
    ("v = x[0];" + ZEROS, "x[0]", "ahead of its declaration"),
    (EACH + "result[i] = x[i, i]", "x[i, i]", "takes 1 subscript, not 2"),
    (EACH + "result[i] = x[0.5]", "x[0.5]", "a subscript is an integer"),
    (EACH + "result[i] = x[i:]", "x[i:]", "no slice"),
    (EACH + "result[i] = x.shape[0]", "x.shape", "names its sizes"),
    (EACH + "result[i] = sum(x)", "sum(x)", "loop over those"),
    (EACH + "result[i] = 0.5", "result[i]", "not floats"),
    (EACH + "x[i] = 1", "x[i]", "only reads"),
    (EACH + "result = x[i]", "result", "store into its elements"),
    (EACH + "return x[i]", "return x[i]", "does not return"),
    (EACH + "break", "for i in grid(N):", "takes no 'break'"),
    (EACH + "result[i // 2] = x[i]", "result[i // 2]", "accumulate with '+='"),
    (EACH + "result[i] += x[i]", "result", "before it is accumulated into"),
    (EACH + "if x[i]:;    result[i] = 1", "result", "every element"),
    (ADDING + "result[x[0]] = i", "result[x[0]]", "is a race"),
    (ADDING + "result[i] = result[0] + 1", "result[i]", "write and read"),
    (ADDING + "result[0] += 1;  result[0] *= 2", "result[0]", "in two ways"),
    ("s = 0;" + ADDING + "s += x[i];result[0] = s", "s += x[i]", "carries nothing"),
    (ADDING + "v = x[i];result[0] = v", "v", "carries nothing"),
    (ZEROS + "for i, j in grid(N):;  result[i] += j", "i, j", "needs 1 name, not 2"),
    (ZEROS + "for i in grid(1.5):;  result[i] = 1", "grid(1.5)", "takes sizes"),
    (ZEROS + "result[0] = max(i for i in ())", "max(i for i in ())", "'default='"),
    (ZEROS + "result[0] = any(x)", "any(x)", "expected any(condition for"),
    (ROWS + "result[b, i] = x[0, i]", "x[0, i]", "an index from grid(B)"),
    (ROWS + "result[b, i] = B", "result[b, i]", "prod() gives"),
    (GROUP + "for b in grid(*B):;  pass", "grid(*B)", "takes no '*'"),
]


@pytest.mark.parametrize(("body", "place", "cause"), CASES)
def test_a_mistake_is_located_and_stands_alone(tmp_path, body, place, cause):
    ops = kernel_op(body.replace(";", "\n"), "f(Tensor x, int n) -> Tensor")
    [(_, _, underlined, message)] = diagnostics(tmp_path, ops)
    assert underlined == place
    assert cause in message
