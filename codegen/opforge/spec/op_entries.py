"""Reads one entry of the `ops` list."""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import Enum
from functools import partial
from pathlib import Path
from typing import TypeVar

from opforge.spec import aten, forms, handwritten, keys
from opforge.spec.declarations import (
    MAX_GRAD_ORDER,
    Autocast,
    Autogen,
    BodyKind,
    Op,
    Promotion,
    Static,
    TypeVariable,
)
from opforge.spec.diagnostics import (
    AlreadyReported,
    Diagnostic,
    Report,
    choices,
    suggestion,
)
from opforge.spec.document import Field, Node
from opforge.spec.dtypes import FLOATS, GROUPS, DType
from opforge.spec.schema import Kind, Parameter, Schema, is_name

# A CUDA kernel's parameters hold every tensor's strides, and have a fixed size.
MAX_TENSORS = 12
# The most that torch's dispatcher takes.
MAX_ARGUMENTS = 64

# The generated package, or torch.ops, gives these names another meaning.
_RESERVED_NAMES = (
    *("synchronize", "name", "torch", "Tensor", "annotations"),
    *("_builtins", "_typing", "_Library", "_library", "_runtime", "_dir"),
    *("_callers", "_tracing", "DETERMINISM"),
)
_RESERVED_OVERLOADS = ("default", "op", "overloads", "op_overloads")

_T = TypeVar("_T")
_E = TypeVar("_E", bound=Enum)


def read_op(
    schema: Schema,
    fields: dict[str, Field],
    folder: Path,
    library_order: int,
    report: Report,
) -> Op:
    """The op of an entry. A key with an error counts as absent, where it can."""

    def optional(key: str, read: Callable[[Node], _T]) -> _T | None:
        if key in fields:
            with report.recovering():
                return read(fields[key].value)
        return None

    kind = _body_kind(schema, fields, report)
    floats = (TypeVariable("T", FLOATS, schema.span),)
    types = (optional("types", _types) or ()) if "types" in fields else floats
    promote = optional("promote", partial(_member, Promotion, "promotion"))
    promotion = promote or Promotion.DEFAULT
    autocast = optional("autocast", partial(_member, Autocast, "autocast policy"))
    doc = optional("doc", _doc) or ""
    reference = optional("reference", lambda node: node.text("'reference'"))
    inputs = optional("inputs", lambda n: [i.text("'inputs'") for i in n.one_or_more()])
    statics = optional("static", lambda node: _statics(node, schema, kind)) or ()
    layouts = optional("layout", lambda node: _layouts(node, schema)) or {}
    order = optional("accumulate", lambda n: n.word("way to accumulate", ["atomic"]))
    _check_name(schema)
    _check_count(schema, kind)
    if kind is BodyKind.COMPOSITE:
        _check_composite(schema)
    else:
        _check_compiled(schema, types, kind)
    autogen = optional("autogen", lambda n: _autogen(n, schema, kind)) or frozenset()
    if kind.value not in fields:
        message = (
            f"'{schema.full_name}' has no body; "
            "give it one under 'pointwise', 'kernel' or 'composite'"
        )
        raise Diagnostic(schema.span, message)
    body = fields[kind.value].value.text("a body")
    if not types:
        raise AlreadyReported
    op = Op(
        schema=schema,
        doc=doc,
        types=types,
        kind=kind,
        body=body,
        promotion=promotion,
        autogen=autogen,
        statics=statics,
        autocast=autocast,
        reference=reference,
        layouts=layouts,
        declares_types="types" in fields,
        inputs=tuple(inputs or ()),
        grad_order=grad_order(fields, library_order, report),
        allows_atomics=order == "atomic",
        replaces=optional("replaces", lambda node: aten.replaced(node, schema)),
        handwritten=optional("handwritten", lambda n: handwritten.read(n, folder))
        or (),
    )
    if promotion is Promotion.INT_TO_FLOAT and not op.can_be_differentiated:
        message = "int_to_float needs a float among the op's types"
        report.add(fields["promote"].value.span, message)
    return op


def grad_order(fields: dict[str, Field], default: int, report: Report) -> int:
    """That of an op's entry or of ops.yaml."""
    if "grad_order" in fields:
        with report.recovering():
            orders = [str(order) for order in range(MAX_GRAD_ORDER + 1)]
            node = fields["grad_order"].value
            if (order := node.text("'grad_order'").value) in orders:
                return int(order)
            message = (
                f"unknown grad_order '{order}'; expected one of {', '.join(orders)}"
            )
            raise Diagnostic(node.span, message)
    return default


