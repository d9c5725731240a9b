"""The private op through which a recorded formula calls the built-ins on floats.

Under `create_graph=True` or `torch.func`, autograd differentiates a pointwise op's
gradient. With torch's own `sqrt` or `*` in it, the next order would have torch's
slopes, in which zero times infinity is NaN. This op has the slopes of the built-ins'
records, and its own gradient calls it again, so every order follows the same rules.

A library has one such op, which takes the built-in's name, so it compiles two kernels.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opforge import ir
from opforge.ir.builtins import Builtin, Domain, spelt
from opforge.ir.programs import Case, Derivatives, Gradient, Kernel, Variant
from opforge.spec import schema
from opforge.spec.declarations import BodyKind, Op, Promotion, TypeVariable
from opforge.spec.dtypes import DType
from opforge.spec.text import Text
from opforge.transform.autodiff import rules
from opforge.transform.autodiff.formulas import if_wanted

_SOURCE = Text.standalone(
    "<built-ins>", "_opforge_builtin(Tensor a, Tensor b, Tensor c, str name) -> Tensor"
)
IDENTITY = Builtin(
    "identity", 1, Domain.FLOATS, lambda a: a, spelt("{0}"), slopes=("d",)
)
"""The runtime broadcasts an input with this."""

_DTYPES, _GRADIENTS = (DType.f32, DType.f64), ("grad_a", "grad_b", "grad_c")
# Positions among the arguments. See Note [The arguments of a derivative].
_OPERANDS, _NAME, _SEED, _FLAGS = (0, 1, 2), 3, 5, 6


def _op(source: Text, *dtypes: DType) -> Op:
    return Op(
        schema.parse(source),
        doc="",
        types=(TypeVariable("T", dtypes, source.span),),
        kind=BodyKind.POINTWISE,
        body=source,
        promotion=Promotion.DEFAULT,
        autogen=frozenset(),
        statics=(),
        autocast=None,
        reference=None,
        layouts={},
        declares_types=True,
    )


def of_integers(builtin: Builtin, name: str) -> Kernel:
    """An op of its own, for a built-in on i64 that torch lacks."""
    inputs = {at: ir.index("abc"[at]) for at in range(builtin.arity)}
    arguments = ", ".join(f"Tensor {var.name}" for var in inputs.values())
    op = _op(
        Text.standalone("<built-ins>", f"{name}({arguments}) -> Tensor"), DType.i64
    )
    value = ir.cast(ir.call(builtin, *inputs.values()), DType.i64)
    function = ir.Function(DType.i64, inputs, ir.Block.of(yields=[value]))
    return Kernel(op, ("result",), (Variant(Case(DType.i64, ()), function),))


def define(builtins: Sequence[Builtin]) -> tuple[Kernel, Derivatives]:
    """The op, for some built-ins. It ignores the operands that one does not take."""
    op = _op(_SOURCE, *_DTYPES)
    values, slopes = zip(*(_variants(builtins, t) for t in _DTYPES), strict=True)
    forward, backward = Kernel(op, ("result",), values), Kernel(op, _GRADIENTS, slopes)
    gradients = tuple(Gradient(at, _OPERANDS, None) for at in _OPERANDS)
    return forward, Derivatives(gradients, (), backward, backward, None)


def _variants(builtins: Sequence[Builtin], dtype: DType) -> tuple[Variant, Variant]:
    """That of the op, and that of its gradients."""
    inputs = {at: ir.Var("abc"[at], dtype) for at in _OPERANDS}
    seed = ir.Var("grad", dtype)
    calls = {b: ir.Call(b, tuple(inputs.values())[: b.arity]) for b in builtins}

    def gradient(at: int, name: str) -> ir.If:
        cases: dict[Builtin, ir.Block] = {}
        for builtin, call in calls.items():
            if at in rules.differentiable_operands(call):
                builder, let = ir.Builder(), ir.Let(ir.Var("y", dtype), call)
                found = rules.apply_slope(builder, let, at, seed)
                cases[builtin] = ir.Block.of(let, *builder.statements, yields=[found])
        return if_wanted(_FLAGS, {at: name}, _switch(cases, dtype), f"grad_{name}")

    value = _switch({b: ir.Block((), (call,)) for b, call in calls.items()}, dtype)
    branches = [gradient(at, var.name) for at, var in inputs.items()]
    slopes = ir.Block.of(*branches, yields=(each.results[0] for each in branches))
    return (
        Variant(Case(dtype, ()), ir.Function(dtype, inputs, value)),
        Variant(Case(dtype, ()), ir.Function(dtype, inputs | {_SEED: seed}, slopes)),
    )


def _switch(cases: Mapping[Builtin, ir.Block], dtype: DType) -> ir.Block:
    """Yields what the named built-in's case does, and zero for any other."""
    branches, found = [], ir.cast(ir.ZERO, dtype)
    for builtin, case in cases.items():
        name = f"is_{builtin.name if builtin.name.isidentifier() else 'operator'}"
        test = ir.Read(_NAME, name, DType.bool, ir.Field.EQUALS, builtin.name)
        otherwise, found = ir.Block((), (found,)), ir.Var("value", dtype)
        branches.append(ir.If(test, case, otherwise, (found,)))
    return ir.Block(tuple(branches), (found,))
