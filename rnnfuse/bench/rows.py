"""Measures one row: check the result, then time it beside the peers."""

import os
from collections.abc import Collection, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import torch

import rnnfuse
from rnnfuse import accuracy
from rnnfuse.backends.selection import BackendName
from rnnfuse.bench import limits
from rnnfuse.bench.job import Call, Job
from rnnfuse.bench.kernels import kernel_calls
from rnnfuse.bench.memory import peak_bytes
from rnnfuse.bench.peers import INT8_PEERS, PEERS, Absent, does_the_same_work, error_of, on_backend
from rnnfuse.bench.scan_peers import SCAN_PEERS
from rnnfuse.bench.timing import Timing, interleaved
from rnnfuse.bench.workloads import Workload

OURS = "rnnfuse"
PLAIN = "without options"
FLOAT32 = "unquantised"
HAND_WRITTEN = "hand-written"
ALL_PEERS = (*PEERS, *(name for name in SCAN_PEERS if name not in PEERS))
# Over float32, on random weights: a few times what rounding accounts for.
_LARGEST_ERRORS = {torch.int8: 0.05, torch.float16: 0.002}


@dataclass
class Row:
    workload: Workload
    kernel: str = ""
    fault: str = ""  # why nothing was timed
    real_rows: int = 0  # (time, sequence) pairs that are not padding
    floor: float = 0.0  # seconds
    timings: dict[str, Timing] = field(default_factory=dict)  # ours, the peers', and our parts'
    peak_bytes: dict[str, int | None] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # of the quantised layers
    absent: dict[str, str] = field(default_factory=dict)

    @property
    def fastest_peer(self) -> str | None:
        present = [name for name in ALL_PEERS if name in self.timings]
        return min(present, key=lambda name: self.timings[name].median, default=None)

    def speedup(self, over: str) -> float:
        return self.timings[over].median / self.timings[OURS].median


def measure(
    workload: Workload,
    device: torch.device,
    backend: BackendName | None = None,
    peers: Collection[str] = tuple(PEERS),
    kernels: bool = False,
    seconds: float = 1.0,
    checked_steps: int | None = None,
) -> Row:
    """With `checked_steps`, the accuracy rule is applied to the same layer at that length."""
    row, job = Row(workload), Job(workload, device)
    checked = job
    if checked_steps and checked_steps < workload.steps:
        checked = Job(replace(workload, steps=checked_steps), device)
    with torch.set_grad_enabled(workload.training):
        with rnnfuse.backend(backend) if backend else nullcontext():
            if device.type == "cuda":  # a row is what a long run would get, and is checked as that
                os.environ.setdefault("RNNFUSE_PLAN_AFTER", "0")
                job.call(job.module)()
            try:
                tf32 = "TF32" in _explain(job)
                accuracy.check_module(
                    checked.unquantised,
                    checked.outcomes,
                    partial(rnnfuse.backend, "reference"),
                    tf32,
                )
            except accuracy.AccuracyError as error:
                return replace(row, fault=f"wrong result: {error}")
            row.kernel = _explain(job)
            parts = kernel_calls(job) if kernels else {}
        whole = {OURS: on_backend(backend, job.call(job.module))}
        for name in (name for name in peers if workload.weights or name not in INT8_PEERS):
            try:
                whole[name] = _peer(name, job, whole[OURS])
            except Absent as reason:
                row.absent[name] = str(reason)
        if workload.weights:
            exact = whole[FLOAT32] = on_backend(backend, job.call(job.unquantised))
            quantised = [name for name in (OURS, *INT8_PEERS) if name in whole]
            row.errors = {name: error_of(job, whole[name], exact) for name in quantised}
            if not row.errors[OURS] <= _LARGEST_ERRORS[workload.weights]:
                return replace(row, fault=f"wrong result: off by {row.errors[OURS]:.1%}")
        if set(workload.options) - {"packed", "one_step"}:
            plain = Job(replace(workload, options=()), device)
            whole[PLAIN] = on_backend(backend, plain.call(plain.module))
        row.timings = interleaved(whole | parts, device, seconds)
        # Other runtimes keep their memory between calls, where it cannot be seen.
        measured = (OURS, PLAIN, "torch.nn" if "torch.nn" in whole else "eager")
        row.peak_bytes = {n: peak_bytes(whole[n], device) for n in measured if n in whole}
    row.real_rows = int(job.lengths.sum())
    row.floor = limits.floor(workload, row.real_rows, device)
    return row


def confirm_floors(rows: Iterable[Row], device: torch.device) -> None:
    """After the last row: measure the machine's limits a second time."""
    limits.measure_again()
    for row in rows:
        if row.floor:
            row.floor = limits.floor(row.workload, row.real_rows, device)


def _explain(job: Job) -> str:
    return rnnfuse.explain(job.module, *job.arguments, **job.keywords)


def _peer(name: str, job: Job, ours: Call) -> Call:
    try:
        call = PEERS[name](job)
        same = does_the_same_work(job, call, ours)
    except RuntimeError as error:
        raise Absent(f"failed: {str(error).strip().splitlines()[0]}") from error
    if not same:
        raise Absent("gave another result")
    return call
