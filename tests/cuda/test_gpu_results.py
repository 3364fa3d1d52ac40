"""The modules and `enable()` on a GPU give the CPU's numbers, on any stream and device."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import rnnfuse
from tests.cuda.on_gpu import BATCH, HIDDEN, STEPS, WIDTH, assert_agree, on, train, with_twin
from tests.simulated_gpu.device import recording

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.usefixtures("no_tf32"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def sequences():
    return torch.randn(STEPS, BATCH, WIDTH)


def kernels_of(backend):
    return {(backend, "forward"), (backend, "backward")} if backend else set()


@pytest.mark.parametrize(
    ("make", "backend", "runs"),
    [
        (rnnfuse.LSWMLayer, None, "cuda"),
        (rnnfuse.LSTM, None, None),  # cuDNN, until the kernels have won
        (rnnfuse.GRU, None, None),
        (partial(rnnfuse.LSTM, layer_norm=True), None, "cuda"),
        (rnnfuse.LSTM, "cuda", "cuda"),
        (rnnfuse.GRU, "cuda", "cuda"),
        (rnnfuse.GRU, "triton", "triton"),
    ],
)
def test_layers(make, backend, runs, passes):
    (layer, twin), x = with_twin(make(WIDTH, HIDDEN, 2)), sequences()
    expected = train(twin, x)
    passes.clear()
    with on(backend):
        assert_agree(train(layer, x.cuda()), expected)
    assert set(passes) == kernels_of(runs)


@pytest.mark.parametrize(
    ("make", "runs"),
    [(rnnfuse.LSWMCell, "cuda"), (rnnfuse.LSTMCell, None), (rnnfuse.GRUCell, None)],
)
def test_cells(make, runs, passes):
    (cell, twin), x = with_twin(make(WIDTH, HIDDEN)), sequences()[0]
    with torch.no_grad():
        states = cell(x.cuda()), twin(x)
    expected = train(twin, x, states[1])
    passes.clear()
    assert_agree(train(cell, x.cuda(), states[0]), expected)
    assert set(passes) == kernels_of(runs)


def test_lswm_from_tokens_with_lengths():
    (model, twin), tokens = with_twin(rnnfuse.LSWM(11, HIDDEN)), torch.randint(11, (BATCH, STEPS))
    lengths = torch.tensor([STEPS, 0, 2])
    expected = train(twin, tokens, lengths=lengths)
    assert_agree(train(model, tokens.cuda(), lengths=lengths.cuda()), expected)


def test_lswm_under_autocast(passes):
    (layer, twin), x = with_twin(rnnfuse.LSWMLayer(WIDTH, HIDDEN)), sequences()
    with torch.autocast("cuda", torch.float16):
        output, *_, gradient = results = train(layer, x.cuda())
    assert (output.dtype, gradient.dtype) == (torch.float16, torch.float32)
    assert set(passes) == kernels_of("cuda")
    for actual, expected in zip(results, train(twin, x), strict=True):
        assert (actual.cpu() - expected).norm() < 0.005 * expected.norm()  # ten float16 roundings


@pytest.mark.parametrize("backend", [None, "cuda"])
@pytest.mark.parametrize(("make", "packed"), [(nn.LSTM, False), (nn.GRU, True)])
def test_enable(make, packed, backend, passes):
    (layer, twin), x = with_twin(make(WIDTH, HIDDEN, 2)), sequences()
    x = pack_padded_sequence(x, [2, STEPS, 1], enforce_sorted=False) if packed else x
    expected = train(twin, x)
    with rnnfuse.enable(), on(backend):
        assert_agree(train(layer, x.cuda()), expected)
    assert set(passes) == kernels_of(backend)


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize(("make", "library"), [(rnnfuse.LSWMLayer, "cuda"), (rnnfuse.GRU, "cudnn")])
def test_all_work_goes_to_the_current_stream_of_the_inputs_device(make, library, index):
    stream = torch.cuda.Stream(index)
    (layer, twin), x = with_twin(make(WIDTH, HIDDEN), stream.device), sequences()
    packed = pack_padded_sequence(x, [2, STEPS, 1], enforce_sorted=False)
    given = packed.to(stream.device)
    with torch.cuda.stream(stream), torch.cuda.device(0), recording() as ran:
        results = train(layer, given)
    assert {(work.device, work.stream) for work in ran} == {(index, stream.cuda_stream)}
    assert any(work.name.startswith(f"{library}/") for work in ran)
    assert_agree(results, train(twin, packed))


class Outputs(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]


@two_gpus
@pytest.mark.parametrize("make", [rnnfuse.LSWMLayer, rnnfuse.GRU])
def test_data_parallel(make):
    model, twin = with_twin(Outputs(make(WIDTH, HIDDEN)))
    x = torch.randn(STEPS, 2 * BATCH, WIDTH)
    assert_agree(train(nn.DataParallel(model, [0, 1], dim=1), x.cuda()), train(twin, x))
