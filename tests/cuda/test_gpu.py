"""What only a GPU can show: streams, graph capture, precision, and that no call waits."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from rnnfuse.accuracy import Case
from rnnfuse.backends.gpu.planner import PlannedBackend
from rnnfuse.backends.gpu.sequence import KernelBackend
from rnnfuse.layer import Needs
from tests import simulated_gpu
from tests.cuda.tiers import one_of_each_tier

pytestmark = pytest.mark.gpu

CASES = [
    Case("lstm", 41, 9, 72, torch.float16, directions=2, ragged="packed"),
    Case("lswm", 41, 9, 200, torch.float16),
    Case("gru", 41, 9, 600, torch.float16, ragged="lengths"),
]
TF32_WIDTH = 512
if simulated_gpu.is_active():  # the emulator is slow, and every tier fits this one case
    CASES, TF32_WIDTH = [replace(CASES[0], steps=2, batch=3, hidden=32)], 32


def backends(layer):
    return [KernelBackend(kernel) for kernel in one_of_each_tier(layer)]


def train(backend, layer, grads):
    results, tape = backend.forward(layer, True)
    return results.sequences[0], backend.backward(layer, tape, grads, Needs()).x


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.cell)
def test_two_streams_at_once(case):
    layer, grads = case.build("cuda")
    layers = [layer, layer._replace(x=-layer.x)]
    for backend in backends(layer):
        alone = [train(backend, one, grads) for one in layers]
        torch.cuda.synchronize()
        together = []
        for one in layers * 4:
            with torch.cuda.stream(torch.cuda.Stream()):
                together.append(train(backend, one, grads))
        torch.cuda.synchronize()
        torch.testing.assert_close(together, alone * 4, rtol=0, atol=0)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.cell)
def test_graph_capture_even_at_first_use(case):
    layer, grads = case.build("cuda")
    for backend in [PlannedBackend(("cuda", "triton")), *backends(layer)]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = train(backend, layer, grads)
        for _ in range(2):
            layer.x.neg_()
            graph.replay()
            torch.testing.assert_close(replayed, train(backend, layer, grads), rtol=0, atol=5e-3)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.cell)
def test_no_call_waits_for_the_gpu(case):
    layer, grads = case.build("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = [train(backend, layer, grads)[0] for backend in backends(layer)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(output.isfinite().all() for output in outputs)


def test_another_thread_may_wait_for_the_gpu():
    layer, grads = CASES[0].build("cuda")
    with ThreadPoolExecutor(1) as pool:
        for backend in backends(layer):
            training = pool.submit(train, backend, layer, grads)
            while not training.done():
                torch.cuda.synchronize()
            torch.testing.assert_close(training.result(), train(backend, layer, grads))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current():
    first, second = (CASES[0].build(f"cuda:{index}") for index in range(2))
    for one, other in zip(backends(first[0]), backends(second[0]), strict=True):
        torch.testing.assert_close(train(one, *first), train(other, *second), check_device=False)


@pytest.mark.parametrize("switch", ["ieee", "tf32"])
@pytest.mark.parametrize("tf32", [False, True])
def test_tf32_exactly_when_asked(set_matmul_precision, switch, tf32):
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("needs TF32")
    set_matmul_precision(switch)
    width = TF32_WIDTH
    a, b = torch.randn(2, width, width, generator=torch.Generator().manual_seed(0)).cuda()
    exact = a.double() @ b.double()

    def rounded(product):
        return bool((product - exact).norm() / exact.norm() > 1e-5)

    # With its update gate shut, a GRU gives the tanh of its input's product.
    shut = torch.tensor([0.0, -99.0, 0.0], device="cuda").repeat_interleave(width)
    weights = torch.cat([0 * b, 0 * b, b.t() / 2**14])
    layer, _ = Case("gru", 1, width, width, tf32=tf32).build("cuda")
    layer = layer._replace(x=a, parameters=[[weights, 0 * weights, shut, None]])
    output = backends(layer)[-1].forward(layer, False)[0].sequences[0]
    assert rounded(output.double().atanh() * 2**14) == tf32
    assert rounded(a @ b) == (switch == "tf32")
