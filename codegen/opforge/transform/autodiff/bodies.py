"""The bodies of the kernels that differentiate one program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

from opforge import ir
from opforge.opt import anf
from opforge.opt.cse import number_values, rename_definitions
from opforge.opt.dce import eliminate_dead_stores
from opforge.spec.declarations import Op
from opforge.spec.dtypes import DType
from opforge.transform.autodiff import rules, shadows
from opforge.transform.autodiff.fission import distribute_loops
from opforge.transform.autodiff.jvp import jvp
from opforge.transform.autodiff.lattice_sums import defer_lattice_sums
from opforge.transform.autodiff.normalize import NormalForm
from opforge.transform.autodiff.output_mask import apply_output_mask
from opforge.transform.autodiff.parameter_sums import sum_parameters
from opforge.transform.autodiff.scan_sums import separate_scan_sums
from opforge.transform.autodiff.shadows import Shadows, declare_shadow
from opforge.transform.autodiff.store_merging import merge_stores
from opforge.transform.autodiff.vjp import vjp
from opforge.transform.autodiff.wavefronts import colour_shadows, split_wavefronts

Names: TypeAlias = Mapping[str, str]
"""For some tensors, the parameters that hold their derivatives."""


def backward(code: NormalForm, seeds: Names, gradients: Names) -> NormalForm:
    """Reverse mode: takes a seed for each output, and gives the gradients."""
    statements = code.work.statements
    sizes = {n for b in code.outputs for n in ir.variables(*b.shape)}
    sizes.intersection_update(var for s in statements for var in ir.defined(s))
    given = _shadows(code, code.outputs, seeds, ir.Role.ARGUMENT)
    results = _shadows(code, code.inputs, gradients, ir.Role.RESULT)
    outputs = tuple(results.values())

    primal = ir.Block(tuple(rename_definitions(s, sizes) for s in statements))
    code = replace(
        code, role=code.role.replace("primal", "backward"), data_sizes=frozenset(sizes)
    )
    work = code.passes(given.declared)
    work.update("vjp", vjp(replace(code, work=primal), given, results))
    work.run(merge_stores, outputs)
    code = replace(code, are_gradients=True)
    return replace(code, host=work.prologue, work=work.code, outputs=outputs)


def tangent(code: NormalForm, directions: Names, tangents: Names) -> NormalForm:
    """Forward mode: takes a direction for each input, and gives the tangents."""
    code = replace(code, work=anf.flatten(code.work), role=f"tangent of {code.role}")
    active = code.active()
    given = _shadows(code, code.inputs, directions, ir.Role.ARGUMENT)
    made = _shadows(code, code.outputs, tangents, ir.Role.RESULT)
    outputs = tuple(made.values())
    made.update(given)
    for buffer, declared in code.declarations().items():
        if buffer in active and buffer not in made:
            shadow = declare_shadow(declared, f"d_{buffer.name}", buffer.role)
            is_filled = declared.start is None and not declared.is_authored
            made.add(buffer, replace(shadow, start=None) if is_filled else shadow)

    work, dual = code.passes(given.declared), jvp(code.work, active, {}, made)
    dual = shadows.sink_declarations(*made.declared, *dual.statements)
    work.update("jvp", number_values(dual))
    work.run(eliminate_dead_stores, outputs)
    work.run(shadows.demote_results, tangents.values())
    return replace(code, host=work.prologue, work=work.code, outputs=outputs)


def finish(
    code: NormalForm, op: Op, flags: Names, positions: Mapping[str, int]
) -> ir.Block:
    """The body of `op`, in which `flags` say which results are wanted.

    `positions` has that of each flag, and of each tensor that it is given.
    """
    wanted = {b: ir.Var(flags[b.name], DType.bool) for b in code.outputs if flags}
    reads = [
        ir.Let(flag, ir.Read(positions[flag.name], flag.name, flag.type))
        for flag in wanted.values()
    ]
    work = code.passes(reads)
    work.run(rules.strip_annotations)
    if code.are_gradients:
        work.run(sum_parameters, code)
        work.run(defer_lattice_sums, code)
        work.run(separate_scan_sums, code)
        work.update("distribute_loops", distribute_loops(replace(code, work=work.code)))
        work.run(split_wavefronts, code)
        work.run(colour_shadows, code)
    work.run(anf.inline_temporaries)
    work.run(apply_output_mask, wanted)
    unknown, host = set(code.data_sizes), []
    for each in code.host:
        host.append(each)
        if isinstance(each, ir.Declare) and each.buffer.slot == shadows.NO_SLOT:
            host += _check_or_bind_sizes(each, positions[each.buffer.name], unknown)
    return ir.Block.of(*host, *reads, *work.code.statements)


def _shadows(
    code: NormalForm, models: tuple[ir.Buffer, ...], names: Names, role: ir.Role
) -> Shadows:
    declared, found = code.declarations(), Shadows()
    for model in models:
        found.add(model, declare_shadow(declared[model], names[model.name], role))
    return found


def _check_or_bind_sizes(
    declared: ir.Declare, position: int, unknown: set[ir.Var]
) -> list[ir.Statement]:
    """Checks the shape of a seed or a direction, or reads an `unknown` size from it."""
    buffer, shape = declared.buffer, declared.text.replace("{", "{{")
    message = f"{buffer.name} must have shape {shape}, but has size {{}} for {{}}"
    found: list[ir.Statement] = []
    for axis, size in enumerate(buffer.shape):
        given = ir.Read(position, f"{buffer.name}_size", size.type, ir.Field.SIZE, axis)
        if isinstance(size, ir.Var) and size in unknown:
            unknown.remove(size)
            found.append(ir.Let(size, given))
        elif not buffer.groups[axis]:
            found.append(ir.Check(ir.equal(given, size), message, (given, size)))
    return found
