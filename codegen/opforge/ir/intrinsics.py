"""Built-ins that only schedules use, once a value stands for many elements."""

import math
import operator
from dataclasses import replace

from opforge.ir import builtins
from opforge.ir.builtins import Builtin, Domain, in_runtime, runtime_function, spelt
from opforge.ir.strong_zeros import STRONG

ANY = in_runtime("any", 1, Domain.BITS, bool)
"""Whether a mask holds for some element."""

INDICES = Builtin(
    "indices",
    1,
    Domain.INTEGERS,
    lambda first: first,
    spelt("lanes.indices({0})", cuda="lanes.index({0}, lane)"),
)
"""The index of each lane of a loop, given that of the first."""

LAST_INDEX = Builtin(
    "last_index",
    1,
    Domain.INTEGERS,
    lambda first: first,
    spelt("({0} + of::kLanes<Tile> - 1)", cuda="lanes.index({0}, Tile::kLanes - 1)"),
)
"""That of the last lane, which may lie past the loop's end."""

BITS_RIGHT = in_runtime(
    "bits_right", 2, Domain.INTEGERS, builtins.SHIFT_RIGHT.reference
)
"""A shift by less than the type's width, which needs no test."""

TAIL = Builtin(
    "tail",
    1,
    Domain.INTEGERS,
    lambda first: True,
    spelt("lanes.mask()", cuda="lanes.has(lane)"),
    is_predicate=True,
)
"""The lanes that the loop over an index has elements for."""

RAMP = in_runtime("ramp", 2, Domain.INTEGERS, lambda first, step: first)
"""A subscript that is `first` in lane 0, and rises by `step` with the loop's index."""

DENSE = in_runtime("dense", 1, Domain.INTEGERS, lambda first: first)
"""A ramp of step 1, along an axis whose stride a specialized loop knows to be 1."""

UNIT = in_runtime("unit", 1, Domain.INTEGERS, lambda first: first)
"""The same, in a version that runs only if that stride is 1."""

SAME_BITS = Builtin("same_bits", 1, Domain.BITS, bool, spelt("bool({0})"))
"""Its operand, as the test of a branch whose sides give the same bits."""

FILLS = Builtin(
    "fills",
    1,
    Domain.INTEGERS,
    lambda threads: True,
    spelt("stage.is_filled_by({0})"),
    is_predicate=True,
)
"""Whether so many threads keep a GPU busy."""

KEY = in_runtime("key", 2, Domain.INTEGERS, lambda key, later: key)
"""A subscript from an index tensor. The access also prefetches the row `later`."""

CURSOR = in_runtime("cursor", 1, Domain.INTEGERS, lambda at: at)
"""A subscript that steps along with the keys, so the access prefetches along it."""

SPECULATIVE = {
    strong: replace(
        strong,
        name=f"speculative_{strong.name}",
        spellings=spelt(f"chain.{strong.name}({{0}}, {{1}})"),
    )
    for strong in STRONG.values()
}
"""For each operator with strong zeros, the one that a `Speculate` first tries plain."""

LEADS = Builtin("leads", 1, Domain.BITS, bool, spelt("point.leads({0})"))
"""Its operand in one of the threads that share a point, and false in the others."""

KEEPS = Builtin("keeps", 1, Domain.BITS, bool, spelt("point.keeps({0})"))
"""Its operand in a call whose target must outlast a fault, and false in any other."""

PEAK = replace(builtins.MAX, name="peak")
"""The larger of two floats that have no sign bit, which is a cheaper atomic."""

COMBINERS = {
    builtins.ADD: "Sum",
    builtins.MULTIPLY: "Product",
    builtins.MAX: "Largest",
    builtins.MIN: "Smallest",
    PEAK: "Peak",
}
"""The runtime's names for the ways to accumulate."""

ACROSS = {
    combine: Builtin(
        name, 1, Domain.ANY, lambda x: x, spelt(f"point.across(of::{name}(), {{0}})")
    )
    for combine, name in COMBINERS.items()
}
"""Combines the lanes of all the threads that share a point."""

CHUNKS = in_runtime("chunks", 4, Domain.INTEGERS, lambda *_: 1)
"""The pieces to cut one point's reduction into. See runtime/core/nest.h."""

SPREADS_CHUNKS = replace(
    in_runtime("spreads_chunks", 5, Domain.INTEGERS, lambda *_: False),
    is_predicate=True,
)
"""Whether those should be points of their own. See runtime/core/nest.h."""

CHUNK_START = in_runtime(
    "chunk_start", 3, Domain.INTEGERS, lambda at, size, count: min(at * size, count)
)
"""Where a chunk of some size starts among so many iterations, or else their end."""

ADJOINS = replace(
    in_runtime("adjoins", 3, Domain.INTEGERS, lambda *_: False), is_predicate=True
)
"""Whether rows follow each other, given the strides of two axes and a row's length."""

