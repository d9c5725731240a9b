"""The gradients of a pointwise op, from its body.

An input is one number, so forward mode gives its whole derivative in one sweep, and
needs no tape for a loop. Autograd gets the other modes and orders from the gradients.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import compress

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
from opforge.transform.autodiff.refusals import suggesting_formula


def emit_gradient(
    context: Context,
    op: Op,
    target: Parameter,
    values: Mapping[str, Value],
    seeds: Mapping[str, Value],
) -> ir.Expr:
    """Emits the code for one input's gradient, given a seed for each result."""
    builder, entry = context.arithmetic.builder, context.environment.library.entry(op)
    own = replace(context, stack=(op,), report=Report())
    own.around_calls = StatedDerivatives(1)
    with builder.block() as statements:
        arguments = {a.name: values[a.name] for a in op.schema.arguments}
        results = run_op(own, op, arguments, "value")
    if any(own.report):  # The body itself has an error.
        raise AlreadyReported
    varies = [result.name not in entry.constant_results for result in op.schema.results]
    grads = [g for g in compress(seeds.values(), varies) if isinstance(g, ir.Expr)]
    given = values[target.name]
    assert isinstance(given, ir.Var)

    unchecked = ir.without(ir.Check, *statements)
    body = anf.flatten(ir.Block.of(*unchecked, yields=compress(results, varies)))
    active = activity.find_active(body, [given], ir.variables(*body.yields))
    with suggesting_formula(op, entry.unstated):
        activity.refuse_active_while(body, active)
    is_alone = len(grads) == 1 and grads[0].type is given.type
    first = grads[0] if is_alone else ir.constant(1, given.type)
    body = jvp(body, active, {given: first}, {})
    terms = [
        (
            tangent
            if is_alone
            else ir.cast(rules.chain(builtins.MULTIPLY, grad, tangent), given.type)
        )
        for tangent, grad in zip(body.yields, grads, strict=True)
        if not ir.is_number(tangent, 0)
    ]
    body = replace(body, yields=(rules.add_up(terms or [rules.zero(given)]),))
    body = rules.strip_annotations(body, keeps_proxies=not context.inline_ops)
    body = anf.inline_temporaries(body)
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
            one = replace(function.body, yields=(function.body.yields[at],))
            body, inputs = eliminate_dead_stores(one), function.inputs.items()
            read = ir.free_variables(body)
            saves.update(p for p, var in inputs if var in read and p < declared)
            seeds = (p for p, var in inputs if var in body.yields)
            passes.add(next((p - declared for p in seeds if p >= declared), None))
    return tuple(sorted(saves)), passes.pop() if len(passes) == 1 else None
