"""Global value numbering: tells which values are computed in the same way.

Unlike CSE, it changes no code, and sees through branches and reductions. Two loops over
one range have indices with one number, so `x[i]` in one matches `x[j]` in the other.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable

from opforge import ir
from opforge.analysis.accesses import stored_buffers


class ValueNumbers:
    def __init__(self, *statements: ir.Statement) -> None:
        self._table: dict[Hashable, int] = {}
        self._keys: dict[ir.Var, Hashable] = {}
        self._versions = Counter[ir.Buffer]()
        """How often each buffer may have changed so far."""
        self._checks: list[tuple[int, ...]] = []
        self._visit(statements, 0, ())

    def of(self, value: ir.Expr) -> int:
        key: Hashable
        if isinstance(value, ir.Var):
            key = self._keys.get(value, value)
        elif operands := ir.operands(value):
            is_call = isinstance(value, ir.Call)
            key = getattr(value, "builtin" if is_call else "to", None), self.all(
                operands
            )
        else:
            key = ir.structural_key(value)
        return self._table.setdefault(key, len(self._table))

    def all(self, values: Iterable[ir.Expr]) -> tuple[int, ...]:
        return tuple(map(self.of, values))

    def _visit(
        self, statements: Iterable[ir.Statement], depth: int, guards: tuple[int, ...]
    ) -> None:
        for statement in statements:
            match statement:
                case ir.Let(var, value):
                    self._keys[var] = key = object()
                    self._table[key] = self.of(value)
                case ir.Load(var, buffer, subscripts):
                    version = self._versions[buffer.root]
                    self._keys[var] = buffer, version, self.all(subscripts)
                case ir.Store(buffer):
                    self._versions[buffer.root] += 1
                case ir.Check(condition):
                    self._checks.append((*guards, self.of(condition)))
                case ir.If(condition, then, otherwise, results):
                    for side, holds in (then, condition), (otherwise, ~condition):
                        self._visit(side.statements, depth, (*guards, self.of(holds)))
                    for var in results:
                        chosen = condition, *ir.incoming(statement, var)
                        self._keys[var] = None, self.all(chosen)
                case ir.For() | ir.Loop():
                    self._loop(statement, depth, guards)

    def _loop(
        self, loop: ir.For | ir.Loop, depth: int, guards: tuple[int, ...]
    ) -> None:
        written, earlier = stored_buffers(loop), len(self._checks)
        self._versions.update(written)
        if isinstance(loop, ir.For):
            self._keys[loop.index] = depth, self.all((loop.start, loop.stop))
        for block in ir.blocks(loop):
            self._visit(block.statements, depth + 1, guards)
        if isinstance(loop, ir.For) and loop.combine and not written:
            # A reduction stands for another only if it fails for the same data.
            header = self.of(loop.index), frozenset(self._checks[earlier:])
            terms = tuple(zip(loop.combine, self.all(loop.body.yields), strict=True))
            for at, var in enumerate(loop.carried):
                self._keys[var] = header, terms[: at + 1]
