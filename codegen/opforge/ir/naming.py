"""Names a value that the author gave no name, after what it is: `N_minus_1`."""

from __future__ import annotations

from opforge import ir
from opforge.ir import builtins

_MAX_LENGTH = 28
_WORDS = {
    **{"+": "plus", "-": "minus", "*": "times", "/": "over", "//": "div", "%": "mod"},
    **{"**": "to_the", "<<": "shl", ">>": "shr", "&": "and", "|": "or", "^": "xor"},
    **{"==": "is", "!=": "is_not", "<": "below", ">": "above", "~": "not"},
    **{"<=": "at_most", ">=": "at_least"},
    **{"strong_multiply": "times", "strong_divide": "over"},
}
_MIRRORED = {"+": "plus", "*": "times", "<": "above", "-": "from"}
_RESULTS = {"plus": "sum", "minus": "difference", "times": "product", "over": "ratio"}


def describe(expr: ir.Expr, user: str = "") -> str:
    """What is too long to spell out is named after its `user` or its last operation."""
    if len(name := _spell(expr)) <= _MAX_LENGTH and name.isidentifier():
        return name
    kind = "value" if expr.type.is_float or expr.type.is_int else "condition"
    if isinstance(expr, ir.Call) and kind == "value":
        word = _WORDS.get(expr.builtin.name, expr.builtin.name)
        kind = _RESULTS.get(word, kind)
    first = next((var.name for var in ir.variables(expr)), "constant")
    return f"{(user or first)[:_MAX_LENGTH]}_{kind}"


def _spell(expr: ir.Expr) -> str:
    match expr:
        case ir.Var(name) | ir.Read(name=name):
            return name
        case ir.Const(value):
            return f"{value:g}".replace("-", "minus_").replace(".", "_")
        case ir.Cast(operand, to):
            return f"{_spell(operand)}_{to}"
        case ir.Call(builtins.DIVIDE, (ir.Const(1), divisor)):
            return f"inverse_{_spell(divisor)}"
        case ir.Call(builtin, (ir.Const() as a, b)) if builtin.name in _MIRRORED:
            return f"{_spell(b)}_{_MIRRORED[builtin.name]}_{_spell(a)}"
        case ir.Call(builtin, (a, b)) if builtin.name in _WORDS:
            return f"{_spell(a)}_{_WORDS[builtin.name]}_{_spell(b)}"
        case ir.Call(builtin, operands):
            return "_".join(
                [_WORDS.get(builtin.name, builtin.name), *map(_spell, operands)]
            )
    return "?"
