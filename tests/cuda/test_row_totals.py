"""Sums and maxima along a row, where the row spans lanes, warps and blocks."""

import pytest
import torch

import rnnfuse
from rnnfuse.backends import selection
from rnnfuse.backends.cuda.resident import ResidentKernel
from rnnfuse.backends.cuda.resident.tiling import Tiling
from rnnfuse.backends.cuda.step import StepKernel
from rnnfuse.backends.gpu.recurrence import Problem
from rnnfuse.backends.gpu.sequence import KernelBackend
from rnnfuse.layer import contract
from rnnfuse.scan.runtime import dispatch
from rnnfuse.scan.runtime.kernel import Settings
from tests.cuda.test_resident import DEVICE, device_for
from tests.scan.checking import loop, outcomes
from tests.scan.conftest import forget_programs
from tests.scan.test_gpu_kernels import triton_kernel

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("poisoned")]

# Above 128 units the lanes of a resident kernel share out the tiles, and above 256 a thread of the
# step tier has several units. Each group of several blocks ends in a tile of padding alone.
KERNELS = [
    ("cuda", 259, "step"),
    ("cuda", 131, ("block", 1, 1, 4)),
    ("cuda", 131, ("cluster", 5, 1, 8)),
    ("cuda", 35, ("cluster", 4, 4, 4)),
    ("cuda", 131, ("grid", 10, 2, 4)),
    ("triton", 19, "resident"),
    ("triton", 35, "step"),
]


def force(monkeypatch, backend, tiling, seed=0, tf32=False):
    made = []

    def kernel_for(problem):
        made.append(problem)
        if backend == "triton":
            return triton_kernel(problem, tiling)
        device = device_for(seed)
        if tiling == "step":
            return StepKernel(problem, device)
        if tiling[0] == "cluster" and tiling[1] > device.limits.max_cluster:
            pytest.skip("this GPU has no such clusters")
        return ResidentKernel(Tiling(problem._replace(tf32=tf32), *tiling), device)

    class OneKernel(KernelBackend):
        def prepare(self, spec):
            return KernelBackend(kernel_for(Problem.of(spec))).prepare(spec)

    def settings(**given):  # so that the first-use check allows for the kernel's rounding
        return Settings(**given | {"allows_tf32": True})

    if tf32 and isinstance(tiling, tuple):
        monkeypatch.setattr(dispatch, "Settings", settings)
    forget_programs()  # a program keeps its kernels
    contract._prepared.cache_clear()
    monkeypatch.setattr(selection, "get", lambda *_: OneKernel(None))
    monkeypatch.setattr(selection, "unavailable", lambda *_: None)
    return made


@pytest.mark.parametrize(("backend", "width", "tiling"), KERNELS, ids=str)
def test_a_maximum_is_exact_and_stays_in_its_row(backend, width, tiling, passes, monkeypatch):
    """The product only permutes, so every result has the bits of the loop's."""
    weight = torch.eye(width, device=DEVICE).roll(1, 0).requires_grad_()

    def step(state, x):
        h, peak = state
        peak = torch.minimum(x, peak + 1).amax(1, True).expand_as(x)
        return (h @ weight, peak), (h, peak)

    xs = -1 - torch.rand(4, 6, width, device=DEVICE)  # less than any padding
    xs[2, 1, -1] = xs[1, 2, 0] = torch.nan
    xs[3, 3] = xs[1, 4, 1:] = -torch.inf
    init = torch.randint(-8, 8, (6, width), device=DEVICE).float(), torch.zeros_like(xs[0])
    wanted = xs.requires_grad_(), init[0].requires_grad_()
    expected = outcomes(lambda: loop(step, init, xs), wanted)
    finite = [0, 5]
    for seed in range(3 if backend == "cuda" else 1):
        made = force(monkeypatch, backend, tiling, seed, tf32=True)
        with rnnfuse.backend(backend):
            actual = outcomes(lambda: rnnfuse.scan(step, init, xs), wanted)
        assert made
        for name, value in expected.items():
            if name.startswith("result"):
                torch.testing.assert_close(actual[name], value, rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close(
            actual["gradient 0"][:, finite], expected["gradient 0"][:, finite]
        )
    assert set(passes) == {(backend, "forward"), (backend, "backward")}
