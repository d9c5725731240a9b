"""The JSON Schemas of the two files, which give editors completion."""

from __future__ import annotations

import json

from opforge.emit.rendering import BANNER
from opforge.spec import keys

_FORMULA = {"description": keys.FORMULA.description, **keys.FORMULA.shape}
_SHAPES = {
    # An included file may be empty.
    "ops": {**keys.record(keys.LIBRARY), "type": ["object", "null"]},
    "derivatives": keys.items(keys.record(keys.DERIVATIVE, others=_FORMULA)),
}


def render() -> dict[str, str]:
    """By path within `generated/`. They are the same for every library."""
    return {f"{name}.schema.json": _text(name) for name in _SHAPES}


def _text(name: str) -> str:
    schema = {
        "$comment": f"{BANNER} from its table of keys. Do not edit.",
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": f"opforge's {name}.yaml",
        **_SHAPES[name],
    }
    return json.dumps(schema, indent=2) + "\n"
