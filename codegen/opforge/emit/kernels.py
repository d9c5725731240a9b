"""What the templates need of a kernel: its functions, and which call goes to which."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from opforge.emit import cpp
from opforge.emit.generics import Instance, share, suffix
from opforge.emit.pointwise_printer import PointwisePrinter
from opforge.ir.builtins import Target
from opforge.ir.plans import PointwisePlans
from opforge.ir.programs import Case, Choice, Kernel, Presence
from opforge.spec.declarations import AXES, KEY, Op, Promotion
from opforge.spec.dtypes import DType

_Choices: TypeAlias = tuple[tuple[int, Choice], ...]

# See Note [Positions].
_FOR_DRAWS = {
    (KEY, Target.CUDA): "of::RandomKey",
    (AXES, Target.CUDA): "of::Position",
    (AXES, Target.SIMD): "of::kPosition",
}


@dataclass(frozen=True)
class FunctionView:
    name: str
    summary: str
    prologue: str
    parameters: str
    body: str
    inputs: tuple[int, ...]
    can_fail: bool
    grain: int
    is_heavy: bool
    input_types: list[str]


class Refusal(NamedTuple):
    condition: str
    position: int
    allowed: str


@dataclass(frozen=True)
class KernelView:
    name: str
    results: int
    returns_bool: bool
    functions: list[FunctionView]
    refusals: list[Refusal]
    routes: list[tuple[str, str]]
    """A condition on the call, and the function to call if it is the first to hold."""
    is_mixed: bool
    """Whether its loop is told the type of each tensor, and which are written."""
    output_types: list[str]
    written: int
    takes_lists: bool
    """Whether a call may be a chain of members."""


def view(
    kernel: Kernel,
    plans: PointwisePlans,
    target: Target,
    name: str,
    names: cpp.Names,
    takes_lists: bool = False,
) -> KernelView:
    op, bodies = kernel.op, {v.case: v.function.body for v in kernel.variants}
    own = {body: plans[body, target] for body in bodies.values()}
    instances = {b: Instance(p, {"T": p.dtype.compute}) for b, p in own.items()}
    functions: list[FunctionView] = []
    called: dict[Case, str] = {}
    for template in share(instances.values()):
        cases = [c for c in bodies if instances[bodies[c]] in template.instances]
        dtypes, plan = dict.fromkeys(case.dtype for case in cases), template.plan
        label = names.fresh(f"{name.removesuffix('_kernel')}_{suffix(dtypes)}")
        listed = ", ".join(map(str, dtypes))
        listed = "; ".join([listed, *fixed(op, [case.choices for case in cases])])
        summary = f"{op.name}: {', '.join(kernel.results)} for {listed}."
        code = PointwisePrinter(template, target).function(kernel)
        fields = *code, tuple(plan.inputs), plan.can_fail, plan.grain, plan.is_heavy
        types = [_input(kernel, at, target) for at in plan.inputs]
        functions.append(FunctionView(label, summary, *fields, types))
        called |= dict.fromkeys(cases, label)

    type_of = cpp.cuda_storage if target is Target.CUDA else cpp.type_name
    merged: dict[tuple[str, str], list[DType]] = {}
    for case in sorted(called, key=lambda case: priority(case.choices)):
        tests = "".join(f" && {holds(*choice)}" for choice in case.choices)
        function = f"{called[case]}<{type_of(case.dtype)}>"
        merged.setdefault((tests, function), []).append(case.dtype)
    routes = [
        (cpp.call("call.is", *map(cpp.dtype_name, taken)) + tests, function)
        for (tests, function), taken in merged.items()
    ]
    results, is_bool = len(kernel.results), op.promotion is Promotion.ALWAYS_BOOL
    written = len(op.schema.written)
    usual = [DType.bool if is_bool else None] * (results - written) + [None] * written
    outputs = [
        _element(kernel.result_dtypes.get(at, dtype), target)
        for at, dtype in enumerate(usual)
    ]
    mixing = bool(written or op.declared), outputs, written, takes_lists
    return KernelView(name, results, is_bool, functions, refusals(op), routes, *mixing)


def _input(kernel: Kernel, position: int, target: Target) -> str:
    names = dict(enumerate(each.name for each in kernel.op.schema.arguments))
    special = _FOR_DRAWS.get((names.get(position, ""), target))
    return special or _element(kernel.input_dtypes.get(position), target)


def _element(declared: DType | None, target: Target) -> str:
    if target is Target.CUDA:
        return cpp.cuda_storage(declared) if declared else "Storage"
    return cpp.dtype_name(declared) if declared else "of::kPromoted"


def fixed(op: Op, cases: Sequence[_Choices]) -> Iterator[str]:
    """What some cases all take for granted, such as "bias is absent"."""
    for position, choice in cases[0]:
        if all((position, choice) in case for case in cases):
            shown = choice.name.lower() if type(choice) is Presence else ascii(choice)
            yield f"{op.schema.arguments[position].name} is {shown}"


def priority(choices: _Choices) -> int:
    """A route for a fixed value must come before the one that takes any value."""
    return -sum(not isinstance(choice, Presence) for _, choice in choices)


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
