"""Makes private ops of the kernels that differentiate a shaped kernel.

Each takes the op's own arguments, and then its seeds, its directions and its flags.
They would multiply the time that a library takes to compile, so none has a variant for
a static value that a general variant can serve. All but `backward` run rarely, and have
none for halves either, which their callers widen.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from opforge import ir
from opforge.analysis.accesses import loaded_buffers
from opforge.ir.programs import Presence, Program, ShapedKernel, ShapedVariant
from opforge.opt.dce import eliminate_dead_stores
from opforge.spec.declarations import Op
from opforge.spec.dtypes import DType
from opforge.spec.schema import Kind, Parameter
from opforge.transform.autodiff import rules, shadows
from opforge.transform.autodiff.bodies import Body, Names
from opforge.transform.autodiff.normalize import normalize


@dataclass(frozen=True)
class DerivedKernels:
    """See the table in bodies.py. The last two are None where they would be zero."""

    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    reads: frozenset[str]
    """The tensor arguments whose data some of the kernels need."""
    needs: Mapping[Parameter, frozenset[str]]
    """Those that each input's gradient needs. Zeros can stand in for the others."""
    backward: ShapedKernel
    tangent: ShapedKernel
    hessian: ShapedKernel | None
    curvature: ShapedKernel | None

    @property
    def kernels(self) -> list[ShapedKernel]:
        every = self.backward, self.tangent, self.hessian, self.curvature
        return list(filter(None, every))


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
    directions, tangents = named("{}_along", inputs), named("{}_tangent", outputs)
    others, changes = named("{}_across", inputs), named("{}_change", inputs + outputs)
    flags = named("wants_{}", inputs if len(inputs) > 1 else ())
    changed = {new: changes[old] for old, new in (gradients | tangents).items()}

    @cache
    def primal(program: Program) -> Body:
        return Body(normalize(op, program, gradients, seeds))

    @cache
    def backward(program: Program) -> Body:
        return primal(program).backward(seeds, gradients)

    @cache
    def tangent(program: Program) -> Body:
        return primal(program).tangent(directions, tangents)

    def signature(role: str, takes: Sequence[Names], gives: Names) -> _Signature:
        name = _fresh(f"_{op.schema.name}_derived_{role}", set(taken))
        wants = {gives[x]: flag for x, flag in flags.items() if x in gives}
        return _Signature(op, name, takes, gives, wants)

    def only(names: Names, models: Iterable[Parameter]) -> Names:
        return {p.name: names[p.name] for p in models}

    native = [
        v for v in kernel.variants if _has_floats(v, gradients) and _is_general(op, v)
    ]
    wide = _widened_variants(native)
    present = {_dispatch_key(variant) for variant in native}
    first = signature("backward", [seeds], gradients).kernel(
        lambda program: backward(program).finalize().distribute(),
        native,
        [v for v in wide if _dispatch_key(v, widens=True) not in present],
    )
    second = signature("tangent", [directions], tangents).kernel(
        lambda program: tangent(program).finalize(), [], wide
    )
    hessian = curvature = None
    if op.grad_order > 1 and any(
        backward(v.program).has_second_derivative() for v in wide
    ):
        hessian = signature(
            "hessian", [seeds, directions], only(changes, inputs)
        ).kernel(
            lambda p: backward(p).tangent(directions, changed).finalize(), [], wide
        )
        curvature = signature(
            "curvature", [directions, others], only(changes, outputs)
        ).kernel(lambda p: tangent(p).tangent(others, changed).finalize(), [], wide)
    kernels = filter(None, (first, second, hessian, curvature))
    programs = {v.program for each in kernels for v in each.variants}
    reads = frozenset(
        b.name for p in programs for b in loaded_buffers(*p.body.statements)
    )
    factors = reads.intersection(gradients) if flags else frozenset()
    for program in {variant.program for variant in native}:
        factors -= primal(program).nonlinear_inputs()
    needs = {
        p: reads - factors | _tensors_read_for(first, gradients[p.name], factors)
        for p in inputs
    }
    return DerivedKernels(
        inputs, outputs, reads, needs, first, second, hessian, curvature
    )


def _tensors_read_for(
    kernel: ShapedKernel, result: str, names: frozenset[str]
) -> set[str]:
    """Those of the tensors in `names` that one result depends on."""
    found: set[str] = set()
    for program in {v.program for v in kernel.variants} if names else ():
        kept = eliminate_dead_stores(
            program.body, [b for b in program.buffers if b.name == result]
        )
        found.update(b.name for b in loaded_buffers(*kept.statements))
    return found & names


def _fresh(name: str, used: set[str]) -> str:
    if name in used:
        return _fresh(f"{name}_", used)
    used.add(name)
    return name


def _has_floats(variant: ShapedVariant, names: Collection[str]) -> bool:
    return any(b.type.is_float and b.name in names for b in variant.program.buffers)


