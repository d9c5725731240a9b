"""Trains each model twice in each mode, and says whether the weights came out the same.

python examples/training/train.py [--device cpu] [--small]
"""

import argparse
import contextlib
import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from models import TASKS, Task

import opforge_ops

STEPS = 20


@contextlib.contextmanager
def deterministic_algorithms() -> Iterator[None]:
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def overridden() -> Iterator[None]:
    """As `python -m opforge_ops --strict` runs a script."""
    with deterministic_algorithms(), opforge_ops.override(strict=True):
        yield


MODES: dict[str, Callable[[], contextlib.AbstractContextManager[None]]] = {
    "torch": contextlib.nullcontext,
    "torch, deterministic": deterministic_algorithms,
    "opforge_ops.override()": overridden,
}


def train(task: Task, device: str) -> tuple[torch.Tensor, float, float]:
    """The weights, the last loss, and the median seconds of a step."""
    model, target = task.model.to(device), task.target.to(device)
    inputs = [tensor.to(device) for tensor in task.inputs]
    optimizer, times = torch.optim.Adam(model.parameters(), lr=1e-3), []
    for _ in range(STEPS):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = task.loss(model(*inputs), target)
        torch.autograd.backward(loss)
        optimizer.step()
        last = loss.item()  # This waits for the GPU.
        times.append(time.perf_counter() - start)
    weights = torch.nn.utils.parameters_to_vector(model.parameters())
    return weights, last, statistics.median(times)


def train_twice(make_task: Callable[[], Task], device: str) -> str:
    """The cells of a row of the table."""
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append(train(make_task(), device))
    (first, _, _), (second, loss, seconds) = runs
    verdict = "the same bits" if torch.equal(first, second) else "differ"
    return f"{verdict} | {loss:.5f} | {seconds * 1e3:.2f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny models and data")
    options = parser.parse_args()
    # torch's deterministic mode refuses cuBLAS without this.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

    print("| Model | Mode | Two runs | Loss | Step |\n|---|---|---|---|---|")
    for name, make_task in TASKS.items():
        for mode, context in MODES.items():
            try:
                with context():
                    cells = train_twice(
                        partial(make_task, options.small), options.device
                    )
            except RuntimeError as error:
                if "deterministic implementation" not in str(error):
                    raise
                cells = "refused | |"
            print(f"| {name} | {mode} | {cells} |")


if __name__ == "__main__":
    main()
