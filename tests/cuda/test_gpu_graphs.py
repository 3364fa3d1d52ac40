"""Warm-up and then capture, as PyTorch's notes on CUDA graphs prescribe.

What a capture computes, such as a packed batch's order or clamped lengths, is not in memory until
the replay. Nothing may read it earlier, even if autotuning falls due in the middle of the capture.
"""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import rnnfuse
from tests.cuda.on_gpu import (
    BATCH,
    HIDDEN,
    STEPS,
    WIDTH,
    Scanned,
    assert_agree,
    on,
    run_program,
    train,
    with_twin,
)
from tests.scan.conftest import forget_programs

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.usefixtures("no_tf32"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]

UNSORTED = [2, STEPS, 1]
CALLS_IN_A_GRAPH = 12  # with the warm-up they are enough work to tune after, and it alone is not


@pytest.fixture(autouse=True)
def _tuning_falls_due(monkeypatch):
    monkeypatch.setenv("RNNFUSE_PLAN_AFTER", "0.002")
    forget_programs()  # each has its own count of work


def captured(call):
    """Gives the graph, and the tensors that its replays write."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        for _ in range(CALLS_IN_A_GRAPH):
            results = call()
    return graph, results


def reuse_freed_pinned_memory():
    """A graph copies its tables from pinned memory at every replay, so that must not be free."""
    return [torch.full((size,), 99).pin_memory() for size in (1, 2, 4, 8, 16) * CALLS_IN_A_GRAPH]


@pytest.mark.parametrize(
    ("make", "context"),
    [
        (rnnfuse.GRU, nullcontext),
        (rnnfuse.GRU, partial(on, "cuda")),
        (rnnfuse.GRU, partial(on, "reference")),
        (rnnfuse.LSWMLayer, nullcontext),
        (nn.GRU, rnnfuse.enable),
    ],
    ids=["default", "kernels", "reference", "lswm", "enable"],
)
def test_unsorted_packed_input(make, context):
    layer, twin = with_twin(make(WIDTH, HIDDEN))
    x = pack_padded_sequence(torch.randn(STEPS, BATCH, WIDTH), UNSORTED, enforce_sorted=False)
    state = twin(x)[1]
    state = state.detach() if torch.is_tensor(state) else tuple(part.detach() for part in state)
    given = x.cuda(), state.cuda() if torch.is_tensor(state) else tuple(s.cuda() for s in state)
    with context():
        graph, results = captured(partial(train, layer, *given))
    _held = reuse_freed_pinned_memory()
    for _ in range(2):
        x.data.neg_()
        given[0].data.neg_()
        graph.replay()
        assert_agree(results, train(twin, x, state))


@pytest.mark.parametrize("backend", [None, "reference"])
def test_a_replay_follows_new_lengths_and_resets(backend):
    layer, twin = with_twin(rnnfuse.GRU(WIDTH, HIDDEN))
    x = torch.randn(STEPS, BATCH, WIDTH)
    lengths, resets = torch.tensor(UNSORTED).cuda(), torch.zeros(STEPS, BATCH).bool().cuda()
    with on(backend):
        graph, results = captured(partial(train, layer, x.cuda(), lengths=lengths, resets=resets))
    for new_lengths in ([STEPS, 0, 3], UNSORTED):
        lengths.copy_(torch.tensor(new_lengths))
        resets.copy_(torch.rand(STEPS, BATCH) < 0.4)
        graph.replay()
        assert_agree(results, train(twin, x, lengths=new_lengths, resets=resets.cpu()))


def test_lengths_and_resets_from_the_cpu_are_those_of_the_capture():
    layer, twin = with_twin(rnnfuse.GRU(WIDTH, HIDDEN))
    x = torch.randn(STEPS, BATCH, WIDTH)
    options = {"lengths": torch.tensor(UNSORTED), "resets": torch.rand(STEPS, BATCH) < 0.4}
    expected = train(twin, x, **options)
    graph, results = captured(partial(train, layer, x.cuda(), **options))
    for tensor in options.values():
        tensor.zero_()
    _held = reuse_freed_pinned_memory()
    graph.replay()
    assert_agree(results, expected)


def test_scan_with_lengths(passes):
    module, twin = with_twin(Scanned())
    xs, lengths = torch.randn(8 * STEPS, BATCH, HIDDEN), torch.tensor(UNSORTED).cuda()
    graph, results = captured(partial(train, module, xs.cuda(), lengths))
    assert ("cuda", "backward") in passes
    for new_lengths in ([len(xs), 0, 3], UNSORTED):
        lengths.copy_(torch.tensor(new_lengths))
        graph.replay()
        with rnnfuse.backend("reference"):
            assert_agree(results, train(twin, xs, new_lengths))


class WithAnUnusedResult(Scanned):
    """That has an infinite slope, which a zero gradient would turn into NaN."""

    def step(self, h, x):
        h = torch.tanh(self.mix(h) + x)
        return h, (h, (h * (x > 0)).abs().sqrt())

    def forward(self, xs, lengths):
        _, (outputs, _) = super().forward(xs, lengths)
        return outputs


@pytest.mark.parametrize("lengths", [None, UNSORTED])
def test_scan_with_an_infinite_slope_in_what_no_loss_uses(lengths, passes):
    (module, twin), xs = with_twin(WithAnUnusedResult()), torch.randn(2 * STEPS, BATCH, HIDDEN)
    with on("cuda"):
        graph, results = captured(partial(train, module, xs.cuda(), lengths))
    assert passes.count(("cuda", "forward")) > CALLS_IN_A_GRAPH
    graph.replay()
    with rnnfuse.backend("reference"):
        assert_agree(results, train(twin, xs, lengths))


@pytest.mark.parametrize("package", ["torch.nn", "rnnfuse"])
def test_inference_on_cudnn_needs_no_warm_up(package):
    """Stock layers make cuDNN's handle as they move to the GPU, and ours at their first call."""
    done = run_program(f"""
        layer, x = {package}.GRU(3, 5).cuda().eval(), torch.randn(4, 2, 3, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.no_grad():
            with torch.cuda.graph(graph):
                output = layer(x)[0]
            graph.replay()
            torch.testing.assert_close(output, layer(x)[0])
    """)
    assert done.returncode == 0, done.stderr


def test_graphed_callables_train_as_the_module_does():
    layer, twin = with_twin(rnnfuse.LSWMLayer(WIDTH, HIDDEN))
    sample = torch.zeros(STEPS, BATCH, WIDTH, device="cuda")
    with pytest.MonkeyPatch.context() as patch:  # its several warm-up calls would be tuned
        patch.setenv("RNNFUSE_PLAN_AFTER", "inf")
        graphed = torch.cuda.make_graphed_callables(layer, (sample,))
    x = torch.randn(STEPS, BATCH, WIDTH)
    assert_agree(train(graphed, x.cuda()), train(twin, x))
