"""Mistakes under `replaces` and `handwritten` are located and explained."""

import pytest

from support.diagnostics import diagnostics

OP = (
    "library: lib\nops:\n- func: {}\n  types: {{T: i32}}\n  pointwise: return 1\n  {}\n"
)
UNARY = "f(Tensor self) -> Tensor"


def kernel(fields):
    return f"handwritten: {{cpu: {{{fields}}}}}"


@pytest.mark.parametrize(
    ("func", "key", "underlined", "message"),
    [
        (UNARY, "replaces: sigmod", "sigmod", "did you mean 'sigmoid'"),
        (
            "f(Tensor x) -> Tensor",
            "replaces: aten::tanh",
            "aten::tanh",
            "(Tensor self)",
        ),
        ("override(Tensor self) -> Tensor", "replaces: tanh", "override", "reserved"),
        (UNARY, "handwritten: {tpu: 1}", "tpu", "unknown key 'tpu'"),
        (UNARY, kernel("sources: k.cpp"), "cpu", "needs 'function'"),
        (UNARY, kernel("function: f(), sources: k.cpp"), "f()", "cannot name"),
        (UNARY, kernel("function: f, sources: gone.cpp"), "gone.cpp", "cannot read"),
        (UNARY, kernel("function: f, sources: k.cu"), "k.cu", "ends in one of .cpp"),
        (UNARY, kernel("function: f, sources: ../k.cpp"), "../k.cpp", "lies within"),
        (UNARY, kernel("function: f, sources: k.h"), "k.h", "not a header"),
    ],
)
def test_a_mistake_is_located(tmp_path, func, key, underlined, message):
    (tmp_path / "k.h").write_text("")
    [found] = diagnostics(tmp_path, OP.format(func, key))
    assert found[2] == underlined and message in found[3]
