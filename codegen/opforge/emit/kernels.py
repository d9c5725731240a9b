"""What the templates need of a kernel: its functions, and which call goes to which."""

from __future__ import annotations

from dataclasses import dataclass, replace

from opforge import ir
from opforge.emit import cpp
from opforge.emit.pointwise_printer import PointwisePrinter
from opforge.ir.builtins import Target
from opforge.ir.plans import PointwisePlan, PointwisePlans
from opforge.ir.programs import Case, Choice, Kernel, Presence
from opforge.spec.declarations import Op, Promotion
from opforge.spec.dtypes import DType


@dataclass(frozen=True)
class FunctionView:
    prologue: str
    parameters: str
    body: str
    inputs: tuple[int, ...]
    results: tuple[str, ...]
    can_fail: bool
    grain: int
    is_heavy: bool
    name: str = ""
    summary: str = ""


@dataclass(frozen=True)
class Route:
    condition: str
    function: str
    type: str


@dataclass(frozen=True)
class Refusal:
    condition: str
    position: int
    allowed: str


@dataclass(frozen=True)
class KernelView:
    name: str
    returns_bool: bool
    functions: list[FunctionView]
    refusals: list[Refusal]
    routes: list[Route]


def view(
    kernel: Kernel, plans: PointwisePlans, target: Target, name: str, names: cpp.Names
) -> KernelView:
    """Cases whose code is the same, once the dtype is called T, share one function."""
    groups: dict[FunctionView, list[Case]] = {}
    printed: dict[ir.Block, FunctionView] = {}
    for variant in kernel.variants:
        if (body := variant.function.body) not in printed:
            printed[body] = _function(kernel, plans[body, target], target)
        groups.setdefault(printed[body], []).append(variant.case)

    functions, called = [], {}
    for function, cases in groups.items():
        dtypes = list(dict.fromkeys(case.dtype for case in cases))
        widths = {dtype.compute for dtype in dtypes}
        label = (
            dtypes[-1] if len(widths) == 1 else "float" if dtypes[0].is_float else "int"
        )
        own = names.fresh(f"{name.removesuffix('_kernel')}_{label}")
        listed = ", ".join(map(str, dtypes))
        summary = f"{kernel.op.name}: {', '.join(kernel.results)} for {listed}."
        functions.append(replace(function, name=own, summary=summary))
        called.update(dict.fromkeys(cases, own))

    type_of = cpp.cuda_storage if target is Target.CUDA else cpp.type_name
    merged: dict[tuple[str, str, str], list[DType]] = {}
    # A route for a fixed value must come before the one that takes any value.
    for case in sorted(called, key=lambda case: -fixed_values(case.choices)):
        tests = "".join(f" && {holds(*choice)}" for choice in case.choices)
        merged.setdefault((tests, called[case], type_of(case.dtype)), []).append(
            case.dtype
        )
    routes = [
        Route(
            f"call.is({', '.join(map(cpp.dtype_name, dtypes))}){tests}", function, type_
        )
        for (tests, function, type_), dtypes in merged.items()
    ]
    returns_bool = kernel.op.promotion is Promotion.ALWAYS_BOOL
    return KernelView(name, returns_bool, functions, refusals(kernel.op), routes)


def _function(kernel: Kernel, plan: PointwisePlan, target: Target) -> FunctionView:
    printer = PointwisePrinter(plan, target)
    inputs = [
        f"const {printer.type(var.type, True)} {printer.name(var)}"
        for var in plan.inputs.values()
    ]
    if target is Target.TENSOR:
        stores = [f"call.store({index}, {{}});" for index in range(len(kernel.results))]
        prologue, body = printer.function(stores)
        loads = [
            f"{declaration} = call.input({position});"
            for declaration, position in zip(inputs, plan.inputs, strict=True)
        ]
        return FunctionView(
            prologue, "", "\n".join([*loads, body]), (), (), False, 0, False
        )

    results = [
        ir.Var(name, value.type)
        for name, value in zip(kernel.results, plan.body.yields, strict=True)
    ]
    outputs = [
        f"{printer.type(var.type, True)}& {printer.name(var)}" for var in results
    ]
    prologue, body = printer.function(
        [f"{printer.name(var)} = {{}};" for var in results]
    )
    return FunctionView(
        prologue,
        ", ".join(inputs + outputs),
        body,
        tuple(plan.inputs),
        kernel.results,
        plan.can_fail,
        plan.grain,
        plan.is_heavy,
    )


def fixed_values(choices: tuple[tuple[int, Choice], ...]) -> int:
    return sum(not isinstance(choice, Presence) for _, choice in choices)


def holds(position: int, choice: Choice) -> str:
    argument = f"call[{position}]"
    if isinstance(choice, Presence):
        return f"{'!' * (choice is Presence.ABSENT)}{argument}.present"
    if isinstance(choice, tuple):
        return f"{argument}.present && {argument}.length == 0"
    method = {str: "is_text", float: "is_float"}.get(type(choice), "is_integer")
    return f"{argument}.{method}({cpp.literal(choice)})"


def refusals(op: Op) -> list[Refusal]:
    found, names = [], [argument.name for argument in op.schema.arguments]
    for static in (s for s in op.statics if not s.others and s.name in names):
        position = names.index(static.name)
        others = "".join(f" && !{holds(position, value)}" for value in static.values)
        allowed = ", ".join(map(repr, static.values))
        found.append(Refusal(f"call[{position}].present{others}", position, allowed))
    return found
