"""`scan`'s loop nests beside the user's own loop, on steps that are not gated cells."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from rehearsal import IS_REHEARSAL
from sweep import DEVICE, SECONDS_A_ROW
from torch.utils._pytree import tree_leaves, tree_map

import rnnfuse
from benchmarks import general_steps
from benchmarks.general_steps import Problem
from rnnfuse.bench.timing import interleaved

_LARGEST_DIFFERENCE = 1e-3  # by norm, in float32

# A matrix state in registers, a reduction, one value for each sequence, and scratch memory.
STEPS: dict[str, Callable[[], Problem]] = {
    "selective scan": partial(general_steps.selective_scan, steps=256, batch=8),
    "gated delta rule": partial(general_steps.gated_delta_rule, steps=256, batch=8),
    "crf": general_steps.crf,
    "reservoirs": general_steps.reservoirs,
    "kalman": general_steps.kalman,
}
if IS_REHEARSAL:
    STEPS = {"crf": partial(general_steps.crf, steps=6, batch=2, tags=3)}


def compare(name: str) -> dict[str, Any]:
    """Raises unless the nests run, and give the loop's outputs and gradients."""
    torch.manual_seed(0)
    problem = STEPS[name]()
    weights, init, xs = tree_map(
        lambda t: t.to(DEVICE), (problem.weights, problem.init, problem.xs)
    )
    wanted = [tensor.requires_grad_() for tensor in tree_leaves((weights, xs))]
    step = partial(problem.step, general_steps.TORCH, weights)

    def run(backend: Any) -> list[torch.Tensor]:
        with rnnfuse.backend(backend):
            ys = rnnfuse.scan(step, init, xs)[1]
        return [ys, *(torch.autograd.grad(ys, wanted, ys.detach()) if ys.requires_grad else ())]

    with rnnfuse.backend("triton"):
        kernel = str(rnnfuse.explain(rnnfuse.scan, step, init, xs)).partition("\n")[0]
    if "triton/nests" not in kernel:
        raise AssertionError(f"another kernel runs: {kernel}")
    found: dict[str, Any] = {"kernel": kernel}
    calls = {"scan": partial(run, "triton"), "loop": partial(run, "reference")}
    for mode in ("inference", "training"):
        with torch.set_grad_enabled(mode == "training"):
            for ours, theirs in zip(calls["scan"](), calls["loop"](), strict=True):
                if not (ours - theirs).norm() <= _LARGEST_DIFFERENCE * theirs.norm():
                    raise AssertionError(f"differs from the loop in {mode}")
            timings = interleaved(calls, DEVICE, SECONDS_A_ROW)
        if not IS_REHEARSAL:
            found[mode] = {who: f"{timing.median * 1e6:.0f} us" for who, timing in timings.items()}
    return found
