"""Measures a row of `scan`: check it, then time it beside the peers and the hand-written layer."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

import rnnfuse
from rnnfuse import accuracy
from rnnfuse.backends.selection import BackendName
from rnnfuse.bench.job import Call
from rnnfuse.bench.peers import Absent, on_backend
from rnnfuse.bench.rows import HAND_WRITTEN, OURS, Row
from rnnfuse.bench.scan_peers import SCAN_PEERS, ScanJob
from rnnfuse.bench.steps import STEPS
from rnnfuse.bench.timing import interleaved
from rnnfuse.bench.workloads import Workload
from rnnfuse.torch_private import tree_map_only

_Tree = TypeVar("_Tree")

_LAYERS = {"lstm": rnnfuse.LSTM, "gru": rnnfuse.GRU, "lswm": rnnfuse.LSWMLayer}
_CHECKED_STEPS = 8  # over many more, one flipped spike would decide the verdict


def measure(
    workload: Workload,
    device: torch.device,
    backend: BackendName | None,
    peers: Collection[str],
    seconds: float,
) -> Row:
    w, row = workload, Row(workload, real_rows=workload.steps * workload.batch)
    torch.manual_seed(0)
    step = STEPS[w.cell](w.hidden)
    init, xs = _cast((step.initial(w.batch), step.inputs(w.steps, w.batch)), device, w.activations)
    step.to(device, w.activations)
    ours: Any = on_backend(backend, lambda: rnnfuse.scan(step, init, xs)[1])
    with torch.set_grad_enabled(w.training):
        job = ScanJob(step, init, xs, torch.randn_like(ours()) if w.training else None)
        check = partial(
            accuracy.check_module,
            step,
            partial(_outcomes, job),
            partial(rnnfuse.backend, "reference"),
        )
        try:
            on_backend(backend, check)()
        except accuracy.AccuracyError as error:
            return replace(row, fault=f"wrong result: {error}")
        row.kernel = str(on_backend(backend, partial(rnnfuse.explain, rnnfuse.scan, *job[:3]))())
        row.kernel = row.kernel.partition("\n")[0]
        calls = {OURS: job.call(ours)}
        for name in (name for name in SCAN_PEERS if name in peers):
            try:
                calls[name] = _peer(name, job, calls[OURS])
            except Absent as reason:
                row.absent[name] = str(reason)
        if w.cell in _LAYERS:
            layer = _LAYERS[w.cell](w.hidden, w.hidden).to(device, w.activations)
            calls[HAND_WRITTEN] = on_backend(backend, job.call(lambda: layer(xs)[0], layer))
        row.timings = interleaved(calls, device, seconds)
    return row


def _outcomes(job: ScanJob, step: torch.nn.Module) -> dict[str, Tensor]:
    like = next(step.parameters())
    xs, seed = tree_map_only(Tensor, lambda x: x[:_CHECKED_STEPS], (job.xs, job.seed))
    short = ScanJob(step, *_cast((job.init, xs, seed), like.device, like.dtype))
    results: Any = short.call(lambda: rnnfuse.scan(*short[:3])[1])()
    return {f"result {k}": result.detach() for k, result in enumerate(results)}


def _cast(nest: _Tree, device: torch.device, dtype: torch.dtype) -> _Tree:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, dtype), nest)


def _peer(name: str, job: ScanJob, ours: Call) -> Call:
    def last(call: Any) -> Tensor:
        result = call()[-1]
        return (
            result.detach() if torch.is_tensor(result) else torch.tensor(np.array(result))
        ).cpu()

    try:
        call = SCAN_PEERS[name](job)
        theirs, expected = last(call), last(ours)
    except Absent:
        raise
    except Exception as error:  # compilers have many kinds
        raise Absent(f"failed: {str(error).strip().splitlines()[0][:80]}") from error
    if not (theirs - expected).norm() <= 0.1 * expected.norm():
        raise Absent("gave another result")
    return call
