"""Groups the variants of a compiled op by their schedule, and counts their kernels."""

from __future__ import annotations

from collections.abc import Iterator

from opforge.compiled import CheckedOp, PointwiseOp, ShapedOp
from opforge.explain import schedules
from opforge.explain.schedules import Step
from opforge.ir.programs import Choice, Presence
from opforge.properties.determinism import DEVICES
from opforge.spec.diagnostics import count


def distinct(checked: CheckedOp, device: str) -> Iterator[tuple[str, list[Step]]]:
    """Each distinct one, with the dtypes that have it if there are several."""
    target = DEVICES[device]
    if own := [kernel for kernel in checked.op.handwritten if kernel.device == device]:
        yield "", [Step(f"calls {own[0].function}, which is hand-written")]
    elif isinstance(checked, PointwiseOp):
        yield "", schedules.of_pointwise(checked.forward, checked.plans, target)
    elif isinstance(checked, ShapedOp):
        steps = {
            p: tuple(schedules.of_shaped(plan, target))
            for p, plan in checked.plans.items()
        }
        users: dict[tuple[Step, ...], list[int]] = {}
        for number, variant in enumerate(checked.kernel.variants):
            users.setdefault(steps[variant.program], []).append(number)
        for each, numbers in users.items():
            yield _which(checked, numbers) if len(users) > 1 else "", list(each)


def _which(checked: ShapedOp, numbers: list[int]) -> str:
    """What tells some variants from the rest."""
    arguments = checked.op.schema.arguments
    facts = [
        {name: str(dtype) for name, dtype in variant.types.items()}
        | {arguments[at].name: _choice(choice) for at, choice in variant.choices}
        for variant in checked.kernel.variants
    ]
    clauses = []
    for name in facts[0]:
        own = dict.fromkeys(facts[number][name] for number in numbers)
        if len(own) < len({each[name] for each in facts}):
            clauses.append(f"{name} {' or '.join(own)}")
    return f" ({'; '.join(clauses) or count(len(numbers), 'variant')})"


def _choice(choice: Choice) -> str:
    return choice.name.lower() if isinstance(choice, Presence) else repr(choice)


def kernel_counts(checked: ShapedOp) -> str:
    variants, totals = checked.kernel.variants, []
    for device, target in DEVICES.items():
        each = {
            p: schedules.kernel_count(plan, target) for p, plan in checked.plans.items()
        }
        totals.append(
            f"{sum(each[variant.program] for variant in variants)} on {device}"
        )
    cases = count(len(variants), "variant")
    return f"{checked.op.name}: {' and '.join(totals)}, for the layouts of {cases}"