CAN_KEEP = Builtin(
    "can_keep",
    1,
    Domain.INTEGERS,
    lambda length: True,
    spelt("of::can_keep(stage, {0})"),
    is_predicate=True,
)
"""Whether a stage's private buffers have room for a row of this length."""

STRIPS = in_runtime("strips", 2, Domain.INTEGERS, lambda *_: 1)
"""The pieces to cut rows into, given their number and the columns that they sum."""

CLAMP = Builtin(
    "clamp",
    2,
    Domain.INTEGERS,
    lambda value, limit: min(max(value, 0), limit),
    spelt("std::clamp<int64_t>({0}, 0, {1})"),
)
"""For the host: a value between zero and a limit. The prover knows no more of it."""

SCAN_CHUNKS = in_runtime("scan_chunks", 2, Domain.INTEGERS, lambda *_: 1)
"""The pieces to cut a scan into, given its length and whether lanes run along it."""

SCALED = in_runtime("scaled", 2, Domain.NUMBERS, lambda by, x: x if x == 0 else by * x)
"""A product whose second factor stays zero, though the first has overflowed."""

KEEP = in_runtime("keep", 2, Domain.ANY, lambda old, _: old)
"""The way of a scan that only keeps or replaces its value. Nothing calls it."""

SCAN_WAYS = {
    **COMBINERS,
    **{KEEP: "Keep", builtins.LOGADDEXP: "LogAddExp"},
    **{builtins.AND: "BitAnd", builtins.OR: "BitOr", builtins.XOR: "BitXor"},
}
"""The runtime's names for the ways in which a scan combines."""

FIRST_LANE, LAST_LANE = (
    Builtin(name, 1, Domain.ANY, lambda x: x, spelt(f"of::{name}(point, lanes, {{0}})"))
    for name in ("first_lane", "last_lane")
)
"""Of those that exist in an iteration of a sweep, in all the threads of its team."""

WORKSPACE = in_runtime("workspace", 1, Domain.INTEGERS, lambda elements: elements)
"""The elements that tapes may take: so many, or as many as are not worth saving."""

SHARES = in_runtime("shares", 3, Domain.INTEGERS, lambda *_: 1)
"""The threads for each point, given the points, the most that help, and the work."""

OWNER = in_runtime("owner", 2, Domain.INTEGERS, operator.mod)
"""Which of so many threads takes a key."""

TIMES, REST = (
    replace(general, name=name, spellings=runtime_function(name, 2), cost=8)
    for general, name in ((builtins.FLOOR_DIVIDE, "times"), (builtins.MODULO, "rest"))
)
"""The quotient and remainder of a position over a size, which have no signs to mind."""

LEVELS = in_runtime("levels", 1, Domain.INTEGERS, lambda _: 1)
"""The height of the tree of partial sums over so many sorted terms."""

BIN_CHUNKS = in_runtime("bin_chunks", 3, Domain.INTEGERS, lambda *_: 0)
"""How many private copies to sum in, given the terms, the elements and their bytes."""

ROW_BIN_CHUNKS = in_runtime("row_bin_chunks", 4, Domain.INTEGERS, lambda *_: 0)
"""The same for each of so many rows, given those and then a row's sizes."""

OWNER_LISTS = in_runtime("owner_lists", 4, Domain.INTEGERS, lambda *_: 0)
"""How many threads get a list of their terms. See runtime/cpu/accumulate.h."""

TERMS_IN_TURN = in_runtime("terms_in_turn", 1, Domain.INTEGERS, lambda _: 0)
"""Positive if a GPU's thread should add so many colliding terms one after another."""

TAKES_TURNS = replace(
    in_runtime("takes_turns", 5, Domain.INTEGERS, lambda *_: False), is_predicate=True
)
"""Whether blocks should apply whole rows of terms. See runtime/cuda/turns.cuh."""


def _binade(x: float) -> float:
    return math.ldexp(0.5, math.frexp(x)[1]) if math.isfinite(x) else x


BINADE = in_runtime("binade", 1, Domain.FLOATS, _binade)
"""A power of two, above half of a number that is not negative. inf and NaN remain."""

CONCRETE = in_runtime("concrete", 1, Domain.ANY, lambda x: x)
"""The value of a symbolic size, on which the compiled program then depends."""

UNLESS_SYMBOLIC = in_runtime("unless_symbolic", 1, Domain.ANY, lambda x: x)
"""A size, or zero while it is traced as a symbol. The program gains no guard."""

SPREADS = frozenset({INDICES, TAIL, RAMP, DENSE, UNIT})
"""These differ between elements, whatever their operands."""

COLLAPSES = frozenset(
    {ANY, CONCRETE, UNLESS_SYMBOLIC, FIRST_LANE, LAST_LANE, *ACROSS.values()}
)
"""These never do."""
