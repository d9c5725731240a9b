"""Writes a new project."""

from __future__ import annotations

import os
import re
from pathlib import Path

from opforge import origin
from opforge.emit.rendering import render_plain
from opforge.spec.diagnostics import UserError
from opforge.spec.loader import can_name_library

_TEMPLATES = {
    "ops.yaml": "ops.yaml",
    "derivatives.yaml": "derivatives.yaml",
    "setup.py": "setup.py",
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    ".github/workflows/ci.yml": "ci.yml",
}


def write(folder: Path) -> str:
    """Returns the library's name. If any file is in the way, it writes none."""
    wanted = [*_TEMPLATES, "generated"]
    taken = [name for name in wanted if os.path.lexists(folder / name)]
    taken += [
        f"a file {name}"
        for name in (".github", ".github/workflows")
        if os.path.lexists(folder / name) and not (folder / name).is_dir()
    ]
    if taken:
        message = f"{folder} already has {', '.join(taken)}, so nothing was written"
        raise UserError(f"opforge: error: {message}")
    templates = dict(_TEMPLATES)
    if not os.path.lexists(folder / ".gitignore"):
        templates[".gitignore"] = "gitignore"
    library = _library_name(folder.resolve().name)
    distribution, source = library.replace("_", "-"), origin.url()
    for name, template in templates.items():
        text = render_plain(
            f"project/{template}.jinja",
            library=library,
            distribution=distribution,
            source=source,
        )
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")
    return library


def _library_name(folder: str) -> str:
    name = "_".join(re.findall(r"[a-z0-9]+", folder.lower())) or "ops"
    return name if can_name_library(name) else f"my_{name}"
