"""Calls of torch's functions and of the library's ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opforge.frontend.composite import ir, sharing, signatures, table, types
from opforge.frontend.composite.context import Context
from opforge.frontend.composite.records import Owner, TorchFunction
from opforge.frontend.composite.signatures import Argument
from opforge.frontend.environment import Environment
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


def call_method(context: Context, name: str, *arguments: ir.Expr) -> ir.Expr:
    return call_torch(context, overloads(Owner.TENSOR, name), arguments, {})


def call_torch(
    context: Context,
    functions: Sequence[TorchFunction],
    arguments: Sequence[Argument],
    keywords: Mapping[str, ir.Expr],
) -> ir.Expr:
    named = {_SYNONYMS.get(word, word): value for word, value in keywords.items()}
    if len(named) < len(keywords):
        raise LoweringError("an argument is given twice, under both of its names")
    function, values = signatures.choose(
        context.converter,
        functions[0].name,
        ((function, function.slots) for function in functions),
        arguments,
        named,
    )
    context.uses.functions.append(function)
    for annotation, value in zip(function.annotations, values, strict=True):
        if annotation == "Index":
            context.uses.indices |= ir.origins(value)
    if function.name == "detach":
        context.uses.detached |= ir.origins(*values)
    pairs = zip(function.slots, values, strict=True)
    read = [value for slot, value in pairs if slot.reads_data]
    origins = frozenset() if function.name.endswith("_like") else ir.origins(*read)
    call = ir.Call(function.spelling, tuple(values), function.result, origins)
    if function.name in table.VIEWS:
        return ir.sharing(call, ir.shares(*read) - {sharing.MAY_BE_NUMBER})
    return sharing.computed(ir.steep(call) if function.name in table.STEEP else call)


def call_op(
    context: Context,
    name: str,
    arguments: Sequence[Argument],
    keywords: Mapping[str, ir.Expr],
) -> ir.Expr:
    (op, schema), values = signatures.choose(
        context.converter,
        name,
        (
            ((op, form.schema), signatures.slots_of(form.schema))
            for op in context.environment.library.overloads[name]
            for form in forms.forms(op)
            if form.mode is forms.Mode.FUNCTIONAL
        ),
        arguments,
        keywords,
    )
    context.uses.ops.append(op)
    for parameter, value in zip(op.schema.arguments, values, strict=True):
        if parameter.is_tensor:
            _note_use(context, op, parameter, ir.origins(value))
    results = tuple(map(types.of_parameter, schema.results))
    returned = results[0] if len(results) == 1 else types.TupleOf(results)
    call = ir.Invoke(schema, tuple(values), returned)
    pairs = zip(schema.arguments, values, strict=True)
    bases = [value for parameter, value in pairs if parameter.alias]
    return ir.sharing(call, ir.shares(*bases)) if bases else sharing.computed(call)


def _is_derived(environment: Environment, op: Op, parameter: Parameter) -> bool:
    """Whether a tensor's gradient comes from the op's own body."""
    if parameter not in environment.library.unstated(op):
        return False
    if op.kind is BodyKind.POINTWISE:
        return op.can_be_differentiated
    floats = environment.floats.get(op, frozenset())
    return parameter.name in floats and any(r.name in floats for r in op.schema.results)


def _note_use(
    context: Context, op: Op, parameter: Parameter, origins: frozenset[str]
) -> None:
    library = context.environment.library
    entry = library.entry(op)
    is_derived = _is_derived(context.environment, op, parameter)
    has_gradient = is_derived or parameter in entry.covered
    is_index = not has_gradient and op.kind is not BodyKind.POINTWISE
    is_detached = not has_gradient or bool(entry.constant_results)
    if op.kind is BodyKind.COMPOSITE:
        inside = context.composite(op).uses
        is_index = parameter.name in inside.indices
        if op not in library.derivatives:
            is_detached = parameter.name in inside.detached
    if is_index:
        context.uses.indices |= origins
    if is_detached:
        context.uses.detached |= origins
