"""Data dependence: what each value is computed from."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from opforge import ir


class Dataflow:
    """Traces the values of some code, such as a stage, back to their sources.

    A source is an index, a load, or a value that a loop carries. What the code does not
    define comes from the host, and has no sources.
    """

    def __init__(self, *statements: ir.Statement) -> None:
        self.definitions = ir.definitions(*statements)
        self.ranges = {r.index: r for s in ir.within(*statements) for r in ir.ranges(s)}
        self._sources: dict[ir.Var, frozenset[ir.Var]] = {}
        self._sampled: dict[ir.Var, bool] = {}

    def sources(self, *values: ir.Expr) -> frozenset[ir.Var]:
        return frozenset().union(*map(self._sources_of, ir.variables(*values)))

    def dependents(self, source: ir.Var) -> set[ir.Var]:
        return {var for var in self.definitions if source in self._sources_of(var)}

    def is_host(self, *values: ir.Expr) -> bool:
        return self.definitions.keys().isdisjoint(ir.variables(*values))

    def is_fixed(self, index: ir.Var) -> bool:
        """Whether the host knows the bounds of an index."""
        found = self.ranges.get(index)
        return found is not None and self.is_host(found.start, found.stop)

    def is_data(self, *values: ir.Expr) -> bool:
        """Whether they need more than the indices."""
        return not self.sources(*values) <= self.ranges.keys()

    def is_sampled(self, subscript: ir.Expr) -> bool:
        """Whether it is rounded from a float that data decides: a coordinate."""
        if subscript.type.is_float:
            return self.is_data(subscript)
        if not isinstance(subscript, ir.Var):
            return any(map(self.is_sampled, ir.operands(subscript)))
        if subscript not in self._sampled:
            source = self.definitions.get(subscript)
            given = [source.value] if isinstance(source, ir.Let) else []
            given += ir.incoming(source, subscript) if type(source) is ir.If else ()
            self._sampled[subscript] = any(map(self.is_sampled, given))
        return self._sampled[subscript]

    def _sources_of(self, var: ir.Var) -> frozenset[ir.Var]:
        if var not in self._sources:
            match self.definitions.get(var):
                case None:
                    found = frozenset[ir.Var]()
                case ir.Let(_, value):
                    found = self.sources(value)
                case ir.If(condition) as branch:
                    found = self.sources(condition, *ir.incoming(branch, var))
                case _ if var in self.ranges:
                    found = frozenset([var])
                case other:
                    found = self.sources(*ir.free_variables(other)) | {var}
            self._sources[var] = found
        return self._sources[var]


def split_dependent(
    statements: Iterable[ir.Statement],
    is_source: Callable[[ir.Statement], bool],
    variables: Iterable[ir.Var] = (),
) -> tuple[list[ir.Statement], list[ir.Statement]]:
    """Divides a block's statements, and keeps the order of each part.

    The second part has the sources, the readers of `variables`, and all that reads what
    those define. So the first part can run without it.
    """
    tainted = set(variables)
    independent: list[ir.Statement] = []
    dependent: list[ir.Statement] = []
    for each in statements:
        reads = ir.free_variables(each) if tainted else ()
        if not tainted.isdisjoint(reads) or is_source(each):
            dependent.append(each)
            tainted.update(ir.defined(each))
        else:
            independent.append(each)
    return independent, dependent
