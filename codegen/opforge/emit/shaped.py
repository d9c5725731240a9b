"""What the templates need of a shaped kernel, and of its shape function."""

from __future__ import annotations

from dataclasses import dataclass, replace

from opforge.emit import cpp, kernels
from opforge.emit.parts import parts
from opforge.emit.shape_printer import ShapePrinter
from opforge.emit.stage_printer import StagePrinter
from opforge.ir.builtins import Target
from opforge.ir.plans import ShapedPlans
from opforge.ir.programs import Program, ShapedKernel, ShapedVariant
from opforge.spec.dtypes import DType

_NONE = "nullptr"


@dataclass(frozen=True)
class Function:
    name: str
    body: str
    summary: str = ""
    own: str | None = None
    """The template parameter whose type the body calls T."""
    can_fail: bool = False
    can_overwrite: bool = False


@dataclass(frozen=True)
class KernelView:
    name: str
    parameters: tuple[str, ...]
    functions: list[Function]
    variants: list[str]
    """What to call for each, in the order of their numbers."""
    other_parts: tuple[str, ...] = ()
    """The kernels in other files, which have some of the variants."""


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
    """By the stems of their files. The first hands on the variants of the others."""
    divided = parts(kernel, plans)
    first, *others = (
        _view(kernel, {p: plans[p] for p in programs}, target, name)
        for programs in divided.values()
    )
    others = [replace(v, name=f"{name}_part{n}") for n, v in enumerate(others, start=2)]
    variants = [
        next((view.name for view in others if view.variants[number] != _NONE), own)
        for number, own in enumerate(first.variants)
    ]
    first = replace(first, variants=variants, other_parts=tuple(v.name for v in others))
    return dict(zip(divided, (first, *others), strict=True))


def _view(
    kernel: ShapedKernel, plans: ShapedPlans, target: Target, name: str
) -> KernelView:
    """Variants whose code is the same, but for their dtypes, share one function."""
    names, op = cpp.Names(), kernel.op
    parameters = {
        variable.name: names.fresh(f"k{variable.name}") for variable in op.types
    }
    printed: dict[Program, Function] = {}
    for variant in kernel.variants:
        if variant.program in plans and variant.program not in printed:
            launches = plans[variant.program].launches[target]
            own = _own_variable(variant)
            dtype = variant.types[own].compute if own else None
            body = StagePrinter(launches, dtype, target, parameters).function()
            own = parameters[own] if own else None
            printed[variant.program] = Function(
                "", body, "", own, launches.can_fail, launches.can_overwrite
            )

    functions: dict[Function, Function] = {}
    for function in dict.fromkeys(printed.values()):
        users = [v for v in kernel.variants if printed.get(v.program) == function]
        dtypes = "; ".join(_choices(variable, users) for variable in parameters)
        label = names.fresh(f"{name.removesuffix('_kernel')}_stages")
        functions[function] = replace(
            function, name=label, summary=f"{op.name}, for {dtypes}."
        )
    variants = [
        _instance(functions[printed[v.program]], v) if v.program in plans else _NONE
        for v in kernel.variants
    ]
    return KernelView(
        name, tuple(parameters.values()), list(functions.values()), variants
    )


def _choices(variable: str, variants: list[ShapedVariant]) -> str:
    dtypes = dict.fromkeys(str(variant.types[variable]) for variant in variants)
    return f"{variable} in {', '.join(dtypes)}"


def _instance(function: Function, variant: ShapedVariant) -> str:
    return f"{function.name}<{', '.join(map(cpp.dtype_name, variant.types.values()))}>"


def _own_variable(variant: ShapedVariant) -> str | None:
    """Index types keep their names, or the indices would be called T too."""
    fitting = (
        name
        for name, dtype in variant.types.items()
        if dtype not in (DType.bool, DType.i32, DType.i64)
    )
    return next(fitting, None)


def shapes_view(
    kernel: ShapedKernel, plans: ShapedPlans, name: str, names: cpp.Names
) -> ShapesView:
    bodies = {p: ShapePrinter(kernel.op, plan).function() for p, plan in plans.items()}
    functions = {
        body: names.fresh(f"{name}_rule") for body in dict.fromkeys(bodies.values())
    }
    routes = []
    # A route for a fixed value must come before the one that takes any value.
    numbered = sorted(
        enumerate(kernel.variants), key=lambda v: -kernels.fixed_values(v[1].choices)
    )
    for number, variant in numbered:
        declared = (buffer for buffer in variant.program.buffers if not buffer.base)
        dtypes = [(buffer.slot, variant.dtype(buffer)) for buffer in declared]
        tests = [
            *(kernels.holds(*choice) for choice in variant.choices),
            f"call.takes({number}, {cpp.literal(dtypes)})",
            f"{functions[bodies[variant.program]]}(call)",
        ]
        routes.append(" && ".join(tests))
    listed = [Function(label, body) for body, label in functions.items()]
    has_unknowns = any(plan.has_dynamic_results for plan in plans.values())
    return ShapesView(name, listed, kernels.refusals(kernel.op), routes, has_unknowns)