def _body_kind(schema: Schema, fields: dict[str, Field], report: Report) -> BodyKind:
    given = [BodyKind(key) for key in fields if key in {k.value for k in BodyKind}]
    if len(given) > 1:
        message = f"'{schema.full_name}' already has a body, under '{given[0].value}'"
        raise Diagnostic(fields[given[1].value].key.span, message)
    for key, field in fields.items():
        if given and given[0] not in keys.OP[key].bodies:
            message = f"'{key}' does not apply to a {given[0].value} op"
            report.add(field.key.span, message)
    return given[0] if given else BodyKind.POINTWISE


def _doc(node: Node) -> str:
    return "" if node.is_empty else node.text("'doc'").value.strip()


def _member(enum: type[_E], what: str, node: Node) -> _E:
    return enum(node.word(what, [member.value for member in enum]))


def _check_name(schema: Schema) -> None:
    if schema.name.endswith("_"):
        message = (
            "a name that ends in '_' is an in-place form; use 'autogen: [inplace]'"
        )
        raise Diagnostic(schema.span, message)
    if (
        schema.name in _RESERVED_NAMES
        or schema.name.endswith(forms.BACKWARD_SUFFIX)
        or schema.overload in _RESERVED_OVERLOADS
        or schema.overload.startswith("_")
    ):
        raise Diagnostic(schema.span, f"the name '{schema.full_name}' is reserved")


def _check_count(schema: Schema, kind: BodyKind) -> None:
    """`out=` adds the results. A fused backward also adds gradients, and two more."""
    results = len(schema.results)
    most = MAX_ARGUMENTS - (2 * results + 2 if kind is BodyKind.POINTWISE else results)
    if len(schema.arguments) > most:
        message = (
            f"this op takes at most {most} arguments, "
            f"since torch allows {MAX_ARGUMENTS} and its other forms need the rest"
        )
        raise Diagnostic(schema.span, message)


def _check_compiled(
    schema: Schema, types: tuple[TypeVariable, ...], kind: BodyKind
) -> None:
    """What pointwise and kernel ops ask of their schemas."""
    subject = f"a {kind.value} op"
    if len(types) > 1 and kind is BodyKind.POINTWISE:
        message = "a pointwise op has one dtype variable, which all inputs promote to"
        raise Diagnostic(types[1].span, message)
    for parameter in schema.arguments + schema.results:
        if parameter.alias:
            message = (
                f"{subject} returns fresh tensors; "
                "'autogen: [inplace, out]' adds the forms that write to arguments"
            )
            raise Diagnostic(parameter.span, message)
        if parameter.is_tensor and parameter.is_list:
            raise Diagnostic(parameter.span, f"{subject} has no lists of tensors")
        if any(parameter.name == variable.name for variable in types):
            message = f"'{parameter.name}' is already the op's dtype variable"
            raise Diagnostic(parameter.span, message)
    for result in schema.results:
        if not result.is_tensor or result.optional:
            raise Diagnostic(result.span, f"each result of {subject} is a Tensor")
    if not forms.required_tensors(schema) or not schema.results:
        message = f"{subject} takes at least one Tensor and returns at least one"
        raise Diagnostic(schema.span, message)
    if len(schema.tensors + schema.results) > MAX_TENSORS:
        message = f"an op has at most {MAX_TENSORS} tensors, its results included"
        raise Diagnostic(schema.span, message)


def _check_composite(schema: Schema) -> None:
    for parameter in schema.arguments + schema.results:
        if "!" in (parameter.alias or ""):
            message = (
                "a composite op does not write to its arguments; "
                "'autogen: [inplace, out]' adds the forms that do"
            )
            raise Diagnostic(parameter.span, message)
        if (
            parameter.is_tensor
            and parameter.is_list
            and (parameter.optional or parameter.length)
        ):
            raise Diagnostic(parameter.span, "a list of tensors is a plain Tensor[]")
    bases = forms.bases(schema)
    for result, base in zip(schema.results, bases, strict=True):
        if not result.is_tensor or result.optional:
            message = "each result of a composite op is a Tensor or a Tensor[]"
            raise Diagnostic(result.span, message)
        if result.alias and base is None:
            message = (
                f"no argument is marked Tensor({result.alias}) for this to be a view of"
            )
            raise Diagnostic(result.span, message)
    for position, argument in enumerate(schema.arguments):
        if argument.alias and (
            position not in bases or argument.is_list or argument.optional
        ):
            message = (
                "only one plain Tensor, of which a result is a view, has each mark"
            )
            raise Diagnostic(argument.span, message)
    if not forms.required_tensors(schema) or not schema.results:
        message = "a composite op takes at least one Tensor and returns at least one"
        raise Diagnostic(schema.span, message)


