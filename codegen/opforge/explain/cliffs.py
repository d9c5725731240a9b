"""Finds what is serial, quadratic or large in a kernel's work, and what would help."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from opforge import ir
from opforge.analysis.accesses import (
    accesses,
    loaded_buffers,
    loads,
    stored_buffers,
    stores,
)
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.loop_nests import walk_with_nests
from opforge.analysis.recurrences import NotAssociative, find_recurrences
from opforge.explain.counts import Counts
from opforge.explain.growth import GIVEN, Formula, Kind, Symbol
from opforge.explain.work import Launch, Nest, Work, Workspace, listed
from opforge.ir.builtins import Target
from opforge.ir.programs import Program
from opforge.ir.remarks import Slowdown

# A workspace of this many times the elements of every tensor is large.
_LARGE = 16
_OWN_GRADIENT = "state the gradient in derivatives.yaml, with a kernel of its own"
_WITH_SCAN = "with scan()"
_AS_FORWARD = f"make the forward's loop parallel; or {_OWN_GRADIENT}"


def find_cliffs(
    program: Program, work: Work, target: Target, forwards: Sequence[Work]
) -> Iterator[Slowdown]:
    """`forwards` has the work of the op that the kernel is derived from, if it is."""
    for launch in work.launches:
        for nest in launch.nests:
            if not nest.in_order:
                continue
            advice = _AS_FORWARD if forwards else _to_share(program, nest)
            if _is_serial(program, launch, nest, target, advice.endswith(_WITH_SCAN)):
                yield Slowdown(f"serial: {_threads(nest)}", advice)
        for total, symbol in squares(launch, work):
            reason = f"quadratic: the work is {total}"
            if not forwards:
                found = _to_stop_repeating(program, symbol)
                yield from (Slowdown(reason, advice) for advice in found)
            elif all(f.exponent(symbol.name, symbol.kind) < 2 for f in forwards):
                reason += f", and the forward's is linear in {symbol.name}"
                yield Slowdown(reason, _OWN_GRADIENT)
    yield from _large(program, work, is_derived=bool(forwards))


def for_derived(slowdown: Slowdown) -> Slowdown:
    """The author wrote no line of a derived kernel, and can change only its forward."""
    advice = f"{_OWN_GRADIENT}; or, if the forward does the same, {slowdown.advice}"
    return Slowdown(slowdown.reason, advice)


def squares(launch: Launch, work: Work) -> Iterator[tuple[Formula, Symbol]]:
    """The sizes in which a launch's work is quadratic, though no tensor is."""
    for total in launch.totals:
        for symbol in total.symbols(Kind.SIZE, Kind.LENGTH):
            if total.exponent(symbol) > max(
                1, *(t.exponent(symbol) for t in work.tensors)
            ):
                yield total, symbol


def _is_serial(
    program: Program, launch: Launch, nest: Nest, target: Target, can_scan: bool
) -> bool:
    """A GPU needs more of the sizes in parallel than in order, and a CPU needs one.

    A scan is worth advising at one size more, as for a batch of channels.
    """
    # The loops that a schedule adds, over chunks or over an element's terms, are short.
    is_own = bool(nest.in_order and _as_written(program, nest.in_order[0]))
    in_order = nest.serial.degree(Kind.SIZE, *[Kind.LENGTH] * is_own)
    if not (stage := launch.stage) or not in_order or nest.serial.symbols(Kind.CHOICE):
        return False
    # The pass that orders colliding stores, or leaves a GPU one thread, has said so.
    if any(store.collides for store in stores(stage)):
        return False
    if target is not Target.CUDA:
        return not nest.parallel.symbols()
    is_one_thread = not stage.indices and len(stage.versions) == 1
    # A group may have no axes, so all of them together count as one size.
    groups = {g.count.name for b in program.buffers for g in b.groups if g}
    extra = sum(size.name in groups for size in nest.parallel.symbols(Kind.SIZE)) - 1
    return (
        not is_one_thread
        and nest.parallel.degree() - max(extra, 0) <= in_order + can_scan
    )


def _threads(nest: Nest) -> str:
    if not nest.parallel.symbols():
        return f"{nest.serial} steps run in order, however large the call is"
    return (
        f"{nest.parallel} threads each take {nest.serial} steps in order, "
        "and a GPU needs tens of thousands"
    )


def _as_written(program: Program, planned: ir.For | ir.Loop) -> ir.For | None:
    """Of the loops with its index's name, the one that touches the likest tensors."""

    def difference(loop: ir.For) -> int:
        first, second = ({a.buffer.name for a in accesses(s)} for s in (loop, planned))
        return len(first ^ second)

    name = planned.index.name if isinstance(planned, ir.For) else ""
    name = name.removesuffix("_first")  # As the index of a loop with lanes is called.
    loops = ir.find(ir.For, *program.body.statements)
    return min((s for s in loops if s.index.name == name), key=difference, default=None)


