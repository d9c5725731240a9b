"""The private op through which a recorded formula calls the built-ins on floats.

Under `create_graph=True` or `torch.func`, autograd differentiates a pointwise op's
gradient. With torch's own `sqrt` or `*` in it, the next order would have torch's
slopes, in which zero times infinity is NaN. This op has the slopes of the built-ins'
records, and its own gradient calls it again, so every order follows the same rules.

A library has one such op, which takes the built-in's name, so it compiles two kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from opforge import ir
from opforge.ir.builtins import Builtin, Domain, spelt
from opforge.ir.programs import Case, Derivatives, Gradient, Kernel, Variant
from opforge.spec import schema
from opforge.spec.declarations import BodyKind, Op, Promotion, TypeVariable
from opforge.spec.dtypes import DType
from opforge.spec.text import Text
from opforge.transform.autodiff import rules

_SOURCE = Text.standalone(
    "<built-ins>", "_opforge_builtin(Tensor a, Tensor b, Tensor c, str name) -> Tensor"
)
IDENTITY = Builtin(
    "identity", 1, Domain.FLOATS, lambda a: a, spelt("{0}"), slopes=("d",)
)
"""The runtime broadcasts an input with this."""

_DTYPES = (DType.f32, DType.f64)
# Positions among the arguments. See Note [The arguments of a derivative].
_OPERANDS, _NAME, _SEED, _FLAGS = (0, 1, 2), 3, 5, 6


def define(builtins: Sequence[Builtin]) -> tuple[Kernel, Derivatives]:
    """The op, for some built-ins. It ignores the operands that one does not take."""
    op = Op(
        schema.parse(_SOURCE),
        doc="",
        types=(TypeVariable("T", _DTYPES, _SOURCE.span),),
        kind=BodyKind.POINTWISE,
        body=_SOURCE,
        promotion=Promotion.DEFAULT,
        autogen=frozenset(),
        statics=(),
        autocast=None,
        reference=None,
        layouts={},
        declares_types=True,
    )
    forward, backward = [], []
    for dtype in _DTYPES:
        functions = _Functions(builtins, dtype)
        forward.append(Variant(Case(dtype, ()), functions.value()))
        backward.append(Variant(Case(dtype, ()), functions.gradients()))
    kernel = Kernel(op, ("grad_a", "grad_b", "grad_c"), tuple(backward))
    gradients = tuple(Gradient(at, _OPERANDS, None) for at in _OPERANDS)
    derivatives = Derivatives(gradients, (), kernel, kernel, None)
    return Kernel(op, ("result",), tuple(forward)), derivatives


class _Functions:
    def __init__(self, builtins: Sequence[Builtin], dtype: DType) -> None:
        self._builtins, self._dtype = builtins, dtype
        self._inputs = {at: ir.Var("abc"[at], dtype) for at in _OPERANDS}
        self._seed = ir.Var("grad", dtype)

    def value(self) -> ir.Function:
        body = self._switch(self._builtins, lambda b: ir.Block((), (self._call(b),)))
        return ir.Function(self._dtype, self._inputs, body)

    def gradients(self) -> ir.Function:
        branches = list(map(self._gradient, _OPERANDS))
        body = ir.Block(tuple(branches), tuple(b.results[0] for b in branches))
        return ir.Function(self._dtype, self._inputs | {_SEED: self._seed}, body)

    def _gradient(self, at: int) -> ir.If:
        def scaled(builtin: Builtin) -> ir.Block:
            builder = ir.Builder()
            builder.emit(let := ir.Let(ir.Var("y", self._dtype), self._call(builtin)))
            found = rules.apply_slope(builder, let, at, self._seed)
            return ir.Block(tuple(builder.statements), (found,))

        name = self._inputs[at].name
        differentiable = [
            b
            for b in self._builtins
            if at in rules.differentiable_operands(self._call(b))
        ]
        return ir.If(
            ir.Read(_FLAGS, f"wants_{name}", DType.bool, ir.Field.ITEM, at),
            self._switch(differentiable, scaled),
            ir.Block((), (ir.Undefined(self._dtype),)),
            (ir.Var(f"grad_{name}", self._dtype),),
        )

    def _call(self, builtin: Builtin) -> ir.Call:
        return ir.Call(builtin, tuple(self._inputs.values())[: builtin.arity])

    def _switch(
        self, builtins: Sequence[Builtin], case: Callable[[Builtin], ir.Block]
    ) -> ir.Block:
        """Yields what the named built-in's case does, and zero for any other."""
        branches, found = [], rules.zero(self._dtype)
        for builtin in builtins:
            name = f"is_{builtin.name if builtin.name.isidentifier() else 'operator'}"
            test = ir.Read(_NAME, name, DType.bool, ir.Field.EQUALS, builtin.name)
            otherwise, found = ir.Block((), (found,)), ir.Var("value", self._dtype)
            branches.append(ir.If(test, case(builtin), otherwise, (found,)))
        return ir.Block(tuple(branches), (found,))
