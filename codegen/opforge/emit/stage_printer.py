"""Prints a shaped kernel: host code, with a lambda for each version of each stage."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from opforge import ir
from opforge.emit import cpp, summaries
from opforge.emit.generics import FunctionTemplate
from opforge.emit.point_printer import PointPrinter, combiner
from opforge.ir.builtins import Target
from opforge.ir.intrinsics import UNIT
from opforge.ir.naming import describe
from opforge.ir.plans import Launches, PartialUpcast, widened_by

_RESERVED = ("stage", "version", "point", "lanes", "lane", "term", "is_dense", "chain")


class StagePrinter(PointPrinter):
    def __init__(
        self,
        template: FunctionTemplate[Launches],
        target: Target,
        parameters: Mapping[str, str],
    ) -> None:
        """`parameters` has the template parameter for each dtype variable."""
        super().__init__(template, target)
        self._launches, self._parameters = template.plan, parameters
        taken = *_RESERVED, *parameters.values(), *template.aliases.values()
        self._names = cpp.Names(taken)
        self._scratch: dict[ir.Buffer, int] = {}
        self._widened = self._launches.widened

    def function(self) -> str:
        launches, aliases = self._launches, self._template.aliases.items()
        lines = [f"using {t} = of::Loaded<{self._parameters[v]}>;" for v, t in aliases]
        flags = {"can_fail": launches.can_fail, "can_overwrite": launches.can_overwrite}
        lines.append(cpp.call("call.tensors->begin", **flags) + ";")
        if launches.partial_upcast:
            lines.append(self._confined(launches.partial_upcast))
        return "\n".join([*lines, *self._statements(launches.host)])

    def _confined(self, upcast: PartialUpcast) -> str:
        table, keys = upcast.table, upcast.keys
        fields = {
            "table": cpp.braced(table.slot, self._stored_dtype(table)),
            "whole": table.root.slot,
            "rank": len(table.shape),
            "axis": upcast.axis,
            "keys": self._handed(keys),
            "keys_rank": len(keys.shape),
            "may_renumber": cpp.literal(upcast.may_renumber),
        }
        reach = cpp.braced(*(f".{name} = {value}" for name, value in fields.items()))
        return f"of::Confined {self._names.fresh('confined')}(call, {reach});"

    def _dtype(self, buffer: ir.Buffer) -> str:
        if buffer.root in self._widened:
            return self._template.dtype(buffer, "type")
        return self._stored_dtype(buffer)

    def _stored_dtype(self, buffer: ir.Buffer) -> str:
        if isinstance(buffer.element, str):
            return self._parameters[buffer.element]
        return self._template.dtype(buffer, "element")

    def _sizes(self, *values: ir.Expr) -> str:
        return cpp.braced(*(self._bare(value).text for value in values))

    def _statements(
        self,
        block: ir.Block,
        results: Sequence[ir.Var] = (),
        carried: Sequence[ir.Var] = (),
    ) -> Iterator[str]:
        """A fill beside a stage that makes a float32 copy goes straight to that."""
        outer = self._widened
        self._widened = outer.union(*map(widened_by, block.statements))
        yield from super()._statements(block, results, carried)
        self._widened = outer

    def _statement(self, statement: ir.Statement) -> Iterator[str]:
        match statement:
            case ir.Stage():
                with self._scope():
                    yield from self._stage(statement)
            case ir.Declare(buffer, sizes):
                if sizes:
                    yield f"call.tensors->settle({buffer.slot}, {self._sizes(*sizes)});"
            case ir.Load(var, buffer) if self._on_host and self._target is Target.CUDA:
                fetched = f"of::cuda::fetch(call, {self._name(buffer)}.data)"
                yield f"const {self._declaration(var)} = {fetched};"
            case ir.Allocate(buffer) if buffer.space is ir.MemorySpace.PRIVATE:
                yield f"of::Kept<{self._dtype(buffer)}, Tile> {self._name(buffer)};"
            case ir.Allocate(buffer, sizes):
                yield self._allocate(buffer, sizes)
            case ir.Routine(name, buffers, values):
                given = *map(self._handed, buffers), *self._wholes(*values)
                yield cpp.call(f"of::{name}", "call", *given) + ";"
            case ir.Invert(inverses):
                tables = [(i.keys, i.starts, i.order) for i in inverses]
                listed = (cpp.braced(*map(self._name, three)) for three in tables)
                yield f"of::invert(call, {cpp.braced(*listed)});"
            case _:
                yield from super()._statement(statement)

    def _handed(self, buffer: ir.Buffer) -> str:
        """Outside a stage, only a schedule's own tensors are open."""
        if buffer.role is ir.Role.SCRATCH:
            return self._name(buffer)
        return f"{{/*{buffer.name}*/ {buffer.slot}, {self._dtype(buffer)}}}"

    def _allocate(self, buffer: ir.Buffer, sizes: tuple[ir.Expr, ...]) -> str:
        # Number 0 is the runtime's own.
        number = self._scratch.setdefault(buffer, len(self._scratch) + 1)
        if buffer.limit:
            # Not const, as sorting may leave a table's entries in other memory.
            table = cpp.call("of::table", "call", number, *self._wholes(*sizes))
            return f"auto {self._name(buffer)} = {table};"
        made = f"of::scratch<{self._dtype(buffer)}, {len(sizes)}>"
        given = f"call, {number}, {self._sizes(*sizes)}"
        return f"const auto {self._name(buffer)} = {made}({given});"

    def _stage(self, stage: ir.Stage) -> Iterator[str]:
        accesses = (s for s in ir.within(stage) if isinstance(s, ir.Access))
        used = list(dict.fromkeys(access.buffer for access in accesses))
        extents = [self._bare(extent).text for extent in stage.extents]
        yield from (f"// {summaries.of_stage(stage, extents)}", "{")
        for buffer in (buffer for buffer in used if buffer.role is not ir.Role.SCRATCH):
            opened = f"of::open<{self._dtype(buffer)}, {len(buffer.shape)}>"
            yield f"const auto {self._name(buffer)} = {opened}(call, {buffer.slot});"
        checks = {check.message: check for check in ir.find(ir.Check, stage)}
        for message, check in checks.items():
            wanted = f"bad_{describe(check.values[0])}" if check.values else "fault"
            name = self._messages[message] = self._names.fresh(wanted)
            yield f"const char* {name} = {cpp.literal(message)};"
        yield from [*self._launcher(stage, used), *self._dispatch(stage, used), "}"]

    def _launcher(self, stage: ir.Stage, used: list[ir.Buffer]) -> Iterator[str]:
        schedule, launch = stage.schedule, stage.launch
        assert schedule and launch
        main = next(iter([*(guide.buffer for guide in schedule.guides), *used]), None)
        dtype = self._dtype(main) if main else "of::f32"
        length = self._bare(schedule.inner_length).text
        given = cpp.arguments("call", self._sizes(*stage.extents), inner_length=length)
        if self._target is Target.CUDA:
            tile = cpp.arguments(dtype, cost=launch.cost, values=launch.held_values)
            if launch.has_loop or launch.lanes:
                tile = cpp.arguments(tile, has_loop=launch.has_loop)
            if launch.lanes:
                tile = cpp.arguments(tile, lanes=launch.lanes)
            given = cpp.arguments(given, can_fail=launch.can_fail)
        else:
            tile, given = dtype, cpp.arguments(given, cost=launch.cost)
        sweeps = schedule.sweeps if self._target is Target.CUDA else None
        tile = f"of::Tile<{tile}>"
        if sweeps:
            tile = f"of::Swept<{tile}{', /*is_squad=*/true' * sweeps.is_squad}>"
        yield f"using Tile = {tile};"
        yield f"of::Stage<{len(stage.indices)}, Tile> stage({given});"
        if sweeps:
            yield f"stage.largest_team = {sweeps.largest_team};"
        if launch.raises_alarm:
            yield "stage.spoil_on_fault();"
        if launch.keeps_target:
            yield f"stage.keeps_target = {self._expr(launch.keeps_target).text};"
        if (repeats := self._bare(schedule.repeats).text) != "1":
            yield f"stage.repeats = {repeats};"
        if schedule.takes_rows and schedule.row_loops:
            yield f"stage.takes_rows = {self._expr(schedule.takes_rows).text};"
        if self._target is Target.CUDA and schedule.has_barriers:
            yield "stage.has_wide_teams = true;"
        if self._target is Target.CUDA and schedule.private:
            yield "stage.has_rooms = true;"
        for guide in (guide for guide in schedule.guides if guide.buffer in used):
            axes = [guide.axes.get(index, -1) for index in stage.indices]
            yield f"stage.follow({self._name(guide.buffer)}, {cpp.literal(axes)});"
        if schedule.ordered_axes:
            yield f"stage.ordered_axes = {schedule.ordered_axes};"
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
        bound = self._sizes(*stage.schedule.index_bound)
        yield cpp.call("stage.narrow", bound, *map(self._name, used)) + ";"
        general = (v for v in offers if v.condition is ir.TRUE and not v.is_tile)
        pairs = cpp.braced(*(cpp.braced(_label(v), v.is_regular) for v in general))
        stride = self._bare(stage.schedule.row_stride).text
        choice = cpp.call("stage.choose", pairs, row_stride=stride)
        yield f"const int version = {choice};"
        for version in offers:
            tests = [f"version == {_label(version)}"]
            if version.is_tile and version.kind is ir.VersionKind.POINTS:
                tests = [f"(version >= 0 || {tests[0]})"]
            if version.condition is not ir.TRUE:
                tests.append(self._expr(version.condition).text)
            tests += self._dense_tests(version) if _is_unrolled(version) else ()
            tests += dict.fromkeys(self._unit_tests(version))
            yield f"if ({' && '.join(tests)}) {{"
            yield from [*self._run(version), "} else"]
        yield from ["{", *self._run(fallback), "}"]

    def _dense_tests(self, version: ir.Version) -> list[str]:
        is_cuda = self._target is Target.CUDA
        test = "stage.is_packed({}, {})" if is_cuda else "{}.strides[{}] == 1"
        return [test.format(self._name(b), axis) for b, axis in version.dense or ()]

    def _unit_tests(self, version: ir.Version) -> Iterator[str]:
        if version.is_tile and self._target is Target.CUDA:
            yield "stage.largest_span <= INT32_MAX"
        for each in (s for s in ir.walk(version.body) if isinstance(s, ir.Access)):
            for axis, subscript in enumerate(each.subscripts):
                if isinstance(subscript, ir.Call) and subscript.builtin is UNIT:
                    view, is_cuda = self._name(each.buffer), self._target is Target.CUDA
                    packets = cpp.call("stage.has_packets", view, axis, _label(version))
                    yield packets if is_cuda else f"{view}.strides[{axis}] == 1"

    def _run(self, version: ir.Version) -> Iterator[str]:
        is_cuda = self._target is Target.CUDA
        with self._scope():
            yield f"// {summaries.of_version(version, self._target)}"
            yield from self._statements(version.prologue)
            if version.dense is not None and not _is_unrolled(version):
                tests = self._dense_tests(version)
                yield f"const bool is_dense = {' && '.join(tests) or 'true'};"
            point = f"of::Point<{len(version.indices)}, Tile, {_label(version)}>"
            opening = f"[=]{' __device__' * is_cuda}(const {point}& point"
            if version.kind is ir.VersionKind.BINNED:
                yield from self._bin(version, opening)
            elif version.kind is ir.VersionKind.ORDERED:
                yield from self._take_turns(version, opening)
            else:
                yield from self._launch(version, opening)

    def _launch(self, version: ir.Version, opening: str) -> Iterator[str]:
        """The host reserves the shared memory that the version's points allocate."""
        shared = [
            (s.buffer, self._name(s.home), self._names.fresh(f"{s.home.name}_room"))
            for s in version.body.statements
            if isinstance(s, ir.Allocate) and s.home
        ]
        for _, home, room in shared:
            yield f"const of::Room {room} = stage.reserve({home});"
        kept = f", /*kKeptRows=*/{version.kept_rows}" * _is_unrolled(version)
        yield f"stage.template run<{_label(version)}{kept}>({opening}) {{"
        for buffer, home, room in shared:
            yield f"const auto {self._name(buffer)} = point.borrow({home}, {room});"
        match version.body.statements[len(shared) :]:
            case [ir.Speculate(body)]:
                yield "point.speculate([&](auto& chain) {"
                yield from [*self._point(version, body), "});"]
            case work:
                yield from self._point(version, ir.Block.of(*work))
        for _, home, room in shared:
            yield f"point.give_back({home}, {room});"
        jam = cpp.arguments(axis=version.jammed_axis, points=version.jammed_points)
        yield "});" if version.jammed_axis is None else f"}}, {{{jam}}});"

    def _bin(self, version: ir.Version, opening: str) -> Iterator[str]:
        [store] = ir.find(ir.Store, *version.body.statements)
        term = f"of::Term<{self._template.type(store.buffer)}>& term"
        given = f"{self._name(store.buffer)}, {combiner(store)}"
        yield f"stage.bin({given}, {opening}, {term}) {{"
        yield from [*self._point(version, version.body), "});"]

    def _take_turns(self, version: ir.Version, opening: str) -> Iterator[str]:
        [store] = ir.find(ir.Store, *version.body.statements)
        dtype = self._dtype(store.buffer)
        way = cpp.arguments(dtype, kIsSum=bool(store.combine))
        term = f"of::Deferred<{dtype}>& term"
        yield f"stage.template take_turns<{way}>({opening}, {term}) {{"
        yield from [*self._point(version, version.body), "});"]


def _is_unrolled(version: ir.Version) -> bool:
    loops = ir.find(ir.For, *version.body.statements)
    return any(loop.specialization is ir.Specialization.UNROLLED for loop in loops)


def _label(version: ir.Version) -> str:
    if version.kind is ir.VersionKind.AXIS:
        return str(version.axis)
    if version.kind is ir.VersionKind.POINTS:
        return "of::kPoints"
    return "of::kRows" if version.kind is ir.VersionKind.ROWS else "of::kScalar"
