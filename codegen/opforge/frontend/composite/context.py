"""What is known while one body or formula is lowered, and what comes of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from opforge.frontend.composite import ir, sharing
from opforge.frontend.composite.conversions import Converter
from opforge.frontend.composite.records import Owner, TorchFunction
from opforge.frontend.environment import Environment
from opforge.frontend.values import Closure, Unusable
from opforge.spec.declarations import Op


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


Value: TypeAlias = "ir.Expr | Closure[Value] | Global | TorchName | Unusable"
Names: TypeAlias = dict[str, Value]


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
    dtypes: Names = field(default_factory=dict)
    converter: Converter = field(default_factory=Converter)
    uses: Uses = field(default_factory=Uses)
    stack: tuple[object, ...] = ()
    steps: int = 0
    seeds: tuple[ir.Var, ...] = ()
    """A formula's incoming gradients or tangents."""
    changes: list[sharing.Change] = field(default_factory=list)
    """Every change in place so far. See Note [Changes in place]."""
    read_only: dict[str, ir.Var] = field(default_factory=dict)
    written: dict[str, ir.Var] = field(default_factory=dict)
    """These two have the inputs between them. See Note [Writes in tensor code]."""
    writes: list[tuple[ir.Identities, frozenset[str]]] = field(default_factory=list)
    """The memory of every write so far, and the origins of what was written."""
    gathered: ir.Identities = frozenset()
    """The results of subscripts with tensors in them."""
