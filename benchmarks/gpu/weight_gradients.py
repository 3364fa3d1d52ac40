"""Is one strided-batched cuBLAS call for several weight gradients faster than a call for each?

Stacking saves launches, but cuBLAS may choose a slower kernel for a batch than for one matmul.
"""

from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import torch
from rehearsal import IS_REHEARSAL
from sweep import DEVICE, SECONDS_A_ROW, case_of, layer

from rnnfuse.backends import cuda
from rnnfuse.backends.gpu import gradients
from rnnfuse.backends.gpu.commands import Gemm, stacked
from rnnfuse.backends.gpu.recurrence import problem_of
from rnnfuse.backends.gpu.sequence import KernelBackend
from rnnfuse.bench.timing import interleaved
from rnnfuse.bench.workloads import Workload
from rnnfuse.layer import Needs

_LARGEST_DIFFERENCE = 0.005  # by norm: the order of the sums differs, and then one rounding

WORKLOADS = (
    layer("lswm", 256, 16, 256, "float16"),
    layer("lstm", 256, 16, 256, "float16", bidirectional=True),
    layer("lstm", 500, 64, 128, "float32", bidirectional=True),
)
if IS_REHEARSAL:
    WORKLOADS = (layer("lswm", 2, 2, 8, "float16"),)


class _SeparateBackend(KernelBackend):
    """Passes are laid out once for each backend, and this one is another."""


def compare(workload: Workload) -> dict[str, Any]:
    """For each way, its number of cuBLAS calls, and the time of the whole backward pass."""
    given, upstream = case_of(workload).build(DEVICE)
    kernel = cuda.candidates(problem_of(given))[0]
    _, tape = KernelBackend(kernel).forward(given, True)
    found: dict[str, Any] = {}
    calls, results = {}, {}

    def lay_out(way: str, backend: KernelBackend, group: Callable[..., list[Gemm]]) -> None:
        def counted(products: Iterable[Gemm]) -> list[Gemm]:
            grouped = group(products)
            found[way] = {"cublas_calls": len(grouped)}
            return grouped

        calls[way] = lambda: backend.backward(given, tape, upstream, Needs()).parameters
        with mock.patch.object(gradients, "stacked", counted):
            parts = [
                part.flatten() for of_one in calls[way]() for part in of_one if part is not None
            ]
        results[way] = torch.cat(parts).float()

    lay_out("stacked", KernelBackend(kernel), stacked)
    lay_out("separate", _SeparateBackend(kernel), list)
    difference = (results["stacked"] - results["separate"]).norm() / results["separate"].norm()
    assert difference < _LARGEST_DIFFERENCE, f"the two ways differ by {difference:.1%}"
    for way, timing in interleaved(calls, DEVICE, SECONDS_A_ROW).items():
        if not IS_REHEARSAL:
            found[way]["microseconds"] = round(1e6 * timing.median, 1)
    return found
