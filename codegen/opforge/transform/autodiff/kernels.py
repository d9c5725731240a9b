"""Makes private ops of the kernels that differentiate a shaped kernel.

Each takes the op's own arguments, and then its seeds, its directions and its flags.
They would multiply the time that a library takes to compile, so none has a variant for
a static value that a general variant can serve. All but `backward` run rarely, and have
none for halves either, which their callers widen.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import cache
from itertools import count

from opforge import ir
from opforge.analysis.accesses import loaded_buffers
from opforge.ir.programs import Presence, Program, ShapedKernel, ShapedVariant
from opforge.opt.dce import eliminate_dead_stores
from opforge.spec.declarations import Op
from opforge.spec.dtypes import DType
from opforge.spec.schema import Kind, Parameter
from opforge.transform.autodiff import bodies, rules, shadows
from opforge.transform.autodiff.activity import is_polynomial
from opforge.transform.autodiff.bodies import Names
from opforge.transform.autodiff.normalize import NormalForm, normalize


class Derived(StrEnum):
    """The kernels of an op f, with seeds g for its results and directions u and v.

    Second derivatives are symmetric, so these four serve both modes in either order.
    """

    BACKWARD = auto()
    """The gradients of <g, f>: f in reverse mode."""
    TANGENT = auto()
    """f' v: f in forward mode."""
    HESSIAN = auto()
    """<g, f>'' v: `backward` in forward mode."""
    CURVATURE = auto()
    """f''(u, v): `tangent` in forward mode."""


@dataclass(frozen=True)
class DerivedKernels:
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    reads: frozenset[str]
    """The tensor arguments whose data some of the kernels need."""
    needs: Mapping[Parameter, frozenset[str]]
    """Those that each input's gradient needs. Zeros can stand in for the others."""
    kernels: Mapping[Derived, ShapedKernel]
    """Without the second order, if that is zero or past the op's `grad_order`."""


def derive_kernels(
    kernel: ShapedKernel,
    inputs: tuple[Parameter, ...],
    outputs: tuple[Parameter, ...],
    taken: Collection[str],
) -> DerivedKernels:
    """`taken` has the names of the library's ops."""
    op = kernel.op
    used = {b.name for v in kernel.variants for b in v.program.buffers}
    used.update(p.name for p in op.schema.arguments)

    def named(pattern: str, models: Iterable[Parameter]) -> dict[str, str]:
        return {p.name: _fresh(pattern.format(p.name), used) for p in models}

    seeds, gradients = named("grad_{}", outputs), named("grad_{}", inputs)
    along, tangents = named("{}_along", inputs), named("{}_tangent", outputs)
    across = named("{}_across", inputs)
    of_inputs, of_outputs = named("{}_change", inputs), named("{}_change", outputs)
    flags = named("wants_{}", inputs if len(inputs) > 1 else ())
    firsts = gradients | tangents
    changes = {firsts[x]: name for x, name in (of_inputs | of_outputs).items()}

    @cache
    def body(program: Program, role: Derived | None = None) -> NormalForm:
        match role:
            case None:
                return normalize(op, program, gradients, seeds)
            case Derived.BACKWARD:
                return bodies.backward(body(program), seeds, gradients)
            case Derived.TANGENT:
                return bodies.tangent(body(program), along, tangents)
            case Derived.HESSIAN:
                return bodies.tangent(body(program, Derived.BACKWARD), along, changes)
            case Derived.CURVATURE:
                return bodies.tangent(body(program, Derived.TANGENT), across, changes)

    native = [v for v in kernel.variants if _needs_derivatives(op, v, gradients)]
    wide, kernels = _widened_variants(native), {}

    def derive(role: Derived, takes: Sequence[Names], gives: Names) -> None:
        name = _fresh(f"_{op.schema.name}_derived_{role}", set(taken))
        wants = {gives[x]: flag for x, flag in flags.items() if x in gives}
        own = _private_op(op, name, takes, gives, wants)
        own = replace(own, is_rare=role is not Derived.BACKWARD)

        @cache
        def program(primal: Program, widens: bool) -> Program:
            block = bodies.finish(body(primal, role), own, wants)
            return _assign_slots(own, _widen_halves(block) if widens else block, primal)

        kept = [] if own.is_rare else native
        variants = [replace(v, program=program(v.program, False)) for v in kept]
        served = set(map(_dispatch_key, kept))
        for v in (v for v in wide if _dispatch_key(v, widens=True) not in served):
            types = {name: dtype.compute for name, dtype in v.types.items()}
            variants.append(ShapedVariant(types, v.choices, program(v.program, True)))
        layouts = _layouts(op, takes, gives, _tensors_read(variants))
        kernels[role] = ShapedKernel(replace(own, layouts=layouts), tuple(variants))

    derive(Derived.BACKWARD, [seeds], gradients)
    derive(Derived.TANGENT, [along], tangents)
    is_curved = (body(variant.program, Derived.BACKWARD).active() for variant in wide)
    if op.grad_order > 1 and any(is_curved):
        derive(Derived.HESSIAN, [seeds, along], of_inputs)
        derive(Derived.CURVATURE, [along, across], of_outputs)

    reads = _tensors_read(v for each in kernels.values() for v in each.variants)
    factors = reads.intersection(gradients if flags else ())
    for code in map(body, {variant.program for variant in native}):
        factors -= {b.name for b in code.inputs if not is_polynomial(code.work, b)}
    needs = dict.fromkeys(inputs, reads - factors)
    for p in inputs if factors else ():
        variants = kernels[Derived.BACKWARD].variants
        needs[p] |= _tensors_read(variants, gradients[p.name]) & factors
    return DerivedKernels(inputs, outputs, reads, needs, kernels)


