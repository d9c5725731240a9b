"""Residuals: what a forward kernel saves, so that its backward does not compute it.

Note [Residuals]
  - A candidate is a value that a loop gives, such as a row's sum or a search's winner,
    or a whole tensor that the kernel writes. The backward loads each in place of
    computing it, and those loads that it turns out to need decide what is saved.
  - A saved value keeps the derivative of what computed it, through `grad_as`. Second
    derivatives come from the backward that saves nothing.
  - The forward stays one kernel, so its sums do not depend on whether it saves. The
    residuals are further results, which it stores if the call's `is_saving` is set.
  - They are the backward's last arguments. A call that leaves them out runs the forward
    first, as one does if the caller has overwritten a saved result.
    See runtime/torch/shaped/residuals.cpp.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

from opforge import ir
from opforge.analysis.accesses import accesses, loaded_buffers, loads
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.substitution import from_outside
from opforge.ir import builtins, trip_counts
from opforge.spec.dtypes import DType
from opforge.spec.limits import MAX_AXES
from opforge.transform.autodiff import rules, shadows
from opforge.transform.autodiff.carried import stored_states
from opforge.transform.autodiff.normalize import NormalForm
from opforge.transform.autodiff.overwrites import Overwrites
from opforge.transform.autodiff.winners import Searches

# A loop of no more iterations than this is run again.
_SHORT = 4


@dataclass(frozen=True)
class Residual:
    buffer: ir.Buffer
    """The argument through which the backward gets it."""
    source: ir.Var | ir.Declare
    """The value, or the declaration of a whole temporary or result."""
    subscripts: tuple[ir.Expr, ...] = ()
    position: int | None = None
    """For a result, its place among the op's."""
    tables: frozenset[ir.Buffer] = frozenset()
    """For a whole tensor, those that the backward would load the same values from."""
    window: ir.Expr | None = None
    """For a winner that is saved in 32 bits, how many there are to choose from."""
    is_argmax: bool = False
    """Whether the kernel itself reads that winner, and so may ask if there is none."""

    @property
    def whole(self) -> ir.Buffer | None:
        return self.source.buffer if isinstance(self.source, ir.Declare) else None


def find_candidates(code: NormalForm, taken: Collection[str]) -> list[Residual]:
    """No name is among `taken`."""
    return list(_Candidates(code, taken).find())


