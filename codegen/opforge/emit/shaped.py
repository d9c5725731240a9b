"""What the templates need of a shaped kernel, and of its shape function."""

from __future__ import annotations

from dataclasses import dataclass

from opforge.emit import cpp, kernels
from opforge.emit.generics import Instance, share, suffix
from opforge.emit.parts import parts
from opforge.emit.shape_printer import ShapePrinter
from opforge.emit.stage_printer import StagePrinter
from opforge.ir.builtins import Target
from opforge.ir.plans import Launches, ShapedPlans
from opforge.ir.programs import ShapedKernel, ShapedVariant


@dataclass(frozen=True)
class Function:
    name: str
    body: str
    summary: str = ""


@dataclass(frozen=True)
class KernelView:
    name: str
    parameters: list[str]
    functions: list[Function]
    header: str | None
    """The file that has the functions, if several instantiate them."""
    numbers: range
    """Those of the variants that this file instantiates."""
    variants: list[str]
    next_part: str | None
    """The kernel in another file, to which it hands on the later variants."""


@dataclass(frozen=True)
class ShapesView:
    name: str
    functions: list[Function]
    refusals: list[kernels.Refusal]
    routes: list[str]
    has_unknowns: bool
    """Whether a result's shape may depend on data."""


def kernel_views(
    kernel: ShapedKernel, plans: ShapedPlans, target: Target, name: str
) -> dict[str, KernelView]:
    """By the stems of their files."""
    op, names = kernel.op, cpp.Names()
    parameters = {each.name: names.fresh(f"k{each.name}") for each in op.types}
    users: dict[Instance[Launches], list[ShapedVariant]] = {}
    for program, plan in plans.items():
        own = [variant for variant in kernel.variants if variant.program is program]
        users[_instance(plan.launches[target], own)] = own

    functions, instantiated = [], {}
    for template in share(users):
        served = {variant for each in template.instances for variant in users[each]}
        own = [variant for variant in kernel.variants if variant in served]
        dtypes = {n: dict.fromkeys(v.types[n] for v in own) for n in parameters}
        label = names.fresh(f"{op.name}_{suffix(dtypes[op.types[0].name])}")
        listed = (f"{n} in {', '.join(map(str, each))}" for n, each in dtypes.items())
        body = StagePrinter(template, target, parameters).function()
        fixed = kernels.fixed(op, [variant.choices for variant in own])
        summary = f"{op.name}, for {'; '.join([*listed, *fixed])}."
        functions.append(Function(label, body, summary))
        for variant in own:
            given = cpp.arguments(*map(cpp.dtype_name, variant.types.values()))
            instantiated[variant] = f"{label}<{given}>"

    divided, views = parts(kernel, plans), {}
    header = f"{op.name}-stages.h" if divided[1:] else None
    for part, numbers in enumerate(divided, start=1):
        views[f"{op.name}-{part}" if part > 1 else op.name] = KernelView(
            f"{name}_part{part}" if part > 1 else name,
            list(parameters.values()),
            functions,
            header,
            numbers,
            [instantiated[kernel.variants[number]] for number in numbers],
            f"{name}_part{part + 1}" if divided[part:] else None,
        )
    return views


def _instance(launches: Launches, variants: list[ShapedVariant]) -> Instance[Launches]:
    types = {
        name: dtype.compute
        for name, dtype in variants[0].types.items()
        if all(variant.types[name].compute is dtype.compute for variant in variants)
    }
    dtypes = {v.dtype(buffer) for v in variants for buffer in v.program.buffers}
    return Instance(launches, types, any(d is not d.compute for d in dtypes))


def shapes_view(
    kernel: ShapedKernel, plans: ShapedPlans, name: str, names: cpp.Names
) -> ShapesView:
    bodies = {p: ShapePrinter(kernel.op, plan).function() for p, plan in plans.items()}
    rules = {b: names.fresh(f"{name}_rule") for b in dict.fromkeys(bodies.values())}
    routes = []
    for variant in sorted(kernel.variants, key=lambda v: kernels.priority(v.choices)):
        declared = (buffer for buffer in variant.program.buffers if not buffer.base)
        dtypes = [(buffer.slot, variant.dtype(buffer)) for buffer in declared]
        tests = [
            *(kernels.holds(*choice) for choice in variant.choices),
            f"call.takes({kernel.variants.index(variant)}, {cpp.literal(dtypes)})",
            f"{rules[bodies[variant.program]]}(call)",
        ]
        routes.append(" && ".join(tests))
    functions = [Function(label, body) for body, label in rules.items()]
    is_dynamic = any(plan.has_dynamic_results for plan in plans.values())
    return ShapesView(name, functions, kernels.refusals(kernel.op), routes, is_dynamic)
