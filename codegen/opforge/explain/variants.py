"""Groups the variants of a compiled op by their remarks, and counts their kernels."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

from opforge import ir
from opforge.compiled import CheckedOp, PointwiseOp, ShapedOp
from opforge.ir.builtins import Target
from opforge.ir.numbers import Number
from opforge.ir.programs import (
    Choice,
    Kernel,
    Presence,
    Program,
    ShapedVariant,
    Variant,
)
from opforge.ir.remarks import Remark
from opforge.properties.determinism import DEVICES
from opforge.spec.declarations import Op
from opforge.spec.diagnostics import count

_T = TypeVar("_T", bound=Hashable)


def distinct(
    checked: CheckedOp, target: Target
) -> Iterator[tuple[str, Sequence[Remark]]]:
    """Each list of remarks, with the variants that have it if there are several."""
    if isinstance(checked, PointwiseOp):
        yield "", pointwise_remarks(checked, checked.forward, target)
    elif isinstance(checked, ShapedOp):
        plans = checked.plans
        yield from grouped(checked, lambda own: plans[own].launches[target].remarks)


def grouped(
    checked: ShapedOp, fact: Callable[[Program], _T]
) -> Iterator[tuple[str, _T]]:
    """Each value of a fact, with the variants that have it if there are several."""
    users: dict[_T, list[ShapedVariant]] = {}
    values = {program: fact(program) for program in checked.plans}
    for variant in checked.kernel.variants:
        users.setdefault(values[variant.program], []).append(variant)
    for value, own in users.items():
        yield _which(checked, own) if len(users) > 1 else "", value


def pointwise_remarks(op: PointwiseOp, kernel: Kernel, target: Target) -> list[Remark]:
    """Those that hold for some variant."""
    plans = (op.plans[variant.function.body, target] for variant in kernel.variants)
    return list(dict.fromkeys(remark for plan in plans for remark in plan.remarks))


def facts(op: Op, variant: Variant | ShapedVariant) -> Mapping[str, str]:
    """Its dtypes and its static values, by name."""
    if isinstance(variant, Variant):
        types, choices = {op.types[0].name: variant.case.dtype}, variant.case.choices
    else:
        types, choices = dict(variant.types), variant.choices
    found = {name: str(dtype) for name, dtype in types.items()}
    for at, choice in choices:
        if at < len(op.schema.arguments):
            argument = op.schema.arguments[at]
            is_open = choice is Presence.PRESENT and not argument.optional
            found[argument.name] = "any" if is_open else _choice(choice)
    if isinstance(variant, ShapedVariant):
        found |= {name: str(n) for name, n in static_sizes(variant.program).items()}
    return found


def static_sizes(program: Program) -> dict[str, Number]:
    found = {}
    for assumed in ir.find(ir.Assumption, *program.body.statements):
        match assumed.condition:
            case ir.Call(_, (ir.Var(name), ir.Const(value))):
                found[name] = value
    return found


def _which(checked: ShapedOp, some: list[ShapedVariant]) -> str:
    """What tells some variants from the rest."""
    every = {variant: facts(checked.op, variant) for variant in checked.kernel.variants}
    clauses = []
    for name in dict.fromkeys(name for each in every.values() for name in each):
        own = dict.fromkeys(every[variant].get(name, "any") for variant in some)
        if len(own) < len({each.get(name, "any") for each in every.values()}):
            clauses.append(f"{name} {' or '.join(own)}")
    return f" ({'; '.join(clauses) or count(len(some), 'variant')})"


def _choice(choice: Choice) -> str:
    return choice.name.lower() if isinstance(choice, Presence) else repr(choice)


def counts(checked: CheckedOp) -> Iterator[str]:
    """How many kernels it compiles. A call's strides pick among a stage's versions."""
    if isinstance(checked, PointwiseOp):
        backward = checked.derivatives and checked.derivatives.fused
        for which, kernel in (("forward", checked.forward), ("backward", backward)):
            if kernel:
                yield (
                    f"{which}: {len(kernel.variants)} on each device, one for each "
                    "choice of dtype, static value and optional argument"
                )
    elif isinstance(checked, ShapedOp):
        variants, totals = checked.kernel.variants, []
        for device, target in DEVICES.items():
            launches = (checked.plans[v.program].launches[target] for v in variants)
            total = sum(len(s.versions) for each in launches for s in each.stages)
            totals.append(f"{total} on {device}")
        cases = count(len(variants), "variant")
        yield f"{checked.op.name}: {' and '.join(totals)}, for the layouts of {cases}"
