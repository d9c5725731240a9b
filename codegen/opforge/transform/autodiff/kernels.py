"""Makes private ops of the kernels that differentiate a shaped kernel.

Each takes the op's own arguments, and then its seeds, its directions and its flags. The
backward then takes the residuals. They would multiply the time that a library takes to
compile, so none has a variant for a static value that a general variant can serve. All
but `backward` run rarely, and have none for halves either, which their callers widen.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import cache, partial
from itertools import count

from opforge import ir
from opforge.analysis.accesses import loaded_buffers
from opforge.ir.programs import Presence, Program, ShapedKernel, ShapedVariant
from opforge.opt.dce import eliminate_dead_stores
from opforge.spec.declarations import Op
from opforge.spec.dtypes import DType
from opforge.spec.forms import private_name
from opforge.spec.schema import Kind, Parameter
from opforge.transform.autodiff import bodies, rules, shadows
from opforge.transform.autodiff.activity import is_polynomial
from opforge.transform.autodiff.bodies import Names
from opforge.transform.autodiff.normalize import NormalForm, normalize
from opforge.transform.autodiff.saving import Saving, plan_saving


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
    """Without the second order, if that is zero or past the op's `grad_order`, and
    without `tangent` if the op is said to be linear, and so is its own."""
    residuals: tuple[Parameter, ...]
    """The last arguments of `backward`. See Note [Residuals]."""


def derive_kernels(
    kernel: ShapedKernel,
    inputs: tuple[Parameter, ...],
    outputs: tuple[Parameter, ...],
    taken: Collection[str],
    may_save: bool,
    is_linear: bool,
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

    floating = [v for v in kernel.variants if _has_floats(v.program, gradients)]
    native = [v for v in floating if not _is_special(op, v)]
    wide, kernels = _widened_variants(native), {}
    saving = Saving()
    if may_save:
        backward = partial(bodies.backward, seeds=seeds, gradients=gradients)
        saving = plan_saving(kernel, floating, native, body, backward, used)
    saved = tuple(
        Parameter(_fresh(f"saved_{n}", used), Kind.TENSOR, op.schema.span, True)
        for n in range(len(saving.counts.results) + saving.counts.added)
    )
    unsaved: dict[Derived, list[ShapedVariant]] = {}
    """Each kernel's variants, as they are with no residuals."""
    factors = frozenset(gradients if flags else ())
    """The inputs that are saved only if a gradient that needs them is wanted."""
    for code in map(body, {variant.program for variant in native}):
        factors -= {b.name for b in code.inputs if not is_polynomial(code.work, b)}

    def derive(role: Derived, takes: Sequence[Names], gives: Names) -> None:
        name = _fresh(f"{private_name(op.schema.name)}_derived_{role}", set(taken))
        wants = {gives[x]: flag for x, flag in flags.items() if x in gives}
        last = saved if role is Derived.BACKWARD else ()
        own = _private_op(op, name, takes, gives, wants, last)
        own = replace(own, is_rare=role is not Derived.BACKWARD)
        parameters = own.schema.arguments + own.schema.results
        named = {p.name: at for at, p in enumerate(parameters)}

        @cache
        def program(primal: Program, widens: bool, loads: bool = False) -> Program:
            code, slots = body(primal, role), dict(named)
            if loads and primal in saving.backwards:
                code, numbers = saving.backwards[primal], saving.numbers(primal)
                slots |= {r.buffer.name: named[last[n].name] for n, r in numbers}
            block = bodies.finish(code, own, wants, slots)
            block = _widen_halves(block) if widens else block
            return _assign_slots(own, block, primal, slots)

        kept = [] if own.is_rare else native
        variants = [replace(v, program=program(v.program, False)) for v in kept]
        served = set(map(_dispatch_key, kept))
        for v in (v for v in wide if _dispatch_key(v, widens=True) not in served):
            types = {name: dtype.compute for name, dtype in v.types.items()}
            variants.append(ShapedVariant(types, v.choices, program(v.program, True)))
        unsaved[role] = variants
        kept_whole = _tensors_read(variants).difference(() if own.is_rare else factors)
        own = replace(own, layouts=_layouts(op, takes, gives, kept_whole))
        kernels[role] = ShapedKernel(own, tuple(variants))
        if last:  # What a variant saves is its own, so no other can serve it.
            loading = (
                replace(v, program=program(v.program, False, True)) for v in floating
            )
            every = *loading, *variants[len(kept) :]
            kernels[role] = ShapedKernel(own, every, saving.counts, saving.forward)

    derive(Derived.BACKWARD, [seeds], gradients)
    curved = (body(variant.program, Derived.BACKWARD).active() for variant in wide)
    is_curved = op.grad_order > 1 and any(curved)
    if is_curved or not is_linear:
        derive(Derived.TANGENT, [along], tangents)
    if is_curved:
        derive(Derived.HESSIAN, [seeds, along], of_inputs)
        derive(Derived.CURVATURE, [along, across], of_outputs)

    reads = _tensors_read(v for each in unsaved.values() for v in each)
    if Derived.TANGENT not in kernels:
        reads |= _tensors_read(floating).difference(gradients)
    factors &= reads
    if saved:  # A backward that is given none runs the forward, with its checks.
        checked = {name for v in floating for name in _cannot_be_zeros(v.program)}
        reads, factors = reads | checked, factors - checked
    needs = dict.fromkeys(inputs, reads - factors)
    for p in inputs if factors else ():
        variants = unsaved[Derived.BACKWARD]
        needs[p] |= _tensors_read(variants, gradients[p.name]) & factors
    return DerivedKernels(inputs, outputs, reads, needs, kernels, saved)


