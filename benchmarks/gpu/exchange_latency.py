"""Measures a round of each exchange on one group, with the traffic of a 16-bit LSTM at 8 rows."""

import ctypes
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rehearsal import IS_REHEARSAL
from torch import Tensor

from rnnfuse.backends.cuda import driver
from rnnfuse.backends.cuda.device import CudaProgram, Device, LaunchShape
from rnnfuse.backends.cuda.resident.kernel import group_launch, plan_source
from rnnfuse.backends.cuda.resident.memory import Traffic, place
from rnnfuse.backends.cuda.resident.tiling import LANES, TILE_UNITS, Tier
from rnnfuse.bench.timing import interleaved

_CHECKED_STEPS = 7
_TIMED_STEPS = 500, 2500  # the difference leaves out the launch
_SECONDS = 0.2


class Exchange(NamedTuple):
    tier: Tier
    blocks: int
    warps: int
    owners: int  # warps that hold a part of the block's state: two for each tile
    reduce: bool = False


# In a cluster every warp sends: one that did not could fall two phases behind, with no barrier.
_GROUPS: list[Exchange] = [
    Exchange("cluster", 2, 8, 8),
    Exchange("cluster", 8, 4, 4),
    Exchange("cluster", 16, 4, 4),
    Exchange("grid", 16, 8, 4),
    Exchange("grid", 32, 8, 4),
    Exchange("grid", 64, 8, 2),
]
EXCHANGES = [
    Exchange("block", 1, 8, 8),
    *(group._replace(reduce=reduce) for group in _GROUPS for reduce in (False, True)),
]


class _Loop(ctypes.Structure):
    _fields_ = (
        ("values", ctypes.c_void_p),
        ("workspace", ctypes.c_void_p),
        ("steps", ctypes.c_int64),
    )

    def __init__(self, values: Tensor, workspace: Tensor, steps: int) -> None:
        super().__init__(values.data_ptr(), workspace.data_ptr(), steps)
        self.tensors = values, workspace


def build(exchange: Exchange) -> tuple[CudaProgram, LaunchShape, int]:
    """With the bytes of its workspace."""
    tier, blocks, warps, owners, reduce = exchange
    size, threads = blocks * owners * LANES * (8 if reduce else 4), warps * LANES
    traffic = Traffic(size, blocks > 1, sources=blocks if reduce else 1, spare_bit=reduce)
    mailboxes = place([traffic], tier, blocks, threads)
    source = (
        '#include "cuda/resident/exchange.h"\n'
        f"{plan_source(tier, blocks, threads, mailboxes)}"
        f"constexpr int kOwners = {owners};\n"
        f"constexpr bool kReduce = {int(reduce)};\n"
        f"{Path(__file__).with_suffix('.cu').read_text()}"
    )
    launch = group_launch(tier, blocks, threads, mailboxes.shared_bytes)
    return CudaProgram(source, "exchange_loop"), launch, mailboxes.workspace_bytes


def run(device: torch.device) -> list[dict[str, Any]]:
    """A row for each exchange that fits. Only a real GPU gives it a time."""
    gpu = driver.device_for(device)
    largest = {"block": 1, "cluster": gpu.limits.max_cluster, "grid": gpu.limits.multiprocessors}
    return [_row(gpu, device, each) for each in EXCHANGES if each.blocks <= largest[each.tier]]


def _row(gpu: Device, device: torch.device, exchange: Exchange) -> dict[str, Any]:
    program, launch, workspace_bytes = build(exchange)
    first = torch.arange(exchange.blocks, dtype=torch.float32, device=device)
    workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=device)

    def loop(steps: int) -> Tensor:
        values = first[:, None].repeat(1, launch.threads)
        gpu.launch(program, launch, _Loop(values, workspace.zero_(), steps))
        return values

    reached = first.mean() if exchange.reduce else first.roll(-_CHECKED_STEPS)[:, None]
    row: dict[str, Any] = {
        "tier": exchange.tier,
        "blocks": exchange.blocks,
        "pattern": "reduce-scatter" if exchange.reduce else "all-gather",
        "hidden": exchange.blocks * exchange.owners // 2 * TILE_UNITS,
        "passed": bool((loop(_CHECKED_STEPS) == reached + _CHECKED_STEPS).all()),
    }
    if device.type == "cuda" and not IS_REHEARSAL:
        loops = {str(steps): partial(loop, steps) for steps in _TIMED_STEPS}
        short, long = (timing.median for timing in interleaved(loops, device, _SECONDS).values())
        row["microseconds"] = 1e6 * (long - short) / (_TIMED_STEPS[1] - _TIMED_STEPS[0])
    return row