def _types(node: Node) -> tuple[TypeVariable, ...]:
    variables: dict[str, TypeVariable] = {}
    for name, field in node.fields("'types'").items():
        if not is_name(name) or name in GROUPS:
            raise Diagnostic(field.key.span, f"'{name}' cannot name a dtype variable")
        dtypes: set[DType] = set()
        follows: list[str] = []
        for item in field.value.one_or_more():
            word = item.text("a dtype").value.removeprefix("torch.")
            if word in variables:
                follows.append(word)
            elif word in GROUPS:
                dtypes.update(GROUPS[word])
            else:
                listed = ["floats", "ints", *map(str, DType)]
                hint = suggestion(word, GROUPS) or choices(word, listed)
                raise Diagnostic(item.span, f"unknown dtype '{word}'{hint}")
        listed_dtypes = tuple(dtypes)
        dtypes.update(*(variables[word].dtypes for word in follows))
        if not dtypes:
            raise Diagnostic(field.value.span, f"'{name}' needs at least one dtype")
        ordered = tuple(dtype for dtype in DType if dtype in dtypes)
        variables[name] = TypeVariable(
            name, ordered, field.key.span, tuple(follows), listed_dtypes
        )
    if not variables:
        raise Diagnostic(node.span, "'types' needs a variable, such as {T: floats}")
    return tuple(variables.values())


def _autogen(node: Node, schema: Schema, kind: BodyKind) -> frozenset[Autogen]:
    wanted = {_member(Autogen, "form", item): item for item in node.one_or_more()}
    if Autogen.INPLACE in wanted and len(schema.results) != 1:
        message = "only an op with one result has an in-place form"
        raise Diagnostic(wanted[Autogen.INPLACE].span, message)
    for form in (form for form in wanted if form is not Autogen.SCALAR):
        if any(result.alias or result.is_list for result in schema.results):
            message = f"an op that returns a view or a list has no '{form.value}' form"
            raise Diagnostic(wanted[form].span, message)
    if Autogen.INPLACE in wanted and forms.target(schema).is_list:
        message = "the in-place form overwrites one tensor, not a list"
        raise Diagnostic(wanted[Autogen.INPLACE].span, message)
    if Autogen.SCALAR in wanted and kind is not BodyKind.POINTWISE:
        message = "only a pointwise op has 'scalar' forms"
        raise Diagnostic(wanted[Autogen.SCALAR].span, message)
    if Autogen.SCALAR in wanted and len(forms.required_tensors(schema)) < 2:
        message = "'scalar' needs two or more tensors, so that one remains"
        raise Diagnostic(wanted[Autogen.SCALAR].span, message)
    for argument in schema.arguments:
        if Autogen.OUT in wanted and argument.name in ("out", *forms.out_names(schema)):
            message = f"the out= form needs the name '{argument.name}'; rename this"
            raise Diagnostic(argument.span, message)
    return frozenset(wanted)


def _layouts(node: Node, schema: Schema) -> dict[str, str]:
    results = [result.name for result in schema.results]
    tensors = [tensor.name for tensor in schema.tensors]
    fields = node.fields("'layout'", results)
    return {
        name: f.value.word("tensor argument", tensors) for name, f in fields.items()
    }


def _statics(node: Node, schema: Schema, kind: BodyKind) -> tuple[Static, ...]:
    arguments = {argument.name: argument for argument in schema.arguments}
    statics = []
    for name, field in node.fields("'static'").items():
        if name not in arguments and kind is not BodyKind.KERNEL:
            hint = suggestion(name, arguments)
            message = f"'{schema.full_name}' has no argument '{name}'{hint}"
            raise Diagnostic(field.key.span, message)
        # Whether a kernel has a size of this name is known once its body is read.
        argument = arguments.get(name, Parameter(name, Kind.INT, field.key.span))
        if argument.is_list or argument.kind in (Kind.TENSOR, Kind.SCALAR):
            message = "only an int, float, bool or str argument can be static"
            raise Diagnostic(field.key.span, message)
        items = field.value.one_or_more()
        if not items:
            raise Diagnostic(field.value.span, f"'{name}' needs at least one value")
        fixed = [item for item in items if not _is_any(item)]
        values = dict.fromkeys(_static_value(item, argument) for item in fixed)
        others = len(fixed) < len(items)
        statics.append(Static(name, tuple(values), others, field.key.span))
    return tuple(statics)


def _is_any(node: Node) -> bool:
    """A quoted "any" is the string."""
    text = node.text("a static value")
    return text.value == "any" and text.style is None


def _static_value(node: Node, argument: Parameter) -> bool | int | float | str:
    word = node.text("a static value").value
    try:
        match argument.kind:
            case Kind.BOOL:
                return {"true": True, "false": False}[word.lower()]
            case Kind.FLOAT if math.isfinite(float(word)):
                return float(word)
            case Kind.INT | Kind.SYMINT if argument.accepts(int(word, 0)):
                return int(word, 0)
            case Kind.STR:
                return word
    except (KeyError, ValueError):
        pass
    message = f"'{word}' is not a value of {argument.kind.value} {argument.name}"
    raise Diagnostic(node.span, message)