def _cannot_be_zeros(program: Program) -> list[str]:
    """The arguments for which a call may fail if zeros stand in."""
    read = loaded_buffers(*program.body.statements)
    given = (buffer for buffer in read if buffer.role is ir.Role.ARGUMENT)
    return [
        b.name
        for b in given
        if not (b.type.is_float and is_polynomial(program.body, b))
    ]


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


def _has_floats(program: Program, inputs: Collection[str]) -> bool:
    return any(b.type.is_float and b.name in inputs for b in program.buffers)


def _is_special(op: Op, variant: ShapedVariant) -> bool:
    """Whether a more general variant can serve its calls."""
    open_ended = {static.name for static in op.statics if static.others}
    fixed = (at for at, choice in variant.choices if not isinstance(choice, Presence))
    return any(op.schema.arguments[at].name in open_ended for at in fixed) or any(
        each.has_general for each in _assumptions(variant.program)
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
    primal: Op,
    name: str,
    takes: Sequence[Names],
    gives: Names,
    flags: Names,
    residuals: Sequence[Parameter],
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
        *(replace(residual, has_default=True) for residual in residuals),
    )
    results = tuple(Parameter(new, Kind.TENSOR, schema.span) for new in gives.values())
    own = replace(schema, name=name, arguments=arguments, results=results)
    return primal.as_private(own)


def _layouts(
    primal: Op, takes: Sequence[Names], gives: Names, read: Collection[str]
) -> Names:
    """Where a result is laid out as an argument, so are the derivatives of both.

    An argument that is not among `read` may come without its strides.
    """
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


def _assign_slots(
    op: Op, block: ir.Block, primal: Program, slots: Mapping[str, int]
) -> Program:
    """Numbers the buffers. A result that this variant does not compute is empty."""
    schema = op.schema
    made = {s.buffer.name for s in block.statements if isinstance(s, ir.Declare)}
    empty = ir.Buffer("", ir.Role.RESULT, DType.f32, DType.f32, (ir.ZERO,), (None,))
    unused = (
        ir.Declare(replace(empty, name=r.name), empty.shape, (), rules.zero(empty))
        for r in schema.results
        if r.name not in made
    )
    buffers = list[ir.Buffer]()
    free_slots = count(len(schema.arguments + schema.results))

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
