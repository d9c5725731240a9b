"""Turns the scatter of a strided window into a gather, by its polyphase form.

A convolution's backward adds to `grad_x[i * stride + u]`. Let `place = i + tap`, where
`u = tap * stride + phase`. The element is then `place * stride + phase`, so points
over `(phase, place)` never collide, and each sums its taps:

    for phase, place in grid(stride, I + taps - 1):
        grad_x[place * stride + phase] += sum(term(place - tap, tap * stride + phase)
                                              for tap in range(taps))

No table is needed, and neighbouring places read neighbouring terms.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations

from opforge import ir
from opforge.analysis.accesses import (
    Site,
    can_fail,
    loaded_buffers,
    loads,
    sites,
    stores,
)
from opforge.analysis.dataflow import Dataflow
from opforge.analysis.prover import Facts
from opforge.analysis.substitution import inline_lets
from opforge.analysis.symbolic_int import SymbolicInts
from opforge.ir import builtins
from opforge.ir.remarks import remark
from opforge.loops.reroll import reroll_stores
from opforge.lower import bounds
from opforge.lower.init_elision import Fill
from opforge.opt.dce import eliminate_dead_code
from opforge.opt.slicing import clone_stage
from opforge.reduce.paths import Guard, Layer, flatten, reduce_over
from opforge.spec.dtypes import DType
from opforge.spec.limits import MAX_AXES


@dataclass(frozen=True)
class _Window:
    """A subscript that is `outer * stride + inner + offset`."""

    outer: ir.Range
    inner: ir.Range
    stride: ir.Expr
    offset: ir.Expr

    @property
    def is_tile(self) -> bool:
        """Whether each window starts where the last one ends."""
        return self.stride is self.inner.stop


def gather_windows(given: ir.Block, sizes: frozenset[ir.Var]) -> ir.Block:
    stages = {_rolled(s, sizes): s for s in ir.find(ir.Stage, *given.statements)}
    rolled = {old: new for new, old in stages.items()}
    body = ir.map_stages(given, lambda stage: [rolled[stage]])
    ints = SymbolicInts.of(body, sizes, wraps=True)
    facts = Facts(SymbolicInts.of(body, sizes, wraps=False))
    found = {site.access: site for site in sites(*body.statements)}

    absorbed: set[ir.Statement] = set()

    def change(stage: ir.Stage) -> list[ir.Statement]:
        match stores(stage):
            case [store] if store.combine and not can_fail(stage):
                reads = (found[load] for load in _tested_loads(stage, found[store]))
                is_unread = store.buffer.root not in loaded_buffers(stage)
                if is_unread and all(_is_in_range(facts, read) for read in reads):
                    filling = _filling(found[store], stage)
                    new = _gathered(ints, facts, stage, found[store], filling)
                    absorbed.update(filter(filling.__contains__, ir.within(*new or ())))
                    return new or [stages[stage]]
        return [stages[stage]]

    changed = ir.map_stages(body, change).statements
    return ir.Block.of(*(each for each in changed if each not in absorbed))


def _tested_loads(stage: ir.Stage, site: Site) -> list[ir.Load]:
    """Those that decide if a store runs. A gather skips them outside the tensor."""
    path = flatten(site.steps_from(stage))
    tests = (layer.condition for layer in path if isinstance(layer, Guard))
    read = Dataflow(stage).sources(*tests)
    return [load for load in loads(stage) if load.var in read]


def _is_in_range(facts: Facts, site: Site) -> bool:
    known = facts.given(*site.conditions)
    return all(known.proves(check.condition) for check in bounds.checks(site.access))


def _rolled(stage: ir.Stage, sizes: frozenset[ir.Var]) -> ir.Stage:
    """With loops over the taps again, if its stores are those of an unrolled window."""
    own = stores(stage)
    if len(own) < 2 or len({(each.buffer, each.combine) for each in own}) > 1:
        return stage
    if not own[0].combine or own[0].buffer.root in loaded_buffers(stage):
        return stage
    flat = replace(stage, body=ir.rewrite_each(ir.If, stage.body, _as_conjunction))
    taps = [site for site in sites(flat) if isinstance(site.access, ir.Store)]
    ints = SymbolicInts.of(ir.Block.of(flat), sizes, wraps=True)
    taps.sort(key=lambda tap: [ints.value(at).offset for at in tap.access.subscripts])
    return reroll_stores(flat, taps) or stage


def _as_conjunction(branch: ir.If) -> list[ir.Statement]:
    """`a and b` as one test, in which the taps' bounds can be matched."""
    match ir.defined(branch), *ir.blocks(branch):
        case (
            [ir.Var() as both],
            ir.Block(lets, [second]),
            ir.Block([], [ir.Const(False)]),
        ):
            if both.type is DType.bool and all(isinstance(s, ir.Let) for s in lets):
                return [*lets, ir.Let(both, branch.condition & second)]
    return [branch]