def _dispatch_key(variant: ShapedVariant, widens: bool = False) -> object:
    """What distinguishes the calls of one variant from those of another."""
    buffers, statements = variant.program.buffers, variant.program.body.statements
    dtypes = (variant.dtype(b) for b in buffers if b.role is ir.Role.ARGUMENT)
    sizes = (s.condition for s in statements if isinstance(s, ir.Assumption))
    exact = tuple(dtype.compute if widens else dtype for dtype in dtypes)
    return variant.choices, exact, tuple(map(repr, sizes))


def _is_general(op: Op, variant: ShapedVariant) -> bool:
    """Whether no other variant can serve its calls."""
    open_ended = {static.name for static in op.statics if static.others}
    fixed = (at for at, choice in variant.choices if not isinstance(choice, Presence))
    return not any(
        op.schema.arguments[at].name in open_ended for at in fixed
    ) and not any(
        isinstance(s, ir.Assumption) and s.has_general
        for s in variant.program.body.statements
    )


def _widened_variants(variants: list[ShapedVariant]) -> list[ShapedVariant]:
    """The fewest variants that serve every call whose halves are widened to f32."""
    chosen: dict[object, ShapedVariant] = {}
    for variant in variants:
        key = _dispatch_key(variant, widens=True)
        if key not in chosen or key == _dispatch_key(variant):
            chosen[key] = variant
    return list(chosen.values())


@dataclass(frozen=True)
class _Signature:
    """The schema of a derived kernel. It `takes` derivatives, and `gives` others."""

    primal: Op
    name: str
    takes: Sequence[Names]
    gives: Names
    flags: Names

    def kernel(
        self,
        body: Callable[[Program], Body],
        native: list[ShapedVariant],
        wide: list[ShapedVariant],
    ) -> ShapedKernel:
        op = replace(self._op(), is_rare=not native)

        @cache
        def program(primal: Program, widens: bool) -> Program:
            block = body(primal).to_block(op, self.flags)
            return _assign_slots(
                op, _widen_halves(block) if widens else block, primal.sizes
            )

        variants = [replace(v, program=program(v.program, False)) for v in native]
        for variant in wide:
            types = {name: dtype.compute for name, dtype in variant.types.items()}
            variants.append(
                ShapedVariant(types, variant.choices, program(variant.program, True))
            )
        return ShapedKernel(
            replace(op, layouts=self._layouts(variants)), tuple(variants)
        )

    def _op(self) -> Op:
        schema = self.primal.schema
        known = {p.name: p for p in schema.arguments + schema.results}

        def tensor(name: str, optional: bool = False) -> Parameter:
            return Parameter(name, Kind.TENSOR, schema.span, optional)

        arguments = (
            *(
                replace(a, keyword_only=False, has_default=False)
                for a in schema.arguments
            ),
            *(
                tensor(new, known[old].optional)
                for names in self.takes
                for old, new in names.items()
            ),
            *(Parameter(flag, Kind.BOOL, schema.span) for flag in self.flags.values()),
        )
        results = tuple(map(tensor, self.gives.values()))
        return self.primal.as_private(
            replace(schema, name=self.name, arguments=arguments, results=results)
        )

    def _layouts(self, variants: list[ShapedVariant]) -> Mapping[str, str]:
        """Where a result is laid out as an argument, so are the derivatives of both."""
        given = {old: new for names in self.takes for old, new in names.items()}
        read = {
            b.name for v in variants for b in loaded_buffers(*v.program.body.statements)
        }
        layouts: dict[str, str] = {}
        for result, like in self.primal.layouts.items():
            model = like if like in read else given.get(result) or given.get(like, like)
            layouts |= {self.gives[x]: model for x in (result, like) if x in self.gives}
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


def _assign_slots(op: Op, block: ir.Block, sizes: frozenset[ir.Var]) -> Program:
    """Numbers the buffers. A result that this variant does not compute is empty."""
    schema = op.schema
    slots = {p.name: at for at, p in enumerate(schema.arguments + schema.results)}
    made = {s.buffer.name for s in block.statements if isinstance(s, ir.Declare)}
    empty = ir.Buffer("", ir.Role.RESULT, DType.f32, DType.f32, (ir.ZERO,), (None,))
    unused = (
        ir.Declare(replace(empty, name=r.name), empty.shape, (), rules.zero(empty.type))
        for r in schema.results
        if r.name not in made
    )
    buffers: list[ir.Buffer] = []

    def in_slot(buffer: ir.Buffer) -> ir.Buffer:
        if buffer.role is ir.Role.SCRATCH:
            return replace(buffer, slot=shadows.NO_SLOT)
        is_own = buffer.base or buffer.role is ir.Role.TEMPORARY
        slot = max([len(slots) - 1, *(b.slot for b in buffers)]) + 1
        buffers.append(replace(buffer, slot=slot if is_own else slots[buffer.name]))
        return buffers[-1]

    def located(statement: ir.Statement) -> list[ir.Statement]:
        if isinstance(statement, ir.Store) and not statement.span:
            return [replace(statement, span=schema.span)]
        return [statement]

    body = shadows.map_buffers(ir.Block((*block.statements, *unused)), in_slot)
    return Program(ir.rewrite(body, located), tuple(buffers), sizes)
