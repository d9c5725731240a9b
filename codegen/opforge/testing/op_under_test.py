"""An op under test: what it was generated from, and its compiled forms."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from opforge import ir
from opforge.compiled import CheckedOp, CompositeOp, PointwiseOp, ShapedOp
from opforge.frontend import inputs
from opforge.ir.programs import Choice, Program
from opforge.properties.determinism import CallGraph, Pass, Source, calls
from opforge.spec.declarations import KEY, Library, Promotion
from opforge.spec.dtypes import UNGROUPED, DType
from opforge.spec.schema import Kind, Schema
from opforge.testing.tensors import (
    Arguments,
    as_tensors,
    leaves,
    mapped,
    torch_dtype,
    twin,
)


@dataclass(frozen=True, eq=False)
class Variant:
    """One compiled kernel, or a composite at one dtype."""

    subject: OpUnderTest
    types: tuple[DType, ...]
    """Those of the op's dtype variables, as the arguments have them."""
    choices: Mapping[str, Choice] = field(default_factory=dict)
    code: ir.Function | Program | None = None
    declared: Mapping[str, DType] = field(default_factory=dict)
    """The dtype of each tensor of a shaped kernel, and some of a pointwise op."""

    def dtype(self, name: str = "") -> DType:
        """That of a tensor, or else of the op's first variable."""
        return self.declared.get(name, self.types[0])

    def converted(self, name: str, value: Any, stated: DType | None = None) -> Any:
        """An argument in its dtype. Unless that is stated, indices stay integers."""
        dtype = stated or self.dtype(name)
        is_open = self.subject.is_composite and not stated

        def convert(x: Tensor) -> Tensor:
            stays = is_open and x.is_floating_point() != dtype.is_float
            return x if stays else x.to(torch_dtype(dtype))

        return mapped(convert, value)


@dataclass(frozen=True, eq=False)
class Typing:
    """The variants of an op that have the same dtypes."""

    subject: OpUnderTest
    dtypes: tuple[DType, ...]
    variants: list[Variant]

    def __str__(self) -> str:
        return "-".join(dtype.torch_name for dtype in self.dtypes)

    @property
    def precision(self) -> int:
        """The bits of its narrowest float, or 0 if it has none."""
        return min((dtype.bits for dtype in self.dtypes if dtype.is_float), default=0)


