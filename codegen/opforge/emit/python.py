"""What the template needs of each Python function: signature, docstring and calls."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from opforge.emit import verdicts
from opforge.emit.reference import description, foreach_note, python_name
from opforge.properties.determinism import CallGraph
from opforge.spec import forms
from opforge.spec.declarations import Autogen, BodyKind, Library, Op
from opforge.spec.forms import Form, Mode
from opforge.spec.schema import OBJECTS, Kind, Parameter, Schema

_ANNOTATIONS = {
    Kind.TENSOR: "Tensor",
    Kind.SCALAR: "bool | int | float",
    Kind.SYMINT: "int",
    **{kind: f"torch.{name}" for kind, name in OBJECTS.items()},
    Kind.DEVICE: "torch.device | str",
}
# What the template itself defines. A handle or an alias must not take its place.
_GLOBALS = {
    *("_builtins", "_typing", "_tracing", "_call_overloaded", "_callers"),
    *("_Library", "_library", "_runtime", "_REPRODUCIBLE", "_export_as_aten"),
    *("_Fallback", "_REPLACED"),
    "_bind_foreach",
    *("_PACKAGE", "_listed", "_Override", "_override", "_tag_compile_caches"),
    *("_keep_in_place", "_call_foreach", "_trace_lists", "_with_dtypes"),
}
# See Note [Writes in traced programs].
_WRITERS = {Mode.INPLACE: "inplace", Mode.MUTATING: "write"}
_ANY_CALL = "(*args: _typing.Any, **kwargs: _typing.Any) -> _typing.Any"
_BUILTINS = re.compile(r"\b(bool|int|float|str|list|tuple|type|isinstance)\b")
# A string that can take double quotes, any other string, or an exponent's plus sign.
_REPR = re.compile(r"""'([^'"\\]*)'|('(?:\\.|[^'])*'|"[^"]*")|\+""")


@dataclass(frozen=True)
class Function:
    name: str
    signature: str
    docstring: str
    branches: list[tuple[str, str]]
    """Each call, after its condition if it has one."""
    overloads: list[str] = field(default_factory=list)
    uses_listed: bool = False


class Module:
    def __init__(self, library: Library, graph: CallGraph) -> None:
        self.name, self._graph = library.name, graph
        self.reproducible = _literal(verdicts.of(graph, ()))
        self.determinism = {
            name: _literal(verdicts.of(graph, ops))
            for name, ops in library.overloads.items()
        }
        self.replaced = {
            form.schema.full_name: op.replaces
            for op in library.ops
            for form in forms.forms(op)
            if op.replaces and form.mode in (Mode.FUNCTIONAL, Mode.MUTATING)
        }
        self.writers = {
            op.registered(form.schema).full_name: _WRITERS[form.mode]
            for op in library.ops
            if op.kind is not BodyKind.COMPOSITE and not op.handwritten
            for form in forms.forms(op)
            if form.mode in _WRITERS
        }
        # For each form over lists, its member's name and the kind of its writer.
        traced = {
            f"{self.name}::{op.registered(form.schema).full_name}": (
                f"{self.name}::{op.registered(form.member.schema).full_name}",
                "" if form.schema.results else _WRITERS[form.mode],
            )
            for op in library.ops
            for form in forms.foreach_forms(op)
            if form.member
        }
        self.foreach = _literal(traced) if traced else ""
        self.has_overloads = any(ops[1:] for ops in library.overloads.values())
        self.has_foreach_overloads = any(
            sum(Autogen.FOREACH in op.autogen for op in ops) > 1
            for ops in library.overloads.values()
        )
        self._words = {a.name for op in library.ops for a in op.schema.arguments}
        self._words.update(library.overloads)
        self._taken = self._words | _GLOBALS
        self.aliases: dict[str, str] = {}
        """Second names for the module's globals that some argument hides."""
        self.handles: dict[str, str] = {}
        """The globals that hold what calls an overload, with its path in torch.ops."""
        self.returns_dtypes = False
        self.functions: list[Function] = []
        for declared in library.overloads.values():
            overloads = [op.public for op in declared]
            inplace = [op for op in overloads if Autogen.INPLACE in op.autogen]
            for ops, is_inplace in ((overloads, False), (inplace, True)):
                if len(ops) == 1:
                    self.functions.append(self._function(ops[0], is_inplace))
                elif ops:
                    self.functions.append(self._overloaded(ops, is_inplace))
                if ops := [op for op in ops if Autogen.FOREACH in op.autogen]:
                    self.functions.append(self._foreach(ops, is_inplace))
        self.public = [f.name for f in self.functions if not f.name.startswith("_")]

    def _handle(self, *path: str) -> str:
        name = self._unused("_".join(["", *path]))
        self.handles[name] = ".".join(path)
        return name

    def _unused(self, name: str) -> str:
        while name in self._taken or name.startswith("__"):
            name = f"_op{name}"
        self._taken.add(name)
        return name

    def _global(self, name: str) -> str:
        if name in self._words and name not in self.aliases:
            self.aliases[name] = self._unused(f"_own_{name.lstrip('_')}")
        return self.aliases.get(name, name)

    def _unshadowed(self, code: str) -> str:
        """Code in which built-ins are themselves, whatever the library has named."""
        for name in self._words.intersection(_BUILTINS.findall(code)):
            code = re.sub(rf"\b{name}\b", f"{self._global('_builtins')}.{name}", code)
        return code

    def _function(self, op: Op, is_inplace: bool) -> Function:
        every = _forms(op, is_inplace)
        # Each branch may assume that those before it did not apply.
        every.sort(key=lambda form: (form.number is None, form.mode is not Mode.OUT))
        branches = []
        for form in every:
            tests = ["out is not None"] if form.mode is Mode.OUT else []
            if form.number:
                test, tensor = self._unshadowed("isinstance"), self._global("Tensor")
                number = python_name(op.schema, form.number)
                tests.insert(0, f"not {test}({number}, {tensor})")
            handle = self._handle(form.schema.name, form.schema.overload or "default")
            if not tests:
                branches += self._without_defaults(op, form, handle)
            callee = f"{handle}[{self._global('_tracing')}()]"
            call = self._call(op, form, callee, form.schema.arguments)
            branches.append((" and ".join(tests), call))
        return Function(
            every[0].schema.name,
            self._signature(op, is_inplace),
            self._docstring([op], is_inplace),
            branches,
            uses_listed=any(argument.length for argument in op.schema.arguments),
        )

    def _without_defaults(
        self, op: Op, form: Form, handle: str
    ) -> list[tuple[str, str]]:
        """torch.ops fills a default in much faster than it converts the same value."""
        arguments = form.schema.arguments
        last = list(takewhile(_has_plain_default, reversed(arguments)))[::-1]
        if not last:
            return []
        # While tracing, a comparison would specialise a symbolic number.
        tests = [f"not {self._global('_tracing')}()"]
        for argument in last:
            name, default = python_name(op.schema, argument), argument.default
            if default is None or isinstance(default, bool):
                tests.append(f"{name} is {default}")
            else:
                type_of, kind = map(self._unshadowed, ("type", type(default).__name__))
                tests.append(f"{type_of}({name}) is {kind}")
                tests.append(f"{name} == {_literal(default)}")
        call = self._call(op, form, f"{handle}[False]", arguments[: -len(last)])
        return [(" and ".join(tests), call)]

    def _overloaded(self, ops: list[Op], is_inplace: bool) -> Function:
        """Several declarations of one name. torch picks among them."""
        name = _forms(ops[0], is_inplace)[0].schema.name
        spellings = list(dict.fromkeys(map(_spelling, ops)))
        given = f"{self._handle(name)}, {_literal(spellings)}, args, kwargs"
        if lists := _lists([form for op in ops for form in _forms(op, is_inplace)]):
            given += f", lists={_literal(lists)}"
        call = f"{self._global('_call_overloaded')}({given})"
        return Function(
            name,
            _ANY_CALL,
            self._docstring(ops, is_inplace),
            [("", self._with_dtypes(ops, call))],
            [self._signature(op, is_inplace) for op in ops],
        )

    def _foreach(self, ops: list[Op], is_inplace: bool) -> Function:
        """torch picks among the declarations, and among their scalar forms."""
        every = [form for op in ops for form in _forms(op, is_inplace, True)]
        signatures = [self._signature(op, is_inplace, True) for op in ops]
        schema = every[0].schema
        if ops[1:]:
            declared = ", ".join(_declaration(form) for form in every)
            given = f"*{self._global('_bind_foreach')}([{declared}], args, kwargs)"
        else:
            names = [(python_name(schema, a), a) for a in schema.arguments]
            args = ", ".join(name for name, a in names if not a.keyword_only)
            kwargs = ", ".join(
                f'"{name}": {name}' for name, a in names if a.keyword_only
            )
            tensors = tuple(
                name if a.keyword_only else at
                for at, (name, a) in enumerate(names)
                if a.is_tensor
            )
            given = f"[{args}], {{{kwargs}}}, tensors={_literal(tensors)}"
        spellings = list(dict.fromkeys((_spelling(op)[0], ()) for op in ops))
        given = f"{self._handle(schema.name)}, {_literal(spellings)}, {given}"
        if lists := _lists(every):
            given += f", lists={_literal(lists)}"
        note = foreach_note(_forms(ops[0], is_inplace)[0].schema.name)
        return Function(
            schema.name,
            _ANY_CALL if ops[1:] else signatures[0],
            '"""' + textwrap.indent(note, "    ").lstrip() + '\n    """',
            [("", f"{self._global('_call_foreach')}({given})")],
            signatures if ops[1:] else [],
        )

    def _with_dtypes(self, ops: list[Op], call: str) -> str:
        """Converts the results that are dtypes, where all the overloads agree."""
        flags, *others = {
            tuple(r.kind is Kind.DTYPE for r in op.schema.returns) for op in ops
        }
        if others or not any(flags):
            return call
        self.returns_dtypes = True
        places = [str(at) for at, flag in enumerate(flags) if flag and flags[1:]]
        return f"{self._global('_with_dtypes')}({', '.join([call, *places])})"

    def _docstring(self, ops: list[Op], is_inplace: bool) -> str:
        text = description(ops, self._graph, is_inplace)
        text = re.sub(r'\\|"(?=""|$)', r"\\\g<0>", text)
        text = "".join(
            c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text
        )
        text = re.sub(" +$", "", text, flags=re.MULTILINE)
        return '"""' + textwrap.indent(text, "    ").lstrip() + '\n    """'

    def _call(
        self, op: Op, form: Form, callee: str, arguments: Sequence[Parameter]
    ) -> str:
        outs = forms.out_names(op.schema) if form.mode is Mode.OUT else ()
        words = []
        for argument in arguments:
            value = python_name(op.schema, argument)
            if argument.name in outs:
                value = "out" if len(outs) == 1 else f"out[{outs.index(argument.name)}]"
            elif argument.length:
                value = f"{self._global('_listed')}({value})"
            words.append(f"{argument.name}={value}" if argument.keyword_only else value)
        call = self._with_dtypes([op], f"{callee}({', '.join(words)})")
        # torch.ops returns a list where torch's own functions return a tuple.
        returns = op.schema.returns
        is_list = len(returns) == 1 and returns[0].is_list and not returns[0].optional
        return f"{self._unshadowed('tuple')}({call})" if is_list else call

    def _signature(self, op: Op, is_inplace: bool, is_foreach: bool = False) -> str:
        every = _forms(op, is_inplace, is_foreach)
        numbers = [form.number for form in every]
        returned = self._unshadowed(_returned(every[0].schema))
        positional: list[str] = []
        keywords: list[str] = []
        for argument in (every[0].member or every[0]).schema.arguments:
            annotation = _item(argument)
            if is_foreach and argument.is_tensor:
                single = "" if argument.is_written else "Tensor | "
                annotation = f"{single}_typing.Iterable[Tensor]"
            if argument.is_list:
                single = f"{annotation} | " if argument.length else ""
                annotation = f"{single}_typing.Sequence[{annotation}]"
            if argument in numbers:
                annotation += f" | {_ANNOTATIONS[Kind.SCALAR]}"
            annotation = self._unshadowed(annotation + " | None" * argument.optional)
            default = f" = {_default(argument)}" if argument.has_default else ""
            text = f"{python_name(op.schema, argument)}: {annotation}{default}"
            (keywords if argument.keyword_only else positional).append(text)
        if any(form.mode is Mode.OUT for form in every):
            keywords.append(f"out: {returned} | None = None")
        words = [*positional, "*", *keywords] if keywords else positional
        return f"({', '.join(words)}) -> {returned}"


