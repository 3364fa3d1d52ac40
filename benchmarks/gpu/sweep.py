"""Whole calls through the modules beside cuDNN, and every candidate kernel of a layer."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from rehearsal import IS_REHEARSAL, reportable

from rnnfuse.accuracy import Case
from rnnfuse.backends.gpu.benchmark import Benchmark
from rnnfuse.backends.gpu.plan import Config, candidates, config_of
from rnnfuse.backends.selection import GPU
from rnnfuse.bench import rows
from rnnfuse.bench.workloads import CELLS, MODES, Workload

DEVICE = torch.device("cuda", 0)
SECONDS_A_ROW = 0.3


def layer(cell: str, steps: int, batch: int, hidden: int, dtype: str, **more: Any) -> Workload:
    return Workload(cell, steps, batch, hidden, hidden, dtype=dtype, **more)


HEADLINE = tuple(layer(cell, 256, 16, 256, "float16") for cell in CELLS)
# The most telling first, as time may run out. float32 is TF32 for LSTM and GRU layers and strict
# for the rest, as PyTorch's defaults have it.
CALLS = (
    layer("lstm", 1024, 16, 768, "float16"),
    layer("lstm", 1, 16, 256, "float32", options=("one_step",)),
    layer("lswm", 256, 16, 256, "bfloat16"),
    layer("gru", 256, 16, 512, "float32"),
    layer("lstm", 500, 64, 256, "float32", layers=2, bidirectional=True, options=("packed",)),
    *(layer("lstm", steps, 32, 128, "float32") for steps in (8, 64, 512)),
    *(layer("lstm", steps, 16, 512, "float16", layers=2) for steps in (16, 750)),
    layer("gru", 1, 1, 128, "float32", options=("one_step",)),
    layer("lstm", 100, 400, 128, "float32", bidirectional=True),
    layer("gru", 32, 32, 256, "bfloat16", layers=3),
)
LAYERS = (
    *(layer(cell, 256, 16, hidden, "bfloat16") for hidden, cell in product((128, 512), CELLS)),
    *(layer("lstm", 256, 16, hidden, "float16") for hidden in (64, 256, 1024)),
    *(layer(cell, 256, 32, 256, "float32") for cell in CELLS),
    *(layer("lstm", 256, b, h, "float16") for h, b in product((128, 512), (128, 1))),
    layer("gru", 256, 32, 1024, "float16"),
    layer("lstm", 128, 32, 2048, "float16"),
)
if IS_REHEARSAL:
    HEADLINE = tuple(layer(cell, 2, 2, 8, "float16") for cell in CELLS)
    CALLS = LAYERS = (layer("gru", 2, 2, 8, "float32", layers=2, options=("packed",)),)


def case_of(workload: Workload) -> Case:
    """One of its layers."""
    w, is_cell = workload, "one_step" in workload.options
    return Case(
        w.cell,
        w.steps,
        w.batch,
        w.hidden,
        w.activations,
        input_size=w.input_size,
        directions=w.directions,
        ragged="packed" if "packed" in w.options else None,
        tf32=w.dtype == "float32" and w.cell != "lswm" and not is_cell,
    )


def config_for(workload: Workload, training: bool = True) -> Config:
    one_step, _ = replace(case_of(workload), steps=1).build(DEVICE)
    return config_of(one_step, tuple(GPU.split("+")), training)


def kernel_names(workloads: Sequence[Workload]) -> list[list[str]]:
    return [list(candidates(config_for(workload)).kernels) for workload in workloads]


def prepare(workload: Workload, name: str) -> None:
    """Compiles a kernel into the cache, and raises unless it is right."""
    for training in (False, True):
        benchmark = Benchmark(config_for(workload, training), workload.batch, workload.steps)
        benchmark.launch(name)
        benchmark.check_results()


def measure_call(workload: Workload) -> list[rows.Row]:
    """The default, checked and timed as `python -m rnnfuse bench` does."""
    peer = "eager-graph" if workload.cell == "lswm" else "torch.nn"
    found = []
    for mode in MODES:
        row = rows.measure(replace(workload, mode=mode), DEVICE, None, [peer], False, SECONDS_A_ROW)
        if peer in row.absent:
            raise AssertionError(f"{peer} {row.absent[peer]}")
        found.append(reportable(row))
    return found


def time_kernels(workload: Workload, names: Sequence[str]) -> dict[str, Any]:
    """For each mode and kernel, the timings that the autotuner would choose by."""
    found: dict[str, Any] = {}
    for mode in MODES:
        config = config_for(workload, mode == "training")
        benchmark = Benchmark(config, workload.batch, workload.steps)
        found[mode] = {name: benchmark.time(name) for name in names}
    return {mode: dict.fromkeys(names) for mode in MODES} if IS_REHEARSAL else found
