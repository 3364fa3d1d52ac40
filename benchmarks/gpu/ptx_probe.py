"""Runs every wrapper of `csrc/cuda/ptx.h` on a device and in the emulator, and compares them."""

import ctypes
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rnnfuse.backends.cuda import driver
from rnnfuse.backends.cuda.device import CudaProgram, Device, LaunchShape

_BLOCKS, _LANES = 2, 32
_THREADS = _BLOCKS * _LANES
_SHARED_BYTES = 2048

# The relative error allowed between floats, or None for the same bits. An approximation may err
# by what the PTX manual allows it, and the model by its own rounding.
RESULTS = {
    "indices and shuffles": None,
    "to 16 bits": None,
    "from 16 bits, to TF32": 0.0,
    "rcp, rsqrt and ex2": 2.0**-21,
    "tanh": 2.0**-10,
    "mma f16": 0.0,
    "mma bf16": 0.0,
    "mma tf32": 0.0,
    "relaxed words": None,
}
CLUSTER_RESULTS = {f"st.async of {words} x 32 bits": None for words in (1, 2, 4)}


class _Probe(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in ("inputs", "out", "words"))

    def __init__(self, *tensors: Tensor) -> None:
        super().__init__(*(tensor.data_ptr() for tensor in tensors))
        self.tensors = tensors


def program(clusters: bool) -> CudaProgram:
    source = Path(__file__).with_suffix(".cu").read_text()
    return CudaProgram(f"#define CLUSTERS {int(clusters)}\n{source}", "probe")


def run(device: torch.device) -> list[dict[str, Any]]:
    sys.path.append(str(Path(__file__).resolve().parents[2]))
    from tests.emulator import EmulatedDevice

    gpu = driver.device_for(device)
    clusters = gpu.limits.max_cluster >= _BLOCKS
    tolerances = RESULTS | (CLUSTER_RESULTS if clusters else {})
    inputs = _inputs()
    actual = _results(gpu, inputs.to(device), clusters, len(tolerances))
    modelled = _results(EmulatedDevice(seed=1), inputs, clusters, len(tolerances))
    rows = []
    for (name, tolerance), got, expected in zip(tolerances.items(), actual, modelled, strict=True):
        same = got == expected
        if tolerance is not None:
            floats = got.view(torch.float32), expected.view(torch.float32)
            same = torch.isclose(*floats, rtol=tolerance, atol=0, equal_nan=True)
        differing = [
            {"thread": thread, "word": word, "device": hex(int(got[thread, word]) % 2**32)}
            | {"model": hex(int(expected[thread, word]) % 2**32)}
            for thread, word in (~same).nonzero().tolist()
        ]
        rows.append({"wrappers": name, "passed": not differing, "differing": differing[:4]})
    return rows


def _inputs() -> Tensor:
    """For each thread: 12 whole numbers, two values to round, a positive one, and random bits."""
    generator = torch.Generator().manual_seed(0)
    whole = torch.randint(-8, 9, (_THREADS, 12), generator=generator).float()
    drawn = torch.randn(_THREADS, 4, generator=generator)
    ties = [1 + odd * 2.0**-bits for bits in (8, 11) for odd in (1, 3)]
    edges = [0.0, -0.0, torch.inf, -torch.inf, torch.nan, 65519.0, 65520.0, 2.0**-25, 3e-8, 3.4e38]
    awkward = torch.tensor([*ties, *(-tie for tie in ties), *edges])
    drawn[: len(awkward), 0], drawn[-len(awkward) :, 1] = awkward, awkward
    drawn[:, 2] = drawn[:, 2].exp()
    return torch.cat([whole, drawn], 1)


def _results(gpu: Device, inputs: Tensor, clusters: bool, count: int) -> Tensor:
    out = inputs.new_full((count, _THREADS, 4), -1, dtype=torch.int32)
    words = inputs.new_zeros(2 * _THREADS, dtype=torch.int64)
    # The blocks wait for each other, so they are a cluster or else a cooperative launch.
    launch = LaunchShape(
        (_BLOCKS, 1, 1), _LANES, _SHARED_BYTES, _BLOCKS if clusters else 1, not clusters
    )
    gpu.launch(program(clusters), launch, _Probe(inputs, out, words))
    return out.cpu()
