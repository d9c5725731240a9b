"""Lists, which are tuples that know which Python objects they may be.

Note [A list is changed by rebinding its name]
`acc[k] = v` gives `acc` a new value, so branches and loops treat a list as they do any
tuple. Python would show the change through every other name for the same object. Those
names become errors to read, and a function may not change a list that it did not make.
"""

from __future__ import annotations

import ast
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from opforge.frontend import syntax
from opforge.frontend.values import Closure, LoweringError, Unusable, Value

now = itertools.count().__next__
"""A clock that orders the making of lists and the starts of functions and loops."""


@dataclass(eq=False)
class Identity:
    """One list object."""

    made: int = field(default_factory=now)


class List(tuple[Value, ...]):
    identities: frozenset[Identity]
    """There are several where a run-time condition chooses among lists."""


def new(items: Iterable[Value], identities: Iterable[Identity] = ()) -> List:
    made = List(items)
    made.identities = frozenset(identities) or frozenset([Identity()])
    return made


def derived(items: Iterable[Value], *sources: Value) -> tuple[Value, ...]:
    """A new list if one of the sequences that the items come from is a list."""
    return new(items) if any(isinstance(s, List) for s in sources) else tuple(items)


def same_as(items: Iterable[Value], *models: Value) -> tuple[Value, ...]:
    """Other items for a sequence, which may be any of `models`."""
    identities = [i for m in models if isinstance(m, List) for i in m.identities]
    return new(items, identities) if identities else tuple(items)


def restored(value: Value, *models: Value) -> Value:
    """Nested tuples that were rebuilt from `models`, with the lists that those have."""
    if not isinstance(value, tuple):
        return value
    alike = [m for m in models if isinstance(m, tuple) and len(m) == len(value)]
    return same_as(map(restored, value, *alike), *alike)


def identities(value: Value) -> Iterator[Identity]:
    """Of the lists in a value, at any depth. One that is there twice comes twice."""
    if isinstance(value, List):
        yield from value.identities
    held = value.defaults.values() if isinstance(value, Closure) else value
    for item in held if isinstance(held, tuple | type({}.values())) else ():
        yield from identities(item)


def holds(value: Value, changed: Collection[Identity]) -> bool:
    return bool(changed) and any(each in changed for each in identities(value))


def forget(names: dict[str, Value], changed: Collection[Identity], but: str) -> None:
    """Makes it an error to read a changed list, except through the name `but`."""
    reason = f"shares a list that '{but}' has changed; give each a copy, from list()"
    for name in [n for n, value in names.items() if n != but and holds(value, changed)]:
        names[name] = Unusable(reason)


def root_and_path(target: ast.expr) -> tuple[ast.expr, list[ast.expr]]:
    """`m[i][j]` has the root `m`, and the path `i`, `j`."""
    if not isinstance(target, ast.Subscript):
        return target, []
    root, path = root_and_path(target.value)
    return root, [*path, target.slice]


def edited(names: Mapping[str, Value], body: list[ast.stmt]) -> list[str]:
    """The names of the lists whose items some statements assign to."""
    roots = (
        root_and_path(node)[0]
        for node in syntax.walk(body)
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
    )
    found = dict.fromkeys(root.id for root in roots if isinstance(root, ast.Name))
    return [name for name in found if any(identities(names.get(name)))]


def renewed(value: Value, model: Value) -> Value:
    """What a loop carries, as lists that no other name has. See `after_loop`."""
    if not isinstance(value, tuple) or not isinstance(model, tuple):
        return value
    items = map(renewed, value, model)
    if not isinstance(model, List):
        return tuple(items)
    return new(items, [Identity(min(each.made for each in model.identities))])


def after_loop(
    carried: Mapping[str, Value],
    before: Mapping[str, Value],
    after: Mapping[str, Value],
    is_changed: bool,
    started: int,
) -> dict[str, Value]:
    """The carried values, given the names before the loop and after an iteration.

    `is_changed` tells whether an iteration changes a list that it did not make. Lists
    from before the time `started` are not the running function's own.
    """
    shared: dict[Identity, str] = {}
    for names in before, after:
        lasting = (names.get(name) for name in {*before, *carried})
        counts = Counter(each for value in lasting for each in identities(value))
        for name in carried:
            own = identities(names.get(name))
            shared |= {i: name for i in own if counts[i] > 1 or i.made < started}
    if shared and is_changed:
        raise LoweringError(
            f"this loop changes a list, and '{min(shared.values())}' shares one with "
            "another name between passes; give each a copy, from list()"
        )

    def sharing(value: Value) -> Value:
        """After several iterations, a shared list may have reached any name."""
        if not isinstance(value, tuple):
            return value
        if not isinstance(value, List):
            return tuple(map(sharing, value))
        return new(map(sharing, value), value.identities.union(shared))

    return {
        n: sharing(restored(v, before.get(n), after.get(n))) for n, v in carried.items()
    }
