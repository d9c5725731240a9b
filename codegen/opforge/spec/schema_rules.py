"""What an op's schema must be like, beyond being well formed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

from opforge.spec import forms
from opforge.spec.declarations import BodyKind, TypeVariable
from opforge.spec.diagnostics import Span
from opforge.spec.schema import Kind, Schema

# A CUDA kernel's parameters hold every tensor's strides, and have a fixed size.
MAX_TENSORS = 12
# The most that torch's dispatcher takes.
MAX_ARGUMENTS = 64

# The generated package, or torch.ops, gives these names another meaning.
_RESERVED_NAMES = """
    synchronize name torch Tensor annotations DETERMINISM
    _builtins _typing _Library _library _runtime _dir _callers _tracing
"""
_RESERVED_OVERLOADS = ("default", "op", "overloads", "op_overloads")

_Faults: TypeAlias = Iterator[tuple[Span, str]]


def faults(schema: Schema, kind: BodyKind, types: tuple[TypeVariable, ...]) -> _Faults:
    """The place and the message of each. Later ones may follow from the first."""
    span = schema.span
    if schema.name.endswith("__"):
        yield span, "a name cannot end in '__'"
    if schema.name.endswith("_") and not schema.written:
        advice = "use 'autogen: [inplace]', or mark what it writes as Tensor(a!)"
        yield span, f"a name that ends in '_' is an in-place form; {advice}"
    if (
        schema.name in _RESERVED_NAMES.split()
        or schema.name.endswith(forms.BACKWARD_SUFFIX)
        or schema.overload in _RESERVED_OVERLOADS
        or schema.overload.startswith("_")
    ):
        yield span, f"the name '{schema.full_name}' is reserved"
    # `out=` adds the results. A fused backward also adds gradients, and two more.
    results = len(schema.results)
    most = MAX_ARGUMENTS - (2 * results + 2 if kind is BodyKind.POINTWISE else results)
    if len(schema.arguments) > most:
        reason = f"torch allows {MAX_ARGUMENTS} and its other forms need the rest"
        yield span, f"this op takes at most {most} arguments, since {reason}"
    is_composite = kind is BodyKind.COMPOSITE
    yield from _composite(schema) if is_composite else _compiled(schema, kind, types)
    yield from _handed_back(schema)
    if not is_composite and not (
        forms.required_tensors(schema) and (results or schema.written)
    ):
        message = "takes at least one Tensor, and returns or writes at least one"
        yield span, f"a {kind} op {message}; a composite need not"


def _handed_back(schema: Schema) -> _Faults:
    for _, returned in schema.handed_back:
        marked = [each for each in schema.written if each.alias == returned.alias]
        if len(marked) != 1 or returned.alias == "!":
            message = "to return a written argument, give both a mark of their own"
            yield returned.span, f"{message}, as in 'f(Tensor(a!) x) -> Tensor(a!)'"
        elif any(each.optional or each.is_list for each in (returned, *marked)):
            yield returned.span, "a written argument that is returned is a plain Tensor"


def _compiled(
    schema: Schema, kind: BodyKind, types: tuple[TypeVariable, ...]
) -> _Faults:
    if len(types) > 1 and kind is BodyKind.POINTWISE:
        message = "a pointwise op has one dtype variable, which all inputs promote to"
        yield types[1].span, message
    for parameter in schema.arguments + schema.results:
        if parameter.alias and not parameter.is_written:
            advice = "mark an argument that it writes as Tensor(a!)"
            yield parameter.span, f"a {kind} op returns no views; {advice}"
        if parameter.is_tensor and parameter.is_list:
            yield parameter.span, f"a {kind} op has no lists of tensors"
        if any(parameter.name == variable.name for variable in types):
            message = f"'{parameter.name}' is already the op's dtype variable"
            yield parameter.span, message
    for result in schema.results:
        if not result.is_tensor or (result.optional and kind is BodyKind.POINTWISE):
            advice = "a composite can return others"
            yield result.span, f"each result of a {kind} op is a Tensor; {advice}"
    if len(schema.tensors + schema.results) > MAX_TENSORS:
        message = f"an op has at most {MAX_TENSORS} tensors, its results included"
        yield schema.span, message


def _composite(schema: Schema) -> _Faults:
    for each in schema.arguments + schema.results:
        if each.is_tensor and each.is_list and (each.optional or each.length):
            yield each.span, "a list of tensors is a plain Tensor[], or a Tensor?[]"
    bases = forms.bases(schema)
    for result, base in zip(schema.results, bases, strict=True):
        if result.has_gaps or (result.alias and result.optional):
            yield result.span, "neither a view nor an item of a list can be None here"
        if result.kind in (Kind.LAYOUT, Kind.MEMORY_FORMAT, Kind.GENERATOR):
            yield result.span, f"an op cannot return a {result.kind.value}"
        if result.alias and base is None:
            mark = f"Tensor({result.alias})"
            yield result.span, f"no argument is marked {mark} for this to be a view of"
    for position, argument in enumerate(schema.arguments):
        is_base = position in bases and not (argument.is_list or argument.optional)
        if argument.alias and not is_base and not argument.is_written:
            rule = "only one plain Tensor, of which a result is a view, has each mark"
            yield argument.span, rule
