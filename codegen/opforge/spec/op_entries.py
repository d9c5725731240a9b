"""Reads one entry of the `ops` list."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from opforge.spec import declared_dtypes, forms, handwritten, schema_rules
from opforge.spec.declarations import (
    GRAD_ORDERS,
    Autogen,
    BodyKind,
    Op,
    Promotion,
    Static,
    TypeVariable,
)
from opforge.spec.diagnostics import AlreadyReported, Diagnostic, choices, suggestion
from opforge.spec.document import Node, Record
from opforge.spec.dtypes import FLOATS, GROUPS, DType
from opforge.spec.object_arguments import with_static_dtypes
from opforge.spec.schema import REDUCTIONS, Kind, Parameter, Schema, is_name
from opforge.spec.text import Text
from opforge.spec.torch_files import aten_schemas

_ATEN = re.compile(r"^(torch\.ops\.aten\.|aten::|aten\.)")
_STATIC_KINDS = (Kind.INT, Kind.SYMINT, Kind.FLOAT, Kind.BOOL, Kind.STR, Kind.DTYPE)
_NOT_WITH_WRITES = ("autocast", "handwritten")


def read_op(schema: Schema, entry: Record, folder: Path, library_order: int) -> Op:
    """The op of an entry. A key with an error counts as absent, where it can."""
    fields, read, kind = entry.fields, entry.read, _body_kind(schema, entry)
    if schema.written:
        _refuse_beside_writes(entry, kind)
    # Autograd follows the calls inside a composite that writes.
    writing_order = max(GRAD_ORDERS) if kind is BodyKind.COMPOSITE else 0
    floats = (TypeVariable("T", FLOATS, schema.span),)
    types = (read("types", _types) or ()) if "types" in fields else floats
    # These keys are read first, so that a fault in the schema hides none of theirs.
    make_op = partial(
        Op,
        doc=read("doc", _doc) or "",
        promotion=entry.word("promote", Promotion.DEFAULT),
        statics=read("static", _statics, schema, kind) or (),
        autocast=entry.word("autocast", None),
        reference=read("reference", Node.text),
        layouts=read("layout", _layouts, schema) or {},
        declares_types="types" in fields,
        inputs=read("inputs", _texts) or (),
        bench=read("bench", _texts) or (),
        allows_atomics=entry.word("accumulate", "") == "atomic",
        replaces=read("replaces", _replaced, schema),
        handwritten=read("handwritten", handwritten.read, folder) or (),
        grad_order=(
            writing_order if schema.written else entry.word("grad_order", library_order)
        ),
    )
    if fault := next(schema_rules.faults(schema, kind, types), None):
        raise Diagnostic(*fault)
    autogen = read("autogen", _autogen, schema, kind) or frozenset()
    if Autogen.FOREACH in autogen and "handwritten" in fields:
        message = "a hand-written kernel takes no lists; leave out 'foreach', or this"
        raise Diagnostic(fields["handwritten"].key.span, message)
    if kind not in fields:
        advice = "give it one under 'pointwise', 'kernel' or 'composite'"
        raise Diagnostic(schema.span, f"'{schema.full_name}' has no body; {advice}")
    body = fields[kind].text("a body")
    if not types:
        raise AlreadyReported
    op = make_op(schema, types=types, kind=kind, body=body, autogen=autogen)
    has_floats = any(dtype.is_float for dtype in types[0].dtypes)
    if op.promotion is Promotion.INT_TO_FLOAT and not has_floats:
        message = "int_to_float needs a float among the op's types"
        entry.report.add(fields["promote"].span, message)
    op = op if kind is BodyKind.COMPOSITE else with_static_dtypes(op)
    return _with_declared_dtypes(op) if kind is BodyKind.POINTWISE else op


def _with_declared_dtypes(op: Op) -> Op:
    [variable], schema = op.types, op.schema
    declared = declared_dtypes.read(schema, op.body, variable.name)
    promoting = [t for t in forms.required_tensors(schema) if t.name not in declared]
    if not promoting and not op.declares_types:
        real = DType.f64 if DType.f64 in declared.values() else DType.f32
        variable = replace(variable, dtypes=(real,))
    if not promoting and len(variable.dtypes) > 1:
        message = f"no required tensor has the dtype '{variable.name}', so no call"
        raise Diagnostic(variable.span, f"{message} can choose it; list only one")
    is_real = any(dtype.is_float for dtype in declared.values())
    op = replace(op, declared=declared, types=(variable,))
    has_integers = not all(dtype.is_float for dtype in variable.dtypes)
    if is_real and has_integers and op.grad_order and op.can_be_differentiated:
        message = f"declared floats have derivatives only if '{variable.name}' is one"
        advice = "list only floats, or give the op 'grad_order: 0'"
        raise Diagnostic(variable.span, f"{message}; {advice}")
    return op


def _body_kind(schema: Schema, entry: Record) -> BodyKind:
    given = [BodyKind(key) for key in entry.fields if key in tuple(BodyKind)]
    kind = given[0] if given else BodyKind.POINTWISE
    if len(given) > 1:
        message = f"'{schema.full_name}' already has a body, under '{kind}'"
        raise Diagnostic(entry.fields[given[1]].key.span, message)
    for key, node in entry.fields.items():
        if given and kind not in entry.table[key].bodies:
            entry.report.add(node.key.span, f"'{key}' does not apply to a {kind} op")
    return kind


def _refuse_beside_writes(entry: Record, kind: BodyKind) -> None:
    keys = _NOT_WITH_WRITES + ("grad_order",) * (kind is BodyKind.COMPOSITE)
    for key in (key for key in keys if key in entry.fields):
        message = f"'{key}' does not apply to an op that writes to its arguments"
        raise Diagnostic(entry.fields[key].key.span, f"{message}; leave it out")
    if entry.word("grad_order", 0):
        message = "an op that writes to its arguments has no derivative"
        raise Diagnostic(entry.fields["grad_order"].span, f"{message}; leave this out")


def _doc(node: Node) -> str:
    return "" if node.is_empty else node.text().value.strip()


def _texts(node: Node) -> tuple[Text, ...]:
    return tuple(map(Node.text, node.one_or_more()))


def _types(node: Node) -> tuple[TypeVariable, ...]:
    variables: dict[str, TypeVariable] = {}
    for name, value in node.fields().items():
        if not is_name(name) or name in GROUPS:
            raise Diagnostic(value.key.span, f"'{name}' cannot name a dtype variable")
        listed: set[DType] = set()
        follows: list[str] = []
        for item in value.one_or_more():
            word = item.text("a dtype").value.removeprefix("torch.")
            if word in variables:
                follows.append(word)
            elif word in GROUPS:
                listed.update(GROUPS[word])
            else:
                short = ["floats", "ints", *map(str, DType)]
                hint = suggestion(word, GROUPS) or choices(word, short)
                raise Diagnostic(item.span, f"unknown dtype '{word}'{hint}")
        every = listed.union(*(variables[word].dtypes for word in follows))
        if not every:
            raise Diagnostic(value.span, f"'{name}' needs at least one dtype")
        dtypes, own = (tuple(d for d in DType if d in some) for some in (every, listed))
        variables[name] = TypeVariable(name, dtypes, value.key.span, (*follows,), own)
    if not variables:
        raise Diagnostic(node.span, "'types' needs a variable, such as {T: floats}")
    return tuple(variables.values())


def _autogen(node: Node, schema: Schema, kind: BodyKind) -> frozenset[Autogen]:
    wanted = {item.word(Autogen, "form"): item for item in node.one_or_more()}
    for form, item in wanted.items():
        if any(result.optional or not result.is_tensor for result in schema.results):
            message = f"only an op that always returns tensors has an '{form}' form"
            raise Diagnostic(item.span, message)
        if form is Autogen.INPLACE and not forms.required_tensors(schema):
            raise Diagnostic(item.span, "the in-place form needs a Tensor to overwrite")
        if obstacle := forms.obstacle(form, schema, kind):
            raise Diagnostic(item.span, obstacle)
    for argument in schema.arguments:
        if Autogen.OUT in wanted and argument.name in ("out", *forms.out_names(schema)):
            message = f"the out= form needs the name '{argument.name}'; rename this"
            raise Diagnostic(argument.span, message)
    return frozenset(wanted)


def _layouts(node: Node, schema: Schema) -> dict[str, str]:
    fields = node.fields([result.name for result in schema.results])
    tensors = [tensor.name for tensor in schema.tensors]
    return {name: n.word(tensors, "tensor argument") for name, n in fields.items()}


def _statics(node: Node, schema: Schema, kind: BodyKind) -> tuple[Static, ...]:
    arguments = {argument.name: argument for argument in schema.arguments}
    statics = []
    for name, value in node.fields().items():
        span = value.key.span
        if name not in arguments and kind is not BodyKind.KERNEL:
            message = f"'{schema.full_name}' has no argument '{name}'"
            raise Diagnostic(span, message + suggestion(name, arguments))
        # Whether a kernel has a size of this name is known once its body is read.
        argument = arguments.get(name, Parameter(name, Kind.INT, span))
        if argument.is_list or argument.kind not in _STATIC_KINDS:
            message = (
                "only an int, float, bool, str or ScalarType argument can be static"
            )
            raise Diagnostic(span, message)
        texts = [item.text("a static value") for item in value.one_or_more()]
        if not texts:
            raise Diagnostic(value.span, f"'{name}' needs at least one value")
        # A quoted "any" is the string.
        is_open = argument.kind is not Kind.DTYPE
        fixed = [t for t in texts if t.value != "any" or t.style or not is_open]
        values = dict.fromkeys(_static_value(text, argument) for text in fixed)
        statics.append(Static(name, tuple(values), len(fixed) < len(texts), span))
    return tuple(statics)


def _static_value(text: Text, argument: Parameter) -> bool | int | float | str:
    word = text.value
    with suppress(ValueError):
        match argument.kind:
            case Kind.BOOL if word.lower() in ("true", "false"):
                return word.lower() == "true"
            case Kind.FLOAT if math.isfinite(float(word)):
                return float(word)
            case Kind.DTYPE:
                [dtype] = GROUPS.get(word.removeprefix("torch."), ())
                return dtype.torch_name
            case Kind.INT if word in REDUCTIONS:
                return REDUCTIONS[word]
            case Kind.INT | Kind.SYMINT if argument.accepts(int(word, 0)):
                return int(word, 0)
            case Kind.STR:
                return word
    message = f"'{word}' is not a value of {argument.kind.value} {argument.name}"
    raise Diagnostic(text.span, message)


def _replaced(node: Node, schema: Schema) -> str:
    """The name of the ATen op, without its namespace or an overload."""
    name = _ATEN.sub("", node.text().value).partition(".")[0]
    if not (theirs := aten_schemas().get(name)):
        hint = suggestion(name, aten_schemas())
        raise Diagnostic(node.span, f"ATen has no op '{name}'{hint}")
    if _signature(str(schema)) not in map(_signature, theirs):
        needs = f"the arguments and results of {' or '.join(theirs)}"
        message = f"to replace '{name}', '{schema.full_name}' needs {needs}"
        raise Diagnostic(node.span, message)
    return name


def _signature(schema: str) -> tuple[str, str]:
    """Without what no call can tell: defaults, lengths and the names of results."""
    arguments, _, results = schema[schema.index("(") :].rpartition(" -> ")
    arguments = re.sub(r"=(\[[^]]*\]|[^,)]*)|(?<=\[)\d+", "", arguments)
    return arguments.replace("SymInt", "int"), re.sub(r"(?<!,) \w+", "", results)
