"""What to try first on a new GPU: a long run of each tier, and graph capture."""

import os
from dataclasses import replace

import torch
from rehearsal import IS_REHEARSAL
from torch.nn.utils.rnn import pack_padded_sequence

import rnnfuse
from rnnfuse.accuracy import Case, check
from rnnfuse.backends import triton
from rnnfuse.backends.gpu.recurrence import problem_of
from rnnfuse.backends.gpu.sequence import KernelBackend
from rnnfuse.backends.selection import BackendName
from rnnfuse.bench.job import first_tensor
from rnnfuse.bench.peers import on_backend
from tests.cuda.tiers import one_of_each_tier

TIERS = ("cuda/block", "cuda/cluster", "cuda/grid", "cuda/step", "triton")
LONG_CASES = (
    Case("lstm", 1000, 9, 64, torch.bfloat16, directions=2),
    Case("gru", 1000, 9, 64, tf32=True, ragged="packed"),
    Case("lswm", 1000, 9, 64, torch.float16),
)
# On cuDNN, training needs a warm-up, as it does in stock PyTorch.
COLD = ((rnnfuse.LSTM, "cuda"), (rnnfuse.LSWMLayer, None), (rnnfuse.GRU, "triton"))
WARM = ((rnnfuse.LSTM, None), (rnnfuse.LSWMLayer, None), (rnnfuse.GRU, "triton"))
_CAPTURED_SHAPE = 20, 9, 40, 72  # steps, batch, input, hidden
if IS_REHEARSAL:
    LONG_CASES = (replace(LONG_CASES[0], steps=3, hidden=45),)
    _CAPTURED_SHAPE = 2, 2, 8, 8


def long_run(case: Case, tier: str) -> str:
    """Holds one kernel to the accuracy rule, where errors and races have time to show."""
    layer, _ = case.build("cuda")
    if tier != "triton":
        kernels = one_of_each_tier(layer)
    elif reason := triton.unavailable(layer.x.device):
        return reason
    else:
        kernels = triton.candidates(problem_of(layer))
    for kernel in kernels:
        if kernel.name.startswith(tier):
            share = check(KernelBackend(kernel), case, layer.x.device)
            return f"{kernel.name}: {share:.0%} of the error bound"
    return "this GPU has no such tier"


def capture(layer_type: type[torch.nn.Module], backend: BackendName | None, warms_up: bool) -> None:
    """Training in a graph. With no warm-up, it is the first thing that a process asks of the GPU's
    libraries. With one, the input is packed out of order, and autotuning falls due in the capture.
    """
    steps, batch, width, hidden = _CAPTURED_SHAPE
    layer = layer_type(width, hidden).to("cuda", torch.float16)
    x = torch.randn(steps, batch, width).half().cuda()
    lengths = torch.linspace(1, steps, batch).long()
    given = pack_padded_sequence(x, lengths, enforce_sorted=False) if warms_up else x

    def gradients() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(first_tensor(layer(given)).sum(), list(layer.parameters()))

    call, graph, side = on_backend(backend, gradients), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    if warms_up:
        os.environ["RNNFUSE_PLAN_AFTER"] = "0.001"  # between two and ten of these calls
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            call()
        torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        for _ in range(10 if warms_up else 1):
            replayed = call()
    for _ in range(2):
        first_tensor(given).neg_()
        graph.replay()
        for actual, expected in zip(replayed, on_backend("reference", gradients)(), strict=True):
            error = (actual.float() - expected).norm() / expected.float().norm()
            assert error < 0.02, f"a replayed gradient is off by {error:.1%}"
