"""The gradients of a pointwise op, from its body.

An input is one number, so forward mode gives its whole derivative in one sweep, and
needs no tape for a loop. Autograd gets the other modes and orders from the gradients.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from opforge import ir
from opforge.frontend.scalar.expressions import Context
from opforge.frontend.scalar.frames import run_op
from opforge.frontend.values import Value
from opforge.ir import builtins
from opforge.ir.programs import Kernel
from opforge.opt import anf
from opforge.opt.dce import eliminate_dead_stores
from opforge.spec.declarations import Op
from opforge.spec.diagnostics import AlreadyReported, Report
from opforge.spec.schema import Parameter
from opforge.transform.autodiff import activity, rules
from opforge.transform.autodiff.calls import StatedDerivatives
from opforge.transform.autodiff.jvp import jvp


def emit_gradient(
    context: Context,
    op: Op,
    target: Parameter,
    values: Mapping[str, Value],
    seeds: Sequence[Value],
) -> ir.Expr:
    """Emits the code for one input's gradient, given a seed for each result."""
    builder, library = context.arithmetic.builder, context.environment.library
    entry, given = library.entry(op), values[target.name]
    own = replace(
        context, around_calls=StatedDerivatives(1), stack=(op,), report=Report()
    )
    with builder.block() as statements:
        arguments = {a.name: values[a.name] for a in op.schema.arguments}
        every = zip(
            op.schema.results, run_op(own, op, arguments, "value"), seeds, strict=True
        )
    if any(own.report):  # The body itself has an error.
        raise AlreadyReported
    results, grads = [], []
    for result, value, seed in every:
        if result.name not in entry.constant_results:
            assert isinstance(seed, ir.Expr)
            results.append(value)
            grads.append(seed)

    assert isinstance(given, ir.Var)
    unchecked = ir.rewrite(
        ir.Block(tuple(statements), tuple(results)),
        lambda s: [] if isinstance(s, ir.Check) else [s],
    )
    body = anf.flatten(unchecked)
    active = activity.find_active(body, [given], ir.variables(*body.yields))
    with activity.suggesting_formula(op, entry.unstated):
        activity.refuse_active_while(body, active)
    first = grads[0] if len(grads) == 1 else rules.one(given.type)
    body = jvp(body, active, {given: first}, {})
    terms = [
        tangent if len(grads) == 1 else rules.chain(builtins.MULTIPLY, grad, tangent)
        for tangent, grad in zip(body.yields, grads, strict=True)
        if ir.structural_key(tangent) != ir.structural_key(rules.zero(tangent.type))
    ]
    body = replace(body, yields=(rules.add_up(terms) or rules.zero(given.type),))
    body = anf.inline_temporaries(
        rules.strip_annotations(body, keeps_proxies=not context.inline_ops)
    )
    builder.statements += body.statements
    return body.yields[0]


def saved_tensors(
    kernels: Iterable[Kernel], at: int
) -> tuple[tuple[int, ...], int | None]:
    """The tensors that a gradient reads, and the result whose seed it may just be."""
    saves: set[int] = set()
    passes: set[int | None] = set()
    for kernel in kernels:
        schema = kernel.op.schema
        declared = len(schema.arguments + schema.results)
        # The backward knows that an optional tensor was given only if it was saved.
        saves.update(schema.arguments.index(t) for t in schema.tensors if t.optional)
        for function in (variant.function for variant in kernel.variants):
            body = eliminate_dead_stores(
                replace(function.body, yields=(function.body.yields[at],))
            )
            read = ir.free_variables(body)
            saves.update(
                p for p, var in function.inputs.items() if var in read and p < declared
            )
            seeds = (p for p, var in function.inputs.items() if var in body.yields)
            passes.add(next((p - declared for p in seeds if p >= declared), None))
    return tuple(sorted(saves)), passes.pop() if len(passes) == 1 else None
