"""Runs the library beside torch: first where the answers differ, then for speed."""

import timeit
from collections.abc import Callable
from functools import partial

import torch

import opforge_ops

Function = Callable[..., torch.Tensor]


def row(*cells: str) -> None:
    print("{:<30}{:>16}{:>16}{:>16}".format(*cells))


def compare(
    work: str, exact: str, ours: Function, torchs: Function, *inputs: object
) -> None:
    row(work, exact, *(f"{op(*inputs)[0].item():.8g}" for op in (ours, torchs)))


def race(work: str, ours: Function, torchs: Function, *inputs: torch.Tensor) -> None:
    def best(op: Function) -> float:
        return min(timeit.repeat(partial(op, *inputs), number=3, repeat=7)) / 3 * 1e3

    torch.testing.assert_close(ours(*inputs), torchs(*inputs))
    mine, theirs = best(ours), best(torchs)
    row(work, f"{theirs / mine:.1f}x", f"{mine:.2f} ms", f"{theirs:.2f} ms")


def main() -> None:
    torch.manual_seed(0)
    ops = opforge_ops
    row("float32", "exact", "opforge_ops", "torch")
    huge, root, ten = (
        torch.full([64], x) for x in (2.0**127, 1.4616321325302124, 10.0)
    )
    compare("2**127 % 0.375", "0.125", ops.remainder, torch.remainder, huge, 0.375)
    compare(
        "digamma beside its root", "-1.2036053e-08", ops.digamma, torch.digamma, root
    )
    compare("polygamma(35, 10)", "10682.874", ops.polygamma, torch.polygamma, 35, ten)

    print()
    row("2**20 values on the CPU", "speed-up", "opforge_ops", "torch")
    x, y = torch.rand(2, 2**20) * 10 + 0.01
    race("digamma", ops.digamma, torch.digamma, x)
    race("remainder", ops.remainder, torch.remainder, x, y)


if __name__ == "__main__":
    main()
