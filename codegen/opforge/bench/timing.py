"""Clocks and memory gauges for each device."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import torch

Call: TypeAlias = Callable[[], object]

_FEW_CALLS = 4


@dataclass(frozen=True)
class Effort:
    rounds: int
    sample_seconds: float
    warm_up_calls: int


CAREFUL = Effort(rounds=21, sample_seconds=2e-3, warm_up_calls=3)
BRIEF = Effort(rounds=3, sample_seconds=5e-4, warm_up_calls=1)


class Meter(Protocol):
    def seconds(self, call: Call, repeats: int) -> float:
        """The mean time of `repeats` calls in a row."""

    def peak_bytes(self, call: Call) -> int:
        """The most that torch's allocator holds for one call, its result included."""

    def copy_rate(self) -> float | None:
        """Bytes read plus bytes written a second, where a copy is the yardstick."""


class CpuMeter:
    def seconds(self, call: Call, repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) / repeats

    def peak_bytes(self, call: Call) -> int:
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            call()
        assert profile.kineto_results is not None
        events = sorted(profile.kineto_results.events(), key=lambda e: e.start_ns())
        changes = (event.nbytes() for event in events if event.name() == "[memory]")
        return int(max(itertools.accumulate(changes, initial=0)))

    def copy_rate(self) -> None:
        return None


class CudaMeter:
    """Times the GPU's own work, or `with_host`, calls that start on an idle GPU."""

    def __init__(self, with_host: bool) -> None:
        self.leads = (0,) if with_host else (1, 6, 36)
        self.source = torch.rand(2**28, device="cuda")
        self.destination = torch.empty_like(self.source)

    def copy(self) -> None:
        self.destination.copy_(self.source)

    def seconds(self, call: Call, repeats: int) -> float:
        start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        # Copies flush the cache, and keep the GPU busy while the host queues the calls.
        # If they end too soon, the events see the host's time. So more are tried, and
        # then fewer calls.
        tries = [(copies, repeats) for copies in self.leads]
        if self.leads[-1] and repeats > _FEW_CALLS:
            tries.append((self.leads[-1], _FEW_CALLS))
        for copies, calls in tries:
            for _ in range(copies):
                self.copy()
            start.record()
            for _ in range(calls):
                call()
            end.record()
            is_ahead = not start.query()
            end.synchronize()
            if is_ahead:
                break
        return start.elapsed_time(end) / 1e3 / calls

    def peak_bytes(self, call: Call) -> int:
        # What was asked for, since the allocator may hand out a larger block.
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        torch.cuda.reset_peak_memory_stats()
        call()
        return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)

    def copy_rate(self) -> float:
        seconds = median_times(self, {"copy": self.copy}, CAREFUL)["copy"]
        return 2 * self.source.nbytes / seconds


def median_times(
    meter: Meter, calls: Mapping[str, Call], effort: Effort
) -> dict[str, float]:
    """Each call's warm time. They take turns, so that drift affects them all alike."""
    repeats = {}
    for name, call in calls.items():
        meter.seconds(call, effort.warm_up_calls)
        # On a GPU, a call that launches nothing may seem to take no time.
        seconds = max(meter.seconds(call, effort.warm_up_calls), 1e-6)
        repeats[name] = math.ceil(effort.sample_seconds / seconds)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(effort.rounds):
        for name, call in calls.items():
            samples[name].append(meter.seconds(call, repeats[name]))
    return {name: statistics.median(times) for name, times in samples.items()}
