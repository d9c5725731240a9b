"""The JSON Schemas of the two files, which give editors completion."""

from __future__ import annotations

import json
from collections.abc import Iterator

from opforge.emit.rendering import BANNER
from opforge.spec import keys

_FORMULA = {"description": keys.FORMULA.description, **keys.FORMULA.shape}
_HEADER = {
    "$comment": f"{BANNER} from its table of keys. Do not edit.",
    "$schema": "http://json-schema.org/draft-07/schema#",
}
_SHAPES = {
    # An included file may be empty.
    "ops": {**keys.record(keys.LIBRARY), "type": ["object", "null"]},
    "derivatives": keys.items(keys.record(keys.DERIVATIVE, others=_FORMULA)),
}


def files() -> Iterator[tuple[str, str]]:
    """By path within `generated/`. They are the same for every library."""
    for name, shape in _SHAPES.items():
        schema = {**_HEADER, "title": f"opforge's {name}.yaml", **shape}
        yield f"{name}.schema.json", json.dumps(schema, indent=2) + "\n"
