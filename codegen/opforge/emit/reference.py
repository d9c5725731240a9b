"""What the template needs of a library's reference page."""

from __future__ import annotations

from dataclasses import dataclass

from opforge.emit import markdown, python, verdicts
from opforge.properties.determinism import Causes
from opforge.spec import forms
from opforge.spec.declarations import Library


@dataclass(frozen=True)
class Entry:
    name: str
    schemas: list[str]
    text: str
    rows: dict[str, list[str]]
    """The verdict on each pass, by the devices that share them."""


def entries(library: Library, causes: Causes) -> list[Entry]:
    return [
        Entry(
            name,
            [str(form.schema) for op in ops for form in forms.forms(op)],
            markdown.plain(python.description(ops, causes)),
            _rows(verdicts.of(causes, ops)),
        )
        for name, ops in library.overloads.items()
        if not name.startswith("_")
    ]


def _rows(found: verdicts.Verdicts) -> dict[str, list[str]]:
    devices: dict[tuple[str, ...], list[str]] = {}
    for device, passes in found.items():
        devices.setdefault(tuple(passes.values()), []).append(device)
    return {", ".join(names): list(row) for row, names in devices.items()}
