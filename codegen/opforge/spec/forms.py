"""The schemas of an op: its own, and those that `autogen` adds."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum

from opforge.spec.declarations import KEY, Autogen, BodyKind, Op
from opforge.spec.schema import Kind, Parameter, Schema


class Mode(Enum):
    FUNCTIONAL = "functional"
    INPLACE = "inplace"
    OUT = "out"
    MUTATING = "mutating"
    """The only form of an op that declares written arguments."""


@dataclass(frozen=True)
class Form:
    schema: Schema
    mode: Mode
    functional: Schema
    """The form with the same arguments that returns fresh tensors."""
    number: Parameter | None
    """The tensor that a Python number stands for."""
    member: Form | None = None
    """For a form over lists, the one that the tensors at each index follow."""


def every_form(op: Op) -> tuple[Form, ...]:
    return forms(op) + foreach_forms(op)


def foreach_forms(op: Op) -> tuple[Form, ...]:
    return tuple(
        Form(_over_lists(f.schema), f.mode, _over_lists(f.functional), f.number, f)
        for f in forms(op)
        if Autogen.FOREACH in op.autogen and f.mode is not Mode.OUT
    )


def forms(op: Op) -> tuple[Form, ...]:
    """Those that are not over lists."""
    if op.schema.written:
        return (Form(op.schema, Mode.MUTATING, op.schema, None),)
    numbers: list[Parameter | None] = [None]
    if Autogen.SCALAR in op.autogen:
        numbers += required_tensors(op.schema)
    found = []
    for number in numbers:
        base = _with_number(op.schema, number) if number else op.schema
        found.append(Form(base, Mode.FUNCTIONAL, base, number))
        if Autogen.INPLACE in op.autogen and number != target(op.schema):
            found.append(Form(_inplace(base, op.schema), Mode.INPLACE, base, number))
        if Autogen.OUT in op.autogen:
            found.append(Form(_out(base), Mode.OUT, base, number))
    return tuple(found)


def obstacle(form: Autogen, schema: Schema, kind: BodyKind) -> str | None:
    """Why an op cannot have a form, if it cannot."""
    is_fresh = not any(result.alias or result.is_list for result in schema.results)
    match form:
        case Autogen.FOREACH if kind is not BodyKind.POINTWISE:
            return "only a pointwise op has a 'foreach' form; call this one in a loop"
        case Autogen.INPLACE | Autogen.OUT | Autogen.SCALAR if schema.written:
            return f"'{form}' does not apply to an op that writes to its arguments"
        case Autogen.INPLACE if len(schema.results) != 1:
            return "only an op with one result has an in-place form"
        case Autogen.INPLACE | Autogen.OUT if not is_fresh:
            return f"an op that returns a view or a list has no '{form}' form"
        case Autogen.INPLACE if target(schema).is_list:
            return "the in-place form overwrites one tensor, not a list"
        case Autogen.SCALAR if kind is not BodyKind.POINTWISE:
            return "only a pointwise op has 'scalar' forms"
        case Autogen.SCALAR if len(required_tensors(schema)) < 2:
            return "'scalar' needs two or more tensors, so that one remains"
    return None


def required_tensors(schema: Schema) -> list[Parameter]:
    return [each for each in schema.tensors if not each.optional and each.name != KEY]


def target(schema: Schema) -> Parameter:
    """The tensor that the in-place form overwrites."""
    tensors = required_tensors(schema)
    return next((tensor for tensor in tensors if tensor.name == "self"), tensors[0])


def returned_positions(schema: Schema) -> tuple[int, ...]:
    """Of all that it returns. Positions count the arguments, then the results."""
    written = {each.alias: each for each in schema.written}
    declared = schema.arguments + schema.results
    return tuple(
        declared.index(written[each.alias] if each.is_written else each)
        for each in schema.returns
    )


def bases(schema: Schema) -> tuple[int | None, ...]:
    """For each result, the position of the argument that it is a view of."""
    marks = [a.alias.split()[0] if a.alias else "" for a in schema.arguments]
    return tuple(
        marks.index(result.alias) if result.alias and result.alias in marks else None
        for result in schema.results
    )


BACKWARD_SUFFIX = "_fused_backward"


def backward_name(schema: Schema) -> str:
    """The private op that runs an op's fused backward kernel."""
    return private_name(schema.name) + BACKWARD_SUFFIX


def private_name(name: str) -> str:
    """What the names of an op's own private ops start with.

    Never two underscores, which Python would mangle in the class that Inductor writes.
    """
    return f"_opforge{name}" if name.startswith("_") else f"_{name}"


def out_names(schema: Schema) -> tuple[str, ...]:
    if len(schema.results) == 1:
        return ("out",)
    return tuple(
        result.name if result.named else f"out{position}"
        for position, result in enumerate(schema.results)
    )


def _with_number(schema: Schema, number: Parameter) -> Schema:
    """Overloads are named as ATen's are: `Scalar`, `Scalar_Tensor` and so on."""
    kinds = ["Scalar" if t == number else "Tensor" for t in required_tensors(schema)]
    if kinds == ["Tensor", "Scalar"]:
        kinds = ["Scalar"]
    if schema.overload not in ("", "Tensor"):
        kinds.insert(0, schema.overload)
    arguments = tuple(
        replace(a, kind=Kind.SCALAR) if a == number else a for a in schema.arguments
    )
    return replace(schema, overload="_".join(kinds), arguments=arguments)


def _inplace(schema: Schema, declared: Schema) -> Schema:
    first = target(declared)
    rest = [argument for argument in schema.arguments if argument != first]
    return replace(
        schema,
        name=f"{schema.name}_",
        arguments=(replace(first, alias="a!", keyword_only=False), *rest),
        results=(replace(schema.results[0], alias="a!", named=False),),
    )


def _out(schema: Schema) -> Schema:
    results = tuple(
        replace(result, alias=f"{chr(ord('a') + position)}!", named=False)
        for position, result in enumerate(schema.results)
    )
    outs = tuple(
        replace(result, name=name, named=True, keyword_only=True)
        for result, name in zip(results, out_names(schema), strict=True)
    )
    return replace(
        schema,
        overload=f"{schema.overload}_out" if schema.overload else "out",
        arguments=schema.arguments + outs,
        results=results,
    )


def _over_lists(schema: Schema) -> Schema:
    """It returns nothing that it writes, and an empty list stands for None.

    The dispatcher does not look into a `Tensor[]?`, and a `Tensor[]` has no default.
    """
    arguments, may_default = list[Parameter](), True
    for each in reversed(schema.arguments):
        if each.is_tensor:
            each = replace(each, is_list=True, optional=False, has_default=False)
        if not each.keyword_only:
            may_default &= each.has_default
            each = replace(each, has_default=may_default)
        arguments.insert(0, each)
    results = (replace(r, is_list=True) for r in schema.results if not r.is_written)
    private, stem = schema.name.startswith("_"), schema.name.removeprefix("_")
    return replace(
        schema,
        name=f"{'_' * private}foreach_{stem}",
        arguments=tuple(arguments),
        results=tuple(results),
        handed_back=(),
    )


def masked_schema(schema: Schema) -> Schema:
    """That of the private form which runs only where a mask is not zero."""
    plain = (
        replace(a, keyword_only=False, has_default=False) for a in schema.arguments
    )
    mask = Parameter("_opforge_mask", Kind.TENSOR, schema.span)
    name = f"_opforge_masked_{schema.name}"
    return replace(schema, name=name, arguments=(*plain, mask))
