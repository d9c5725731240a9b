"""Runs the checks on a small project, and returns its diagnostics."""

import re
import textwrap

import pytest

from opforge import project
from opforge.spec.diagnostics import UserError
from support.projects import write_project


def diagnostics(folder, ops, derivatives=None):
    """Each one as (file, line, underlined text, message)."""
    with pytest.raises(UserError) as raised:
        project.check(write_project(folder, ops, derivatives))
    pattern = r"^(\S+):(\d+):(\d+): error: (.*)\n(.*)\n(\s*)(\^+)$"
    found = []
    for file, line, column, message, text, margin, carets in re.findall(
        pattern, str(raised.value), re.M
    ):
        assert len(margin) == int(column) - 1
        found.append((file, int(line), text[len(margin) :][: len(carets)], message))
    return found


def one_op(body, func="f(Tensor x) -> Tensor", types="i32", helpers="pass_ = 0"):
    """An ops.yaml whose helpers start on line 3, and whose body does on line 8."""
    return (
        f"library: lib\nhelpers: |\n{textwrap.indent(helpers, '  ')}\n"
        f"ops:\n- func: {func}\n"
        f"  types: {{T: {types}}}\n  pointwise: |\n{textwrap.indent(body, '    ')}\n"
    )
