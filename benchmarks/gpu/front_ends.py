"""`enable()` beside stock PyTorch, and `scan` beside its loop and the built-in layer."""

import os
from dataclasses import replace

import torch
from rehearsal import IS_REHEARSAL, reportable
from sweep import DEVICE, SECONDS_A_ROW, layer

import rnnfuse
from rnnfuse.bench import peers, scan_rows
from rnnfuse.bench.job import Job
from rnnfuse.bench.rows import OURS, Row
from rnnfuse.bench.timing import interleaved
from rnnfuse.bench.workloads import MODES, Workload

_LARGEST_DIFFERENCE = 0.02  # by norm; both sides round to 16 bits or TF32

# The first two share their kernels with the headline, and the cell shows the host's cost.
ENABLED = (
    layer("lstm", 256, 16, 256, "float16", layers=3),
    layer("gru", 256, 16, 256, "float16"),
    layer("lstm", 1, 16, 256, "float32", options=("one_step",)),
)
SCANNED = tuple(layer(cell, 256, 16, 128, "float32", scanned=True) for cell in ("lstm", "peephole"))
if IS_REHEARSAL:
    ENABLED = (layer("gru", 2, 2, 8, "float16"),)
    SCANNED = (layer("peephole", 16, 2, 8, "float32", scanned=True),)


def measure_enabled(workload: Workload) -> list[Row]:
    """One `torch.nn` module, before `enable()` and under it, once autotuned."""
    os.environ["RNNFUSE_PLAN_AFTER"] = "0"
    return [reportable(_enabled_row(replace(workload, mode=mode))) for mode in MODES]


def _enabled_row(workload: Workload) -> Row:
    job = Job(workload, DEVICE)
    with torch.set_grad_enabled(workload.training):
        call = peers.torch_nn(job)
        stock = call()
        # `enable()` holds for the whole process, so the two cannot take turns.
        timings = interleaved({"torch.nn": call}, DEVICE, SECONDS_A_ROW)
        with rnnfuse.enable():
            difference = peers.error_of(job, call, lambda: stock)
            if not difference < _LARGEST_DIFFERENCE:
                return Row(workload, fault=f"differs from stock PyTorch by {difference:.1%}")
            timings |= interleaved({OURS: call}, DEVICE, SECONDS_A_ROW)
    return Row(workload, kernel="torch.nn: under enable()", timings=timings)


def measure_scanned(workload: Workload) -> list[Row]:
    os.environ["RNNFUSE_PLAN_AFTER"] = "0"
    backend = "cuda" if IS_REHEARSAL else None  # a call so small would be left to the loop
    return [
        reportable(
            scan_rows.measure(replace(workload, mode=m), DEVICE, backend, ["eager"], SECONDS_A_ROW)
        )
        for m in MODES
    ]
