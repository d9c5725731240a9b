"""What is known while one body or formula is lowered, and what comes of it."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from opforge.frontend.composite import ir, sharing
from opforge.frontend.composite.conversions import Converter
from opforge.frontend.composite.records import Owner, TorchFunction
from opforge.frontend.environment import Environment
from opforge.frontend.syntax import Code
from opforge.frontend.values import Unusable
from opforge.spec.declarations import Op


@dataclass(frozen=True, eq=False)
class Function:
    node: ast.FunctionDef
    code: Code
    scope: Scope
    defaults: Mapping[str, ir.Expr] = field(default_factory=dict)
    """As the `def` found them. A helper's are the same whenever they are evaluated."""
    seen: int = 0
    """How many changes in place there had been by then."""


@dataclass(frozen=True)
class Global:
    """A built-in, one of the library's ops, or both."""

    name: str


@dataclass(frozen=True)
class TorchName:
    """`torch` or one of its modules, a function of that, or `receiver.name`."""

    owner: Owner = Owner.TORCH
    overloads: Sequence[TorchFunction] = ()
    receiver: ir.Expr | None = None


Value: TypeAlias = ir.Expr | Function | Global | TorchName | Unusable
Names: TypeAlias = dict[str, Value]


@dataclass(eq=False)
class Scope:
    parent: Scope | None = None
    names: Names = field(default_factory=dict)
    local: frozenset[str] = frozenset()
    borrowed: frozenset[str] = frozenset()
    """A function's parameters. Python would show the caller a change to such a list."""

    @contextmanager
    def assuming(self, facts: Names) -> Iterator[None]:
        """Whatever happens to the names meanwhile is forgotten afterwards."""
        before, self.names = self.names, self.names | facts
        yield
        self.names = before

    def observe(self, changes: list[sharing.Change], but: str = "") -> None:
        """Makes the names stale whose values have been changed in place."""
        for name in self.names.keys() - {but}:
            self.names[name] = sharing.after(changes, self.names[name])


@dataclass
class Uses:
    """What some code does, for autograd and for what is said about determinism."""

    ops: list[Op] = field(default_factory=list)
    functions: list[TorchFunction] = field(default_factory=list)
    indices: set[str] = field(default_factory=set)
    """The inputs that reach a place where an integer or a bool tensor may belong."""
    detached: set[str] = field(default_factory=set)
    """The inputs that reach a place where no gradient comes back."""


@dataclass(frozen=True)
class Program:
    """A body or a formula. Each of its returns is a tuple, with an item a result."""

    inputs: tuple[ir.Let, ...]
    body: ir.Block
    read: frozenset[str]
    """In a formula, the inputs whose data it reads."""
    uses: Uses


@dataclass
class Context:
    environment: Environment
    op: Op
    composite: Callable[[Op], Program]
    """The body of a composite op that this code calls."""
    globals: Scope = field(default_factory=Scope)
    converter: Converter = field(default_factory=Converter)
    uses: Uses = field(default_factory=Uses)
    entered: list[ast.AST] = field(default_factory=list)
    steps: int = 0
    seeds: tuple[ir.Var, ...] = ()
    """A formula's incoming gradients or tangents."""
    changes: list[sharing.Change] = field(default_factory=list)
    """Every change in place so far. See Note [Changes in place]."""
