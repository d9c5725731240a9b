"""A call of a torch function takes its arguments as torch does, or is refused.

tests/runtime/test_tensor_code.py compares the values of the compiled calls.
"""

import itertools

import pytest
import torch
from torch.testing import assert_close

from opforge import project
from opforge.emit import tensor_code
from opforge.frontend.composite import ir, signatures, table, types
from opforge.frontend.composite.conversions import Converter
from opforge.frontend.composite.records import Owner
from opforge.frontend.values import LoweringError
from support import torch_calls
from support.projects import write_project
from support.tensor_cases import SCHEMA
from support.torch_calls import CASES, arguments, in_python, real_function, spell

FULL_NAMES = [
    (owner, name)
    for name in table.FUNCTIONS
    for owner in Owner
    if real_function(owner, name)
]


def test_every_full_name_that_torch_has_is_swept():
    swept = {(o, c.record.name) for c in CASES for o in torch_calls.owners(c.record)}
    assert set(FULL_NAMES) == swept


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.spellings[0])
def test_torch_takes_the_arguments_under_the_same_names(case):
    results = case.in_torch(arguments("cpu", 3))
    if case.record.name not in torch_calls.ONLY_SPREAD:
        assert set(case.by_keyword) <= set(results)
    first, *others = results.values()
    assert not any(t.to_dense().isnan().all() for t in first)
    for other in others:
        assert_close(other, first, equal_nan=True)


def test_every_spelling_of_a_call_gives_the_same_code(tmp_path):
    lines = ["library: lib", "ops:"]
    for number, case in enumerate(CASES):
        lines += [f"- func: f{number}{SCHEMA}", "  composite: |"]
        for at, call in enumerate(case.spellings):
            lines.append(f"    if case == {at}: {case.body(call)}")
        lines.append("    return []")
    ops = project.check(write_project(tmp_path, "\n".join(lines)))[1]
    for case, op in zip(CASES, ops, strict=True):
        file = tensor_code.File("lib")
        for branch in op.body.body[:-1]:
            file.add("f", "", type(op.body)(op.body.inputs, branch.then, (), None))
        assert len({function.body for function in file.functions}) == 1, case.spellings


KINDS = {
    "y": types.TENSOR,
    "n": types.INT,
    "False": types.BOOL,
    "f": types.FLOAT,
    "None": types.NONE,
    "[0]": types.ListOf(types.INT),
    "torch.float32": types.DTYPE,
}


def outcome(call, values):
    try:
        return in_python(f"return {call}", values)
    except (TypeError, ValueError, RuntimeError, IndexError):
        return None


@pytest.mark.parametrize(("owner", "name"), FULL_NAMES)
def test_an_argument_goes_where_torch_puts_it(owner, name):
    """Whatever is passed by position, such as the bool of `x.var(False)`."""
    values, records = arguments("cpu", 3), table.records(owner, name)
    overloads = [(record, record.slots) for record in records]
    assert overloads
    for count in range(4):
        for rest in itertools.product(KINDS, repeat=count):
            given = [
                ir.Var(word, type=KINDS.get(word, types.TENSOR))
                for word in ("x", *rest)
            ]
            try:
                record, _ = signatures.choose(Converter(), name, overloads, given, {})
            except LoweringError:
                continue
            if any(slot.is_variadic for slot in record.slots):
                continue
            meant = outcome(spell(owner, name, ["x", *rest], {}), values)
            if meant is not None:
                named = dict(
                    zip((s.name for s in record.slots[1:]), rest, strict=False)
                )
                ours = outcome(spell(owner, name, ["x"], named), values)
                if isinstance(meant, torch.dtype):
                    assert ours == meant
                else:
                    assert_close(ours, meant, equal_nan=True, msg=f"{rest}: {record}")
