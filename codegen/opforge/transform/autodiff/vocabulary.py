"""The names that a formula of derivatives.yaml has, whatever its op's kind of body."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias, TypeVar

from opforge.frontend import syntax
from opforge.frontend.environment import Environment
from opforge.frontend.syntax import Code
from opforge.spec.declarations import Formula
from opforge.spec.diagnostics import Diagnostic, Report
from opforge.spec.schema import Kind, Parameter, Schema

_V = TypeVar("_V")

Meaning: TypeAlias = str | tuple[str, ...]
"""The name of an argument, a result or a seed, or those of several seeds."""


def gradients_of(results: Iterable[Parameter]) -> tuple[Parameter, ...]:
    """That of a result which is no tensor is always None."""
    tensors = (
        r if r.is_tensor else Parameter(r.name, Kind.TENSOR, r.span, optional=True)
        for r in results
    )
    return tuple(replace(result, name=f"grad_{result.name}") for result in tensors)


def tangents_of(tensors: Iterable[Parameter]) -> tuple[Parameter, ...]:
    return tuple(replace(tensor, name=f"{tensor.name}_t") for tensor in tensors)


def subject(targets: Iterable[Parameter]) -> str:
    """What a message calls a formula."""
    return f"the formula for '{', '.join(target.name for target in targets)}'"


@dataclass(frozen=True)
class Vocabulary:
    schema: Schema
    seeds: tuple[Parameter, ...]
    """What a formula takes after the op's arguments and results."""
    aliases: Mapping[str, Meaning]

    @staticmethod
    def reverse(schema: Schema, *extra: Parameter) -> Vocabulary:
        grads = gradients_of(schema.results)
        names = tuple(grad.name for grad in grads)
        is_one_list = len(grads) == 1 and grads[0].is_list
        aliases = {"grad": names[0], "grads": names[0] if is_one_list else names}
        return Vocabulary(schema, (*grads, *extra), aliases)

    @staticmethod
    def forward(schema: Schema) -> Vocabulary:
        primals = {f"{t.name}_p": t.name for t in schema.tensors}
        return Vocabulary(schema, tangents_of(schema.tensors), primals)

    @cached_property
    def meanings(self) -> dict[str, Meaning]:
        arguments, results = self.schema.arguments, self.schema.results
        return {
            **({"result": results[0].name} if len(results) == 1 else {}),
            **{p.name: p.name for p in (*arguments, *results, *self.seeds)},
            **self.aliases,
        }

    def values(
        self, given: Mapping[str, _V], pack: Callable[[Iterable[_V]], _V]
    ) -> dict[str, _V]:
        """Of every name, from those of the arguments, the results and the seeds."""
        return {
            name: given[of] if isinstance(of, str) else pack(given[each] for each in of)
            for name, of in self.meanings.items()
        }

    def parse(
        self, formula: Formula, environment: Environment, report: Report, *others: str
    ) -> Code:
        """`others` are the further names that code of its kind has."""
        code = syntax.parse_formula(formula.text)
        environment.check_names(code, {*self.meanings, *others}, report)
        declared = {p.name for p in self.schema.arguments + self.schema.results}
        ambiguous = declared & {*(seed.name for seed in self.seeds), *self.aliases}
        for name in syntax.names_in(*code.statements):
            if name.id in ambiguous:
                message = (
                    f"'{name.id}' has a meaning of its own in a formula; "
                    "give the op's argument another name"
                )
                raise Diagnostic(code.span(name), message)
        return code

    def reads(self, code: Code) -> frozenset[str]:
        """The arguments, results and single seeds that some code names."""
        names, called = syntax.names_in(*code.statements), syntax.called(
            code.statements
        )
        tensors = {p.name for p in self.schema.tensors + self.schema.results}
        read = (n.id for n in names if not (n in called and n.id in tensors))
        meant = map(self.meanings.get, read)
        return frozenset(name for name in meant if isinstance(name, str))