class _Candidates:
    def __init__(self, code: NormalForm, taken: Collection[str]) -> None:
        self._code, self._taken, program = code, set(taken), code.source
        host = ir.definitions(*code.host)
        self._flow = Dataflow(*program.body.statements)
        self._inner = {v: s for v, s in self._flow.definitions.items() if v not in host}
        self._groups = {g.count: g for b in program.buffers for g in b.groups if g}
        self._declared = ir.find(ir.Declare, *program.body.statements)

    def find(self) -> Iterator[Residual]:
        yield from self._tensors()
        yield from self._values(self._code.source.body, ())

    def _name(self, wanted: str) -> str:
        names = (f"saved_{wanted}{f'_{n}' * (n > 1)}" for n in count(1))
        self._taken.add(name := next(n for n in names if n not in self._taken))
        return name

    def _tensors(self) -> Iterator[Residual]:
        """Those whose final values are read, or may be what a loop has carried."""
        code, parts = self._code, {each.buffer.base for each in self._declared}
        work = code.work.statements
        used = (
            loaded_buffers(*work) | stored_states(code.work) | {*code.copies.values()}
        )
        working = {(b.name, b.slot): b for b in used}
        own = {
            each: buffer
            for each in self._declared
            if each.is_authored and each.buffer.role is not ir.Role.ARGUMENT
            if each.buffer not in parts and not each.buffer.base
            if self._inner.keys().isdisjoint(ir.variables(*ir.expressions(each)))
            if (buffer := working.get((each.buffer.name, each.buffer.slot)))
        }
        if not own:
            return
        overwrites, every = Overwrites(code, code.active()), loads(*work)
        first = len(code.op.schema.arguments)
        for declared, buffer in own.items():
            reads = (load for load in every if load.buffer is buffer)
            tables = [table for table, its in code.copies.items() if its is buffer]
            tables += [] if any(map(overwrites.clobbering_store, reads)) else [buffer]
            if tables:
                is_result = declared.buffer.role is ir.Role.RESULT
                given = _given(declared.buffer, self._name(buffer.name))
                position = buffer.slot - first if is_result else None
                yield Residual(given, declared, (), position, frozenset(tables))

    def _values(self, block: ir.Block, nest: tuple[ir.For, ...]) -> Iterator[Residual]:
        for each in block.statements:
            if isinstance(each, ir.For | ir.Loop) and each.carried:
                search = with_winners(each, self._code.searches)
                is_dear = search is not each or _is_long(each)
                # The counter of a loop with a `break` is no final value.
                counts = isinstance(search, ir.Loop) and bool(search.over)
                for var in search.carried[counts:] if is_dear else ():
                    yield from self._value(var, nest, search)
                if search is not each or isinstance(each, ir.Loop) or each.combine:
                    continue
            if isinstance(each, ir.For | ir.If):
                inside = (*nest, each) if isinstance(each, ir.For) else nest
                for inner in ir.blocks(each):
                    yield from self._values(inner, inside)

    def _value(
        self, var: ir.Var, nest: tuple[ir.For, ...], loop: ir.For | ir.Loop
    ) -> Iterator[Residual]:
        """It has an axis for each loop around it, in the order of some tensor's."""
        indices = {each.index for each in nest}
        for access in accesses(*nest[:1]) if nest else ():
            moved = [self._flow.sources(at) & indices for at in access.subscripts]
            # With fewer axes than the nest has loops, the tensor may be far smaller.
            if set().union(*moved) != indices or sum(map(bool, moved)) < len(nest):
                continue
            order = sorted(
                nest, key=lambda o: [o.index in m for m in moved].index(True)
            )
            axes = list(
                filter(None, (self._axis(each, access, nest) for each in order))
            )
            if len(axes) == len(nest) <= MAX_AXES:
                yield self._over(var, axes)
                return
        if not nest:
            yield self._over(var, [])

    def _axis(
        self, loop: ir.For, model: ir.Access, nest: tuple[ir.For, ...]
    ) -> tuple[ir.Expr, ir.Expr] | None:
        """A size that the host knows, and the subscript along it."""
        start, stop = (from_outside(n, self._inner) for n in (loop.start, loop.stop))
        if start and stop:
            length = trip_counts.trip_count(start, stop)
            is_natural = any(length in each.buffer.shape for each in self._declared)
            return length if is_natural else ir.maximum(length, 0), loop.index - start
        # A store that always runs shows that the index is in the range of its axis.
        if isinstance(model, ir.Store) and model in nest[-1].body.statements:
            for at, size in zip(model.subscripts, model.buffer.shape, strict=True):
                if at is loop.index and (known := from_outside(size, self._inner)):
                    return known, at
        return None

    def _over(self, var: ir.Var, axes: list[tuple[ir.Expr, ir.Expr]]) -> Residual:
        shape, layouts = tuple(size for size, _ in axes), self._code.op.layouts
        groups = tuple(
            self._groups.get(n) if isinstance(n, ir.Var) else None for n in shape
        )
        alike = (s.buffer.name for s in self._declared if s.buffer.shape == shape)
        like = next((name for name in alike if name in layouts), "")
        loop, window = self._code.searches.windows.get(var), None
        if loop and ir.is_number(loop.start, 0):  # They may outweigh the results.
            window = from_outside(loop.stop, self._inner)
        plain = ir.scratch("", DType.i32 if window else var.type, shape)
        buffer = _given(replace(plain, groups=groups, like=like), self._name(var.name))
        element = tuple(at for _, at in axes)
        is_argmax = bool(window) and var in self._inner
        return Residual(buffer, var, element, window=window, is_argmax=is_argmax)


def _given(buffer: ir.Buffer, name: str) -> ir.Buffer:
    own = replace(buffer, name=name, role=ir.Role.ARGUMENT, slot=shadows.NO_SLOT)
    return replace(own, is_read_only=True, is_residual=True)


