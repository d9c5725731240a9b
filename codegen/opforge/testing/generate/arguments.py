"""Draws the arguments of one call, each when it is first asked for.

Every name has a seed of its own, so a search can change one thing and keep the rest.
"""

from __future__ import annotations

import ast
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from random import Random
from typing import Any

import torch
from torch import Tensor

from opforge.frontend.inputs import Rules
from opforge.ir import builtins
from opforge.ir.programs import Presence
from opforge.spec.declarations import AXES
from opforge.spec.dtypes import DType
from opforge.spec.schema import OBJECTS, Kind, Parameter
from opforge.testing.generate import domains, input_inference
from opforge.testing.generate.domains import Domain, OneOf
from opforge.testing.op_under_test import Variant
from opforge.testing.outcomes import Failure, Invalid
from opforge.testing.tensors import Arguments, contiguous, leaves, mapped, torch_dtype

TAILS = (17, 19, 35, 67)
# For a size that a check has refused: these have many divisors between them.
_OTHER_SIZES = (1, 2, 3, 4, 4, 5, 6, 6, 7, 8, 9, 12, 16)
_DIMENSION = re.compile(r"((start|end)_)?(dims?|ax[ie]s)\d?")


class Profile(Enum):
    """What a sample is for, in the words of a report."""

    ORDINARY = "ordinary"
    EMPTY = "empty"
    SCALAR = "0-d"
    TAIL = "tail-length"
    BROADCAST = "broadcast"
    TIES = "tied"
    SPECIAL = "special"
    EXTREME = "extreme"
    LARGE = "large"
    CALLED = "its callers'"


@dataclass(frozen=True)
class Recipe:
    """All that decides what a sampler draws."""

    variant: Variant
    rules: Rules
    profile: Profile = Profile.ORDINARY
    seed: str = ""
    focus: str | None = None
    """The size that is to be empty or long."""
    length: int = 0
    """That of every axis of a large call."""
    retries: dict[str, int] = field(default_factory=dict)
    """For each size or number that has been drawn again, a change to its seed."""
    picks: dict[str, int] = field(default_factory=dict)
    """Which of the likely domains each tensor takes."""
    round: int = 0
    """Changes the elements of tensors, and nothing else."""
    levels: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    """For some float tensors, the only values to take, as far as `inputs` allows."""