def _tensors_read(
    variants: Iterable[ShapedVariant], result: str = ""
) -> frozenset[str]:
    """By some variants, or by the part of them that gives one result."""
    found: set[ir.Buffer] = set()
    for program in {variant.program for variant in variants}:
        kept = [buffer for buffer in program.buffers if buffer.name == result]
        code = eliminate_dead_stores(program.body, kept) if result else program.body
        found |= loaded_buffers(*code.statements)
    return frozenset(buffer.name for buffer in found)


def _fresh(name: str, used: set[str]) -> str:
    if name in used:
        return _fresh(f"{name}_", used)
    used.add(name)
    return name


def _needs_derivatives(op: Op, variant: ShapedVariant, inputs: Collection[str]) -> bool:
    """Whether it has an input of floats, and no other variant can serve its calls."""
    program, open_ended = variant.program, {s.name for s in op.statics if s.others}
    fixed = (at for at, choice in variant.choices if not isinstance(choice, Presence))
    return (
        any(b.type.is_float and b.name in inputs for b in program.buffers)
        and open_ended.isdisjoint(op.schema.arguments[at].name for at in fixed)
        and not any(each.has_general for each in _assumptions(program))
    )


def _assumptions(program: Program) -> list[ir.Assumption]:
    return [s for s in program.body.statements if isinstance(s, ir.Assumption)]


def _dispatch_key(variant: ShapedVariant, widens: bool = False) -> object:
    """What distinguishes the calls of one variant from those of another."""
    program = variant.program
    dtypes = (variant.dtype(b) for b in program.buffers if b.role is ir.Role.ARGUMENT)
    exact = tuple(dtype.compute if widens else dtype for dtype in dtypes)
    return variant.choices, exact, *(repr(s.condition) for s in _assumptions(program))


def _widened_variants(variants: list[ShapedVariant]) -> list[ShapedVariant]:
    """The fewest variants that serve every call whose halves are widened to f32."""
    chosen: dict[object, ShapedVariant] = {}
    for variant in variants:
        key = _dispatch_key(variant, widens=True)
        if key not in chosen or key == _dispatch_key(variant):
            chosen[key] = variant
    return list(chosen.values())


def _private_op(
    primal: Op, name: str, takes: Sequence[Names], gives: Names, flags: Names
) -> Op:
    """It `takes` some derivatives, and `gives` others."""
    schema = primal.schema
    optional = {p.name for p in schema.arguments + schema.results if p.optional}
    arguments = (
        *(replace(a, keyword_only=False, has_default=False) for a in schema.arguments),
        *(
            Parameter(new, Kind.TENSOR, schema.span, old in optional)
            for names in takes
            for old, new in names.items()
        ),
        *(Parameter(flag, Kind.BOOL, schema.span) for flag in flags.values()),
    )
    results = tuple(Parameter(new, Kind.TENSOR, schema.span) for new in gives.values())
    own = replace(schema, name=name, arguments=arguments, results=results)
    return primal.as_private(own)


def _layouts(
    primal: Op, takes: Sequence[Names], gives: Names, read: Collection[str]
) -> Names:
    """Where a result is laid out as an argument, so are the derivatives of both."""
    given = {old: new for names in takes for old, new in names.items()}
    layouts: dict[str, str] = {}
    for result, like in primal.layouts.items():
        model = like if like in read else given.get(result) or given.get(like, like)
        layouts |= {gives[x]: model for x in (result, like) if x in gives}
    return layouts


def _widen_halves(block: ir.Block) -> ir.Block:
    def unrounded(expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Cast) and expr.to is not expr.type:
            return unrounded(expr.operand)
        return ir.map_operands(expr, unrounded)

    def wide(buffer: ir.Buffer) -> ir.Buffer:
        is_fixed = isinstance(buffer.element, DType)
        return replace(buffer, element=buffer.type) if is_fixed else buffer

    return shadows.map_buffers(ir.map_expressions(block, unrounded), wide)


def _assign_slots(op: Op, block: ir.Block, primal: Program) -> Program:
    """Numbers the buffers. A result that this variant does not compute is empty."""
    schema = op.schema
    slots = {p.name: at for at, p in enumerate(schema.arguments + schema.results)}
    made = {s.buffer.name for s in block.statements if isinstance(s, ir.Declare)}
    empty = ir.Buffer("", ir.Role.RESULT, DType.f32, DType.f32, (ir.ZERO,), (None,))
    unused = (
        ir.Declare(replace(empty, name=r.name), empty.shape, (), rules.zero(empty))
        for r in schema.results
        if r.name not in made
    )
    buffers, free_slots = list[ir.Buffer](), count(len(slots))

    def in_slot(buffer: ir.Buffer) -> ir.Buffer:
        if buffer.role is ir.Role.SCRATCH:
            return replace(buffer, slot=shadows.NO_SLOT)
        is_own = buffer.base or buffer.role is ir.Role.TEMPORARY
        slot = next(free_slots) if is_own else slots[buffer.name]
        buffers.append(replace(buffer, slot=slot))
        return buffers[-1]

    def located(store: ir.Store) -> list[ir.Statement]:
        return [replace(store, span=store.span or schema.span)]

    body = shadows.map_buffers(ir.Block.of(*block.statements, *unused), in_slot)
    return Program(ir.rewrite_each(ir.Store, body, located), (*buffers,), primal.sizes)
