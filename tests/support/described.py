"""Ops for the checks of `opforge test`, from a few lines of YAML."""

import textwrap

from opforge import project
from opforge.testing.checks import registry
from opforge.testing.generate import samples
from opforge.testing.op_under_test import ops_under_test
from support.projects import write_project


def subject(folder, ops, derivatives=None, library="lib", name=None):
    """With a fixture's library, the description is paired with that compiled op."""
    text = f"library: {library}\nops:\n{textwrap.dedent(ops).lstrip()}"
    found = ops_under_test(*project.check(write_project(folder, text, derivatives)))
    return next(each for each in found if name in (None, each.op.name))


def calls(described, *profiles):
    """The arguments by name, of the samples at the most precise dtypes."""
    found = samples.of(described.typings[0])
    chosen = found.of(*profiles) if profiles else found.found
    assert chosen
    return [sample.arguments for sample in chosen]


def run(described, check, device="cpu"):
    for typing in described.typings:
        registry.Case(typing, device, check).run()
