"""Remarks: what a pass chose, in its own words, for `opforge explain` to print.

A pass calls `remark` once its choice is final, and never for one that it only tries.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from opforge import ir
from opforge.ir.builtins import Target


@dataclass(frozen=True)
class Slowdown:
    reason: str
    advice: str
    """What the op's author can write instead."""


@dataclass(frozen=True)
class Remark:
    pass_name: str
    target: Target | None
    """None holds for every back end that runs the code. A finished plan has no None."""
    choice: str
    slowdown: Slowdown | None


_running: ContextVar[tuple[str, list[Remark]] | None] = ContextVar("pass", default=None)


@contextmanager
def recording(pass_name: str, remarks: list[Remark]) -> Iterator[None]:
    token = _running.set((pass_name, remarks))
    try:
        yield
    finally:
        _running.reset(token)


def remark(
    choice: str, slowdown: Slowdown | None = None, target: Target | None = None
) -> None:
    """Records a choice of the pass that is running."""
    if running := _running.get():
        pass_name, remarks = running
        remarks.append(Remark(pass_name, target, choice, slowdown))


def names(named: Iterable[ir.Var | ir.Buffer]) -> str:
    return ", ".join(dict.fromkeys(each.name for each in named))
