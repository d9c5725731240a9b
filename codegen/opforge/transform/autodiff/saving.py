"""Decides the residuals of each variant, and has the forward store them.

See Note [Residuals].
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import count

from opforge import ir
from opforge.analysis.accesses import stores
from opforge.analysis.substitution import inline_lets
from opforge.ir.programs import (
    IS_SAVING,
    Program,
    Residuals,
    ShapedKernel,
    ShapedVariant,
)
from opforge.opt.dce import eliminate_dead_code
from opforge.spec.declarations import Op
from opforge.spec.dtypes import DType
from opforge.transform.autodiff import shadows
from opforge.transform.autodiff.normalize import NormalForm
from opforge.transform.autodiff.residuals import (
    Residual,
    backward_with,
    find_candidates,
    with_winners,
)
from opforge.transform.autodiff.winners import Searches

_UNUSED = ir.Buffer("unused", ir.Role.RESULT, DType.f32, DType.f32, (ir.ZERO,), (None,))


@dataclass(frozen=True)
class Saving:
    """The mappings have only the programs that save something."""

    residuals: Mapping[Program, Sequence[Residual]] = field(default_factory=dict)
    backwards: Mapping[Program, NormalForm] = field(default_factory=dict)
    """These load the residuals."""
    forward: ShapedKernel | None = None

    @property
    def counts(self) -> Residuals:
        every = [list(map(_kind, own)) for own in self.residuals.values()]
        return Residuals(
            tuple(sorted({k for own in every for k in own if isinstance(k, int)})),
            max((own.count("temporary") for own in every), default=0),
            max((own.count("value") for own in every), default=0),
        )

    def numbers(self, program: Program) -> Iterator[tuple[int, Residual]]:
        """Each residual, with its place among the op's."""
        results, temporaries, _ = self.counts
        free = {"temporary": count(len(results))}
        free["value"] = count(len(results) + temporaries)
        for each in self.residuals.get(program, ()):
            kind = _kind(each)
            yield (
                results.index(kind) if isinstance(kind, int) else next(free[kind])
            ), each


def _kind(residual: Residual) -> int | str:
    """A result's is its position among the results."""
    if residual.position is not None:
        return residual.position
    return "temporary" if residual.whole else "value"


def plan_saving(
    kernel: ShapedKernel,
    variants: Sequence[ShapedVariant],
    general: Sequence[ShapedVariant],
    normalized: Callable[[Program], NormalForm],
    differentiate: Callable[[NormalForm], NormalForm],
    taken: Collection[str],
) -> Saving:
    """`variants` have gradients, and the `general` ones among them serve every call."""
    residuals: dict[Program, list[Residual]] = {}
    backwards: dict[Program, NormalForm] = {}

    @cache
    def saves(program: Program) -> bool:
        code = normalized(program)
        if candidates := find_candidates(code, taken):
            backward, needed = backward_with(code, candidates, differentiate)
            if needed:
                residuals[program], backwards[program] = needed, backward
        return program in residuals

    if not any(saves(variant.program) for variant in general):
        return Saving()
    # Fake tensors with symbolic sizes cannot tell the variant of a static size.
    shapes: dict[Hashable, set[Hashable]] = defaultdict(set)
    for variant in variants:
        own = residuals[variant.program] if saves(variant.program) else []
        checks = ir.find(ir.Assumption, *variant.program.body.statements)
        exact = (repr(each.condition) for each in checks if not each.has_general)
        call = variant.choices, *variant.types.values(), *exact
        shapes[call].add(tuple(_shapes(normalized(variant.program), own)))
    if any(len(own) > 1 for own in shapes.values()):
        return Saving()

    saving = Saving(residuals, backwards)

    @cache
    def forward(program: Program) -> Program:
        searches = normalized(program).searches if program in residuals else Searches()
        return _store_residuals(kernel.op, program, searches, saving)

    own_variants = (replace(v, program=forward(v.program)) for v in kernel.variants)
    return replace(
        saving, forward=ShapedKernel(kernel.op, (*own_variants,), saving.counts)
    )


def _shapes(code: NormalForm, residuals: Sequence[Residual]) -> Iterator[Hashable]:
    """In terms of the arguments, so that variants can be compared."""
    lets = ir.definitions(*code.host)
    for each in residuals:
        sizes = (ir.structural_key(inline_lets(n, lets)) for n in each.buffer.shape)
        yield _kind(each), each.buffer.element, each.buffer.like, *sizes


def _store_residuals(
    op: Op, program: Program, searches: Searches, saving: Saving
) -> Program:
    """The residuals take the slots after the results."""
    first, total = len(op.schema.arguments + op.schema.results), saving.counts.added
    spare, results = set(range(first, first + total)), {}
    stored: dict[ir.Var, ir.Store] = {}
    for number, each in saving.numbers(program):
        if (number := number - len(saving.counts.results)) < 0:
            continue
        if isinstance(source := each.source, ir.Var):
            buffer = replace(each.buffer, is_read_only=False)
            at, value = each.subscripts, ir.cast(source, buffer.type)
            stored[source] = ir.Store(buffer, at, value, span=op.schema.span)
        else:
            buffer = replace(source.buffer, is_residual=True)
        old = buffer if isinstance(source, ir.Var) else source.buffer
        results[old] = replace(buffer, role=ir.Role.RESULT, slot=first + number)
        spare.remove(first + number)

    def renumbered(buffer: ir.Buffer) -> ir.Buffer:
        if buffer in results or buffer.slot < first:
            return results.get(buffer, buffer)
        return replace(buffer, slot=buffer.slot + total)

    body = _Stores(program.body, searches, stored).block(program.body, is_host=True)
    unused = (replace(_UNUSED, slot=slot, is_residual=True) for slot in sorted(spare))
    statements = *shadows.map_buffers(body, renumbered).statements, *map(
        ir.declare, unused
    )
    buffers = tuple(each.buffer for each in ir.find(ir.Declare, *statements))
    return replace(program, body=ir.Block(statements), buffers=buffers)


@dataclass(frozen=True)
class _Stores:
    """Puts each store after the last of the kernel's own in its block.

    It then parts no reductions that could be fused, and the schedule still follows the
    layout of the results.
    """

    body: ir.Block
    searches: Searches
    stored: Mapping[ir.Var, ir.Store]

    def block(self, block: ir.Block, is_host: bool) -> ir.Block:
        done: list[ir.Statement] = []
        waiting: list[ir.Store] = []

        def flush() -> None:
            done.extend(ir.when(IS_SAVING, *waiting) if waiting else ())
            waiting.clear()

        last = [each for each in block.statements if stores(each)][-1:]
        for old in block.statements:
            launches = is_host and any(s.is_grid for s in ir.find(ir.For, old))
            if launches:
                flush()
            new = self._statement(old, launches)
            for var in ir.definitions(new) if block is self.body else ():
                done += (
                    [ir.declare(self.stored[var].buffer)] if var in self.stored else []
                )
            done.append(new)
            waiting += filter(None, map(self.stored.get, ir.defined(new)))
            if old in last and not is_host:
                flush()
        flush()
        return ir.Block(tuple(done), block.yields)

    def _statement(self, old: ir.Statement, launches: bool) -> ir.Statement:
        if isinstance(old, ir.For):
            search = with_winners(old, self.searches)
            winners = [v for v in search.carried if v not in old.carried]
            if saved := [var for var in winners if var in self.stored]:
                used = ir.Block.of(search, yields=(*old.carried, *saved))
                return eliminate_dead_code(used).statements[0]
            launches &= not old.is_grid
        return ir.map_blocks(old, partial(self.block, is_host=launches))
