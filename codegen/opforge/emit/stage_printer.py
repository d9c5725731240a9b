"""Prints a shaped kernel: host code, with a lambda for each form of each stage."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from opforge import ir
from opforge.analysis.accesses import can_fail, stores
from opforge.analysis.cost import block_cost, has_loop, held_values
from opforge.analysis.vector_axes import Surveyed
from opforge.emit import cpp
from opforge.emit.point_printer import PointPrinter, combiner
from opforge.ir.builtins import Target
from opforge.ir.index_math import is_number
from opforge.loops.unroll_and_jam import COPIES
from opforge.pipeline import Launches
from opforge.reduce.strategy import scatters
from opforge.spec.dtypes import DType
from opforge.target.cpu_streams import streams
from opforge.target.cuda_teams import packed, upcoming
from opforge.target.fault_attribution import raises_alarm
from opforge.target.speculation import can_speculate
from opforge.target.vectorize import Form, forms

_RESERVED = ("stage", "form", "point", "lanes", "lane", "term", "is_dense", "chain")


class StagePrinter(PointPrinter):
    def __init__(
        self,
        launches: Launches,
        own: DType | None,
        target: Target,
        variables: Mapping[str, str],
    ) -> None:
        """`variables` has the template parameter for each dtype variable."""
        super().__init__(own, target, launches)
        self._dtype_variables = variables
        self._names = cpp.Names([*_RESERVED, *variables.values()])
        self._scratch: dict[ir.Buffer, int] = {}

    def function(self) -> str:
        for access in ir.walk(self._launches.host):
            if isinstance(access, ir.Access):
                self._buffer(access.buffer)
        return "\n".join([*self._confined(), *self._statements(self._launches.host)])

    def _confined(self) -> Iterator[str]:
        if not (reach := self._launches.reach):
            return
        table, keys = reach.table, reach.keys
        fields = {
            "table": f"{{{table.slot}, {self._own_dtype(table)}}}",
            "whole": table.root.slot,
            "rank": len(table.shape),
            "axis": reach.axis,
            "keys": self._handed(keys),
            "keys_rank": len(keys.shape),
            "may_renumber": cpp.literal(reach.may_renumber),
        }
        given = ", ".join(f".{name} = {value}" for name, value in fields.items())
        yield f"of::Confined {self._names.fresh('confined')}(call, {{{given}}});"

    def _dtype(self, buffer: ir.Buffer) -> str:
        if buffer.root in self._launches.widened:
            return cpp.dtype_name(DType.f32)
        return self._own_dtype(buffer)

    def _own_dtype(self, buffer: ir.Buffer) -> str:
        if isinstance(buffer.element, str):
            return self._dtype_variables[buffer.element]
        return (
            "of::kDType<T>"
            if buffer.element is self._own
            else cpp.dtype_name(buffer.element)
        )

    @contextmanager
    def _scope(self) -> Iterator[None]:
        outer = self._names, self._variables
        self._names, self._variables = self._names.inner(), dict(self._variables)
        yield
        self._names, self._variables = outer

    def _statement(self, statement: ir.Statement) -> Iterator[str]:
        match statement:
            case Surveyed():
                with self._scope():
                    yield from self._stage(statement)
            case ir.Declare(buffer, sizes) if buffer.role is not ir.Role.SCRATCH:
                if sizes:
                    lengths = f"{buffer.slot}, {{{self._listed(sizes)}}}"
                    yield f"call.tensors->settle({lengths});"
            case ir.Load(var, cell) if self._on_host and self._target is Target.CUDA:
                fetched = f"of::cuda::fetch(call, {self._buffer(cell)}.data)"
                yield f"const {self._declaration(var)} = {fetched};"
            case ir.Declare():
                yield self._declare(statement)
            case ir.Routine(name, buffers, values):
                given = ["call", *map(self._handed, buffers), self._listed(values)]
                yield f"of::{name}({', '.join(filter(None, given))});"
            case ir.Invert(inverses):
                tables = ((i.keys, i.starts, i.order) for i in inverses)
                listed = (
                    f"{{{', '.join(map(self._buffer, three))}}}" for three in tables
                )
                yield f"of::invert(call, {{{', '.join(listed)}}});"
            case ir.Check(condition, message, values) if self._on_host:
                given = [
                    self._listed((condition,)),
                    cpp.literal(message),
                    self._listed(values),
                ]
                yield f"call.require({', '.join(filter(None, given))});"
            case _:
                yield from super()._statement(statement)

    def _handed(self, buffer: ir.Buffer) -> str:
        """Outside a stage, only a schedule's own tensors are open."""
        if buffer.role is ir.Role.SCRATCH:
            return self._buffer(buffer)
        return f"{{/*{self._buffer(buffer)}*/ {buffer.slot}, {self._dtype(buffer)}}}"

    def _declare(self, declared: ir.Declare) -> str:
        buffer, sizes = declared.buffer, self._listed(declared.sizes)
        # Number 0 is the runtime's own.
        number = self._scratch.setdefault(buffer, len(self._scratch) + 1)
        if buffer.limit:
            # Not const, as sorting may leave a table's entries in other memory.
            return f"auto {self._buffer(buffer)} = of::table(call, {number}, {sizes});"
        made = f"of::scratch<{self._dtype(buffer)}, {len(declared.sizes)}>"
        return (
            f"const auto {self._buffer(buffer)} = {made}(call, {number}, {{{sizes}}});"
        )

    def _stage(self, stage: Surveyed) -> Iterator[str]:
        inner, guides = list(ir.walk(stage.body)), stage.survey.guides
        used = dict.fromkeys(s.buffer for s in inner if isinstance(s, ir.Access))
        yield "{"
        for buffer in (buffer for buffer in used if buffer.role is not ir.Role.SCRATCH):
            opened = f"of::open<{self._dtype(buffer)}, {len(buffer.shape)}>"
            yield f"const auto {self._buffer(buffer)} = {opened}(call, {buffer.slot});"
        messages = dict.fromkeys(s.message for s in inner if isinstance(s, ir.Check))
        self._messages = {message: self._names.fresh("fault") for message in messages}
        for message, name in self._messages.items():
            yield f"const char* {name} = {cpp.literal(message)};"

        widest = guides[0].buffer if guides else next(iter(used), None)
        dtype = self._dtype(widest) if widest else "of::f32"
        length, stride, repeats, *terms = (
            self._listed((hint,)) for hint in stage.hints
        )
        cost = f"/*cost=*/{block_cost(stage.body, passes=1)}"
        given = [f"{{{self._listed(stage.extents)}}}", f"/*inner_length=*/{length}"]
        if self._target is Target.CUDA:
            count = held_values(stage.body)
            loops = ", /*has_loop=*/true" * has_loop(stage.body)
            yield f"using Tile = of::Tile<{dtype}, {cost}, /*values=*/{count}{loops}>;"
            given.append(f"/*can_fail=*/{cpp.literal(can_fail(stage))}")
        else:
            yield f"using Tile = of::Tile<{dtype}>;"
            given.append(cost)
        yield f"of::Stage<{len(stage.indices)}, Tile> stage(call, {', '.join(given)});"
        if self._target is Target.CUDA and can_fail(stage):
            yield from self._on_fault(stage)
        if not is_number(stage.hints[2], 1):
            yield f"stage.repeats = {repeats};"
        for guide in (guide for guide in guides if guide.buffer in used):
            axes = [guide.axes.get(index, -1) for index in stage.indices]
            yield f"stage.follow({self._buffer(guide.buffer)}, {cpp.literal(axes)});"

        found = forms(stage, self._target, self._launches.stakes)
        if stage.survey.is_binned:
            yield from [*self._bin(found.scalar), "}"]
            return
        if found.along and any(store.is_atomic for store in stores(stage)):
            yield "stage.space_lanes();"
        if found.along and self._target is Target.SIMD and scatters(stage):
            yield "stage.adds_in_order = true;"
        offers = [(str(form.axis), form) for form in found.along]
        offers += [("of::kRows", found.rows)] if found.rows else []
        if offers:
            bound = f"{{{', '.join(terms)}}}"
            yield f"stage.narrow({', '.join([bound, *map(self._buffer, used)])});"
            pairs = (f"{{{at}, {cpp.literal(form.is_regular)}}}" for at, form in offers)
            listed = f"{{{', '.join(pairs)}}}, /*row_stride=*/{stride}"
            yield f"const int form = stage.choose({listed});"
        for label, form in offers:
            yield f"if (form == {label}) {{"
            is_team = self._target is Target.CUDA and form is found.rows
            yield from self._run(label, form, stage.survey.private if is_team else ())
            yield "} else"
        scalar = self._run("of::kScalar", found.scalar)
        yield from ["{", *scalar, "}"] if offers else scalar
        yield "}"

    def _on_fault(self, stage: ir.Stage) -> Iterator[str]:
        if raises_alarm(stage):
            yield "stage.spoil_on_fault();"
        if is_kept := self._launches.stakes.is_kept:
            yield f"stage.keeps_target = {self._listed((is_kept,))};"

    def _run(
        self, label: str, form: Form, private: Sequence[ir.Buffer] = ()
    ) -> Iterator[str]:
        with self._scope():
            yield from self._statements(form.prologue)
            is_cuda = self._target is Target.CUDA
            self._streams = packed(form) if is_cuda else streams(form)
            self._upcoming = upcoming(form) if is_cuda else {}
            if self._streams.loops:
                test = "stage.is_packed({}, {})" if is_cuda else "{}.strides[{}] == 1"
                units = dict.fromkeys(
                    test.format(self._buffer(access.buffer), axis)
                    for access, axis in self._streams.dense.items()
                )
                yield f"const bool is_dense = {' && '.join(units) or 'true'};"
            rooms = {b: self._names.fresh(f"{b.name}_room") for b in private}
            for buffer, room in rooms.items():
                yield f"const of::Room {room} = stage.reserve({self._buffer(buffer)});"
            yield f"stage.template run<{label}>({self._lambda(label, form)}) {{"
            yield from self._borrowing(rooms, form)
            jammed = f", {{/*axis=*/{form.jammed}, /*points=*/{COPIES}}}"
            yield f"}}{'' if form.jammed is None else jammed});"

    def _borrowing(self, rooms: Mapping[ir.Buffer, str], form: Form) -> Iterator[str]:
        """The body, with the point's own rows in shared memory."""
        far = {buffer: self._buffer(buffer) for buffer in rooms}
        for buffer, room in rooms.items():
            near = self._buffers[buffer] = self._names.fresh(f"own_{buffer.name}")
            yield f"const auto {near} = point.borrow({far[buffer]}, {room});"
        self._speculates = self._target is Target.CUDA and can_speculate(form, rooms)
        yield from ["point.speculate([&](auto& chain) {"] if self._speculates else ()
        yield from self._body(form)
        yield from ["});"] if self._speculates else ()
        self._speculates = False
        for buffer, room in rooms.items():
            yield f"point.give_back({far[buffer]}, {room});"
        self._buffers |= far

    def _bin(self, form: Form) -> Iterator[str]:
        [store] = stores(*form.body.statements)
        term = f"of::Term<{self.type(store.buffer.type, False)}>& term"
        given = f"{self._buffer(store.buffer)}, {combiner(store)}"
        with self._scope():
            yield f"stage.bin({given}, {self._lambda('of::kScalar', form)}, {term}) {{"
            self._is_binning = True
            yield from self._body(form)
            self._is_binning = False
            yield "});"

    def _lambda(self, label: str, form: Form) -> str:
        """Up to the end of its first parameter."""
        space = "__device__" if self._target is Target.CUDA else ""
        return f"[=] {space}(const of::Point<{len(form.indices)}, Tile, {label}>& point"
