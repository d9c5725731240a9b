"""Finds where Python would show a change through another name.

Note [Changes in place]
`xs.append(1)` and `y += 1` change an object, and Python shows that through every name
that has the object. The C++ holds lists by value and never writes to a tensor, so only
the name that was used sees the change. The two agree unless another name is read
afterwards, and that is refused. So every value has the identities of the lists and the
memory that it may share, and a change makes the other values that have them stale:

    v = y.view(-1)
    y += 1           # v is stale from here on.
    return v.shape   # Its sizes and dtype still hold, but `return v` is refused.

A stale list is unusable. A stale tensor has a mark among its origins, which is refused
if it reaches a result.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, takewhile
from typing import TypeVar

from opforge.frontend.composite import ir, types
from opforge.frontend.composite.ir import Identities, Identity
from opforge.frontend.values import Unusable
from opforge.spec.diagnostics import Span

_V = TypeVar("_V")

_SERIALS = count()
HIDDEN = -1
"""The serial of an object that has a holder which no name shows, as in `[x] * 2`."""
MAY_BE_NUMBER = Identity(0, -2)
"""Marks a tensor that stands for a number on some paths, as in `1 if c else x`."""


@dataclass(frozen=True)
class Change:
    identities: Identities
    name: str
    span: Span

    @property
    def mark(self) -> str:
        return f"<changed at {self.span.locate()[:2]} in {self.span.source.name}>"

    def marked(self, value: ir.Expr) -> ir.Expr:
        """A value whose tensors are stale, if they share memory with this one."""
        if not value.shares & self.identities or self.mark in value.origins:
            return value
        stale: ir.Expr = ir.call("{0}", value.type, value)
        if isinstance(value, ir.Pack):
            stale = replace(value, items=tuple(map(self.marked, value.items)))
        return replace(stale, origins=value.origins | {self.mark})


def after(changes: Iterable[Change], value: _V) -> _V | ir.Expr | Unusable:
    """What is left of a value that was worked out before some changes."""
    if not isinstance(value, ir.Expr):
        return value
    left: ir.Expr = value
    for change in changes:
        if any(identity.depth for identity in left.shares & change.identities):
            line = change.span.locate()[0]
            return Unusable(
                f"shares a list with '{change.name}', which line {line} changes; "
                "change a copy, from list(), and assign it where it belongs"
            )
        left = change.marked(left)
    return left


def now() -> int:
    """Objects that are made from here on have greater serials."""
    return next(_SERIALS)


def new(*depths: int) -> Identities:
    return frozenset(Identity(depth, now()) for depth in depths)


def own(value: ir.Expr) -> Identities:
    """Those of a list or a tensor itself, without its items'. A tuple has none."""
    depth = types.depth(value.type)
    return frozenset(i for i in value.shares if i.depth == depth) - {MAY_BE_NUMBER}


def of_items(value: ir.Expr) -> Identities:
    return value.shares - own(value)


def of_result(kind: types.Type) -> Identities:
    """Those of a new result. A tuple's tensors get theirs when they are named."""
    return frozenset() if isinstance(kind, types.TupleOf) else new(0)


def of_either(values: Sequence[ir.Expr], kind: types.Type) -> Identities:
    """Those of a variable that may hold any of some values."""
    has_number = kind is types.TENSOR and any(v.type in types.NUMBERS for v in values)
    return ir.shares(*values) | {MAY_BE_NUMBER} if has_number else ir.shares(*values)


def hidden(identities: Identities) -> Identities:
    """Marks objects that a list holds several times, or that outlive a call."""
    return frozenset(Identity(i.depth, HIDDEN) for i in identities - {MAY_BE_NUMBER})


def repeated(items: Iterable[Identities]) -> Identities:
    """Marks the objects that several items of a list have."""
    return hidden(frozenset(i for i, n in Counter(chain(*items)).items() if n > 1))


def having(value: ir.Expr, identities: Identities) -> ir.Expr:
    """The same value, but for what it shares."""
    if types.depth(value.type) < 0:
        return value
    copy = ir.call("{0}", value.type, value) if isinstance(value, ir.Var) else value
    return replace(copy, shares=identities)


def computed(value: ir.Expr) -> ir.Expr:
    """A result that shares nothing with the operands."""
    return having(value, of_result(value.type))


def copied(value: ir.Expr, is_list: bool, more: Identities = frozenset()) -> ir.Expr:
    """A new list, or a tuple, of the same items."""
    made = new(types.depth(value.type)) if is_list else frozenset()
    return having(value, of_items(value) | made | more)


def _holders(names: Mapping[str, object]) -> dict[Identity, frozenset[str]]:
    found: dict[Identity, frozenset[str]] = defaultdict(frozenset)
    for name, value in names.items():
        for identity in value.shares if isinstance(value, ir.Expr) else ():
            found[identity] |= {name}
    return found


def summary(names: Mapping[str, object], since: int) -> object:
    """What an iteration can change in its variables without replacing them.

    That is their origins, and which share what. It converges despite new objects.
    """
    origins = {n: v.origins for n, v in names.items() if isinstance(v, ir.Var)}
    holders = _holders(names).items()
    return origins, {(i.depth, min(i.serial, since), group) for i, group in holders}


def release(
    given_up: Identities, names: Mapping[str, object], block: ir.Block, since: int
) -> None:
    """Renews the objects that a name has just handed over, and no longer has.

    After `if full: rows.append(row); row = []`, the first `row` is in `rows` on one
    path and still `row` on the other. With one identity, it would seem to be both.
    """
    for identity in (each for each in given_up if each.serial > since):
        recent = list(takewhile(bool, map(_taker, reversed(block))))
        takers = [var for var in recent if var and identity in var.shares]
        if all(names[name] in takers for name in _holders(names)[identity]):
            renewed = new(identity.depth)
            for taker in (var for var in takers if var in names.values()):
                taker.shares = taker.shares - {identity} | renewed


def _taker(statement: ir.Statement) -> ir.Expr | None:
    """The variable that a statement gives a value to, or appends one to."""
    match statement:
        case ir.Let(taker) | ir.Call(ir.APPEND, (taker, *_)):
            return taker
    return None