def _literal(value: object) -> str:
    """Its `repr`, with black's quotes and exponents."""
    return _REPR.sub(lambda m: m[2] or "" if m[1] is None else f'"{m[1]}"', repr(value))


def _default(argument: Parameter) -> str:
    is_object = argument.kind in OBJECTS and argument.default
    return f"torch.{argument.default}" if is_object else _literal(argument.default)


def _forms(op: Op, is_inplace: bool, is_foreach: bool = False) -> list[Form]:
    every = forms.foreach_forms(op) if is_foreach else forms.forms(op)
    return [form for form in every if (form.mode is Mode.INPLACE) == is_inplace]


def _declaration(form: Form) -> str:
    """See `Declaration` in the runtime's foreach.py."""
    schema = (form.member or form).schema
    named = {python_name(schema, each): each for each in schema.arguments}
    positional = [name for name, each in named.items() if not each.keyword_only]
    kinds = {name: each.is_tensor for name, each in named.items()}
    defaults = (
        f'"{name}": {_default(a)}' for name, a in named.items() if a.has_default
    )
    return f"({_literal(positional)}, {_literal(kinds)}, {{{', '.join(defaults)}}})"


def _lists(every: Sequence[Form]) -> tuple[int | str, ...]:
    """The positions and names at which a number can only stand for a list."""
    found: dict[int | str, list[Parameter]] = {}
    for form in every:
        for position, argument in enumerate(form.schema.arguments):
            found.setdefault(python_name(form.schema, argument), []).append(argument)
            if not argument.keyword_only:
                found.setdefault(position, []).append(argument)
    return tuple(
        place
        for place, arguments in found.items()
        if any(a.length for a in arguments)
        and all(a.is_list or a.kind in (Kind.TENSOR, Kind.STR) for a in arguments)
    )


