"""The kernels of a call alone, forward and backward apart: no module, checks or autograd."""

from functools import partial

import torch

from rnnfuse.backends import selection
from rnnfuse.backends.gpu.planner import PlannedBackend
from rnnfuse.bench.job import Call, Job
from rnnfuse.layer import Backend, BackendUnavailable, Needs
from rnnfuse.runtime import reporting


def kernel_calls(job: Job) -> dict[str, Call]:
    """They include the input product and the weights' gradients."""
    launches: dict[str, list[Call]] = {"forward": [], "backward": []}
    training = job.workload.training
    with torch.no_grad(), reporting.dry_run() as found:
        job.module(*job.arguments, **job.keywords)
    for layer, route in found.layers:
        if route.target == "loop":
            raise BackendUnavailable("the reference backend has no kernel to time alone")
        backend: Backend = selection.get(route.backend)
        if isinstance(backend, PlannedBackend):
            backend = backend.backend_for(layer, training)
        with torch.no_grad():
            results, tape = backend.forward(layer, training)
        launches["forward"].append(partial(backend.forward, layer, training))
        if training:
            launches["backward"].append(partial(backend.backward, layer, tape, results, Needs()))
    return {name: partial(_call_all, calls) for name, calls in launches.items() if calls}


def _call_all(calls: list[Call]) -> None:
    for call in calls:
        call()
