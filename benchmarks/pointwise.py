"""The rows of the remainders and the gamma functions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

import opforge_ops
from benchmarks.row import DTYPES, Inputs, Row, Target

SIZES = {"cpu": 2**20, "cuda": 2**26}
TARGETS = {
    "cpu": {
        "digamma f32": Target(8),
        "digamma bf16": Target(8),
        "digamma f64": Target(4),
        "trigamma f32": Target(5),
        "remainder f32": Target(3),
        "remainder i32": Target(2),
        "remainder i64": Target(1),
    },
    "cuda": {
        "digamma f32": Target(2.2),
        "digamma bf16": Target(2.5),
        "trigamma f32": Target(1.8),
        "remainder f32": Target(0.95),
        "remainder bf16": Target(0.95),
        "remainder i32": Target(0.95),
        "remainder i64": Target(0.95),
        "remainder f32 by a row": Target(0.9, "compile"),
        "remainder f32 by a transpose": Target(0.9, "compile"),
    },
}


@dataclass(frozen=True)
class Data:
    """Makers of random inputs on one device."""

    device: str

    def draw(self, low: float, high: float) -> torch.Tensor:
        x = torch.empty(SIZES[self.device], dtype=torch.float64, device=self.device)
        return x.uniform_(low, high)

    def uniform(self, low: float, high: float, dtype: str = "f32") -> Inputs:
        return lambda: (self.draw(low, high).to(DTYPES[dtype]),)

    def wide(self) -> tuple[torch.Tensor]:
        return (self.draw(-60, 60).exp2().float(),)

    def pair(self, name: str = "f32") -> tuple[torch.Tensor, torch.Tensor]:
        """Dividends and divisors of both signs. Integer dividends fill their dtype."""
        dtype = DTYPES[name]
        sign = self.draw(-1, 1).sign()
        if dtype.is_floating_point:
            return self.draw(-1e3, 1e3).to(dtype), (sign * self.draw(1, 10)).to(dtype)
        divisor = (sign * self.draw(1, 1000)).to(dtype)
        return torch.empty_like(divisor).random_(torch.iinfo(dtype).min, None), divisor

    def squares(self) -> tuple[torch.Tensor, torch.Tensor]:
        a, b = self.pair()
        side = round(a.numel() ** 0.5)
        return a.view(side, side), b.view(side, side)

    def by_row(self) -> tuple[torch.Tensor, torch.Tensor]:
        a, b = self.squares()
        return a, b[0].clone()

    def by_transpose(self) -> tuple[torch.Tensor, torch.Tensor]:
        a, b = self.squares()
        return a, b.t()


def gamma_rows(data: Data) -> Iterator[Row]:
    digamma = opforge_ops.digamma, torch.digamma
    for dtype in ("f32", "bf16", "f64"):
        yield Row(f"digamma {dtype}", *digamma, data.uniform(0, 10, dtype))
    yield Row("digamma f32, 2**-60 to 2**60", *digamma, data.wide)
    yield Row("digamma f32, negative", *digamma, data.uniform(-10, 0))
    trigamma = opforge_ops.trigamma, partial(torch.polygamma, 1)
    yield Row("trigamma f32", *trigamma, data.uniform(0, 10))
    for n in (2, 10):
        polygamma = partial(opforge_ops.polygamma, n), partial(torch.polygamma, n)
        yield Row(f"polygamma f32, n={n}", *polygamma, data.uniform(0.1, 10))


def remainder_rows(data: Data) -> Iterator[Row]:
    remainder = opforge_ops.remainder, torch.remainder
    for dtype in ("f32", "bf16", "i32", "i64"):
        yield Row(f"remainder {dtype}", *remainder, partial(data.pair, dtype))
    yield Row("remainder f32 by a row", *remainder, data.by_row)
    yield Row("remainder f32 by a transpose", *remainder, data.by_transpose)
    yield Row(
        "remainder f32 by a number",
        lambda x: opforge_ops.remainder(x, 2.7),
        lambda x: torch.remainder(x, 2.7),
        data.uniform(-1e3, 1e3),
    )
    yield Row("fmod f32", opforge_ops.fmod, torch.fmod, data.pair)


def small_call_rows() -> Iterator[Row]:
    def inputs(requires_grad: bool) -> tuple[torch.Tensor]:
        return ((10 * torch.rand(8)).requires_grad_(requires_grad),)

    for suffix, requires_grad in (("", False), (", grad", True)):
        yield Row(
            f"digamma, 8 elements{suffix}",
            opforge_ops.digamma,
            torch.digamma,
            partial(inputs, requires_grad),
            Target(0.9),
            compilable=False,
        )


def rows(device: str) -> Iterator[Row]:
    data = Data(device)
    for row in (*gamma_rows(data), *remainder_rows(data)):
        yield replace(row, target=TARGETS[device].get(row.name), workspace=0)
    if device == "cpu":
        yield from small_call_rows()
