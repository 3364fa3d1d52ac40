"""Whole calls through the modules beside cuDNN, and every candidate kernel of a layer."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from rehearsal import device_of_this_process

from rnnfuse.accuracy import Case
from rnnfuse.backends.gpu.benchmark import Benchmark
from rnnfuse.backends.gpu.plan import Config, candidates, config_of
from rnnfuse.backends.selection import GPU
from rnnfuse.bench import rows
from rnnfuse.bench.workloads import MODES, Workload

_SECONDS_A_ROW = 0.3


def _layer(cell: str, steps: int, batch: int, hidden: int, dtype: str, **more: Any) -> Workload:
    return Workload(cell, steps, batch, hidden, hidden, dtype=dtype, **more)


# The most telling first, as time may run out. float32 is TF32 for LSTM and GRU layers and strict
# for the rest, as PyTorch's defaults have it.
CALLS = (
    _layer("lstm", 1024, 16, 768, "float16"),
    _layer("lstm", 1, 16, 256, "float32", options=("one_step",)),
    _layer("lswm", 256, 16, 256, "bfloat16"),
    _layer("gru", 256, 16, 512, "float32"),
    _layer("lstm", 500, 64, 256, "float32", layers=2, bidirectional=True, options=("packed",)),
    *(_layer("lstm", steps, 32, 128, "float32") for steps in (8, 64, 512)),
    *(_layer("lstm", steps, 16, 512, "float16", layers=2) for steps in (16, 750)),
    _layer("gru", 1, 1, 128, "float32", options=("one_step",)),
    _layer("lstm", 100, 400, 128, "float32", bidirectional=True),
    _layer("gru", 32, 32, 256, "bfloat16", layers=3),
)
LAYERS = (
    *(_layer(c, 256, 16, h, "bfloat16") for h, c in product((128, 512), ("lstm", "gru", "lswm"))),
    *(_layer("lstm", 256, 16, hidden, "float16") for hidden in (64, 256, 1024)),
    *(_layer(cell, 256, 32, 256, "float32") for cell in ("lstm", "gru", "lswm")),
    *(_layer("lstm", 256, b, h, "float16") for h, b in product((128, 512), (128, 1))),
    _layer("gru", 256, 32, 1024, "float16"),
    _layer("lstm", 128, 32, 2048, "float16"),
)
REHEARSED = (_layer("gru", 2, 2, 8, "float32", layers=2, options=("packed",)),)


def _kind(workload: Workload, rehearse: bool, training: bool = True) -> Config:
    w, is_cell = workload, "one_step" in workload.options
    case = Case(
        *(w.cell, 1, w.batch, w.hidden, getattr(torch, w.dtype)),
        directions=w.directions,
        ragged="packed" if "packed" in w.options else None,
        tf32=w.dtype == "float32" and w.cell != "lswm" and not is_cell,
    )
    return config_of(
        case.build(device_of_this_process(rehearse))[0], tuple(GPU.split("+")), training
    )


def kernel_names(workloads: Sequence[Workload], rehearse: bool) -> list[list[str]]:
    return [list(candidates(_kind(workload, rehearse))[0]) for workload in workloads]


def prepare(workload: Workload, name: str, rehearse: bool) -> None:
    """Compiles a kernel into the cache, and raises unless it is right."""
    for training in (False, True):
        kind = _kind(workload, rehearse, training)
        Benchmark(kind, workload.batch, workload.steps).check(name)


def measure_call(workload: Workload, rehearse: bool) -> list[rows.Row]:
    """The default, checked and timed as `python -m rnnfuse bench` does."""
    device, backend = device_of_this_process(rehearse), "cuda" if rehearse else None
    peers = ["eager", "eager-graph"] if workload.cell == "lswm" else ["torch.nn"]
    found = []
    for mode in MODES:
        row = rows.measure(
            replace(workload, mode=mode), device, backend, peers, False, _SECONDS_A_ROW
        )
        if row.fault:
            raise AssertionError(row.fault)
        found.append(rows.Row(row.workload, row.kernel) if rehearse else row)
    return found


def time_kernels(workload: Workload, names: Sequence[str], rehearse: bool) -> dict[str, Any]:
    """For each mode and kernel, the `Times` that the planner would choose by."""
    found: dict[str, Any] = {}
    for mode in MODES:
        kind = _kind(workload, rehearse, mode == "training")
        benchmark = Benchmark(kind, workload.batch, workload.steps)
        found[mode] = {name: benchmark.time(name) for name in names}
    return {mode: dict.fromkeys(names) for mode in MODES} if rehearse else found
