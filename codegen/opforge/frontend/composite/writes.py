"""Calls that write to a tensor's memory.

Note [Writes in tensor code]
`y.copy_(x)`, `y[i] = x`, `out=y` and a call of an op with written arguments do write,
and every view sees that, as in Python. So does `y += x` if `y` may be a written
argument, or a view of one. Elsewhere see Note [Changes in place].

C++ evaluates operands in no fixed order, so each write becomes a statement of its own,
ahead of the one that has it. That keeps Python's order only if the write comes first
there, as the whole value of the statement does.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from opforge.frontend.composite import ir, sharing, types
from opforge.frontend.composite.context import Context
from opforge.frontend.composite.conversions import unpacked
from opforge.frontend.values import LoweringError
from opforge.spec.diagnostics import Diagnostic


def is_spelt(node: ast.expr) -> bool:
    """Whether a call can be seen to write, whatever its names stand for."""
    match node:
        case ast.Call(ast.Attribute(_, name) | ast.Name(name), _, keywords):
            return name.endswith("_") or any(word.arg == "out" for word in keywords)
    return False


def leading(node: ast.expr) -> Iterator[ast.expr]:
    """A statement's value, and the earlier links of `x.mul_(a).add_(b)`."""
    yield node
    match node:
        case ast.Call(ast.Attribute(receiver)) if is_spelt(receiver):
            yield from leading(receiver)


def reaches_caller(context: Context, value: ir.Expr) -> bool:
    return any(value.shares & own.shares for own in context.written.values())


def note(context: Context, target: ir.Expr, sources: Sequence[ir.Expr]) -> None:
    """Refuses a write that the schema does not declare, or that Python would not do."""
    memory = frozenset(i for i in target.shares if not i.depth)
    for name, argument in context.read_only.items():
        if memory & argument.shares:
            advice = "write to a clone()"
            if not context.seeds:
                advice += f", or mark '{name}' as Tensor(a!) in the schema"
            raise LoweringError(f"this may write to '{name}'; {advice}")
    if memory & context.gathered:
        raise LoweringError(
            "a subscript with a tensor in it may or may not give a view; "
            "assign to the subscript, as in x[index] = y, or write to a clone()"
        )
    if any(identity.serial < 0 for identity in memory):
        message = "this may be a number, a constant, or twice in a list"
        raise LoweringError(f"{message}; write to a clone()")
    for value in (target, *sources):
        refuse_stale(context, value)
    context.writes.append((memory, ir.origins(*sources)))


def refuse_stale(context: Context, value: ir.Expr) -> None:
    """See Note [Changes in place]."""
    for change in context.changes:
        if change.mark in value.origins:
            message = (
                f"in Python this would also change a tensor that shares memory with "
                f"'{change.name}' and is read later; make a new one, as in a = a + b"
            )
            raise Diagnostic(change.span, message)


def in_place(context: Context, block: ir.Block, call: ir.Call) -> ir.Expr:
    """Makes a call that writes to its first operand, and gives that."""
    target, *sources = call.operands
    note(context, target, sources)
    target = ir.let(block, "target", target)
    call.operands = (target, *sources)
    block.append(call)
    return target


def method(context: Context, block: ir.Block, call: ir.Call, since: int) -> ir.Expr:
    """`x.add_(y)`. Nothing else sees a tensor that was made `since` the call began."""
    memory = call.operands[0].shares
    if (
        memory
        and all(i.serial > since for i in memory)
        and not memory & context.gathered
    ):
        return sharing.having(call, memory)
    return in_place(context, block, call)


def into(context: Context, block: ir.Block, out: ir.Expr, value: ir.Expr) -> ir.Expr:
    """`torch.f(x, out=y)`, given `torch.f(x)`."""
    if value.type is types.TENSOR:
        target = context.converter.expect(out, types.TENSOR)
        write = ir.call("of::py::write_out({op}, {*})", types.NONE, target, value)
        return in_place(context, block, write)
    if not isinstance(value.type, types.TupleOf):
        raise LoweringError("out= is for a function that gives one tensor, or two")
    outs = unpacked(block, context.converter.expect(out, value.type))
    pairs = zip(outs, unpacked(block, value), strict=True)
    return ir.pack(*(into(context, block, *pair) for pair in pairs))
