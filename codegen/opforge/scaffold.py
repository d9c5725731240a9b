"""Writes a new project."""

from __future__ import annotations

import os
import re
from pathlib import Path

from opforge import origin
from opforge.emit.rendering import render_plain
from opforge.spec.diagnostics import UserError
from opforge.spec.loader import can_name_library

_FILES = (
    *("ops.yaml", "derivatives.yaml", "setup.py", "pyproject.toml", "README.md"),
    ".github/workflows/ci.yml",
)


def write(folder: Path) -> str:
    """Returns the library's name. If any file is in the way, it writes none."""
    taken = [name for name in (*_FILES, "generated") if os.path.lexists(folder / name)]
    taken += [
        f"a file {name}"
        for name in (".github", ".github/workflows")
        if os.path.lexists(folder / name) and not (folder / name).is_dir()
    ]
    if taken:
        message = f"{folder} already has {', '.join(taken)}, so nothing was written"
        raise UserError(f"opforge: error: {message}")
    library, source = _library_name(folder.resolve().name), origin.url()
    for name in (*_FILES, ".gitignore"):
        if not os.path.lexists(path := folder / name):
            template = f"project/{path.name.lstrip('.')}.jinja"
            text = render_plain(template, library=library, source=source)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
    return library


def _library_name(folder: str) -> str:
    name = "_".join(re.findall(r"[a-z0-9]+", folder.lower())) or "ops"
    return name if can_name_library(name) else f"my_{name}"
