"""Calls of torch's functions and of the library's ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opforge.frontend.composite import ir, sharing, table, types
from opforge.frontend.composite.context import Context
from opforge.frontend.composite.records import Owner, TorchFunction
from opforge.frontend.composite.signatures import Argument, Slot, choose
from opforge.frontend.values import LoweringError
from opforge.spec import forms
from opforge.spec.declarations import BodyKind, Op
from opforge.spec.diagnostics import suggestion
from opforge.spec.schema import Parameter

# torch takes NumPy's names for these arguments too.
_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}


def overloads(owner: Owner, name: str) -> list[TorchFunction]:
    if found := table.records(owner, name):
        return found
    hint = suggestion(name, table.FUNCTIONS)
    if name in table.FUNCTIONS:
        hint = f"; call it as torch.{name}(...)"
    elif name.endswith("_"):
        hint = "; tensors cannot be changed in place here"
    elif name in ("item", "tolist"):
        hint = "; a tensor's values cannot become numbers here"
    what = "tensor method" if owner is Owner.TENSOR else "torch function"
    raise LoweringError(f"'{name}' is not a {what} that opforge has{hint}")


def call_method(context: Context, name: str, *arguments: ir.Expr) -> ir.Call:
    return call_torch(context, overloads(Owner.TENSOR, name), arguments, {})


def call_torch(
    context: Context,
    functions: Sequence[TorchFunction],
    arguments: Sequence[Argument],
    keywords: Mapping[str, ir.Expr],
) -> ir.Call:
    named = {_SYNONYMS.get(word, word): value for word, value in keywords.items()}
    if len(named) < len(keywords):
        raise LoweringError("an argument is given twice, under both of its names")
    name, candidates = functions[0].name, ((each, each.slots) for each in functions)
    function, values = choose(context.converter, name, candidates, arguments, named)
    given = list(zip((slot.annotation for slot in function.slots), values, strict=True))
    read = [value for kind, value in given if kind != "Like"]
    context.uses.functions.append(function)
    context.uses.indices |= ir.origins(*(v for kind, v in given if kind == "Index"))
    if name == "detach":
        context.uses.detached |= ir.origins(*values)
    origins = frozenset() if name.endswith("_like") else ir.origins(*read)
    if name in table.STEEP:
        origins |= {ir.STEEP}
    viewed, result = ir.shares(*read) - {sharing.MAY_BE_NUMBER}, function.result
    shares = viewed if name in table.VIEWS else sharing.of_result(result)
    spelling, operands = function.spelling, tuple(values)
    return ir.Call(spelling, operands, type=result, origins=origins, shares=shares)


def call_op(
    context: Context,
    name: str,
    arguments: Sequence[Argument],
    keywords: Mapping[str, ir.Expr],
) -> ir.Expr:
    if all(op.schema.written for op in context.environment.library.overloads[name]):
        message = (
            f"'{name}' writes to its arguments, which code on whole tensors cannot"
        )
        raise LoweringError(f"{message}; call it from Python")
    candidates = (
        ((op, form.schema), list(map(Slot.of, form.schema.arguments)))
        for op in context.environment.library.overloads[name]
        for form in forms.forms(op.public)
        if form.mode is forms.Mode.FUNCTIONAL
    )
    found, values = choose(context.converter, name, candidates, arguments, keywords)
    op, schema = found
    context.uses.ops.append(op)
    if op.unkeyed and context.seeds:
        raise LoweringError(
            f"'{name}' would draw other random numbers here than the forward did; "
            "leave this derivative to be derived, or have the op return what it drew"
        )
    given = list(zip(op.public.schema.arguments, values, strict=True))
    for parameter, value in given:
        if parameter.is_tensor:
            _note_use(context, op, parameter, value)
    results = tuple(map(types.of_parameter, schema.results))
    kind = results[0] if len(results) == 1 else types.TupleOf(results)
    call = ir.call("ops::{callee}.call<{T}>({*})", kind, *values)
    call.callee = schema
    bases = [value for parameter, value in given if parameter.alias]
    return sharing.having(call, ir.shares(*bases) if bases else sharing.of_result(kind))


def _note_use(context: Context, op: Op, parameter: Parameter, value: ir.Expr) -> None:
    """Notes whether an op may take a tensor as an index, or give it no gradient."""
    library, is_pointwise = context.environment.library, op.kind is BodyKind.POINTWISE
    entry, floats = library.entry(op), context.environment.floats.get(op, ())
    has_floats = any(result.name in floats for result in op.schema.results)
    is_float = has_floats and parameter.name in floats
    can_derive = op.can_be_differentiated if is_pointwise else is_float
    is_derived = can_derive and parameter in entry.unstated
    has_gradient = is_derived or parameter in entry.covered
    is_index = not has_gradient and not is_pointwise
    is_detached = not has_gradient or bool(entry.constant_results)
    if op.kind is BodyKind.COMPOSITE:
        inside = context.composite(op).uses
        is_index = parameter.name in inside.indices
        if op not in library.derivatives:
            is_detached = parameter.name in inside.detached
    if is_index:
        context.uses.indices |= value.origins
    if is_detached:
        context.uses.detached |= value.origins
