"""What the template needs of each Python function: signature, docstring and calls."""

from __future__ import annotations

import re
import textwrap
from dataclasses import dataclass, field

from opforge.spec import forms
from opforge.spec.declarations import Autogen, Library, Op, Promotion
from opforge.spec.forms import Form, Mode
from opforge.spec.schema import Kind, Parameter, Schema

_ANNOTATIONS = {
    Kind.TENSOR: "Tensor",
    Kind.SCALAR: "bool | int | float",
    Kind.SYMINT: "int",
}
_BUILTINS = re.compile(r"\b(bool|int|float|str|tuple|isinstance)\b")


@dataclass(frozen=True)
class Handle:
    name: str
    path: str


@dataclass(frozen=True)
class Branch:
    condition: str
    call: str


@dataclass(frozen=True)
class Function:
    name: str
    signature: str
    docstring: str
    branches: list[Branch]
    overloads: list[str] = field(default_factory=list)


class Module:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._words = {
            parameter.name for op in library.ops for parameter in op.schema.arguments
        } | set(library.overloads)
        self._taken = set(self._words)
        self.handles: list[Handle] = []
        self.functions: list[Function] = []
        for overloads in library.overloads.values():
            for is_inplace in (False, True):
                ops = [
                    o
                    for o in overloads
                    if Autogen.INPLACE in o.autogen or not is_inplace
                ]
                if len(ops) == 1:
                    self.functions.append(self._function(ops[0], is_inplace))
                elif ops:
                    self.functions.append(self._overloaded(ops, is_inplace))

    def _handle(self, *path: str) -> str:
        """An expression for the function that calls an overload."""
        name = "_".join(["", *path])
        while name in self._taken or name.startswith("__"):
            name = f"_op{name}"
        self._taken.add(name)
        self.handles.append(Handle(name, ".".join(path)))
        return f"{name}[_tracing()]"

    def _unshadowed(self, code: str) -> str:
        """Code in which built-ins are themselves, whatever the library has named."""
        return _BUILTINS.sub(
            lambda found: (
                f"_builtins.{found[0]}" if found[0] in self._words else found[0]
            ),
            code,
        )

    def _function(self, op: Op, is_inplace: bool) -> Function:
        every = _forms(op, is_inplace)
        # Each branch may assume that those before it did not apply.
        every.sort(key=lambda form: (form.number is None, form.mode is not Mode.OUT))
        branches = []
        for form in every:
            tests = ["out is not None"] if form.mode is Mode.OUT else []
            if form.number:
                is_tensor = self._unshadowed("isinstance")
                tests.insert(
                    0, f"not {is_tensor}({_name(op.schema, form.number)}, Tensor)"
                )
            branches.append(Branch(" and ".join(tests), self._call(op, form)))
        signature = self._signature(op, is_inplace)
        return Function(
            every[0].schema.name, signature, _docstring([op], is_inplace), branches
        )

    def _overloaded(self, ops: list[Op], is_inplace: bool) -> Function:
        """Several declarations of one name. torch picks among them."""
        name = _forms(ops[0], is_inplace)[0].schema.name
        renames = any(
            _name(op.schema, p) != p.name for op in ops for p in op.schema.tensors
        )
        keywords = '"self" if key == "input" else key' if renames else "key"
        is_given = 'key != "out" or value is not None'
        kwargs = f"{{{keywords}: value for key, value in kwargs.items() if {is_given}}}"
        return Function(
            name,
            "(*args: _typing.Any, **kwargs: _typing.Any) -> _typing.Any",
            _docstring(ops, is_inplace),
            [Branch("", f"{self._handle(name)}(*args, **{kwargs})")],
            [self._signature(op, is_inplace) for op in ops],
        )

    def _call(self, op: Op, form: Form) -> str:
        outs = forms.out_names(op.schema) if form.mode is Mode.OUT else ()
        words = []
        for argument in form.schema.arguments:
            value = _name(op.schema, argument)
            if argument.name in outs:
                value = "out" if len(outs) == 1 else f"out[{outs.index(argument.name)}]"
            words.append(f"{argument.name}={value}" if argument.keyword_only else value)
        handle = self._handle(form.schema.name, form.schema.overload or "default")
        return f"{handle}({', '.join(words)})"

    def _signature(self, op: Op, is_inplace: bool) -> str:
        every = _forms(op, is_inplace)
        numbers = [form.number for form in every]
        tensors = ", ".join("Tensor" for _ in op.schema.results)
        returned = self._unshadowed(f"tuple[{tensors}]" if "," in tensors else tensors)
        positional: list[str] = []
        keywords: list[str] = []
        for argument in every[0].schema.arguments:
            annotation = _ANNOTATIONS.get(argument.kind, argument.kind.value)
            if argument.is_list:
                single = f"{annotation} | " if argument.length else ""
                annotation = f"{single}_typing.Sequence[{annotation}]"
            if argument in numbers:
                annotation += f" | {_ANNOTATIONS[Kind.SCALAR]}"
            annotation = self._unshadowed(annotation + " | None" * argument.optional)
            default = f" = {argument.default!r}" if argument.has_default else ""
            text = f"{_name(op.schema, argument)}: {annotation}{default}"
            (keywords if argument.keyword_only else positional).append(text)
        if any(form.mode is Mode.OUT for form in every):
            keywords.append(f"out: {returned} | None = None")
        words = [*positional, "*", *keywords] if keywords else positional
        return f"({', '.join(words)}) -> {returned}"


def _forms(op: Op, is_inplace: bool) -> list[Form]:
    return [
        form for form in forms.forms(op) if (form.mode is Mode.INPLACE) == is_inplace
    ]


def _name(schema: Schema, argument: Parameter) -> str:
    """`self` is spelt `input`, as in torch, unless another argument has that name."""
    is_free = all(other.name != "input" for other in schema.arguments)
    return "input" if argument.name == "self" and is_free else argument.name


def _docstring(ops: list[Op], is_inplace: bool) -> str:
    parts = []
    for op in ops:
        target = _name(op.schema, forms.target(op.schema))
        inplace = f"`{op.schema.name}`, written into `{target}`."
        parts.append(
            inplace if is_inplace else op.doc or f"The pointwise op `{op.name}`."
        )
        dtypes = ", ".join(dtype.torch_name for dtype in op.types[0].dtypes)
        note = {
            Promotion.DEFAULT: "",
            Promotion.INT_TO_FLOAT: " Integers become the default float dtype.",
            Promotion.ALWAYS_BOOL: " The result is bool.",
        }[op.promotion]
        parts.append(
            textwrap.fill(
                f"Tensors broadcast, and promote to one of {dtypes}.{note}", 84
            )
        )
    text = re.sub(r'\\|"(?=""|$)', r"\\\g<0>", "\n\n".join(parts))
    text = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    return '"""' + textwrap.indent(text, "    ").lstrip() + '\n    """'
