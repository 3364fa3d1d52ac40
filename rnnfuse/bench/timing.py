"""The timing harness: warmed up, interleaved, median."""

import gc
import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch

_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 200
# A sample of short calls lasts this long, so that the clock and a GPU's queue vanish in it.
_SAMPLE_SECONDS = 0.004
# Calls shorter than this are warmed up again before each sample.
_SHORT_SECONDS = 0.2
_LONGEST_HANDOVER_SECONDS = 0.3
# A slow call drops out after this much time. If one call takes that long, it needs no warm-up.
_AMPLE_SECONDS = 6.0


class Timing(NamedTuple):
    median: float  # seconds a call
    spread: float  # the interquartile range, as a share of the median
    fastest: float
    samples: int


def interleaved(
    calls: Mapping[str, Callable[[], object]], device: torch.device | str, seconds: float
) -> dict[str, Timing]:
    """Time the calls in turns for about `seconds`, so that all meet the same noise."""
    device = torch.device(device)

    def sample(call: Callable[[], object], repeats: int) -> float:
        _synchronise(device)
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        _synchronise(device)
        return (time.perf_counter() - start) / repeats

    # The first call compiles, plans and pages in.
    latest = {name: sample(call, 1) for name, call in calls.items()}
    samples: dict[str, list[float]] = {
        name: [t] * (t > _AMPLE_SECONDS) for name, t in latest.items()
    }
    collecting = gc.isenabled()
    gc.disable()
    try:
        deadline = time.perf_counter() + seconds
        for done in range(_MOST_ROUNDS):
            if done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
                break
            for name, call in calls.items():
                if sum(samples[name]) > max(seconds, _AMPLE_SECONDS):
                    continue
                _let_threads_sleep()
                repeats = math.ceil(_SAMPLE_SECONDS / latest[name])
                if latest[name] < _SHORT_SECONDS:
                    repeats = math.ceil(_SAMPLE_SECONDS / sample(call, repeats))
                latest[name] = sample(call, repeats)
                samples[name].append(latest[name])
    finally:
        if collecting:
            gc.enable()
    return {name: _summarise(times) for name, times in samples.items()}


def _let_threads_sleep() -> None:
    """A library's thread pool spins for a while after its last call, on the cores being timed."""
    deadline = time.perf_counter() + _LONGEST_HANDOVER_SECONDS
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(0.005)  # longer than a scheduler tick, which is when others' time is counted
        if time.process_time() - before < 0.001:
            return


def _synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _summarise(times: list[float]) -> Timing:
    low, median, high = np.quantile(times, (0.25, 0.5, 0.75)).tolist()
    return Timing(median, (high - low) / median, min(times), len(times))