def _to_share(program: Program, nest: Nest) -> str:
    """The advice for the outermost loop that runs in order."""
    loop = _as_written(program, nest.in_order[0])
    if loop and loop.order is ir.Order.ANY:
        kind = "reduction" if loop.combine else "grid"
        return (
            f"move the {kind} over {loop.index.name} into a top-level grid of its own, "
            "and pass values in temporaries"
        )
    if loop and not loop.is_scan and (better := _better_loop(loop)):
        return f"write the loop over {loop.index.name} {better}"
    return "give each call a larger batch, since these steps depend on each other"


def _better_loop(loop: ir.For) -> str | None:
    try:
        carried = find_recurrences(loop)
    except NotAssociative:
        return None
    if not carried:
        return "with grid(), if no two iterations store one element"
    flow, read = Dataflow(loop), loaded_buffers(loop)
    if any(s.buffer.root in read and flow.is_data(*s.subscripts) for s in stores(loop)):
        return None  # No scan is regrouped around elements that data picks.
    return _WITH_SCAN if stores(loop) else "as a reduction, such as sum()"


def _to_stop_repeating(program: Program, size: Symbol) -> Iterator[str]:
    """For each reduction whose terms are the same in every iteration around it."""
    body = program.body.statements
    flow, counts = Dataflow(*body), Counts(program)
    lengths: dict[ir.Statement, Formula] = {}
    for loop, nest in walk_with_nests(program.body):
        if not isinstance(loop, ir.For):
            continue
        lengths[loop] = counts.trips(loop)
        is_pure = all(load.buffer.is_read_only for load in loads(loop))
        if not (loop.combine and is_pure and lengths[loop].exponent(size)):
            continue
        terms = flow.sources(*ir.free_variables(loop.body))
        for outer in (each for each in nest if isinstance(each, ir.For)):
            if lengths[outer].exponent(size) and terms.isdisjoint(ir.introduced(outer)):
                name, index = loop.index.name, outer.index.name
                if outer.index in flow.sources(loop.start, loop.stop):
                    yield f"carry the reduction over {name} in a scan() over {index}"
                else:
                    yield (
                        f"compute the reduction over {name} once, ahead of the loop "
                        f"over {index}, which may be an inner grid"
                    )


def _large(program: Program, work: Work, is_derived: bool) -> Iterator[Slowdown]:
    """Workspaces of one size count together, as the tapes of an array's elements do."""
    tables = (each for each in work.workspaces if _is_table(program, each))
    needed = [
        size for size in (*work.tensors, *(t.elements for t in tables)) if size.terms
    ]
    rank = max((1, *(size.degree(Kind.SIZE) for size in needed)))
    alike: dict[Formula, list[Workspace]] = {}
    for space in (each for each in work.workspaces if not each.is_rare):
        alike.setdefault(space.elements, []).append(space)
    for elements, spaces in alike.items():
        total = elements * Formula.of(len(spaces))
        parts = (part for part in total.parts() if part.degree(Kind.SIZE) >= rank)
        if any(all(_outgrows(part, size) for size in needed) for part in parts):
            names = listed(space.name for space in spaces)
            reason = (
                f"large: {total} elements, which can dwarf the arguments, in {names}"
            )
            yield Slowdown(reason, _to_shrink(spaces[0], is_derived))


def _is_table(program: Program, space: Workspace) -> bool:
    """Whether the author's loop reads it as it fills it, as a dynamic program does."""
    if not (space.declared and space.declared.is_authored):
        return False
    buffer, body = space.declared.buffer, program.body.statements
    return any(buffer in stored_buffers(s) & loaded_buffers(s) for s in body)


def _outgrows(space: Formula, tensor: Formula) -> bool:
    if not space.is_within(tensor, Kind.SIZE):
        return True
    is_multiple = space.terms[0][1] >= _LARGE * tensor.terms[0][1]
    is_as_large = tensor.is_within(space, *GIVEN)
    return is_as_large and (is_multiple or not space.is_within(tensor, Kind.ARGUMENT))


def _to_shrink(space: Workspace, is_derived: bool) -> str:
    if space.declared and space.declared.is_authored:
        return "compute its elements where they are used"
    if space.declared and space.declared.span:
        return "give the array a static size of at most 32, which keeps it in registers"
    if is_derived:
        return (
            "carry fewer values through the loop, as a search does that keeps only "
            f"positions and computes its results afterwards; or {_OWN_GRADIENT}"
        )
    return "sum the terms of an element with sum() before they are accumulated"
