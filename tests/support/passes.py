"""Observers of the passes: one verifies the IR after each, and one keeps it."""

import re
from contextlib import contextmanager

from opforge import project
from opforge.ir.printer import to_text
from opforge.ir.verifier import InvalidIR, verify
from opforge.passes import observing


def _verify(after):
    code, before = after.code, after.before
    if before and (before.statements, before.yields) == (code.statements, code.yields):
        return
    try:
        verify(code, after.outer)
    except InvalidIR as error:
        error.add_note(f"in {after.op.name}, after {after.pass_name} ({after.phase})")
        raise


@contextmanager
def verifying():
    """Verifies the IR after every pass inside, and gives the list of snapshots."""
    snapshots = []
    with observing(_verify), observing(snapshots.append):
        yield snapshots


def verified(folder):
    """The project's checked ops."""
    with verifying():
        return project.check(folder)[1]


def printed_after(folder, pass_name, phase="cpu and cuda"):
    """The IR that a pass is given and leaves, when it first runs, as lists of lines."""
    with verifying() as snapshots:
        project.check(folder)
    found = next(s for s in snapshots if (s.pass_name, s.phase) == (pass_name, phase))
    return [to_text(code).splitlines() for code in (found.before, found.code)]


def matching(lines, pattern):
    """The positions of the lines that have it."""
    return [at for at, line in enumerate(lines) if re.search(pattern, line)]


def depth(line):
    return (len(line) - len(line.lstrip())) // 4
