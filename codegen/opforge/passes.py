"""Runs passes by name, keeps their remarks, and shows the IR after each to observers.

    with observing(lambda after: print(after.pass_name, to_text(after.code))):
        project.check(folder)

`opforge explain --dump-ir` is one observer, and the tests' verifier is another.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Concatenate, ParamSpec, Self, TypeAlias

from opforge import ir
from opforge.ir.builtins import Target
from opforge.ir.programs import Program
from opforge.ir.remarks import Remark, recording
from opforge.spec.declarations import Op

_P = ParamSpec("_P")


@dataclass(frozen=True)
class Snapshot:
    """The IR after one pass."""

    op: Op
    source: Program | ir.Function
    """The variant's code, from which the first pass started."""
    phase: str
    pass_name: str
    code: ir.Block
    before: ir.Block | None
    """What the pass was given. None if `code` is the source itself."""
    outer: tuple[ir.Var | ir.Buffer, ...]
    """What the code may use without defining it."""


Observer: TypeAlias = Callable[[Snapshot], None]

_observers: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    token = _observers.set((*_observers.get(), observer))
    try:
        yield
    finally:
        _observers.reset(token)


@dataclass
class PassManager:
    """Holds one variant's code, which each pass replaces."""

    op: Op
    source: Program | ir.Function
    phase: str
    code: ir.Block
    outer: tuple[ir.Var | ir.Buffer, ...]
    prologue: tuple[ir.Statement, ...] = ()
    """Runs ahead of the code. Observers see it, and passes do not."""
    remarks: list[Remark] = field(default_factory=list)

    @classmethod
    def start(cls, op: Op, source: Program | ir.Function, phase: str) -> Self:
        outer = (
            source.buffers if isinstance(source, Program) else source.inputs.values()
        )
        manager = cls(op, source, phase, source.body, tuple(outer))
        if _observers.get():
            manager._notify("input", None)
        return manager

    def fork(self, phase: str) -> Self:
        """A copy that goes its own way, such as to one back end."""
        return replace(self, phase=phase, remarks=list(self.remarks))

    def run(
        self,
        pass_: Callable[Concatenate[ir.Block, _P], ir.Block | None],
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> bool:
        """Says whether the pass applied. One that does not returns None."""
        return self.apply(pass_.__name__, lambda code: pass_(code, *args, **kwargs))

    def apply(self, name: str, change: Callable[[ir.Block], ir.Block | None]) -> bool:
        with recording(name, self.remarks):
            code = change(self.code)
        self.update(name, code or self.code)
        return code is not None

    def update(
        self, name: str, code: ir.Block, hoisted: tuple[ir.Statement, ...] = ()
    ) -> None:
        """Takes the result of a pass that has run. `hoisted` joins the prologue."""
        before = self._whole() if _observers.get() else None
        self.code, self.prologue = code, self.prologue + hoisted
        if before:
            self._notify(name, before)

    def remarks_for(self, target: Target) -> tuple[Remark, ...]:
        own = (each for each in self.remarks if each.target in (None, target))
        return tuple(dict.fromkeys(replace(each, target=target) for each in own))

    def _whole(self) -> ir.Block:
        return ir.Block(self.prologue + self.code.statements, self.code.yields)

    def _notify(self, name: str, before: ir.Block | None) -> None:
        name = name.lstrip("_")
        snapshot = Snapshot(
            self.op, self.source, self.phase, name, self._whole(), before, self.outer
        )
        for observer in _observers.get():
            observer(snapshot)
