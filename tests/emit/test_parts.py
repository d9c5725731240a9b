"""A large kernel is divided among files, and keeps every variant."""

import re

from opforge import project
from opforge.emit import parts
from support.projects import write_project

OPS = """
library: lib
ops:
- func: f(Tensor x, Tensor? y, int k) -> Tensor
  types: {T: [f32, f64, i32]}
  static: {k: [1, 2]}
  kernel: |
    x: T[N]
    y: T[N]
    result: T[N]
    for n in grid(N):
        result[n] = k * x[n] if y is None else k + y[n]
"""
DERIVATIVES = "- {name: f, x: grad, y: grad}"


def dispatched(folder):
    """For each variant, the body that a call ends up in, and the number of files."""
    _, files = project.render(folder)
    texts = [text for path, text in files.items() if path.startswith("csrc/cuda/")]
    tables = {}
    for text in texts:
        name, listed = re.search(
            r"void (\w+)\(.*\n.*kVariants.*\s*\{([^}]*)", text
        ).groups()
        tables[name] = text, re.findall(r"(\w+)(<.*?>)?", listed)

    def body(kernel, number):
        text, table = tables[kernel]
        name, dtypes = table[number]
        if name in tables:
            return body(name, number)
        return re.search(rf"(?s)void {name}\((.*?)\n}}", text)[1], dtypes

    return [body("f_kernel", number) for number in range(12)], len(texts)


def test_each_variant_runs_the_same_code(tmp_path, monkeypatch):
    folder = write_project(tmp_path, OPS, DERIVATIVES)
    whole, files = dispatched(folder)
    assert files == 1 and len(set(whole)) == 12
    monkeypatch.setattr(parts, "_MOST_WORK", 10)
    assert dispatched(folder) == (whole, 3)
