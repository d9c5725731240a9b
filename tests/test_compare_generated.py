"""`make compare` sees any change to generated code, but none to comments or layout."""

import pytest

from tools.compare_generated import differences

KERNEL = 'int f(int x) {\n  return g(x, "a // b");  // One.\n}\n'


@pytest.mark.parametrize(
    ("path", "old", "new", "differs"),
    [
        ("k.cu", KERNEL, 'int f(int x) { /* Two. */ return g(x, "a // b"); }', False),
        ("k.cu", KERNEL, KERNEL.replace("g(x", "g(-x"), True),
        ("k.cu", KERNEL, KERNEL.replace("// b", "// c"), True),
        ("k.cu", KERNEL, KERNEL.replace("int x", "intx"), True),
        ("m.py", "f(a, 'b')", 'f(\n    a,\n    "b",\n)', False),
        ("m.py", "f(a, 'b')", "f(a, 'c')", True),
        ("errors", "ops.yaml:1:2: error: a", "ops.yaml:1:3: error: a", True),
    ],
)
def test_only_code_counts(path, old, new, differs):
    assert [name for name, _ in differences({path: old}, {path: new})] == [
        path
    ] * differs


def test_a_file_that_is_gone_differs():
    [(path, lines)] = differences({"k.cu": KERNEL}, {})
    assert path == "k.cu" and "-int f(int x) {" in lines