def _filling(site: Site, stage: ir.Stage) -> dict[ir.Statement, ir.Const]:
    """The stage that has just set all of the store's tensor to a number, if one has."""
    buffer, step = site.access.buffer, site.path[0]
    for each in reversed(step.before if step.statement is stage else ()):
        if any(s.access.buffer.root is buffer.root for s in sites(each)):
            match Fill.of(each):
                case Fill(filled, ir.Const() as start) if filled is buffer:
                    return {each: start}
            break
    return {}


def _gathered(
    ints: SymbolicInts,
    facts: Facts,
    stage: ir.Stage,
    site: Site,
    filling: dict[ir.Statement, ir.Const],
) -> list[ir.Statement] | None:
    """A gather that reaches every element takes the place of `filling` too."""
    flow, store, loops = Dataflow(stage), site.access, site.ranges[:]
    loops = [loop for loop in loops if loop.index in flow.ranges]
    inner = [s for s in ir.within(stage) if isinstance(s, ir.For | ir.Loop)]
    if not all(s in site.loops and getattr(s, "is_grid", False) for s in inner):
        return None
    if not all(flow.is_fixed(r.index) and ir.is_number(r.start, 0) for r in loops):
        return None
    windows: dict[int, _Window] = {}
    shape, known = store.buffer.shape, facts.given(*site.conditions)
    for axis, subscript in enumerate(store.subscripts):
        indices = [index for index in flow.ranges if index in flow.sources(subscript)]
        if len(indices) == 2 and known.proves(
            shape[axis] <= flow.ranges[indices[1]].stop
        ):
            indices.reverse()  # One that spans the axis should not count the taps.
        if window := _window(ints, flow, subscript, indices):
            windows[axis] = window
        elif subscript not in flow.ranges and not flow.is_host(subscript):
            return None
    used = [v for s in store.subscripts for v in flow.sources(s)]
    # The solver does as well with windows that step by one, alone or in inner loops.
    sliding = sum(w.inner.index in stage.indices for w in windows.values())
    is_hard = sliding > 1 or not all(
        ir.is_number(w.stride, 1) for w in windows.values()
    )
    if not is_hard or len(used) > min(len(set(used)), MAX_AXES):
        return None

    path, places = flatten(site.steps_from(stage)), enumerate(store.subscripts)
    is_inside = all(
        known.proves(ir.in_range(at, ir.ZERO, shape[axis]))
        for axis, at in places
        if axis in windows or any(isinstance(layer, Guard) for layer in path)
        if at not in flow.ranges or not store.buffer.groups[axis]
    )
    if not is_inside and any(isinstance(layer, Guard) for layer in path):
        return None
    assert isinstance(store, ir.Store)
    is_whole = is_inside and all(
        axis in windows
        or (at in flow.ranges and ints.value(flow.ranges[at].stop) == ints.value(size))
        for axis, (at, size) in enumerate(zip(store.subscripts, shape, strict=True))
    )
    filling = filling if is_whole else {}
    gather = _gather(ints, store, path, windows, is_inside, *filling.values())
    remark(f"each element of {store.buffer.name} sums the taps that reach it")
    has_terms = ir.has_iterations(loops)
    if all(w.is_tile for w in windows.values()):
        return [ir.If(has_terms, gather, ir.Block.of(*filling), ())]
    # An element tries every tap, which is wasteful where the windows are few and long.
    suits = has_terms & ir.every(
        (w.stride > 0)
        & (w.stride // 2 < ir.maximum(shape[axis], w.inner.stop))
        & ((w.inner.stop > 0) & (w.inner.stop // 8 < w.outer.stop))
        for axis, w in windows.items()
    )
    return [ir.If(suits, gather, ir.Block.of(*filling, stage), ())]


def _window(
    ints: SymbolicInts, flow: Dataflow, subscript: ir.Expr, indices: Sequence[ir.Var]
) -> _Window | None:
    """The first of the subscript's indices is the outer one, if either could be."""
    whole = inline_lets(subscript, flow.definitions)
    if len(indices) != 2 or any(
        var in flow.definitions and var not in indices for var in ir.variables(whole)
    ):
        return None
    offset = ir.with_values(whole, dict.fromkeys(indices, ir.ZERO))
    for outer, inner in permutations(indices):
        factors = (
            b if a is outer else a
            for e in ir.subexpressions(whole)
            if isinstance(e, ir.Call) and e.builtin is builtins.MULTIPLY
            for a, b in [e.operands]
            if outer is a or outer is b
        )
        stride = next(factors, ir.ONE)
        is_affine = ints.value(whole) == ints.value(outer * stride + inner + offset)
        if is_affine and flow.is_host(stride):
            return _Window(flow.ranges[outer], flow.ranges[inner], stride, offset)
    return None


def _gather(
    ints: SymbolicInts,
    store: ir.Store,
    path: Sequence[Layer],
    windows: dict[int, _Window],
    is_inside: bool,
    start: ir.Expr | None = None,
) -> ir.Block:
    """`is_inside` says that no term of the store lies outside its tensor.

    The places are then the tensor's own. With `start`, it has no values yet.
    """
    host, point, element = ir.Builder(), ir.Builder(), list(store.subscripts)
    loops = [layer for layer in path if isinstance(layer, ir.Range)]
    own = {r.index for w in windows.values() for r in (w.outer, w.inner)}
    axes = [loop for loop in loops if loop.index in element]
    layers: list[Layer] = [r for r in loops if r not in axes and r.index not in own]
    # The store leaves the guards behind, and one of them may have kept it in range.
    is_guarded = any(isinstance(layer, Guard) for layer in path)
    tests = [
        ir.in_range(element[axis], ir.ZERO, size)
        for axis, size in enumerate(store.buffer.shape if is_guarded else ())
        if axis not in windows and not store.buffer.groups[axis]
        if not any(r.index is element[axis] and r.stop is size for r in axes)
    ]
    positions = {}
    for axis, window in windows.items():
        outer, inner, stride = window.outer, window.inner, window.stride
        name = inner.index.name
        taps = ir.ONE if window.is_tile else ir.ceil_divide(inner.stop, stride)
        taps = host.bind(taps, f"{name}_taps")
        offset, own_name = host.bind(window.offset, "offset"), outer.index.name
        first: ir.Expr = ir.ZERO
        places = outer.stop + taps - 1
        if is_inside:
            first = host.bind(-offset // stride, f"{own_name}_first")
            skipped = ir.ZERO if ir.is_number(stride, 1) else -offset % stride
            places = ir.ceil_divide(store.buffer.shape[axis] + skipped, stride)
        number, tap = ir.index(f"{own_name}_place"), ir.index(f"{name}_tap")
        phase: ir.Expr = ir.ZERO
        if not ir.is_number(stride, 1):
            phases = stride if start else ir.minimum(stride, inner.stop)
            phases = host.bind(phases, f"{name}_phases")
            axes.append(ir.Range(phase := ir.index(f"{name}_phase"), ir.ZERO, phases))
        axes.append(ir.Range(number, ir.ZERO, host.bind(places, f"{own_name}_places")))
        place = point.bind(number + first, "place")
        at = place * stride + phase + offset
        element[axis] = point.bind(at, "element")
        positions[ints.value(store.subscripts[axis])] = element[axis]
        if is_inside:
            tests.append(ir.in_range(element[axis], ir.ZERO, store.buffer.shape[axis]))
        else:
            tests.append((place - outer.stop + 1) * stride + phase < inner.stop)
        layers += [
            ir.Range(tap, ir.ZERO, taps),
            ir.Let(inner.index, tap * stride + phase),
            ir.Let(outer.index, place - tap),
        ]
    layers.append(
        Guard(
            ir.every(
                ir.in_range(r.index, r.start, r.stop) for r in loops if r.index in own
            )
        )
    )

    def positioned(each: ir.Statement) -> list[ir.Statement]:
        """The body's own tests of the subscript then fall away."""
        if isinstance(each, ir.Let) and ints.value(each.var) in positions:
            return [ir.Let(each.var, positions[ints.value(each.var)])]
        return [each]

    assert store.combine
    rest = (layer for layer in path if not isinstance(layer, ir.Range))
    total = reduce_over([*layers, *rest], store.value, store.combine)
    total = ir.rewrite(total, positioned)
    added = replace(store, subscripts=tuple(element), value=total.yields[0])
    if start:
        value = ir.call(store.combine, start, added.value)
        added = replace(added, value=value, combine=None)
    body = *point.statements, *ir.when(ir.every(tests), *total.statements, added)
    stage = clone_stage(ir.Stage.over(axes, eliminate_dead_code(ir.Block(body))))
    return ir.Block.of(*host.statements, stage)