class OpUnderTest:
    def __init__(self, library: Library, checked: CheckedOp, graph: CallGraph) -> None:
        self.library = library
        self.checked = checked
        self._graph = graph
        self.op = checked.op
        self.parameters = {each.name: each for each in self.op.schema.arguments}
        self.tensors = [each.name for each in self.op.schema.tensors]
        self.written = [each.name for each in self.op.schema.written]
        # The written arguments count as results, after the op's own.
        self.results = [each.name for each in self.op.schema.results] + self.written
        self.is_pointwise = isinstance(checked, PointwiseOp)
        self.is_composite = isinstance(checked, CompositeOp)
        self.has_entry = self.op in library.derivatives
        self.rules = inputs.read(self.op)
        # For a private op, the public ones that reach it.
        self.callers: list[OpUnderTest] = []

    @cached_property
    def typings(self) -> list[Typing]:
        """The most precise come first."""
        found: dict[tuple[DType, ...], list[Variant]] = {}
        for variant in self._variants():
            found.setdefault(variant.types, []).append(variant)
        every = [Typing(self, *each) for each in found.items()]
        return sorted(every, key=lambda t: (-t.precision, -t.dtypes[0].bits))

    def _variants(self) -> Iterator[Variant]:
        op, names = self.op, list(self.parameters)
        if isinstance(self.checked, PointwiseOp):
            promotes = op.promotion is Promotion.INT_TO_FLOAT
            for each in self.checked.forward.variants:
                choices = {names[at]: choice for at, choice in each.case.choices}
                if each.case.dtype.is_float or not promotes:
                    yield Variant(
                        self, (each.case.dtype,), choices, each.function, op.declared
                    )
                if each.case.dtype is DType.f32 and promotes:
                    yield Variant(
                        self, (DType.i32,), choices, each.function, op.declared
                    )
        elif isinstance(self.checked, ShapedOp):
            for shaped in self.checked.kernel.variants:
                choices = {names[at]: choice for at, choice in shaped.choices}
                declared = {b.name: shaped.dtype(b) for b in shaped.program.buffers}
                types = tuple(shaped.types.values())
                yield Variant(self, types, choices, shaped.program, declared)
        else:
            usual = (dtype for dtype in DType if dtype not in UNGROUPED)
            for dtype in op.types[0].dtypes if op.declares_types else usual:
                yield Variant(self, (dtype,))

    @property
    def differentiable(self) -> list[str]:
        """The arguments that have a gradient if they are floats."""
        results = self.op.schema.results
        has_reals = any(each.kind in (Kind.FLOAT, Kind.SCALAR) for each in results)
        if not self.op.grad_order or self.written or has_reals:
            return []
        if not any(each.is_tensor for each in results):
            return []
        entry = self.library.entry(self.op)
        tensors = entry.covered
        if not (self.is_composite and self.has_entry):
            tensors += entry.unstated
        return [name for name, each in self.parameters.items() if each in tensors]

    def with_gradients(self, arguments: Arguments) -> list[str]:
        """Those that have one in this call."""
        given = ((name, leaves(arguments[name])) for name in self.differentiable)
        return [n for n, xs in given if xs and all(x.is_floating_point() for x in xs)]

    def is_reproducible(self, which: Pass, device: str) -> bool:
        """For a given key, if it draws."""
        causes = self._graph.causes(self.op.name, which)
        return all(c.device != device or c.source is Source.GENERATOR for c in causes)

    def invariant_sizes(self, which: Pass, device: str) -> list[str]:
        """Those along which a shaped kernel is said to be batch invariant."""
        if not isinstance(self.checked, ShapedOp):
            return []
        return self._graph.invariant_sizes(self.op.name, which, device)

    @cached_property
    def calls_random_ops(self) -> bool:
        causes = self._graph.causes(self.op.name, Pass.FORWARD)
        return self.is_composite and any(c.source is Source.GENERATOR for c in causes)

    def reseed(self) -> None:
        """Ahead of a composite's call, or its body's, so that both draw alike."""
        if self.calls_random_ops:
            torch.manual_seed(0)

    def overload(self, schema: Schema) -> Any:
        if any(each.name == KEY for each in schema.arguments):
            schema = self.op.registered(schema)
        packet = getattr(getattr(torch.ops, self.library.name), schema.name)
        return getattr(packet, schema.overload or "default")

    def call(self, arguments: Arguments) -> list[Tensor]:
        """The results of the op's own form. It writes to copies of the arguments."""
        schema = (self.op if KEY in arguments else self.op.public).schema
        self.reseed()
        own = self.targets(arguments)
        return self.outputs(self.overload(schema)(**arguments | own), own)

    def targets(self, arguments: Arguments) -> Arguments:
        return {name: mapped(twin, arguments[name]) for name in self.written}

    def outputs(self, returned: Any, targets: Arguments) -> list[Tensor]:
        """What a call has given and written. One that does neither has a stand-in."""
        schema = self.op.schema
        if schema.handed_back and schema.results:
            pairs = zip(schema.returns, returned, strict=True)
            returned = [value for result, value in pairs if not result.is_written]
        fresh = as_tensors(returned) if schema.results else []
        return fresh + leaves(targets) if self.results else [torch.zeros(())]

    def given_results(self, arguments: Arguments) -> list[str]:
        """Without the written arguments that are None."""
        return [name for name in self.results if arguments.get(name, name) is not None]


def ops_under_test(library: Library, ops: Sequence[CheckedOp]) -> list[OpUnderTest]:
    """Those that the author declared. Derived ops are tested as their gradients."""
    graph = CallGraph(calls(ops))
    found = [OpUnderTest(library, c, graph) for c in ops if c.op in library.ops]
    private = {each.op.name: each for each in found if each.op.name.startswith("_")}
    for caller in (each for each in found if each.op.name not in private):
        steps = (step for which in Pass for step in graph.steps(caller.op.name, which))
        for name in private.keys() & {step.op for step in steps}:
            private[name].callers.append(caller)
    return found
