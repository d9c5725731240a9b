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

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import TypeVar

from opforge.frontend.composite import ir, types
from opforge.frontend.composite.ir import Identities, Identity
from opforge.frontend.values import Unusable
from opforge.spec.diagnostics import Span

_V = TypeVar("_V")

_SERIALS = count()
_HIDDEN = -1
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

    def seen_by(self, value: _V) -> _V | ir.Expr | Unusable:
        """What is left of a value that was worked out before this change."""
        if not isinstance(value, ir.Expr):
            return value
        shared = ir.shares(value) & self.identities
        if any(identity.depth for identity in shared):
            return Unusable(
                f"shares a list with '{self.name}', which line {self.span.locate()[0]} "
                "changes; change a copy, from list(), and assign it where it belongs"
            )
        if not shared or self.mark in ir.origins(value):
            return value
        if isinstance(value, ir.Pack):
            return replace(value, items=tuple(map(self._stale_item, value.items)))
        return ir.Call("{0}", (value,), value.type, ir.origins(value) | {self.mark})

    def _stale_item(self, item: ir.Expr) -> ir.Expr:
        stale = self.seen_by(item)
        assert not isinstance(stale, Unusable)
        return stale


def after(changes: Iterable[Change], value: _V) -> _V | ir.Expr | Unusable:
    found: _V | ir.Expr | Unusable = value
    for change in changes:
        found = change.seen_by(found)
    return found


def now() -> int:
    """Objects that are made from here on have greater serials."""
    return next(_SERIALS)


def own(value: ir.Expr) -> Identities:
    """Those of a list or a tensor itself, without its items'. A tuple has none."""
    depth = types.depth(value.type)
    return frozenset(i for i in ir.shares(value) if i.depth == depth) - {MAY_BE_NUMBER}


def is_hidden(identities: Identities) -> bool:
    return any(identity.serial == _HIDDEN for identity in identities)


def hidden(identities: Iterable[Identity]) -> Identities:
    """Marks objects that a list holds several times, or that outlive a call."""
    real = (identity for identity in identities if identity != MAY_BE_NUMBER)
    return frozenset(Identity(identity.depth, _HIDDEN) for identity in real)


def of_input(kind: types.Type) -> Identities:
    return frozenset(Identity(depth, now()) for depth in range(types.depth(kind) + 1))


def computed(value: ir.Expr) -> ir.Expr:
    """A result that shares nothing with the operands."""
    is_whole = not isinstance(value.type, types.TupleOf)
    made = [Identity(0, now())] * (is_whole and types.holds_tensors(value.type))
    return ir.sharing(value, frozenset(made))


def copied(value: ir.Expr, is_list: bool, more: Iterable[Identity] = ()) -> ir.Expr:
    """A new list, or a tuple, of the same items."""
    made = [Identity(types.depth(value.type), now())] * is_list
    return ir.sharing(value, ir.shares(value) - own(value) | {*made, *more})


def repeated(items: Iterable[Identities]) -> Identities:
    """Marks the objects that several items of a list have."""
    seen: set[Identity] = set()
    twice: set[Identity] = set()
    for identities in items:
        twice |= seen & identities
        seen |= identities
    return hidden(twice)


def joined(values: Iterable[ir.Expr], kind: types.Type) -> Identities:
    """Those of a variable that may hold any of some values."""
    found = ir.shares(*(values := list(values)))
    has_number = kind is types.TENSOR and any(v.type in types.NUMBERS for v in values)
    return found | {MAY_BE_NUMBER} if has_number else found


def holders(names: Mapping[str, object]) -> dict[Identity, frozenset[str]]:
    found: dict[Identity, frozenset[str]] = {}
    for name, value in names.items():
        for identity in ir.shares(value) if isinstance(value, ir.Expr) else ():
            found[identity] = found.get(identity, frozenset()) | {name}
    return found


def pattern(names: Mapping[str, object], since: int) -> set[object]:
    """Which names share what. It converges although iterations make new objects."""
    return {
        (identity.depth, min(identity.serial, since), group)
        for identity, group in holders(names).items()
    }


def release(
    given_up: Identities, names: Mapping[str, object], block: ir.Block, since: int
) -> None:
    """Renews the objects that a name has just handed over, and no longer has.

    After `if full: rows.append(row); row = []`, the first `row` is in `rows` on one
    path and still `row` on the other. With one identity, it would seem to be both.
    """
    recent: list[object] = []
    for statement in reversed(block):
        match statement:
            case ir.Let(var) | ir.Do(ir.Call(ir.APPEND, (var, _))):
                recent.append(var)
            case _:
                break
    if not recent:
        return
    for identity, group in holders(names).items():
        takers = [names[name] for name in group]
        is_new = identity in given_up and identity.serial > since
        if is_new and all(any(t is var for var in recent) for t in takers):
            renewed = Identity(identity.depth, now())
            for taker in takers:
                assert isinstance(taker, ir.Var)
                taker.shares = taker.shares - {identity} | {renewed}
