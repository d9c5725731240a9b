"""Calls of torch's functions and of the library's ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opforge.frontend.composite import aten_table, ir, sharing, table, types, writes
from opforge.frontend.composite.context import Context
from opforge.frontend.composite.conversions import unpacked
from opforge.frontend.composite.records import Owner, TorchFunction
from opforge.frontend.composite.signatures import Argument, Slot, choose
from opforge.frontend.values import LoweringError
from opforge.spec import forms
from opforge.spec.declarations import BodyKind, Op
from opforge.spec.diagnostics import suggestion
from opforge.spec.schema import Parameter

# torch takes NumPy's names for these arguments too.
_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}
_INDICES = ("Index", "Indices")


def overloads(owner: Owner, name: str) -> list[TorchFunction]:
    if found := aten_table.records(owner, name):
        return found
    hint = suggestion(name, table.FUNCTIONS)
    if aten_table.records(Owner.TORCH, name):
        hint = f"; call it as torch.{name}(...)"
    elif name.endswith("_"):
        hint = "; compute the new value, and write it with x.copy_(value)"
    elif name == "tolist":
        hint = "; read one number at a time, with item()"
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
    context.uses.indices |= ir.origins(*(v for kind, v in given if kind in _INDICES))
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
    block: ir.Block,
    name: str,
    arguments: Sequence[Argument],
    keywords: Mapping[str, ir.Expr],
) -> ir.Expr:
    """One that writes, or returns nothing, becomes a statement of the block."""
    candidates = (
        ((op, form.schema), list(map(Slot.of, form.schema.arguments)))
        for op in context.environment.library.callees[name]
        for form in forms.forms(op.public)
        if form.schema.name == name
    )
    found, values = choose(context.converter, name, candidates, arguments, keywords)
    op, schema = found
    context.uses.ops.append(op)
    if op.unkeyed and context.seeds:
        raise LoweringError(
            f"'{name}' would draw other random numbers here than the forward did; "
            "leave this derivative to be derived, or have the op return what it drew"
        )
    # An in-place form takes its target first.
    named = dict(zip((each.name for each in schema.arguments), values, strict=True))
    given = [(each, named[each.name]) for each in op.public.schema.arguments]
    for parameter, value in given:
        if parameter.is_tensor:
            _note_use(context, op, parameter, value)
    targets: dict[str | None, ir.Expr] = {}
    for at, parameter in enumerate(schema.arguments):
        if parameter.is_written:
            writes.note(context, values[at], values)
            values[at] = ir.let(block, parameter.name, values[at])
            targets[parameter.alias] = values[at]
    results = tuple(map(types.of_parameter, schema.returns))
    kind = results[0] if len(results) == 1 else types.TupleOf(results)
    call = ir.call("ops::{callee}.call<{T}>({*})", kind, *values)
    call.callee = schema
    bases = [value for p, value in given if p.alias and not p.is_written]
    made = sharing.having(call, ir.shares(*bases) if bases else sharing.of_result(kind))
    if results and not targets:
        return made
    if all(each.is_written for each in schema.returns):
        block.append(made)
        context.writes.append((frozenset(), frozenset()))
        items = [targets[each.alias] for each in schema.returns]
    else:
        held = ir.let(block, "results", made)
        parts = unpacked(block, held) if results[1:] else (held,)
        pairs = zip(schema.returns, parts, strict=True)
        items = [targets[p.alias] if p.is_written else part for p, part in pairs]
    return ir.pack(*items) if items[1:] else items[0] if items else ir.NONE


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
