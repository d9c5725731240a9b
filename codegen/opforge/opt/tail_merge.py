"""Tail merging: when both branches call `exp`, selects the argument and calls it once.

Lanes that part ways would otherwise pay for both. The operand is chosen instead of the
result, so each element gets the bits that its own side would give. A load that both
sides start with is likewise made once.
"""

from __future__ import annotations

from collections.abc import Hashable
from difflib import SequenceMatcher

from opforge import ir
from opforge.ir import builtins
from opforge.opt import anf
from opforge.opt.cse import number_values

# Costs: of a call that is worth pairing, and of one that is worth a branch.
_SLOW, _COSTLY = 8, 30

# These give the same for either zero.
_BLIND_TO_ZEROS = {builtins.FUNCTIONS[name] for name in ("exp", "sigmoid", "erfc")}
_IS_ABOVE = {
    builtins.GREATER: True,
    builtins.GREATER_EQUAL: True,
    builtins.LESS: False,
    builtins.LESS_EQUAL: False,
}


def merge_tails(body: ir.Block) -> ir.Block:
    branches = ir.find(ir.If, *body.statements)
    if any(map(_common_loads, branches)):
        body = number_values(
            ir.rewrite_each(ir.If, body, lambda s: [*_common_loads(s), s])
        )
    if not any(_costly(b.then) & _costly(b.otherwise) for b in branches):
        return body
    flat = anf.flatten(body)
    merger = _TailMerger({s.var: s.value for s in ir.find(ir.Let, *flat.statements)})
    flat = ir.rewrite_each(ir.If, flat, merger.flattened)
    return anf.inline_temporaries(number_values(flat)) if merger.has_merged else body


def _common_loads(branch: ir.If) -> list[ir.Load]:
    """Those that both sides start with, and so may come before the branch, unmasked."""
    ours, theirs = map(_first_loads, ir.blocks(branch))
    return [load for element, load in ours.items() if element in theirs]


def _first_loads(side: ir.Block) -> dict[Hashable, ir.Load]:
    found: dict[Hashable, ir.Load] = {}
    for load in side.statements:
        if not isinstance(load, ir.Load) or not load.buffer.is_read_only:
            break
        found[load.buffer, *map(ir.structural_key, load.subscripts)] = load
    return found


def _costly(block: ir.Block) -> set[builtins.Builtin]:
    every = ir.subexpressions(*ir.all_expressions(block))
    calls = (expr for expr in every if isinstance(expr, ir.Call))
    return {c.builtin for c in calls if c.type.is_float and c.builtin.cost >= _COSTLY}


def _slow_calls(side: ir.Block) -> list[tuple[ir.Let, ir.Call]]:
    return [
        (let, let.value)
        for let in side.statements
        if isinstance(let, ir.Let) and isinstance(let.value, ir.Call)
        if let.var.type.is_float and let.value.builtin.cost >= _SLOW
    ]


class _TailMerger:
    def __init__(self, values: dict[ir.Var, ir.Expr]) -> None:
        self._values, self.has_merged = values, False

    def flattened(self, branch: ir.If) -> list[ir.Statement]:
        """Both sides as one, if they only compute and have most in common."""
        sides = ir.blocks(branch)
        inside = [statement for side in sides for statement in side.statements]
        if not all(type(s) is ir.Let for s in inside):
            return [branch]
        ours, theirs = map(_slow_calls, sides)
        left, right = ([(c.builtin, c.type) for _, c in s] for s in (ours, theirs))
        pairs = [
            (ours[a + step], theirs[b + step])
            for a, b, length in SequenceMatcher(None, left, right).get_matching_blocks()
            for step in range(length)
        ]
        shared = sum(call.builtin.cost for (_, call), _ in pairs)
        apart = ir.cost(*ir.all_expressions(ir.Block(tuple(inside)))) - 2 * shared
        if shared < _COSTLY or apart > shared:
            return [branch]

        self.has_merged = True
        builder, waiting = ir.Builder(), [list(side.statements) for side in sides]
        for (first, call), (second, twin) in pairs:
            for statements, let in zip(waiting, (first, second), strict=True):
                while (statement := statements.pop(0)) is not let:
                    builder.emit(statement)
            operands = (
                anf.bind_unnamed(builder, self._either(branch.condition, *two, call))
                for two in zip(call.operands, twin.operands, strict=True)
            )
            builder.emit(ir.Let(first.var, ir.Call(call.builtin, tuple(operands))))
            builder.emit(ir.Let(second.var, first.var))
        yields = zip(branch.then.yields, branch.otherwise.yields, strict=True)
        chosen = (ir.select(branch.condition, *two) for two in yields)
        results = map(ir.Let, branch.results, chosen)
        return [*builder.statements, *waiting[0], *waiting[1], *results]

    def _either(
        self, condition: ir.Expr, a: ir.Expr, b: ir.Expr, call: ir.Call
    ) -> ir.Expr:
        """A stable formula takes `-z if z > 0 else z`, which is the same for `-z`."""
        match self._meaning(condition):
            case ir.Call(order, (tested, ir.Const(0))) if (
                order in _IS_ABOVE and call.builtin in _BLIND_TO_ZEROS
            ):
                (z, sign), (x, own), (y, other) = map(self._signed, (tested, a, b))
                if x is y is z and own != other:
                    size = ir.call(builtins.ABS, z)
                    is_positive = (own == sign) == _IS_ABOVE[order]
                    return size if is_positive else -size
        return ir.select(condition, a, b)

    def _meaning(self, value: ir.Expr) -> ir.Expr:
        return self._values.get(value, value) if isinstance(value, ir.Var) else value

    def _signed(self, value: ir.Expr) -> tuple[ir.Expr, int]:
        match self._meaning(value):
            case ir.Call(builtins.NEGATE, (negated,)):
                found, sign = self._signed(negated)
                return found, -sign
        return value, 1
