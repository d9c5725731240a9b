"""Says which dimensions of a tensor each declared axis stands for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from torch import Tensor

from opforge import ir
from opforge.testing.outcomes import Invalid


@dataclass(frozen=True)
class Placed:
    shape: tuple[int, ...]
    dimensions: list[list[int]]
    """For each declared axis. A 0-d tensor has none for its one plain axis."""

    @property
    def order(self) -> list[int]:
        return list(chain(*self.dimensions))

    @property
    def lengths(self) -> list[int]:
        return [math.prod(self.shape[at] for at in each) for each in self.dimensions]

    def unflatten(self, flat: Tensor) -> Tensor:
        """The tensor whose elements these are, in the order of the declared axes."""
        declared = flat.view([self.shape[at] for at in self.order])
        return declared.movedim(tuple(range(len(self.shape))), self.order).contiguous()


@dataclass
class Axes:
    """The groups of one call, by number."""

    groups: dict[int, tuple[int, ...]] = field(default_factory=dict)
    _from_scalars: set[int] = field(default_factory=set)

    def match(
        self, buffer: ir.Buffer, places: Sequence[int | None], shape: tuple[int, ...]
    ) -> Placed:
        """Fits an argument to its declaration, and binds the groups that are new."""
        counts = self.counts(buffer)
        has_place = any(place is not None for place in places)
        is_scalar = not shape and (
            self._may_be_scalar(buffer) or (sum(counts) == 1 and has_place)
        )
        if is_scalar:
            counts = [0] * len(counts)
        elif new := self.new_groups(buffer):
            spare = first = len(shape) - sum(counts)
            if len(new) == 2:
                at, place = meeting(new, places)
                first = place + len(shape) * (place < 0) - sum(counts[:at])
                counts[new[1]] = spare - first
            counts[new[0]] = first
        if sum(counts) != len(shape) or min(counts, default=0) < 0:
            raise Invalid(f"{buffer.name} cannot be {len(shape)}-D")
        placed = Placed(shape, _dimensions(places, counts))
        for group, dimensions in zip(buffer.groups, placed.dimensions, strict=True):
            sizes = tuple(shape[at] for at in dimensions)
            if group and group.number not in self.groups and is_scalar:
                self._from_scalars.add(group.number)
            if group and self.groups.setdefault(group.number, sizes) != sizes:
                raise Invalid(f"{buffer.name} has other sizes for *{group.name}")
        return placed

    def create(
        self, buffer: ir.Buffer, places: Sequence[int | None], lengths: Sequence[int]
    ) -> Placed:
        """Lays out a tensor whose groups are all known."""
        is_scalar = self._may_be_scalar(buffer)
        sizes = [
            self.groups[g.number] if g else () if is_scalar and n == 1 else (n,)
            for g, n in zip(buffer.groups, lengths, strict=True)
        ]
        dimensions = _dimensions(places, list(map(len, sizes)))
        placed = sorted(zip(chain(*dimensions), chain(*sizes), strict=True))
        return Placed(tuple(size for _, size in placed), dimensions)

    def as_scalar(self, buffer: ir.Buffer) -> None:
        """Makes 0-d all the tensors that one with this declaration allows to be."""
        self._from_scalars.update(group.number for group in buffer.groups if group)

    def counts(self, buffer: ir.Buffer) -> list[int]:
        """The dimensions that each axis takes, with none for a new group."""
        return [len(self.groups.get(g.number, ())) if g else 1 for g in buffer.groups]

    def new_groups(self, buffer: ir.Buffer) -> list[int]:
        groups = enumerate(buffer.groups)
        return [at for at, g in groups if g and g.number not in self.groups]

    def is_within(self, inner: int, outer: Any) -> bool:
        part, whole = self.groups[inner], self.groups[outer]
        return len(part) == len(whole) and all(map(int.__le__, part, whole))

    def check_subview(self, subview: ir.Buffer) -> None:
        for part, whole in zip(subview.groups, subview.root.groups, strict=True):
            if part and whole and not self.is_within(part.number, whole.number):
                raise Invalid(f"*{part.name} does not fit within *{whole.name}")

    def in_base(self, subview: ir.Buffer, position: Sequence[int]) -> tuple[int, ...]:
        """Where an element of a subview lies in the whole tensor."""
        return tuple(map(self._index, position, subview.groups, subview.root.groups))

    def _index(self, index: int, inner: ir.Group | None, outer: ir.Group | None) -> int:
        if not inner or not outer:
            return index
        found, stride = 0, 1
        parts, wholes = self.groups[inner.number], self.groups[outer.number]
        for part, whole in zip(parts[::-1], wholes[::-1], strict=True):
            index, digit = divmod(index, part)
            found, stride = found + digit * stride, stride * whole
        return found

    def _may_be_scalar(self, buffer: ir.Buffer) -> bool:
        numbers = [group.number for group in buffer.groups if group]
        return (
            len(buffer.groups) - len(numbers) == 1
            and not any(self.groups.get(number) for number in numbers)
            and not self._from_scalars.isdisjoint(numbers)
        )


def meeting(new: list[int], places: Sequence[int | None]) -> tuple[int, int]:
    """The placed axis at which two new groups meet, and its place."""
    placed = [(at, place) for at, place in enumerate(places) if place is not None]
    return next((each for each in placed if new[0] < each[0] < new[1]), placed[0])


def _dimensions(places: Sequence[int | None], counts: list[int]) -> list[list[int]]:
    rank = max(sum(counts), 1)
    given = [place for place in places if place is not None]
    taken = {place % rank for place in given if -rank <= place < rank}
    if len(taken) < len(given):
        raise Invalid("a dimension is out of range, or is named twice")
    rest = (at for at in range(rank) if at not in taken)
    return [
        [next(rest) if place is None else place % rank for _ in range(count)]
        for place, count in zip(places, counts, strict=True)
    ]
