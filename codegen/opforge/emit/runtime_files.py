"""Copies the parts of the runtime that a library needs into its package."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from importlib.resources.abc import Traversable

from opforge.compiled import CheckedOp, ShapedOp
from opforge.emit.rendering import TEMPLATES, banner
from opforge.ir.builtins import Target
from opforge.spec.declarations import BodyKind

_RUNTIME_SUFFIXES = (".py", ".h", ".hpp", ".cuh", ".cpp", ".cu")
# A first build is faster without the CUDA routines that it has no use for. The torch
# runtime always goes whole, so that one compilation of it serves every library.
_USERS: dict[str, BodyKind | str] = {
    "_runtime/cuda/alarm.cu": BodyKind.KERNEL,
    "_runtime/cuda/inverse.cu": BodyKind.KERNEL,
    "_runtime/cuda/runs.cu": "sort_runs",
    "_runtime/cuda/winners.cu": "flag_last",
}


def needed_by(needs: set[BodyKind | str]) -> dict[str, str]:
    """Each file's text, by its path within the package."""
    unused = {path for path, user in _USERS.items() if user not in needs}
    files = _runtime(TEMPLATES / "runtime", "runtime")
    return {path: text for path, text in files if path not in unused}


def needs(ops: Sequence[CheckedOp]) -> Iterator[BodyKind | str]:
    """The kinds of body, and the routines that CUDA plans call."""
    for checked in ops:
        yield checked.op.kind
        for plan in checked.plans.values() if isinstance(checked, ShapedOp) else ():
            yield from plan.launches[Target.CUDA].routines


def _runtime(folder: Traversable, path: str) -> Iterator[tuple[str, str]]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        inner = f"{path}/{entry.name}"
        if entry.is_dir():
            yield from _runtime(entry, inner)
        elif entry.name.endswith(_RUNTIME_SUFFIXES):
            yield f"_{inner}", banner(inner, f"templates/{inner}") + entry.read_text(
                "utf-8"
            )
