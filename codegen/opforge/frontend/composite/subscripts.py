"""`x[...]`, for tensors and for lists."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple, TypeAlias

from opforge.frontend.composite import calls, ir, sharing, table, types, writes
from opforge.frontend.composite.context import Context
from opforge.frontend.composite.conversions import Converter, mismatch, unpacked
from opforge.frontend.composite.types import INT, TENSOR, Maybe, TupleOf
from opforge.frontend.values import LoweringError
from opforge.spec.diagnostics import count


class Slice(NamedTuple):
    start: ir.Expr
    stop: ir.Expr
    step: ir.Expr


Index: TypeAlias = ir.Expr | Slice | EllipsisType

_WHOLE = Slice(ir.NONE, ir.NONE, ir.constant(1))
_INTEGERS = (INT, types.SYMINT, types.POWER)


def subscript(context: Context, base: ir.Expr, indices: Sequence[Index]) -> ir.Expr:
    if base.type in types.TENSORS:
        block: ir.Block = []
        view, *by_tensor = _locate(context, block, base, indices)
        if not by_tensor:
            return view
        gathered = calls.call_torch(context, [table.INDEX], [view, *by_tensor], {})
        context.gathered |= gathered.shares
        return ir.inline(block, gathered)
    if not isinstance(base.type, types.Sequence):
        raise mismatch(base.type, "a tensor or a list before '['")
    if len(indices) != 1 or isinstance(indices[0], EllipsisType):
        raise LoweringError("a list takes one index or one slice")
    if isinstance(indices[0], Slice):
        part = sliced(context.converter, base, indices[0])
        return sharing.copied(part, is_list=bool(sharing.own(base)))
    return item(context.converter, base, indices[0])


def store(
    context: Context,
    block: ir.Block,
    base: ir.Expr,
    indices: Sequence[Index],
    value: ir.Expr,
) -> None:
    """`base[indices] = value`, for a tensor."""
    view, *by_tensor = _locate(context, block, base, indices)
    value = context.converter.widen(context.converter.tensor_or_number(value), TENSOR)
    given = view, *(by_tensor or [ir.pack(), ir.pack()]), value
    call = calls.call_torch(context, [table.INDEX_PUT], given, {})
    if not by_tensor:  # It is a plain copy, which neither waits nor varies.
        context.uses.functions.pop()
    writes.in_place(context, block, call)


def item(converter: Converter, items: ir.Expr, index: ir.Expr) -> ir.Expr:
    index = converter.expect(index, INT)
    match items, index:
        case _, ir.Const(int(position)) if isinstance(items.type, TupleOf):
            block: ir.Block = []
            known = unpacked(block, items)
            if not -len(known) <= position < len(known):
                size = count(len(known), "item")
                raise LoweringError(f"index {position} is out of range for {size}")
            return ir.inline(block, known[position])
        case ir.Call("{0}.sym_sizes().vec()", (tensor,)), _:
            return ir.call("{0}.sym_size({1})", types.SYMINT, tensor, index)
    listed = converter.as_list(items)
    return ir.call("of::py::item({op}, {*})", types.item_of(listed.type), listed, index)


def sliced(converter: Converter, items: ir.Expr, part: Slice) -> ir.Expr:
    match items, *part:
        case (
            ir.Pack(known, type=TupleOf()),
            ir.Const(int() | None as start),
            ir.Const(int() | None as stop),
            ir.Const(int(step)),
        ) if step:
            return ir.pack(*known[start:stop:step])
    listed = converter.as_list(items)
    kinds: list[types.Type] = [Maybe(INT), Maybe(INT), INT]
    bounds = map(converter.expect, part, kinds)
    return ir.call("of::py::slice({op}, {*})", listed.type, listed, *bounds)


def _locate(
    context: Context, block: ir.Block, tensor: ir.Expr, indices: Sequence[Index]
) -> list[ir.Expr]:
    """The view that numbers and slices give; then any axes and index tensors."""
    tensor = context.converter.widen(tensor, TENSOR)

    def apply(name: str, *arguments: ir.Expr) -> ir.Expr:
        widen = context.converter.widen
        numbers = (widen(v, INT) if v.type is types.BOOL else v for v in arguments)
        return calls.call_method(context, name, tensor, *numbers)

    if indices.count(...) > 1:
        raise LoweringError("a subscript has at most one '...'")
    split = indices.index(...) if ... in indices else len(indices)
    if _WHOLE in indices or 0 < split < len(indices) - 1:
        # Nothing else would notice that `x[:, :]` has too many for a vector.
        axes = ir.constant(sum(map(_takes_an_axis, indices)))
        tensor = ir.call("of::py::with_axes({op}, {0}, {1})", tensor.type, tensor, axes)
    by_tensor: list[tuple[int, ir.Expr]] = []
    # Axes after the '...' are counted from the end.
    for part, axis, step in ((indices[:split], 0, 1), (indices[:split:-1], -1, -1)):
        passed: list[ir.Expr] = []
        for position, index in enumerate(part):
            assert not isinstance(index, EllipsisType)
            at = _past_masks(axis, passed)
            if isinstance(index, Slice):
                if index != _WHOLE:
                    tensor = apply("slice", at, *index)
            elif index.type in _INTEGERS:
                tensor = apply("select", at, index)
                continue
            elif index.type is types.NONE:
                tensor = apply("unsqueeze", at)
            elif index.type in types.TENSORS:
                index = context.converter.widen(index, TENSOR)
                if any(later != _WHOLE for later in part[position + 1 :]):
                    index = ir.let(block, "index", index)
                passed.append(index)
                by_tensor.append((axis, index))
            else:
                raise mismatch(index.type, "an int, a slice, None or a tensor as index")
            axis += step
    if not by_tensor:
        return [tensor]
    by_tensor.sort(key=lambda found: (found[0] < 0, found[0]))
    places = ir.pack(*(ir.constant(axis) for axis, _ in by_tensor))
    tensors = ir.pack(*(index for _, index in by_tensor))
    context.uses.indices |= tensors.origins
    return [tensor, places, tensors]


def _takes_an_axis(index: Index) -> bool:
    return index.type in _INTEGERS if isinstance(index, ir.Expr) else index is not ...


def _past_masks(axis: int, passed: list[ir.Expr]) -> ir.Expr:
    """`axis` counts one for each index tensor, but a mask covers as many as it has."""
    at: ir.Expr = ir.constant(axis)
    for index in passed:
        sign = "-" if axis < 0 else "+"
        at = ir.call(f"{{0}} {sign} of::py::extra_axes({{1}})", INT, at, index)
    return at
