"""Prints a shaped kernel: host code, with a lambda for each version of each stage."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from opforge import ir
from opforge.emit import cpp
from opforge.emit.point_printer import PointPrinter, combiner
from opforge.ir.builtins import Target
from opforge.ir.plans import Launches
from opforge.spec.dtypes import DType

_RESERVED = ("stage", "version", "point", "lanes", "lane", "term", "is_dense", "chain")


class StagePrinter(PointPrinter):
    def __init__(
        self,
        launches: Launches,
        own: DType | None,
        target: Target,
        variables: Mapping[str, str],
    ) -> None:
        """`variables` has the template parameter for each dtype variable."""
        super().__init__(own, target)
        self._launches = launches
        self._dtype_variables = variables
        self._names = cpp.Names([*_RESERVED, *variables.values()])
        self._scratch: dict[ir.Buffer, int] = {}

    def function(self) -> str:
        for access in ir.walk(self._launches.host):
            if isinstance(access, ir.Access):
                self._buffer(access.buffer)
        return "\n".join([*self._confined(), *self._statements(self._launches.host)])

    def _confined(self) -> Iterator[str]:
        if not (upcast := self._launches.partial_upcast):
            return
        table, keys = upcast.table, upcast.keys
        fields = {
            "table": f"{{{table.slot}, {self._own_dtype(table)}}}",
            "whole": table.root.slot,
            "rank": len(table.shape),
            "axis": upcast.axis,
            "keys": self._handed(keys),
            "keys_rank": len(keys.shape),
            "may_renumber": cpp.literal(upcast.may_renumber),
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
            case ir.Stage():
                with self._scope():
                    yield from self._stage(statement)
            case ir.Declare(buffer, sizes):
                if sizes:
                    lengths = f"{buffer.slot}, {{{self._listed(sizes)}}}"
                    yield f"call.tensors->settle({lengths});"
            case ir.Load(var, buffer) if self._on_host and self._target is Target.CUDA:
                fetched = f"of::cuda::fetch(call, {self._buffer(buffer)}.data)"
                yield f"const {self._declaration(var)} = {fetched};"
            case ir.Allocate():
                yield self._allocate(statement)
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

    def _allocate(self, allocation: ir.Allocate) -> str:
        buffer, sizes = allocation.buffer, self._listed(allocation.sizes)
        # Number 0 is the runtime's own.
        number = self._scratch.setdefault(buffer, len(self._scratch) + 1)
        if buffer.limit:
            # Not const, as sorting may leave a table's entries in other memory.
            return f"auto {self._buffer(buffer)} = of::table(call, {number}, {sizes});"
        made = f"of::scratch<{self._dtype(buffer)}, {len(allocation.sizes)}>"
        return (
            f"const auto {self._buffer(buffer)} = {made}(call, {number}, {{{sizes}}});"
        )

    def _stage(self, stage: ir.Stage) -> Iterator[str]:
        inner = list(ir.walk(stage.body))
        used = list(dict.fromkeys(s.buffer for s in inner if isinstance(s, ir.Access)))
        yield "{"
        for buffer in (buffer for buffer in used if buffer.role is not ir.Role.SCRATCH):
            opened = f"of::open<{self._dtype(buffer)}, {len(buffer.shape)}>"
            yield f"const auto {self._buffer(buffer)} = {opened}(call, {buffer.slot});"
        messages = dict.fromkeys(s.message for s in inner if isinstance(s, ir.Check))
        self._messages = {message: self._names.fresh("fault") for message in messages}
        for message, name in self._messages.items():
            yield f"const char* {name} = {cpp.literal(message)};"
        yield from self._launcher(stage, used)
        yield from self._dispatch(stage, used)
        yield "}"

    def _launcher(self, stage: ir.Stage, used: list[ir.Buffer]) -> Iterator[str]:
        schedule, launch = stage.schedule, stage.launch
        assert schedule and launch
        widest = next(iter([*(guide.buffer for guide in schedule.guides), *used]), None)
        dtype = self._dtype(widest) if widest else "of::f32"
        cost = f"/*cost=*/{launch.cost}"
        length = f"/*inner_length=*/{self._listed((schedule.inner_length,))}"
        given = [f"{{{self._listed(stage.extents)}}}", length]
        if self._target is Target.CUDA:
            values = f"/*values=*/{launch.held_values}"
            loops = ", /*has_loop=*/true" * launch.has_loop
            yield f"using Tile = of::Tile<{dtype}, {cost}, {values}{loops}>;"
            given.append(f"/*can_fail=*/{cpp.literal(launch.can_fail)}")
        else:
            yield f"using Tile = of::Tile<{dtype}>;"
            given.append(cost)
        yield f"of::Stage<{len(stage.indices)}, Tile> stage(call, {', '.join(given)});"
        if launch.raises_alarm:
            yield "stage.spoil_on_fault();"
        if launch.keeps_target:
            yield f"stage.keeps_target = {self._listed((launch.keeps_target,))};"
        if not ir.is_number(schedule.repeats, 1):
            yield f"stage.repeats = {self._listed((schedule.repeats,))};"
        for guide in (guide for guide in schedule.guides if guide.buffer in used):
            axes = [guide.axes.get(index, -1) for index in stage.indices]
            yield f"stage.follow({self._buffer(guide.buffer)}, {cpp.literal(axes)});"
        if launch.spaces_lanes:
            yield "stage.space_lanes();"
        if launch.adds_in_order:
            yield "stage.adds_in_order = true;"

    def _dispatch(self, stage: ir.Stage, used: list[ir.Buffer]) -> Iterator[str]:
        *offers, fallback = stage.versions
        if not offers:
            yield from self._run(fallback)
            return
        assert stage.schedule
        bound = f"{{{self._listed(stage.schedule.index_bound)}}}"
        yield f"stage.narrow({', '.join([bound, *map(self._buffer, used)])});"
        pairs = (f"{{{_label(v)}, {cpp.literal(v.is_regular)}}}" for v in offers)
        stride = f"/*row_stride=*/{self._listed((stage.schedule.row_stride,))}"
        yield f"const int version = stage.choose({{{', '.join(pairs)}}}, {stride});"
        for version in offers:
            yield f"if (version == {_label(version)}) {{"
            yield from [*self._run(version), "} else"]
        yield from ["{", *self._run(fallback), "}"]

    def _run(self, version: ir.Version) -> Iterator[str]:
        with self._scope():
            yield from self._statements(version.prologue)
            if version.kind is ir.VersionKind.BINNED:
                yield from self._bin(version)
                return
            if version.dense is not None:
                is_cuda = self._target is Target.CUDA
                test = "stage.is_packed({}, {})" if is_cuda else "{}.strides[{}] == 1"
                tests = (test.format(self._buffer(b), n) for b, n in version.dense)
                yield f"const bool is_dense = {' && '.join(tests) or 'true'};"
            yield from self._launch(version)

    def _launch(self, version: ir.Version) -> Iterator[str]:
        """The host reserves the shared memory that the version's points allocate."""
        statements = version.body.statements
        shared = [
            (s.buffer, self._buffer(s.home), self._names.fresh(f"{s.home.name}_room"))
            for s in statements
            if isinstance(s, ir.Allocate) and s.home
        ]
        for _, home, room in shared:
            yield f"const of::Room {room} = stage.reserve({home});"
        yield f"stage.template run<{_label(version)}>({self._lambda(version)}) {{"
        for buffer, home, room in shared:
            yield f"const auto {self._buffer(buffer)} = point.borrow({home}, {room});"
        match statements[len(shared) :]:
            case [ir.Speculate(body)]:
                yield "point.speculate([&](auto& chain) {"
                yield from [*self._point(version, body), "});"]
            case work:
                yield from self._point(version, ir.Block(tuple(work)))
        for _, home, room in shared:
            yield f"point.give_back({home}, {room});"
        jam = (
            f", {{/*axis=*/{version.jammed_axis}, /*points=*/{version.jammed_points}}}"
        )
        yield f"}}{'' if version.jammed_axis is None else jam});"

    def _bin(self, version: ir.Version) -> Iterator[str]:
        [store] = (s for s in ir.walk(version.body) if isinstance(s, ir.Store))
        term = f"of::Term<{self.type(store.buffer.type, False)}>& term"
        given = f"{self._buffer(store.buffer)}, {combiner(store)}"
        yield f"stage.bin({given}, {self._lambda(version)}, {term}) {{"
        yield from [*self._point(version, version.body), "});"]

    def _lambda(self, version: ir.Version) -> str:
        """Up to the end of its first parameter."""
        space = "__device__" if self._target is Target.CUDA else ""
        point = f"of::Point<{len(version.indices)}, Tile, {_label(version)}>"
        return f"[=] {space}(const {point}& point"


def _label(version: ir.Version) -> str:
    if version.kind is ir.VersionKind.AXIS:
        return str(version.axis)
    return "of::kRows" if version.kind is ir.VersionKind.ROWS else "of::kScalar"
