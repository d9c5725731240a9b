"""Puts determinism and batch invariance into words, for docs and for the package."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from opforge.properties.determinism import DEVICES, CallGraph, Cause, Pass, Source
from opforge.spec.declarations import Op

REPRODUCIBLE = "reproducible"
NO_SIZE = "along no size"

Verdicts: TypeAlias = dict[str, dict[str, str]]
"""By device, and then by pass."""

_WORDINGS = {
    Source.ATOMICS: "varies with the atomics of {}",
    Source.HANDWRITTEN: "is unknown, as {} has a hand-written kernel",
    Source.TORCH: "depends on {}",
    Source.GENERATOR: "follows the generator that {} draws from",
}
_DEVICE_NAMES = {"cpu": "the CPU", "cuda": "CUDA"}
_PASS_NAMES = {
    Pass.FORWARD.value: "The forward",
    Pass.BACKWARD.value: "The backward",
    Pass.HIGHER.value: "A higher or forward-mode derivative",
}


def of(graph: CallGraph, overloads: Sequence[Op]) -> Verdicts:
    causes = {
        which.value: {c for op in overloads for c in graph.causes(op.name, which)}
        for which in Pass
    }
    return {
        device: {which: _verdict(each, device) for which, each in causes.items()}
        for device in DEVICES
    }


def _verdict(causes: set[Cause], device: str) -> str:
    causes = {cause for cause in causes if cause.device == device}
    clauses = [
        wording.format(", ".join(names))
        for source, wording in _WORDINGS.items()
        if (names := sorted(cause.name for cause in causes if cause.source is source))
    ]
    return ", and ".join(clauses) or REPRODUCIBLE


def invariance(graph: CallGraph, op: Op) -> Verdicts:
    """Of a shaped kernel's forward and backward."""

    def along(which: Pass, device: str) -> str:
        sizes = graph.invariant_sizes(op.name, which, device)
        return f"along {', '.join(sizes)}" if sizes else NO_SIZE

    passes = Pass.FORWARD, Pass.BACKWARD
    return {device: {p.value: along(p, device) for p in passes} for device in DEVICES}


def invariance_paragraph(verdicts: Verdicts) -> str:
    """Empty where there is nothing to promise."""
    devices: dict[tuple[str, ...], list[str]] = {}
    for device, passes in verdicts.items():
        devices.setdefault(tuple(passes.values()), []).append(_DEVICE_NAMES[device])
    sentences = []
    for (forward, backward), names in devices.items():
        rest = "forward and backward" if backward == forward else "in the forward"
        if backward not in (forward, NO_SIZE):
            rest += f", and {backward} in the backward"
        if forward != NO_SIZE:
            sentences.append(
                f"Batch invariant {forward} on {' and '.join(names)}, {rest}."
            )
    return " ".join(sentences)


def paragraph(verdicts: Verdicts) -> str:
    every = {verdict for passes in verdicts.values() for verdict in passes.values()}
    if every == {REPRODUCIBLE}:
        return "Determinism: reproducible on the CPU and CUDA, forward and backward."
    sentences = []
    for which, subject in _PASS_NAMES.items():
        by_device = {device: verdicts[device][which] for device in DEVICES}
        is_shared = len(set(by_device.values())) == 1
        for device, verdict in by_device.items():
            where = "" if is_shared else f" on {_DEVICE_NAMES[device]}"
            if verdict != REPRODUCIBLE:
                sentences.append(f"{subject}{where} {verdict}.")
    if REPRODUCIBLE in every:
        sentences.append("The rest is reproducible.")
    return " ".join(["Determinism:", *dict.fromkeys(sentences)])
