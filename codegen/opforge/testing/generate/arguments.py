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

from opforge.frontend.inputs import Rule, Rules
from opforge.ir import builtins
from opforge.ir.programs import Presence
from opforge.spec.diagnostics import Diagnostic
from opforge.spec.dtypes import DType
from opforge.spec.schema import Kind, Parameter
from opforge.testing.generate import domains, input_inference
from opforge.testing.generate.domains import Domain, OneOf
from opforge.testing.op_under_test import Failure, Invalid, OpUnderTest, Variant
from opforge.testing.tensors import leaves, torch_dtype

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
    profile: Profile
    seed: str
    focus: str | None = None
    """The size that is to be empty or long."""
    length: int = 0
    """That of every axis of a large call."""
    retries: Mapping[str, int] = field(default_factory=dict)
    """How often each size or number has been drawn again."""
    domain_choices: Mapping[str, int] = field(default_factory=dict)
    """Which of the likely domains each tensor takes."""
    round: int = 0
    """Changes the elements of tensors, and nothing else."""
    levels: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    """For some float tensors, the only values to take, as far as `inputs` allows."""


class Sampler(ABC):
    """Draws one call from a recipe. Each kind of body has a subclass."""

    def __init__(self, subject: OpUnderTest, recipe: Recipe) -> None:
        self.subject = subject
        self.recipe = recipe
        self.inferred = input_inference.of(subject, recipe.variant)
        self.drawn: list[str] = []
        """The names that a retry could change."""
        self.sizes: list[str] = []
        self._parameters = {a.name: a for a in subject.op.schema.arguments}
        self._known: dict[str, Any] = {}
        self._volume = 1

    @abstractmethod
    def _shape(self, name: str) -> tuple[int, ...]: ...

    def _dtype(self, name: str) -> DType:
        return self.recipe.variant.dtype

    def _likely(self, name: str, dtype: DType) -> list[Domain]:
        return domains.usual(dtype, tuple(filter(None, self.inferred.floats)))

    def _is_group(self, name: str) -> bool:
        return False

    def screen(self) -> tuple[int, Invalid | None]:
        """How far the checks that need no data get, and what stops them."""
        return 0, None

    def guesses(self) -> list[str]:
        """The names whose first choice may be the wrong one."""
        return []

    def arguments(self) -> list[Any]:
        return [self.value(name) for name in self._parameters]

    def value(self, name: str) -> Any:
        """Of an argument or a size."""
        if name not in self._known:
            self._known[name] = self._decide(name, self._parameters.get(name))
        return self._known[name]

    def _random(self, name: str) -> Random:
        if name not in self.drawn:
            self.drawn.append(name)
        return Random(f"{self.recipe.seed}/{name}/{self.recipe.retries.get(name, 0)}")

    def _decide(self, name: str, parameter: Parameter | None) -> Any:
        rule, choices = self.recipe.rules.get(name), self.recipe.variant.choices
        position = list(self._parameters).index(name) if parameter else -1
        choice = choices.get(position)
        if parameter and parameter.is_tensor:
            return None if choice is Presence.ABSENT else self._tensors(parameter, rule)
        if choice == ():
            return []
        if choice is not None and choice is not Presence.PRESENT:
            return None if choice is Presence.ABSENT else choice
        if not rule or not rule.value:
            return _repeated(parameter, self._default(name, parameter))
        value = self._number(name, parameter, self.evaluate(rule, rule.value, name))
        if value is None and choice is Presence.PRESENT:
            raise Invalid(f"'inputs' leaves out {name}")
        return _repeated(parameter, value)

    def evaluate(self, rule: Rule, node: ast.expr, own: str = "") -> Any:
        """In its own rule, a name means what would be drawn without that."""
        names: dict[str, Any] = {"torch": torch, **builtins.CONSTANTS}
        called = {n.func for n in ast.walk(node) if isinstance(n, ast.Call)}
        for name in (n for n in ast.walk(node) if isinstance(n, ast.Name)):
            if name in called and name.id in domains.FUNCTIONS:
                names[name.id] = domains.FUNCTIONS[name.id]
            elif name.id == own:
                names[own] = self._default(own, self._parameters.get(own))
            elif self._has(name.id):
                names[name.id] = self.value(name.id)
        try:
            with torch.random.fork_rng(devices=[]):
                seed = f"{self.recipe.seed}/{own}/{self.recipe.round}"
                torch.default_generator.manual_seed(Random(seed).getrandbits(32))
                return eval(compile(ast.Expression(node), "<inputs>", "eval"), names)
        except Exception as error:
            raise Invalid(
                str(Diagnostic(rule.span, f"this raises {error!r}"))
            ) from None

    def _has(self, name: str) -> bool:
        return name in self._parameters or name in self.recipe.rules

    def _default(self, name: str, parameter: Parameter | None) -> Any:
        if not parameter:
            return self.group(name) if self._is_group(name) else self._size(name)
        if parameter.is_tensor:
            return self._tensor(name, None)
        random, position = self._random(name), list(self._parameters).index(name)
        is_open = position not in self.recipe.variant.choices
        if parameter.optional and is_open and random.random() < 0.3:
            return None
        if parameter.default is not None and random.random() < 0.3:
            default = parameter.default
            return list(default) if isinstance(default, tuple) else default
        if not parameter.is_list:
            return self._item(name, parameter)
        length = parameter.length or random.choice((1, 2, 2, 2, 3, 3, 4))
        return [self._item(f"{name}[{at}]", parameter) for at in range(length)]

    def _item(self, name: str, parameter: Parameter) -> Any:
        random, default = self._random(name), parameter.default
        match self._number_dtype(parameter):
            case _ if parameter.kind is Kind.STR:
                return random.choice(
                    [*self.inferred.words, *filter(None, [default])] or [""]
                )
            case DType.bool:
                return random.random() < 0.5
            case DType.f64 if (
                isinstance(default, float) and default and random.random() < 0.7
            ):
                return float(f"{default * random.uniform(0.5, 1.5):.3g}")
            case DType.f64:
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

    def _number_dtype(self, parameter: Parameter | None) -> DType:
        kind = parameter.kind if parameter else Kind.INT
        is_real = kind is Kind.SCALAR and self.recipe.variant.dtype.is_float
        if is_real or kind is Kind.FLOAT:
            return DType.f64
        return DType.bool if kind is Kind.BOOL else DType.i64

    def _number(self, name: str, parameter: Parameter | None, stated: Any) -> Any:
        """What a rule gives for anything but a tensor."""
        random, dtype = self._random(name), self._number_dtype(parameter)

        def drawn(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [drawn(item) for item in value]
            return value.number(dtype, random) if isinstance(value, Domain) else value

        value = drawn(stated)
        if parameter and parameter.is_list and not isinstance(value, list | None):
            value = [drawn(stated) for _ in range(parameter.length or 2)]
        value = drawn(value)
        constant = tuple(value) if isinstance(value, list) else value
        if parameter and not parameter.accepts(constant):
            raise self._misfit(name, f"{value!r} is no value for {parameter.type_text}")
        return value

    def _misfit(self, name: str, message: str) -> Failure:
        return Failure.at(self.recipe.rules[name].span, message)

    def _size(self, name: str, owner: str | None = None) -> int:
        """`owner` is the name that a focus knows it by."""
        recipe, random = self.recipe, self._random(name)
        owner = owner or name
        if owner not in self.sizes:
            self.sizes.append(owner)
        is_retried = name in recipe.retries and random.random() < 0.5
        marks = (
            [n for n in self.inferred.integers if 1 < n <= 256] if is_retried else []
        )
        if recipe.profile is Profile.LARGE:
            size = recipe.length + random.randrange(4 + 12 * is_retried)
        elif owner == recipe.focus and recipe.profile is Profile.EMPTY:
            size = 0
        elif marks and random.random() < 0.5:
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

    def group(
        self, name: str, rank: int | None = None, least: int = 0
    ) -> tuple[int, ...]:
        """The sizes of a group, which has at least `least` if its rank is free."""
        if rank is None:
            ranks = (1,) if self.recipe.profile is Profile.LARGE else (0, 1, 1, 1, 2, 2)
            is_bare = (
                self.recipe.profile is Profile.SCALAR
                and name not in self.recipe.retries
            )
            rank = 0 if is_bare else self._random(name).choice(ranks)
            rank = max(rank, least, name == self.recipe.focus)
        return tuple(
            self._size(f"{name}[{at}]", name if at == rank - 1 else None)
            for at in range(rank)
        )

    def _tensors(self, parameter: Parameter, rule: Rule | None) -> Any:
        name, is_open = parameter.name, self.subject.is_composite and parameter.optional
        if not rule or not rule.value:
            if is_open and self._random(f"{name}?").random() < 0.4:
                return None
            stated: Any = self._chosen_domain(name)
        else:
            stated = self.evaluate(rule, rule.value, name)
            may_lack = isinstance(stated, OneOf) and None in stated.choices
            if is_open and (
                stated is None or (may_lack and self._random(name).random() < 0.4)
            ):
                return None
            if stated is None and not parameter.optional:
                raise self._misfit(name, f"{name} is not optional")
            if stated is None:
                raise Invalid(f"'inputs' leaves out {name}")
        if isinstance(stated, bool | int | float | Domain):
            domain = domains.as_domain(stated)
            if not parameter.is_list:
                return self._tensor(name, domain)
            count = self._random(name).choice((1, 2, 3, 3))
            return [self._tensor(name, domain, item) for item in range(count)]
        if not leaves(stated) or isinstance(stated, Tensor) == parameter.is_list:
            raise self._misfit(
                name, f"{stated!r} is no value for {parameter.type_text}"
            )
        return self._conformed(name, stated)

    def _conformed(self, name: str, stated: Any) -> Any:
        """The author's own tensors, in the dtype that is being tested."""
        if not isinstance(stated, Tensor):
            return [self._conformed(name, item) for item in stated]
        rule = self.recipe.rules[name]
        is_free = self.subject.is_composite and not rule.dtype
        dtype = self.recipe.variant.dtype if is_free else self._dtype(name)
        if is_free and stated.is_floating_point() != dtype.is_float:
            return stated
        return stated.to(torch_dtype(dtype)).contiguous()

    def _chosen_domain(self, name: str) -> Domain:
        likely = self._likely(name, self._dtype(name))
        return likely[self.recipe.domain_choices.get(name, 0) % len(likely)]

    def _tensor(self, name: str, domain: Domain | None, item: int = 0) -> Tensor:
        recipe, dtype, shape = self.recipe, self._dtype(name), self._shape(name)
        random = Random(f"{recipe.seed}/{name}/{item}/{recipe.round}")
        rule = recipe.rules.get(name)
        try:
            values = (domain or self._chosen_domain(name)).draw(shape, dtype, random)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            if not rule:
                raise
            raise Invalid(
                str(Diagnostic(rule.span, f"this raises {error!r}"))
            ) from None
        if dtype.is_float and (levels := recipe.levels.get(name)):
            if domain and rule and rule.value:
                levels = tuple(each for each in levels if each in domain.edges([each]))
            return OneOf(levels).draw(shape, dtype, random) if levels else values
        specials = self._specials(dtype)
        if domain and rule and rule.value:
            is_wanted = recipe.profile is not Profile.EXTREME or dtype.is_float
            specials = domain.edges(specials) if specials and is_wanted else []
        elif name in self.inferred.limits or name in self.inferred.bounds:
            specials = []
        if not dtype.is_float:
            specials = [s for s in specials if s % 1 == 0 and int(s) in dtype.range]
        if not specials:
            return values
        pool = torch.tensor(specials, dtype=values.dtype)
        return self._with_specials(name, values, pool, random)

    def _specials(self, dtype: DType) -> list[float]:
        marks = self.inferred.floats if dtype.is_float else self.inferred.integers
        plain: list[float] = list(dict.fromkeys([0, 1, -1, 0.5, 2, -3, *marks[:6]]))
        match self.recipe.profile:
            case Profile.TIES:
                return plain
            case Profile.SPECIAL:
                return [math.inf, -math.inf, math.nan, 0]
            case Profile.EXTREME if dtype.is_int and not self.subject.is_composite:
                return [dtype.range[0], dtype.range[-1], dtype.range[-1] // 2 + 1]
        return []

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


def _repeated(parameter: Parameter | None, value: Any) -> Any:
    """A lone item stands for all of a list with a stated length."""
    if parameter and parameter.length and isinstance(value, list) and len(value) == 1:
        return value * parameter.length
    return value
