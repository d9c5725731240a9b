"""The names that a formula of derivatives.yaml has, whatever its op's kind of body."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias, TypeVar

from opforge.frontend.syntax import Code
from opforge.spec.diagnostics import Diagnostic
from opforge.spec.schema import Parameter, Schema

_V = TypeVar("_V")

Meaning: TypeAlias = str | tuple[str, ...]
"""The name of an argument, a result or a seed, or those of several seeds."""


@dataclass(frozen=True)
class Vocabulary:
    schema: Schema
    seeds: tuple[Parameter, ...]
    """What a formula takes after the op's arguments and results."""
    aliases: Mapping[str, Meaning]

    @staticmethod
    def reverse(schema: Schema, *extra: Parameter) -> Vocabulary:
        grads = [replace(r, name=f"grad_{r.name}") for r in schema.results]
        names = tuple(grad.name for grad in grads)
        is_one_list = len(grads) == 1 and grads[0].is_list
        aliases = {"grad": names[0], "grads": names[0] if is_one_list else names}
        return Vocabulary(schema, (*grads, *extra), aliases)

    @staticmethod
    def forward(schema: Schema) -> Vocabulary:
        tangents = tuple(replace(t, name=f"{t.name}_t") for t in schema.tensors)
        primals = {f"{t.name}_p": t.name for t in schema.tensors}
        return Vocabulary(schema, tangents, primals)

    @cached_property
    def meanings(self) -> dict[str, Meaning]:
        arguments, results = self.schema.arguments, self.schema.results
        return {
            **({"result": results[0].name} if len(results) == 1 else {}),
            **{p.name: p.name for p in (*arguments, *results, *self.seeds)},
            **self.aliases,
        }

    def values(
        self, given: Mapping[str, _V], pack: Callable[[list[_V]], _V]
    ) -> dict[str, _V]:
        """Of every name, from those of the arguments, the results and the seeds."""
        return {
            name: (
                given[meant]
                if isinstance(meant, str)
                else pack([given[each] for each in meant])
            )
            for name, meant in self.meanings.items()
        }

    def refuse_ambiguous(self, code: Code) -> None:
        declared = {p.name for p in self.schema.arguments + self.schema.results}
        ambiguous = declared & {*(seed.name for seed in self.seeds), *self.aliases}
        for name in _names(code):
            if name.id in ambiguous:
                message = (
                    f"'{name.id}' has a meaning of its own in a formula; "
                    "give the op's argument another name"
                )
                raise Diagnostic(code.span(name), message)

    def reads(self, code: Code) -> frozenset[str]:
        """The arguments, results and single seeds that some code names."""
        meant = (self.meanings.get(name.id) for name in _names(code))
        return frozenset(name for name in meant if isinstance(name, str))


def _names(code: Code) -> list[ast.Name]:
    nodes = (node for statement in code.statements for node in ast.walk(statement))
    return [node for node in nodes if isinstance(node, ast.Name)]
