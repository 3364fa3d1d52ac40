"""Stands the tests' emulator in for a GPU."""

import sys
from pathlib import Path

import torch

from rnnfuse.backends.cuda import driver
from rnnfuse.backends.gpu import benchmark

ROOT = Path(__file__).resolve().parents[2]


def device_of_this_process(rehearse: bool) -> torch.device:
    if not rehearse:
        return torch.device("cuda", 0)
    sys.path.append(str(ROOT))
    from tests.emulator import EmulatedDevice

    emulated = EmulatedDevice()
    driver.device_for = lambda device: emulated
    benchmark._MOST_TIMED_STEPS, benchmark._REPEATS = 2, 1  # an emulated time says nothing
    return torch.device("cpu")
