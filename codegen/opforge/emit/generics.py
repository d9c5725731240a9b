"""Makes one C++ function template of the plans that differ only in their types.

Plans share a template if they have one outline (`ir/structure.py`), and it has a
spelling for each leaf in which they differ. Every instantiation then has the very
types and constants of its own plan.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

from opforge import ir
from opforge.emit import cpp
from opforge.ir.structure import Leaf, Structure, structure
from opforge.spec.dtypes import DType

_Plan = TypeVar("_Plan")

# These fields change nothing for a tensor whose elements are not halves.
_FOR_HALVES = ("widened", "partial_upcast", "raw")
_INTEGER_FORMULAS: dict[str, Callable[[DType], int | None]] = {
    "sizeof({})": lambda dtype: dtype.bits // 8,
    "of::kLowest<{}>": lambda dtype: dtype.range[0] if dtype.is_int else None,
    "of::kHighest<{}>": lambda dtype: dtype.range[-1] if dtype.is_int else None,
}


@dataclass(frozen=True, eq=False)
class Instance(Generic[_Plan]):
    plan: _Plan
    types: Mapping[str, DType]
    """What each dtype variable loads as, if that is one type wherever the plan runs."""
    has_halves: bool = False

    @cached_property
    def structure(self) -> Structure:
        return structure(self.plan, ("dtype", *_FOR_HALVES))

    def resembles(self, other: Instance[_Plan]) -> bool:
        if self.structure.outline != other.structure.outline:
            return False
        both = self.has_halves and other.has_halves
        return not both or structure(self.plan).outline == structure(other.plan).outline


def share(instances: Iterable[Instance[_Plan]]) -> list[FunctionTemplate[_Plan]]:
    templates: list[FunctionTemplate[_Plan]] = []
    # A template is printed from its first plan, which must provide for any halves.
    for instance in sorted(instances, key=lambda each: not each.has_halves):
        for at, template in enumerate(templates):
            if instance.resembles(template.instances[0]):
                joined = FunctionTemplate(*template.instances, instance)
                if joined.is_spellable():
                    templates[at] = joined
                    break
        else:
            templates.append(FunctionTemplate(instance))
    return templates


class FunctionTemplate(Generic[_Plan]):
    """Spells each node of its first plan so that it stands for its twins in all."""

    def __init__(self, *instances: Instance[_Plan]) -> None:
        self.instances, self.plan = instances, instances[0].plan
        self.aliases: dict[str, str] = {}
        """The C++ name for the type that a dtype variable loads as."""
        self._named: dict[tuple[DType, ...], str] = {}
        self._twins: dict[object, Sequence[Any]] = {}
        names = cpp.Names()
        for variable in instances[0].types:
            types = self._loaded_as(variable)
            # A fixed integer type keeps its name, or indices would be called T too.
            is_named = types and (types[0].is_float or not _are_equal(types))
            if is_named and types not in self._named:
                alias = "T" if variable == "T" else names.fresh(variable)
                self.aliases[variable] = self._named[types] = alias
        if instances[1:]:
            twins = zip(*(each.structure.leaves for each in instances), strict=True)
            self._twins = {own[0]: own for own in twins}

    def is_spellable(self) -> bool:
        structures = [each.structure for each in self.instances]
        details = zip(*(each.details for each in structures), strict=True)
        places = set(zip(structures[0].leaves, details, strict=True))
        # A node that stands in several places must have the same twins in each.
        if len(places) > len(self._twins):
            return False
        distinct = {(type(leaf), detail): leaf for leaf, detail in places}
        return all(map(self._spelling, distinct.values()))

    def _spelling(self, leaf: Leaf) -> str:
        """Empty if there is none."""
        match leaf:
            case ir.Const():
                return self.constant(leaf)
            case ir.Buffer(element=str(variable)):
                types = self.types(leaf)
                follows = _are_equal(types) or types == self._loaded_as(variable)
                is_sound = follows and _are_equal(self._each(leaf, "element"))
                return self.type(leaf) if is_sound else ""
            case ir.Buffer():
                return self.dtype(leaf, "element")
            case ir.Cast():
                return self.dtype(leaf, "to")
            case ir.Invoke():
                return self.dtype(leaf, "dtype")
        return self.type(leaf)

    def _loaded_as(self, variable: str) -> tuple[DType, ...]:
        is_known = all(variable in each.types for each in self.instances)
        return tuple(each.types[variable] for each in self.instances if is_known)

    def _each(self, leaf: Leaf | ir.Expr, field: str) -> tuple[Any, ...]:
        twins = self._twins.get(leaf) or [leaf] * len(self.instances)
        return tuple(getattr(twin, field) for twin in twins)

    def types(self, typed: ir.Expr | ir.Buffer) -> tuple[DType, ...]:
        """In each instance."""
        if type(typed) is ir.Call and typed.builtin.result:
            return (typed.builtin.result,) * len(self.instances)
        if type(typed) is ir.Call:
            last = ir.TRUE if typed.builtin.is_predicate else typed.operands[-1]
            return self.types(last)
        if type(typed) is ir.Select:
            return self.types(typed.then)
        return self._each(typed, "type")

    def is_generic(self, typed: ir.Expr | ir.Buffer) -> bool:
        return not _are_equal(self.types(typed))

    def type(self, typed: ir.Expr | ir.Buffer) -> str:
        types = self.types(typed)
        fixed = cpp.type_name(types[0]) if _are_equal(types) else ""
        return self._named.get(types, fixed)

    def dtype(self, leaf: Leaf, field: str) -> str:
        """The `of::DType` that a field holds."""
        if _are_equal(dtypes := self._each(leaf, field)):
            return cpp.dtype_name(dtypes[0])
        return f"of::kDType<{self._named[dtypes]}>" if dtypes in self._named else ""

    def name(self, var: ir.Var | ir.Buffer) -> str:
        """`n_f32` in one plan and `n_f64` in another is `n_T`."""
        if _are_equal(self._each(var, "name")):
            return var.name
        dtypes = {str(dtype) for dtype in self.instances[0].types.values()}
        return "_".join("T" if word in dtypes else word for word in var.name.split("_"))

    def constant(self, constant: ir.Const, is_bare: bool = False) -> str:
        """A bare integer leaves its type to its place."""
        types, values = self.types(constant), self._each(constant, "value")
        scalar, is_fixed = self.type(constant), _are_equal(tuple(map(repr, values)))
        if is_fixed and is_bare and constant.type.is_int:
            return cpp.literal(constant.value)
        if is_fixed and _are_equal(types):
            return cpp.constant(constant.value, constant.type)
        if not scalar:
            return ""
        if text := cpp.generic_constant(values, types, scalar):
            return text
        is_int = all(dtype.is_int for dtype in types)
        texts = tuple(map(cpp.constant, values, types))
        for chosen, alias in self._named.items():
            for text, formula in _INTEGER_FORMULAS.items():
                if is_int and values == tuple(map(formula, chosen)):
                    return f"{scalar}{{{text.format(alias)}}}"
            if text := _by_precision(alias, chosen, texts):
                return text
        return ""


def _by_precision(alias: str, types: Sequence[DType], texts: Sequence[str]) -> str:
    """The printers must see a flag's value, and CUDA needs a spelling for -0.0."""
    choices = dict(zip(types, texts, strict=True))
    is_pair = choices.keys() == {DType.f32, DType.f64} and len(set(texts)) == 2
    is_decided = tuple(map(choices.get, types)) == texts
    if not is_pair or not is_decided or {"true", "false", "-0.0f", "-0.0"} & {*texts}:
        return ""
    return f"of::by_precision<{alias}>({choices[DType.f32]}, {choices[DType.f64]})"


def _are_equal(items: tuple[object, ...]) -> bool:
    return items.count(items[0]) == len(items)


def suffix(dtypes: Iterable[DType]) -> str:
    """For the name of a function that serves them."""
    types = {dtype.compute for dtype in dtypes}
    kinds = {"float" if dtype.is_float else "int" for dtype in types}
    return str(*types) if len(types) == 1 else min(kinds) if len(kinds) == 1 else "any"