class Sampler(ABC):
    """Draws one call from a recipe. Each kind of body has a subclass."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.subject = recipe.variant.subject
        self.inferred = input_inference.of(recipe.variant)
        self.drawn: list[str] = []
        """The names that a retry could change."""
        self.sizes: list[str] = []
        self._declared: dict[str, bool] = {}
        """The sizes that declarations name, and whether each is a group."""
        self._stated = {name: r.value for name, r in recipe.rules.items() if r.value}
        self._known: dict[str, Any] = {}
        self._volume = 1

    def _laid_out(self, tensor: Tensor) -> Tensor:
        return contiguous(tensor)

    @abstractmethod
    def _shape(self, name: str) -> tuple[int, ...]: ...

    def _dtype(self, name: str) -> DType:
        return self.recipe.variant.dtype(name)

    def _likely(self, name: str, dtype: DType) -> list[Domain]:
        return domains.usual(dtype, tuple(filter(None, self.inferred.floats)))

    def screen(self) -> tuple[int, Invalid | None]:
        """How far the checks that need no data get, and what stops them."""
        return 0, None

    def work(self) -> int:
        """The steps that the call is known to take, before it has been made."""
        return 0

    def arguments(self) -> Arguments:
        return {name: self.value(name) for name in self.subject.parameters}

    def value(self, name: str) -> Any:
        """Of an argument or a size."""
        if name not in self._known:
            self._known[name] = self._decide(name, self.subject.parameters.get(name))
        return self._known[name]

    def _random(self, name: str) -> Random:
        if name not in self.drawn:
            self.drawn.append(name)
        return Random(f"{self.recipe.seed}/{name}/{self.recipe.retries.get(name, 0)}")

    def _decide(self, name: str, parameter: Parameter | None) -> Any:
        """The variant has the first word, and `inputs` the second."""
        if name == AXES:  # Then elements can be rearranged, each with its own key.
            return 0
        choice = self.recipe.variant.choices.get(name)
        if choice is not None and choice is not Presence.PRESENT:
            if parameter and parameter.kind is Kind.DTYPE and isinstance(choice, str):
                return getattr(torch, choice)
            return None if choice is Presence.ABSENT else [] if choice == () else choice
        if parameter and parameter.is_tensor:
            value = self._tensors(parameter)
        elif name in self._stated:
            value = self._stated_number(name, parameter)
        else:
            value = self._default(name)
        if value is None and choice is Presence.PRESENT:
            raise Invalid(f"'inputs' leaves out {name}")
        if parameter and parameter.length and isinstance(value, list):
            return value * parameter.length if len(value) == 1 else value
        return value

    def _evaluate(self, own: str, node: ast.expr) -> Any:
        """In its own rule, a name means what would be drawn without that."""
        names: dict[str, Any] = {"torch": torch, **builtins.CONSTANTS}
        known = {*self.subject.parameters, *self.recipe.rules, *self._declared}
        called = {n.func for n in ast.walk(node) if isinstance(n, ast.Call)}
        for name in (n for n in ast.walk(node) if isinstance(n, ast.Name)):
            if name in called and name.id in domains.FUNCTIONS:
                names[name.id] = domains.FUNCTIONS[name.id]
            elif name.id == own:
                names[own] = self._default(own)
            elif name.id in known:
                names[name.id] = self.value(name.id)
        try:
            with torch.random.fork_rng(devices=[]):
                seed = f"{self.recipe.seed}/{own}/{self.recipe.round}"
                torch.default_generator.manual_seed(Random(seed).getrandbits(32))
                return eval(compile(ast.Expression(node), "<inputs>", "eval"), names)
        except Exception as error:
            raise Invalid(self._misfit(own, f"this raises {error!r}")) from None

    def _misfit(self, name: str, message: str) -> Failure:
        return Failure.at(self.recipe.rules[name].span, message)

    def _default(self, name: str) -> Any:
        """What is drawn where `inputs` says nothing."""
        if not (parameter := self.subject.parameters.get(name)):
            return self._group(name) if self._declared.get(name) else self._size(name)
        if parameter.is_tensor:
            return self._tensor(name)
        random, is_open = self._random(name), name not in self.recipe.variant.choices
        if parameter.optional and is_open and random.random() < 0.3:
            return None
        if parameter.kind in OBJECTS:
            return self._object(parameter.kind, random)
        if (default := parameter.default) is not None and random.random() < 0.3:
            return list(default) if isinstance(default, tuple) else default
        if not parameter.is_list:
            return self._number(name, parameter)
        length = parameter.length or random.choice((1, 2, 2, 2, 3, 3, 4))
        return [self._number(f"{name}[{at}]", parameter) for at in range(length)]

    def _object(self, kind: Kind, random: Random) -> Any:
        own = torch_dtype(self.recipe.variant.dtype())
        likely: dict[Kind, list[Any]] = {
            Kind.DTYPE: [own, own, torch.float32, torch.float64],
            Kind.DEVICE: [torch.device("cpu")],
            Kind.LAYOUT: [torch.strided],
            Kind.MEMORY_FORMAT: [torch.contiguous_format],
            Kind.GENERATOR: [torch.default_generator],
        }
        return random.choice(likely[kind])

    def _number(self, name: str, parameter: Parameter) -> Any:
        random, default = self._random(name), parameter.default
        if parameter.kind is Kind.STR:
            words = [*self.inferred.words, *filter(None, [default])]
            return random.choice(words or [""])
        if parameter.kind is Kind.BOOL:
            return random.random() < 0.5
        if self._number_dtype(parameter.kind).is_float:
            if isinstance(default, float) and default and random.random() < 0.7:
                return float(f"{default * random.uniform(0.5, 1.5):.3g}")
            return round(random.uniform(0.1, random.choice((1, 3))), 2)
        if name in self.inferred.places or _DIMENSION.fullmatch(parameter.name):
            return random.choice((0, 0, 1, 1, 2, -1, -1, -2))
        if parameter.kind is Kind.SYMINT:
            return self._size(name)
        if parameter.kind is Kind.SCALAR:
            return random.randint(1, 3)
        if self.inferred.integers and random.random() < 0.3:
            return random.choice(self.inferred.integers)
        if name in self.recipe.retries and random.random() < 0.3:
            return random.choice(_OTHER_SIZES)
        return random.choice((0, 1, 1, 2, 2, 2, 3, 3, 4, 5))

    def _number_dtype(self, kind: Kind) -> DType:
        if kind is Kind.SCALAR and self.recipe.variant.dtype().is_float:
            return DType.f64
        return {Kind.FLOAT: DType.f64, Kind.BOOL: DType.bool}.get(kind, DType.i64)

    def _stated_number(self, name: str, parameter: Parameter | None) -> Any:
        """What a rule gives for anything but a tensor."""
        stated, random = self._evaluate(name, self._stated[name]), self._random(name)
        if parameter and parameter.kind in OBJECTS:
            return (
                random.choice(stated.choices) if isinstance(stated, OneOf) else stated
            )
        dtype = self._number_dtype(parameter.kind if parameter else Kind.INT)
        value = domains.number(stated, dtype, random)
        if parameter and parameter.is_list and not isinstance(value, list | None):
            value = domains.number([stated] * (parameter.length or 2), dtype, random)
        constant = tuple(value) if isinstance(value, list) else value
        if parameter and not parameter.accepts(constant):
            raise self._misfit(name, f"{value!r} is no value for {parameter.type_text}")
        return value

    def _size(self, name: str, owner: str | None = None) -> int:
        """`owner` is the name that a focus knows it by."""
        recipe, random, owner = self.recipe, self._random(name), owner or name
        if owner not in self.sizes:
            self.sizes.append(owner)
        is_retried = name in recipe.retries and random.random() < 0.5
        marks = [n for n in self.inferred.integers if 1 < n <= 256]
        if recipe.profile is Profile.LARGE:
            size = recipe.length + random.randrange(4 + 12 * is_retried)
        elif owner == recipe.focus and recipe.profile is Profile.EMPTY:
            size = 0
        elif is_retried and marks and random.random() < 0.5:
            mark = random.choice(marks)
            size = random.choice((mark, mark, mark + 1, 2 * mark, 2 * mark + 2))
        elif owner == recipe.focus:
            size = random.randrange(16, 73) if is_retried else random.choice(TAILS)
        elif is_retried:
            size = random.choice(_OTHER_SIZES)
        elif recipe.profile is Profile.SCALAR:
            size = 1
        elif recipe.profile is Profile.TAIL:
            size = random.choice((1, 2, 2, 3) if self._volume < 200 else (1, 2))
        elif self._volume < 100:
            size = random.choice((2, 3, 4, 5) if self._volume < 8 else (2, 2, 3))
        else:
            size = 2 if self._volume < 600 else 1
        self._volume *= max(size, 1)
        return size

    def _group(self, name: str, rank: int | None = None, least: int = 0) -> list[int]:
        """The sizes of a group, which has at least `least` if its rank is free."""
        recipe = self.recipe
        if rank is None:
            ranks = (1,) if recipe.profile is Profile.LARGE else (0, 1, 1, 1, 2, 2)
            is_bare = recipe.profile is Profile.SCALAR and name not in recipe.retries
            rank = 0 if is_bare else self._random(name).choice(ranks)
            rank = max(rank, least, name == recipe.focus)
        owners = {rank - 1: name}
        return [self._size(f"{name}[{at}]", owners.get(at)) for at in range(rank)]

    def _tensors(self, parameter: Parameter) -> Any:
        """An argument's tensor, its list of them, or None."""
        name, is_open = parameter.name, self.subject.is_composite and parameter.optional
        if name in self._stated:
            value = self._evaluate(name, self._stated[name])
            may_lack = isinstance(value, OneOf) and None in value.choices
            if is_open and may_lack and self._random(name).random() < 0.4:
                return None
        elif is_open and self._random(f"{name}?").random() < 0.4:
            return None
        else:
            value = self._picked(name)
        value = OneOf((value,)) if isinstance(value, int | float) else value
        if isinstance(value, Domain):
            if not parameter.is_list:
                return self._tensor(name, value)
            count = self._random(name).choice((1, 2, 3, 3))
            items = [self._tensor(name, value, item) for item in range(count)]
            has_gap = parameter.has_gaps and self._random(f"{name}?").random() < 0.3
            return [None] * has_gap + items
        if value is None:
            if not parameter.optional:
                raise self._misfit(name, f"{name} is not optional")
        elif not leaves(value) or isinstance(value, Tensor) == parameter.is_list:
            raise self._misfit(name, f"{value!r} is no value for {parameter.type_text}")
        value = list(value) if isinstance(value, tuple) else value
        declared = self._dtype(name) if self.recipe.rules[name].dtype else None
        return mapped(
            self._laid_out, self.recipe.variant.converted(name, value, declared)
        )

    def _picked(self, name: str) -> Domain:
        likely = self._likely(name, self._dtype(name))
        return likely[self.recipe.picks.get(name, 0) % len(likely)]

    def _tensor(self, name: str, given: Domain | None = None, item: int = 0) -> Tensor:
        recipe, dtype, shape = self.recipe, self._dtype(name), self._shape(name)
        random = Random(f"{recipe.seed}/{name}/{item}/{recipe.round}")
        domain = given or self._picked(name)
        is_stated = given and name in self._stated
        try:
            values = domain.draw(shape, dtype, random)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            if not is_stated:
                raise
            raise Invalid(self._misfit(name, f"this raises {error!r}")) from None
        if dtype.is_float and (levels := recipe.levels.get(name)):
            levels = tuple(x for x in levels if not is_stated or x in domain.edges([x]))
            return OneOf(levels).draw(shape, dtype, random) if levels else values
        specials = self._specials(dtype)
        if is_stated:
            is_wanted = recipe.profile is not Profile.EXTREME or dtype.is_float
            specials = domain.edges(specials) if specials and is_wanted else []
        elif name in self.inferred.limits or name in self.inferred.bounds:
            specials = []
        if not dtype.is_float:
            specials = [s for s in specials if s % 1 == 0 and int(s) in dtype.range]
        pool = torch.tensor(specials, dtype=values.dtype)
        return self._with_specials(name, values, pool, random) if specials else values

    def _specials(self, dtype: DType) -> list[float]:
        match self.recipe.profile:
            case Profile.TIES:
                return self._round_numbers(dtype)
            case Profile.SPECIAL:
                return [math.inf, -math.inf, math.nan, 0]
            case Profile.EXTREME if dtype.is_int:
                return [dtype.range[0], dtype.range[-1], dtype.range[-1] // 2 + 1]
        return []

    def _round_numbers(self, dtype: DType) -> list[float]:
        marks = self.inferred.floats if dtype.is_float else self.inferred.integers
        return list(dict.fromkeys([0, 1, -1, 0.5, 2, -3, *marks[:6]]))

    def _with_specials(
        self, name: str, values: Tensor, pool: Tensor, random: Random
    ) -> Tensor:
        """Late rounds spare some tensors, since a body may refuse what these hold."""
        if self.recipe.round > 2 and random.random() < 0.5:
            return values
        share = 0.7 if self.recipe.profile is Profile.TIES else 0.1
        flat = values.flatten()
        for at in range(len(flat)):
            if random.random() < share:
                flat[at] = pool[random.randrange(len(pool))]
        return flat.view(values.shape)
