"""The bodies of the kernels that differentiate one program.

For a kernel f of inputs x, with seeds g for its results and directions u and v:

| Kernel | Gives | From |
|---|---|---|
| `backward` | The gradients of <g, f> | f, in reverse mode |
| `tangent` | f' v | f, in forward mode |
| `hessian` | <g, f>'' v | `backward`, in forward mode |
| `curvature` | f''(u, v) | `tangent`, in forward mode |

Second derivatives are symmetric, so these four serve both modes in either order.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from opforge import ir
from opforge.analysis.aliasing import analyze_aliases
from opforge.ir import builder as build
from opforge.ir import builtins
from opforge.opt import anf
from opforge.opt.cse import rename_definitions, simplify
from opforge.spec.declarations import Op
from opforge.spec.dtypes import DType
from opforge.transform.autodiff import activity, rules, shadows
from opforge.transform.autodiff.fission import spilled
from opforge.transform.autodiff.jvp import with_tangents
from opforge.transform.autodiff.normalize import Normal
from opforge.transform.autodiff.output_mask import guarded
from opforge.transform.autodiff.store_merging import merged
from opforge.transform.autodiff.vjp import reversed_work

Names: TypeAlias = Mapping[str, str]
"""For some tensors, the parameters that hold their derivatives."""


@dataclass(frozen=True)
class Body:
    """A program whose tensors have no slots yet, and which can be differentiated."""

    code: Normal
    measured: frozenset[ir.Var] = frozenset()
    """The lengths that depended on data, and that a seed's shape now tells."""

    def backward(self, seeds: Names, gradients: Names) -> Body:
        lengths = {n for b in self.code.outputs for n in ir.variables(*b.shape)}
        work = self.code.work.statements
        measured = lengths.intersection(var for s in work for var in ir.defined(s))
        rest = ir.Block(tuple(rename_definitions(s, measured) for s in work))
        code, declared = replace(self.code, work=rest), self.code.declarations()
        given = self._arguments(code.outputs, seeds)
        made = {
            b: shadows.like(declared[b], gradients[b.name], ir.Role.RESULT)
            for b in code.inputs
        }
        backward = reversed_work(
            code,
            analyze_aliases(code.whole, code.sizes),
            {output: seed.buffer for output, seed in given.items()},
            made,
        )
        outputs = tuple(gradient.buffer for gradient in made.values())
        found = self._then(given, merged(backward, outputs), outputs)
        return replace(found, measured=frozenset(measured))

    def tangent(self, directions: Names, tangents: Names) -> Body:
        code = replace(self.code, work=anf.flatten(self.code.work))
        active, given = code.active(), self._arguments(code.inputs, directions)
        found = shadows.Twins()
        found.update({buffer: twin.buffer for buffer, twin in given.items()})
        for buffer, declared in code.declarations().items():
            if buffer in code.outputs:
                twin = shadows.like(declared, tangents[buffer.name], ir.Role.RESULT)
                found.add(buffer, twin)
            elif buffer in active and buffer not in given:
                twin = shadows.like(declared, f"d_{buffer.name}", buffer.role)
                is_filled = declared.start is None and not declared.is_authored
                found.add(buffer, replace(twin, start=None) if is_filled else twin)
        work = with_tangents(code.work, active, {}, found)
        work = shadows.declared_first(*found.declared, *work.statements)
        outputs = tuple(found[buffer] for buffer in code.outputs)
        work = simplify(work, outputs)
        work = shadows.with_buffers(
            work,
            lambda b: b if b.name in tangents.values() else shadows.as_temporary(b),
        )
        return self._then(given, work, outputs)

    def is_curved(self) -> bool:
        """Whether a derivative varies with the inputs, other than in jumps."""
        return bool(
            activity.active(self.code.work, self.code.inputs, self.code.outputs)
        )

    def nonlinear(self) -> set[str]:
        """The inputs that it does more with than to add and multiply them."""
        work = self.code.work
        return {b.name for b in self.code.inputs if not activity.is_polynomial(work, b)}

    def settled(self) -> Body:
        """Ready to run, and no longer to differentiate."""
        code = replace(self.code, work=rules.settled(self.code.work))
        return replace(self, code=code)

    def distribute(self) -> Body:
        """Gives each gradient whose accumulations collide a loop nest of its own."""
        code = self.code
        meet = analyze_aliases(code.whole, code.sizes)
        work = spilled(code.work, code.outputs, meet, code.tapes())
        return replace(self, code=replace(code, work=work))

    def block(self, op: Op, flags: Names) -> ir.Block:
        """As the body of `op`, in which `flags` say which results are wanted."""
        positions = {a.name: at for at, a in enumerate(op.schema.arguments)}
        reads = {
            b: ir.Let(
                ir.Var(name, DType.bool), ir.Read(positions[name], name, DType.bool)
            )
            for b in self.code.outputs
            if (name := flags.get(b.name))
        }
        work = guarded(
            anf.inline_temporaries(self.code.work),
            {b: let.var for b, let in reads.items()},
        )
        unknown = set(self.measured)
        host = [
            new for s in self.code.host for new in _with_sizes(s, positions, unknown)
        ]
        return ir.Block((*host, *reads.values(), *work.statements))

    def _arguments(
        self, models: tuple[ir.Buffer, ...], names: Names
    ) -> dict[ir.Buffer, ir.Declare]:
        declared = self.code.declarations()
        return {
            b: shadows.like(declared[b], names[b.name], ir.Role.ARGUMENT)
            for b in models
        }

    def _then(
        self,
        given: Mapping[ir.Buffer, ir.Declare],
        work: ir.Block,
        outputs: tuple[ir.Buffer, ...],
    ) -> Body:
        host = (*self.code.host, *given.values())
        return replace(
            self, code=replace(self.code, host=host, work=work, outputs=outputs)
        )


def _with_sizes(
    statement: ir.Statement, positions: Mapping[str, int], unknown: set[ir.Var]
) -> list[ir.Statement]:
    """A seed or a direction must match the op's own arguments, or settles a length."""
    if (
        not isinstance(statement, ir.Declare)
        or statement.buffer.slot != shadows.NO_SLOT
    ):
        return [statement]
    buffer, shape = statement.buffer, statement.text.replace("{", "{{")
    message = f"{buffer.name} must have shape {shape}, but has size {{}} for {{}}"
    found: list[ir.Statement] = [statement]
    for axis, size in enumerate(buffer.shape):
        name = f"{buffer.name}_size"
        given = ir.Read(positions[buffer.name], name, size.type, ir.Field.SIZE, axis)
        if isinstance(size, ir.Var) and size in unknown:
            unknown.remove(size)
            found.append(ir.Let(size, given))
        elif not buffer.groups[axis]:
            fits = build.call(builtins.EQUAL, given, size)
            found.append(ir.Check(fits, message, (given, size)))
    return found
