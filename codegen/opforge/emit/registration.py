"""What the dispatcher is told about each op. Nothing here depends on a body."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opforge.emit import cpp
from opforge.frontend.composite.derivatives import TensorDerivatives
from opforge.ir.plans import Cut, Uncut
from opforge.ir.programs import Derivatives, Gradient, Refusal
from opforge.spec import forms
from opforge.spec.declarations import Op, Promotion
from opforge.spec.dtypes import DType
from opforge.spec.schema import Schema


@dataclass(frozen=True)
class Symbols:
    """The C++ names of one op's functions."""

    describer: str
    kernel: str
    backward: str
    tangents: str
    shapes: str
    handwritten: str

    @staticmethod
    def of(op: Op, names: cpp.Names) -> Symbols:
        suffixes = ("op", "kernel", "backward", "tangents", "shapes", "handwritten")
        return Symbols(*(names.fresh(f"{op.name}_{suffix}") for suffix in suffixes))


@dataclass(frozen=True)
class FormView:
    schema: str
    mode: str
    functional: int
    backward: str | None
    member: int | None


@dataclass(frozen=True)
class DerivativeView:
    gradients: tuple[Gradient, ...]
    constant_results: tuple[int, ...]
    backward: str
    tangents: str | None
    tangent_results: tuple[int, ...]


@dataclass(frozen=True)
class FormulaView:
    function: str
    targets: tuple[int, ...]
    saves: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class FormulasView:
    """The derivative of an op that is not pointwise."""

    backward: tuple[FormulaView, ...]
    forward: tuple[FormulaView, ...]
    rules: TensorDerivatives


@dataclass(frozen=True)
class ResidualsView:
    """Of a forward that saves, or else of the backward that takes them."""

    results: tuple[int, ...]
    forward: str
    """The schema of the private op that gives them."""
    is_forward: bool
    added: int = 0
    optional: int = 0
    cuts: Sequence[str] = ()


@dataclass(frozen=True)
class OpView:
    name: str
    body: str
    describer: str
    kernel: str
    shapes: str
    symbolic: tuple[int, ...]
    arguments: int
    results: int
    operands: tuple[int, ...]
    target: int
    dtypes: tuple[DType, ...]
    promotion: str
    autocast: str
    forms: tuple[FormView, ...]
    node_name: str
    grad_order: int
    derivative: DerivativeView | None
    formulas: FormulasView | None
    bases: tuple[int | None, ...]
    replaces: str | None
    handwritten: dict[str, str]
    """By device, the function that gives its kernel."""
    cuts: list[str]
    written: tuple[int, ...]
    returns: tuple[int, ...]
    """Empty unless it returns a written argument."""
    declared: tuple[DType | None, ...]
    """By position. Empty unless it declares a dtype."""
    unkeyed: tuple[str, ...]
    """If it has a key, the public schema of each form."""
    refusal: Refusal | None = None
    residuals: ResidualsView | None = None
    may_be_sparse: bool = False
    has_atomics: bool = False
    draws: bool = False
    waits: bool = False
    """These three follow from its callees, so they are filled in last."""


def view(
    op: Op,
    derivatives: Derivatives | None,
    symbols: Symbols,
    formulas: FormulasView | None = None,
    cuts: Sequence[Cut] = (),
) -> OpView:
    schema, every = op.schema, forms.every_form(op)
    schemas = [form.schema for form in every]
    positions = schema.arguments + schema.results
    return OpView(
        schema.name,
        op.kind.value,
        symbols.describer,
        symbols.kernel,
        symbols.shapes,
        op.symbolic_arguments,
        len(schema.arguments),
        len(schema.results),
        tuple(map(schema.arguments.index, schema.tensors)),
        (
            schema.arguments.index(forms.target(schema))
            if forms.required_tensors(schema)
            else 0
        ),
        op.types[0].dtypes,
        "standard" if op.promotion is Promotion.DEFAULT else op.promotion.value,
        op.autocast.value if op.autocast else "none",
        tuple(
            FormView(
                str(op.registered(form.schema)),
                form.mode.value,
                schemas.index(form.functional),
                (
                    _backward_schema(form.schema)
                    if derivatives
                    and form.mode is forms.Mode.FUNCTIONAL
                    and not form.member
                    else None
                ),
                every.index(form.member) if form.member else None,
            )
            for form in every
        ),
        _node_name(op),
        op.grad_order,
        _derivative(op, derivatives, symbols) if derivatives else None,
        formulas,
        forms.bases(schema) if any(r.alias for r in schema.results) else (),
        op.replaces,
        {kernel.device: symbols.handwritten for kernel in op.handwritten},
        [cut_row(cut, len(schema.arguments + schema.results)) for cut in cuts],
        tuple(map(schema.arguments.index, schema.written)),
        forms.returned_positions(schema) if schema.handed_back else (),
        tuple(op.declared.get(each.name) for each in positions if op.declared),
        tuple(str(form.schema) for form in forms.every_form(op.public) if op.unkeyed),
    )


def cut_row(cut: Cut, slots: int) -> str:
    places = (cut.get(slot, Uncut.WHOLE) for slot in range(slots))
    words = (f"of::k{p.value.title()}" if isinstance(p, Uncut) else p for p in places)
    return f"{{{', '.join(map(str, words))}}}"


def _node_name(op: Op) -> str:
    return (
        "".join(w[:1].upper() + w[1:] for w in op.schema.name.split("_")) + "Backward"
    )


def _derivative(op: Op, derivatives: Derivatives, symbols: Symbols) -> DerivativeView:
    results = [result.name for result in op.schema.results]
    tangents = derivatives.tangents
    return DerivativeView(
        derivatives.gradients,
        derivatives.constant_results,
        symbols.backward,
        symbols.tangents if tangents else None,
        tuple(map(results.index, tangents.results)) if tangents else (),
    )


def _backward_schema(schema: Schema) -> str:
    """See Note [The arguments of a derivative]."""
    taken = {parameter.name for parameter in schema.arguments + schema.results}

    def unused(name: str) -> str:
        return unused(f"{name}_") if name in taken else name

    values = [
        replace(p, optional=p.optional or p.is_tensor, has_default=False, named=True)
        for p in schema.arguments + schema.results
    ]
    arguments = [
        *map(str, values),
        *(f"Tensor? {unused(f'grad_{result.name}')}" for result in schema.results),
        f"bool[] {unused('wanted')}",
        f"ScalarType {unused('dtype')}",
    ]
    name = replace(schema, name=forms.backward_name(schema)).full_name
    return f"{name}({', '.join(arguments)}) -> Tensor[]"