def _has_plain_default(argument: Parameter) -> bool:
    """Whether a value of its default's type that equals it can be left out."""
    default = argument.default
    is_compound = argument.is_list or argument.kind in OBJECTS
    if not argument.has_default or (is_compound and default is not None):
        return False
    if isinstance(default, float):
        return default != 0 and math.isfinite(default)  # -0.0 equals 0.0.
    return default.isalnum() if isinstance(default, str) else True


def _returned(schema: Schema) -> str:
    if not schema.returns:
        return "None"
    sequence = "list[{}]" if schema.returns[1:] else "tuple[{}, ...]"
    results = [
        (sequence if r.is_list else "{}").format(_item(r)) + " | None" * r.optional
        for r in schema.returns
    ]
    return f"tuple[{', '.join(results)}]" if results[1:] else results[0]


def _item(parameter: Parameter) -> str:
    """The annotation of a value that is present, or of each item of a list."""
    own = _ANNOTATIONS.get(parameter.kind, parameter.kind.value)
    return own + " | None" * parameter.has_gaps


def _spelling(op: Op) -> tuple[bool, tuple[str, ...]]:
    """See `Spelling` in the runtime's calling.py."""
    arguments = op.schema.arguments
    renames = any(python_name(op.schema, each) != each.name for each in arguments)
    has_own_out = any(each.name == "out" for each in arguments)
    return renames, () if has_own_out else forms.out_names(op.schema)
