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
    """For each variant, the body that a call ends up in, and each file's text."""
    _, files = project.render(folder)
    texts = {p: text for p, text in files.items() if p.startswith("csrc/cuda/")}

    def body(kernel, number):
        [text] = (t for t in texts.values() if re.search(rf"void {kernel}\(.*{{", t))
        handed = re.search(r"variant >= (\d+)\) return (\w+)", text)
        if handed and number >= int(handed[1]):
            return body(handed[2], number)
        table = re.search(r"kVariants\[\] =\s*\{([^}]*)", text)[1]
        first = int(re.search(r"\[call.variant(?: - (\d+))?\]", text)[1] or 0)
        name, dtypes = re.findall(r"(\w+)(<.*?>)", table)[number - first]
        assert f"OF_VARIANT({number}, {name}{dtypes})" in table
        for header in re.findall(r'#include "(f\b.*)"', text):
            text += texts[f"csrc/cuda/{header}"]
        return re.search(rf"(?s)void {name}\((.*?)\n}}", text)[1], dtypes

    return [body("f_kernel", number) for number in range(12)], list(texts.values())


def test_each_variant_runs_the_same_code_which_is_written_once(tmp_path, monkeypatch):
    folder = write_project(tmp_path, OPS, DERIVATIVES)
    whole, [text] = dispatched(folder)
    assert len(set(whole)) == 12
    monkeypatch.setattr(parts, "_MOST_WORK", 10)
    divided, texts = dispatched(folder)
    assert divided == whole and len(texts) > 3
    assert "".join(texts).count("template <") == text.count("template <")
