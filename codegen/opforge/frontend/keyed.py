"""Gives each op that draws random numbers its key. See Note [Random numbers]."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache

from opforge.frontend import syntax
from opforge.frontend.environment import DRAWS
from opforge.graphs import reachable
from opforge.spec import schema_rules
from opforge.spec.declarations import AXES, KEY, BodyKind, Library, Op
from opforge.spec.diagnostics import Diagnostic, Report, Span
from opforge.spec.dtypes import DType
from opforge.spec.schema import Kind, Parameter
from opforge.spec.text import Text


def add_keys(library: Library, report: Report) -> Library:
    """An op draws if its scalar code can reach one of the built-ins, by their names."""
    texts = (*library.helpers, *(op.body for op in library.ops))
    if not any(name in text.value for name in DRAWS for text in texts):
        return library
    defined: dict[str, set[str]] = {}
    for op in (op for op in library.ops if op.kind is BodyKind.POINTWISE):
        defined.setdefault(op.schema.name, set()).update(_uses_of(op))
    for statement in (s for text in library.helpers for s in _statements(text)):
        defined |= dict.fromkeys(syntax.bound_names([statement]), _uses([statement]))
    # A helper or an op hides a built-in, unless the op would then call itself.
    draws = {name for name in DRAWS if name in defined.get(name, DRAWS)}

    @cache
    def keyed(op: Op) -> Op:
        reached = reachable(_uses_of(op), defined.get)
        if op.kind is BodyKind.COMPOSITE or draws.isdisjoint(reached):
            return op
        own = _with_key(op)
        if fault := next(_faults(own), None):
            report.add(*fault)
        return own

    derivatives = {keyed(op): entry for op, entry in library.derivatives.items()}
    return replace(library, ops=tuple(map(keyed, library.ops)), derivatives=derivatives)


def _statements(text: Text) -> list[ast.stmt]:
    """The environment reports what cannot be parsed."""
    with suppress(Diagnostic):
        return syntax.parse(text).statements
    return []


def _uses_of(op: Op) -> set[str]:
    return _uses(_statements(op.body), [each.name for each in op.schema.arguments])


def _uses(statements: list[ast.stmt], arguments: Collection[str] = ()) -> set[str]:
    """The global names that code reads. A call looks past an argument."""
    called, free = syntax.called(statements), syntax.free_names(statements)
    return {name.id for name, _ in free if name.id not in arguments or name in called}


def _with_key(op: Op) -> Op:
    """Its generator is always None, since the key has been drawn by then."""
    schema = op.schema
    added = [Parameter(KEY, Kind.TENSOR, schema.span, keyword_only=True)]
    declared = dict(op.declared)
    if op.kind is BodyKind.POINTWISE:
        added.append(Parameter(AXES, Kind.INT, schema.span, keyword_only=True))
        declared |= {KEY: DType.i64, AXES: DType.i64}
    own = (
        replace(each, optional=True) if each.kind is Kind.GENERATOR else each
        for each in schema.arguments
    )
    keyed = replace(schema, arguments=(*own, *added))
    return replace(op, schema=keyed, declared=declared, unkeyed=schema)


def _faults(op: Op) -> Iterator[tuple[Span, str]]:
    schema, subject = op.schema, f"'{op.name}' draws random numbers"
    generators = [each for each in schema.arguments if each.kind is Kind.GENERATOR]
    for each in generators[1:]:
        yield each.span, f"{subject} from one generator; remove this one"
    for kernel in op.handwritten:
        message = f"{subject}, which a hand-written kernel cannot draw alike"
        yield kernel.span, f"{message}; pass them in as a tensor"
    if op.replaces:
        message = f"{subject}, and torch's '{op.replaces}' would draw others"
        yield schema.span, f"{message}; leave out 'replaces'"
    for span, message in schema_rules.faults(schema, op.kind, op.types):
        yield span, f"{message}; the key of its random numbers counts as one"
