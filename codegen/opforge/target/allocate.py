"""Allocates the compiler's own buffers, in global or in shared memory."""

from __future__ import annotations

from dataclasses import replace

from opforge import ir


def allocate_scratch(host: ir.Block) -> ir.Block:
    """The other declarations remain, for results whose sizes the host has fetched."""

    def allocate(s: ir.Declare) -> list[ir.Statement]:
        return [
            ir.Allocate(s.buffer, s.sizes) if s.buffer.role is ir.Role.SCRATCH else s
        ]

    return ir.rewrite_each(ir.Declare, host, allocate)


def promote_to_shared_memory(stage: ir.Stage) -> list[ir.Statement]:
    """A GPU team keeps its own rows of the schedule's private buffers on the chip."""
    assert stage.schedule
    shared = {
        home: replace(home, name=f"own_{home.name}", space=ir.MemorySpace.SHARED)
        for home in stage.schedule.private
    }

    def redirect(s: ir.Statement) -> list[ir.Statement]:
        if isinstance(s, ir.Access) and s.buffer in shared:
            return [replace(s, buffer=shared[s.buffer])]
        return [s]

    def promote(version: ir.Version) -> ir.Version:
        if not shared or version.kind is not ir.VersionKind.ROWS:
            return version
        allocations = (ir.Allocate(own, home=home) for home, own in shared.items())
        statements = ir.rewrite(version.body, redirect).statements
        return replace(version, body=ir.Block((*allocations, *statements)))

    return [replace(stage, versions=tuple(map(promote, stage.versions)))]
