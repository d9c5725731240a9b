"""Finds all that the code of an op is made from, without lowering anything.

Code reaches a helper or another op only by its name, so every word counts as a use.
That may find too much, as in a comment, and never finds too little.
"""

from __future__ import annotations

import json
import re
import unicodedata
from collections import defaultdict
from dataclasses import fields, replace
from enum import Enum
from typing import Any

from opforge.frontend.environment import Environment
from opforge.graphs import reachable
from opforge.spec.declarations import Op
from opforge.spec.diagnostics import Span
from opforge.spec.forms import private_name

# An escape of JSON's, or else the characters that Python reads as one name.
_WORD = re.compile(r"\\.|([\w\x80-\U0010ffff]+)")


class Dependencies:
    def __init__(self, environment: Environment) -> None:
        library = environment.library
        self._ops = library.overloads
        self._settings = _describe(replace(library, helpers=(), ops=(), derivatives={}))
        self._positions = {op: at for at, op in enumerate(library.ops)}
        self._private = sorted(n for n in library.overloads if n.startswith("_"))
        # A helper and several overloads may share a name.
        self._definitions: dict[str, str] = defaultdict(str)
        for name, helper in environment.helpers.items():
            node, lines = helper.node, re.split(r"\r\n?|\n", helper.code.text.value)
            first = next(iter(getattr(node, "decorator_list", ())), node)
            own = lines[first.lineno - 1 : node.end_lineno]
            self._definitions[name] += _describe(own)
        for op in library.ops:
            # Only the docs and the tests read these.
            compiled = replace(op, doc="", reference=None, inputs=(), bench=())
            entry = library.derivatives.get(op)
            self._definitions[op.schema.name] += _describe([compiled, entry])
        for name in library.callees.keys() - library.overloads.keys():
            self._definitions[name] += _describe(name.removesuffix("_"))
        self._uses = {
            name: [word for word in _words(text) if word in self._definitions]
            for name, text in self._definitions.items()
        }

    def ops(self, op: Op) -> list[Op]:
        """The op and all that it may call, in the library's order."""
        names = reachable([op.schema.name], self._uses.get)
        found = (each for name in names for each in self._ops.get(name, ()))
        return sorted(found, key=self._positions.__getitem__)

    def inputs(self, op: Op) -> list[object]:
        """These differ whenever the op's code does, wherever in the files it stands."""
        name = op.schema.name
        used = sorted(reachable([name], self._uses.get))
        # The ops that are derived from it keep clear of these names.
        prefix = f"{private_name(name)}_"
        rivals = [other for other in self._private if other.startswith(prefix)]
        return [self._settings, op.name, rivals, [self._definitions[n] for n in used]]


def _describe(declaration: object) -> str:
    def plain(value: Any) -> object:
        match value:
            case Span():
                return None
            case Enum():
                return value.name
            case frozenset():
                return sorted(value, key=str)
        return [getattr(value, each.name) for each in fields(value)]

    return json.dumps(declaration, default=plain, ensure_ascii=False)


def _words(description: str) -> set[str]:
    return {unicodedata.normalize("NFKC", word) for word in _WORD.findall(description)}
