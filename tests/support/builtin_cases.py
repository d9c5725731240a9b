"""An expression for every built-in's record, and helpers that pick one."""

import textwrap

import yaml

from opforge.ir import builtins
from opforge.ir.builtins import Builtin, Domain
from support.programs import COMPILED_PROGRAMS, random_program
from support.torch_maths import FORMULAS


def _expression(builtin):
    operands = ["a", "b", "c"][: builtin.arity]
    if builtin.name.isidentifier():
        return f"{builtin.name}({', '.join(operands)})"
    return (
        f" {builtin.name} ".join(operands) if builtin.arity > 1 else f"{builtin.name}a"
    )


_ALL = dict.fromkeys(
    [*builtins.FUNCTIONS.values()]
    + [
        b
        for name, b in vars(builtins).items()
        if isinstance(b, Builtin) and name[0] != "_"
    ]
)
FLOAT_CASES = [
    _expression(b) for b in _ALL if b.domain not in (Domain.INTEGERS, Domain.BITS)
]
# The gamma functions take long to compile. runtime/test_torch_maths.py has them.
_FORMULAS = [case for case in FORMULAS if "gamma" not in case]
FLOAT_CASES += _FORMULAS
APPROXIMATE = {_expression(b) for b in _ALL if b.is_approximate}.union(_FORMULAS)
CANCELLING = {_expression(b) for b in _ALL if b.cancels} | {"gelu(a)"}
INT_CASES = [_expression(b) for b in _ALL if b.domain is not Domain.FLOATS]


def helpers_yaml():
    lines = []
    for name, cases in (("pick_float", FLOAT_CASES), ("pick_int", INT_CASES)):
        lines.append(f"def {name}(which, a, b, c):")
        for position, case in enumerate(cases):
            lines.append(f"    if which == {position}: return type(a)({case})")
        lines.append("    return a")
    lines.append("def pick_program(which, x, y, n):")
    for seed in COMPILED_PROGRAMS:
        lines += [
            f"    if which == {seed}:",
            textwrap.indent(random_program(seed), " " * 8),
        ]
    lines.append("    return x")
    return yaml.safe_dump({"helpers": "\n".join(lines)})
