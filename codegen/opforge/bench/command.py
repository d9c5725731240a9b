"""Chooses the calls to time, and prints each as it ends."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opforge import project
from opforge.bench import calls, table
from opforge.bench.contest import Contest, Mismatch
from opforge.bench.timing import CpuMeter, CudaMeter, Meter
from opforge.explain.report import find
from opforge.frontend import inputs
from opforge.spec.diagnostics import Diagnostic, UserError
from opforge.spec.text import Text
from opforge.testing.generate import input_inference
from opforge.testing.op_under_test import OpUnderTest, ops_under_test
from opforge.testing.outcomes import Failure, Invalid
from opforge.testing.tensors import mapped


@dataclass(frozen=True)
class Request:
    op: str | None
    statements: Sequence[str]
    """Such as `N=4096`."""
    device: str | None
    compiles: bool
    at_least: float | None


def run(folder: Path, request: Request) -> int:
    """The exit status for a project that has been generated."""
    device = request.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError("opforge: error: torch finds no CUDA device")
    chosen = list(_chosen(folder, request))
    sys.path.insert(0, str(folder.absolute() / "generated"))
    importlib.import_module(chosen[0][0].library.name)
    meter: Meter = CudaMeter(with_host=False) if device == "cuda" else CpuMeter()
    threads = f"cpu, threads: {torch.get_num_threads()}"
    machine = torch.cuda.get_device_name() if device == "cuda" else threads
    print(f"torch {torch.__version__}, {machine}", flush=True)
    status = 0
    for subject, rules in chosen:
        try:
            problems = list(_time(subject, rules, request, device, meter))
        except (Failure, Invalid, Mismatch) as error:
            problems = [str(error)]
        except RuntimeError as error:
            # The CPU's allocator has no class of error of its own.
            if not re.search("allocate|overflow", str(error)):
                raise
            problems = [f"the call does not fit in memory: {error}"]
        for problem in problems:
            heading = (
                "" if ": error: " in problem else f"opforge: error: {subject.op.name}: "
            )
            print(heading + problem, file=sys.stderr, flush=True)
            status = 1
    return status


def _chosen(
    folder: Path, request: Request
) -> Iterator[tuple[OpUnderTest, inputs.Rules]]:
    library, ops = project.check(folder)
    subjects = ops_under_test(library, ops)
    if request.op:
        named = find(library, [subject.checked for subject in subjects], request.op)
        subjects = [s for s in subjects if any(s.checked is each for each in named)]
    elif not (subjects := [subject for subject in subjects if subject.op.bench]):
        raise UserError(
            f"opforge: error: no op of {library.name} has a key 'bench'; add one, "
            "or name an op and its sizes, as in 'opforge bench my_op N=4096'"
        )
    for subject in subjects:
        op = subject.op
        stated = [inputs.read_sizes(op, text) for text in op.bench] or [{}]
        if request.statements:
            words = Text.standalone("the command line", "; ".join(request.statements))
            try:
                stated = [{**stated[0], **inputs.read_sizes(op, words)}]
            except Diagnostic as diagnostic:
                raise UserError(str(diagnostic)) from None
        yield from ((subject, rules) for rules in stated)


def _time(
    subject: OpUnderTest,
    rules: inputs.Rules,
    request: Request,
    device: str,
    meter: Meter,
) -> Iterator[str]:
    """Gives the targets that it has missed."""
    if request.at_least is not None and not subject.op.reference:
        raise Invalid("--at-least needs a key 'reference' to compare it with")
    torch.manual_seed(0)
    variant, drawn = calls.draw(subject, rules)
    arguments = mapped(lambda tensor: tensor.to(device), drawn)
    shown = ", ".join(f"{name}={_describe(v)}" for name, v in arguments.items())
    print(f"\n{subject.op.name}({shown})\n{table.HEADER}", flush=True)
    is_true = not input_inference.of(variant).has_proxy
    contest = Contest(subject, arguments, device, meter, request.compiles, is_true)
    for outcome in contest.run():
        print(table.line(outcome), flush=True)
        speedup, least = outcome.speedup("eager", "compiled"), request.at_least
        if least is not None and speedup is not None and speedup < least:
            yield f"'{outcome.title}' is at {table.ratio(speedup)}, under {least:g}x"


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, list) and len(value) > 4:
        return f"[{_describe(value[0])} and {len(value) - 1} more]"
    return (
        f"[{', '.join(map(_describe, value))}]"
        if isinstance(value, list)
        else repr(value)
    )