def with_winners(loop: ir.For | ir.Loop, searches: Searches) -> ir.For | ir.Loop:
    """The loop as it is, if it is no search or that would cost it an early exit."""
    if isinstance(loop, ir.Loop) or any(s.over for s in ir.find(ir.Loop, loop)):
        return loop
    return searches.loops.get(loop.index, loop)


def _is_long(outer: ir.For | ir.Loop) -> bool:
    loops = [s for s in ir.within(outer) if isinstance(s, ir.For | ir.Loop)]
    counts = [ir.trip_count(s) if isinstance(s, ir.For) else None for s in loops]
    most = math.prod(n.value if isinstance(n, ir.Const) else math.inf for n in counts)
    return most > _SHORT and (bool(loads(outer)) or ir.contains(ir.Loop, outer))


def backward_with(
    code: NormalForm,
    residuals: Sequence[Residual],
    differentiate: Callable[[NormalForm], NormalForm],
) -> tuple[NormalForm, list[Residual]]:
    """The backward that loads some of the residuals, and which."""
    primal = code.passes(map(_declare_given, residuals))
    primal.run(load_values, residuals, frozenset(ir.definitions(*code.host)))
    role = "primal with residuals"
    saved = {table: each.buffer for each in residuals for table in each.tables}
    code = replace(code, host=primal.prologue, work=primal.code, role=role)
    code = differentiate(replace(code, saved=saved))

    backward = code.passes()
    backward.run(load_tensors, residuals)
    backward.run(rules.strip_annotations)
    read = loaded_buffers(*backward.code.statements)
    needed = [each for each in residuals if each.buffer in read]
    unused = {each.buffer for each in residuals} - read
    host = [s for s in code.host if getattr(s, "buffer", None) not in unused]
    for length in filter(None, (each.window for each in needed)):
        message = "a window of {} elements is too long to differentiate"
        host.append(ir.Check(length < 2**31, message, (length,)))
    return replace(code, host=tuple(host), work=backward.code), needed


def load_values(
    work: ir.Block, residuals: Sequence[Residual], host: frozenset[ir.Var]
) -> ir.Block:
    """Reads each value from its residual, where the kernel would use it."""
    values = {r.source: r for r in residuals if isinstance(r.source, ir.Var)}

    def visit(block: ir.Block, known: Mapping[ir.Var, ir.Expr]) -> ir.Block:
        builder, known = ir.Builder(), dict(known)
        for old in block.statements:
            indices = {loop.index: loop.index for loop in ir.ranges(old)}
            inside = partial(visit, known=known | indices)
            new = ir.map_statement(old, partial(ir.with_values, values=known), inside)
            builder.emit(new)
            for var in filter(values.__contains__, ir.defined(new)):
                buffer, at = values[var].buffer, values[var].subscripts
                # A pass that has copied the loops around it has renamed their indices.
                if host.union(known).issuperset(ir.variables(*at)):
                    builder.emit(load := ir.Load.of(buffer, at, var.name))
                    value = ir.cast(load.var, var.type)
                    if var.type.is_float:
                        value = ir.Call(builtins.GRAD_AS, (value, var))
                    elif values[var].is_argmax:  # 32 bits cut the mark of no winner.
                        none = ir.identity(ir.WINNER, var.type)
                        value = ir.select(value < 0, none, value)
                    known[var] = builder.bind(value, var.name)
        yields = (ir.with_values(value, known) for value in block.yields)
        return ir.Block.of(*builder.statements, yields=yields)

    return visit(work, {})


def load_tensors(backward: ir.Block, residuals: Sequence[Residual]) -> ir.Block:
    """Nothing then reads the tensors that were saved, so their stores are dead."""
    saved = {table: each.buffer for each in residuals for table in each.tables}

    def redirected(load: ir.Load) -> list[ir.Statement]:
        return [replace(load, buffer=saved.get(load.buffer, load.buffer))]

    return ir.rewrite_each(ir.Load, backward, redirected)


def _declare_given(residual: Residual) -> ir.Declare:
    if isinstance(whole := residual.source, ir.Declare):
        return ir.Declare(residual.buffer, (), whole.places, text=whole.text)
    return ir.Declare(residual.buffer, (), text="that the forward gave it")
