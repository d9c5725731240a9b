"""The comments that say which loop a stage runs, and how each version of it does."""

from __future__ import annotations

from collections.abc import Sequence

from opforge import ir
from opforge.ir.builtins import Target
from opforge.ir.lanes import is_vector_loop
from opforge.ir.remarks import names


def of_stage(stage: ir.Stage, extents: Sequence[str]) -> str:
    """For example, "For each e < E: loops over d; writes result"."""
    axes = ", ".join(map("{0.name} < {1}".format, stage.indices, extents))
    stores = ir.find(ir.Store, stage)
    actions: dict[str, Sequence[ir.Var | ir.Buffer]] = {
        "loops over": [loop.index for loop in ir.find(ir.For, stage)],
        "writes": [store.buffer for store in stores if not store.combine],
        "accumulates into": [store.buffer for store in stores if store.combine],
    }
    said = "; ".join(f"{verb} {names(own)}" for verb, own in actions.items() if own)
    return f"{f'For each {axes}' if axes else 'Once'}: {said or 'checks the data'}."


def of_version(version: ir.Version, target: Target) -> str:
    if version.kind is ir.VersionKind.SCALAR:
        return "One point at a time, with 64-bit indices."
    if version.kind is ir.VersionKind.BINNED:
        return "Each warp combines its points' terms in shared memory."
    if version.kind is ir.VersionKind.ORDERED:
        return (
            "The threads of a block take turns at an element, so a row keeps its order."
        )
    body, indices = version.body.statements, version.indices
    loops = (s.index for s in ir.find(ir.For, *body) if is_vector_loop(s))
    along = ", ".join(dict.fromkeys(i.name.removesuffix("_first") for i in loops))
    text = f"Vectorized along {along}" if along else "With no lanes"
    if version.kind is ir.VersionKind.ROWS and target is Target.CUDA:
        text += ", which a team of threads shares"
    if version.jammed_axis is not None:
        jammed = indices[version.jammed_axis].name
        text += f", for {version.jammed_points} values of {jammed} at once"
    text += "." if version.is_regular else ". Its lanes lie unevenly in memory."
    if kept := [s.buffer for s in ir.find(ir.Allocate, *body) if not s.home]:
        text += f" The row stays on the chip, in {names(kept)}."
    elif version.dense is not None:
        text += " A second copy of the loop takes whole, dense vectors."
    if ir.contains(ir.Speculate, *body):
        text += " It runs again with the chain rule's guards if it has stored a NaN."
    return text
