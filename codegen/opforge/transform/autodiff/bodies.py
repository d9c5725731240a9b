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

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from opforge import ir
from opforge.analysis.dependence import analyze_aliases
from opforge.ir import builtins
from opforge.opt import anf
from opforge.opt.cse import number_values, rename_definitions
from opforge.opt.dce import eliminate_dead_stores
from opforge.passes import PassManager
from opforge.spec.declarations import Op
from opforge.spec.dtypes import DType
from opforge.transform.autodiff import activity, rules, shadows
from opforge.transform.autodiff.fission import distribute_loops
from opforge.transform.autodiff.jvp import jvp
from opforge.transform.autodiff.normalize import NormalForm
from opforge.transform.autodiff.output_mask import apply_output_mask
from opforge.transform.autodiff.store_merging import merge_stores
from opforge.transform.autodiff.vjp import vjp

Names: TypeAlias = Mapping[str, str]
"""For some tensors, the parameters that hold their derivatives."""


@dataclass(frozen=True)
class Body:
    """A program whose tensors have no slots yet, and which can be differentiated."""

    code: NormalForm
    data_sizes: frozenset[ir.Var] = frozenset()
    """The sizes that the primal kernel computes from data. The seeds have them."""
    role: str = "primal"
    """Such as "tangent of backward", for observers."""

    def backward(self, seeds: Names, gradients: Names) -> Body:
        """Reverse mode: takes a seed for each output, and gives the gradients."""
        statements, declared = self.code.work.statements, self.code.declarations()
        sizes = {n for b in self.code.outputs for n in ir.variables(*b.shape)}
        data_sizes = sizes.intersection(v for s in statements for v in ir.defined(s))
        given = self._shadow_arguments(self.code.outputs, seeds)
        seeded = {output: seed.buffer for output, seed in given.items()}
        results = {
            b: shadows.declare_shadow(declared[b], gradients[b.name], ir.Role.RESULT)
            for b in self.code.inputs
        }
        outputs = tuple(gradient.buffer for gradient in results.values())

        body = replace(self, data_sizes=frozenset(data_sizes), role="backward")
        work = body._passes(given.values())
        primal = ir.Block(tuple(rename_definitions(s, data_sizes) for s in statements))
        work.update("vjp", vjp(replace(self.code, work=primal), seeded, results))
        work.run(merge_stores, outputs)
        return body._with_work(work, outputs)

    def tangent(self, directions: Names, tangents: Names) -> Body:
        """Forward mode: takes a direction for each input, and gives the tangents."""
        code = replace(self.code, work=anf.flatten(self.code.work))
        active, given = code.active(), self._shadow_arguments(code.inputs, directions)
        shadows_of = _tangent_buffers(code, active, given, tangents)
        outputs = tuple(shadows_of[buffer] for buffer in code.outputs)

        def demote(b: ir.Buffer) -> ir.Buffer:
            return b if b.name in tangents.values() else shadows.as_temporary(b)

        body = replace(self, role=f"tangent of {self.role}")
        work = body._passes(given.values())
        dual = jvp(code.work, active, {}, shadows_of)
        dual = shadows.sink_declarations(*shadows_of.declared, *dual.statements)
        work.update("jvp", number_values(dual))
        work.run(eliminate_dead_stores, outputs)
        work.update("demote_results", shadows.map_buffers(work.code, demote))
        return body._with_work(work, outputs)

    def has_second_derivative(self) -> bool:
        """For a first derivative: whether it varies with the inputs, but for jumps."""
        return bool(
            activity.find_active(self.code.work, self.code.inputs, self.code.outputs)
        )

    def nonlinear_inputs(self) -> set[str]:
        """The inputs that are used in more than sums and products."""
        work = self.code.work
        return {b.name for b in self.code.inputs if not activity.is_polynomial(work, b)}

    def finalize(self) -> Body:
        """The body to run, which can no longer be differentiated."""
        work = self._passes()
        work.run(rules.strip_annotations)
        return self._with_work(work, self.code.outputs)

    def distribute(self) -> Body:
        """Gives each gradient whose accumulations collide a loop nest of its own."""
        code, work = self.code, self._passes()
        may_alias = analyze_aliases(code.whole, code.sizes)
        work.run(distribute_loops, code.outputs, may_alias, code.tapes())
        return self._with_work(work, code.outputs)

    def to_block(self, op: Op, flags: Names) -> ir.Block:
        """As the body of `op`, in which `flags` say which results are wanted."""
        positions = {a.name: at for at, a in enumerate(op.schema.arguments)}
        reads = {
            b: ir.Let(
                ir.Var(name, DType.bool), ir.Read(positions[name], name, DType.bool)
            )
            for b in self.code.outputs
            if (name := flags.get(b.name))
        }
        work = self._passes(reads.values())
        work.run(anf.inline_temporaries)
        work.run(apply_output_mask, {b: let.var for b, let in reads.items()})
        unknown = set(self.data_sizes)
        host = [
            new
            for s in self.code.host
            for new in _check_or_bind_sizes(s, positions, unknown)
        ]
        return ir.Block((*host, *reads.values(), *work.code.statements))

    def _shadow_arguments(
        self, models: tuple[ir.Buffer, ...], names: Names
    ) -> dict[ir.Buffer, ir.Declare]:
        declared = self.code.declarations()
        return {
            b: shadows.declare_shadow(declared[b], names[b.name], ir.Role.ARGUMENT)
            for b in models
        }

    def _passes(self, added: Iterable[ir.Statement] = ()) -> PassManager:
        """For passes over the work, once `added` has joined the host code."""
        code, phase = self.code, f"autodiff, {self.role}"
        outer, host = tuple(self.data_sizes), (*code.host, *added)
        return PassManager(code.op, code.source, phase, code.work, outer, host)

    def _with_work(self, work: PassManager, outputs: tuple[ir.Buffer, ...]) -> Body:
        code = replace(self.code, host=work.prologue, work=work.code, outputs=outputs)
        return replace(self, code=code)


def _tangent_buffers(
    code: NormalForm,
    active: frozenset[activity.Location],
    directions: Mapping[ir.Buffer, ir.Declare],
    tangents: Names,
) -> shadows.Shadows:
    """The shadows of the inputs, the outputs and the active temporaries."""
    found = shadows.Shadows()
    found.update({buffer: shadow.buffer for buffer, shadow in directions.items()})
    for buffer, declared in code.declarations().items():
        if buffer in code.outputs:
            name = tangents[buffer.name]
            found.add(buffer, shadows.declare_shadow(declared, name, ir.Role.RESULT))
        elif buffer in active and buffer not in directions:
            shadow = shadows.declare_shadow(declared, f"d_{buffer.name}", buffer.role)
            is_filled = declared.start is None and not declared.is_authored
            found.add(buffer, replace(shadow, start=None) if is_filled else shadow)
    return found


def _check_or_bind_sizes(
    statement: ir.Statement, positions: Mapping[str, int], unknown: set[ir.Var]
) -> list[ir.Statement]:
    """Checks the shape of a seed or a direction, or reads an `unknown` size from it."""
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
            fits = ir.call(builtins.EQUAL, given, size)
            found.append(ir.Check(fits, message, (given, size)))
    return found
