"""What needs a GPU in the modules: the real cuDNN as the baseline, and checks on the device."""

import copy
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import rnnfuse
from rnnfuse.backends.gpu import benchmark
from rnnfuse.bench.job import first_tensor
from tests import simulated_gpu
from tests.cuda.on_gpu import run_program

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:RNN module weights")]


def train(layer, x, **options):
    output = first_tensor(layer(x, **options))
    return output, *torch.autograd.grad(output.sin().sum(), list(layer.parameters()))


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        partial(nn.LSTM, bidirectional=True),
        partial(nn.LSTM, proj_size=5, bias=False),
        partial(nn.GRU, bias=False, batch_first=True),
        nn.RNN,
    ],
    ids=["lstm", "projected", "gru", "rnn"],
)
def test_cudnn_computes_from_gathered_weights_what_it_does_from_flat_ones(make, packed, passes):
    stock, x = make(7, 9, 2).cuda(), torch.randn(4, 4, 7, device="cuda")
    x = pack_padded_sequence(x, [2, 4, 1, 4], enforce_sorted=False) if packed else x
    ours = rnnfuse.accelerate(copy.deepcopy(stock)).eval()
    torch.testing.assert_close(train(ours, x), train(stock, x))
    assert not passes


def test_second_derivatives_and_dropout_masks_survive_cudnn(passes):
    layer = rnnfuse.LSTM(7, 9, 2, dropout=0.5).to("cuda", torch.float64)
    x = torch.randn(5, 3, 7).to("cuda", torch.float64).requires_grad_()

    def penalty():
        torch.manual_seed(0)
        (slope,) = torch.autograd.grad(layer(x)[0].relu_().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(layer.parameters()))

    with rnnfuse.backend("reference"):
        expected = penalty()
    torch.testing.assert_close(penalty(), expected)
    assert not passes


def test_autotuning_times_both_sides(monkeypatch):
    monkeypatch.setenv("RNNFUSE_PLAN_AFTER", "0")
    layer, x = rnnfuse.GRU(3, 8).cuda(), torch.randn(2, 8, 3, device="cuda")
    state = torch.cuda.get_rng_state()
    train(layer, x)
    assert " us against " in rnnfuse.explain(layer, x)
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.skipif(simulated_gpu.is_active(), reason="needs real clocks")
def test_the_stopwatch_tells_the_host_from_the_device():
    one = torch.ones(1, device="cuda")
    host, device = benchmark.stopwatch(lambda: torch.cuda._sleep(20_000_000), one.device)
    assert host < device
    host, device = benchmark.stopwatch(lambda: (sum(range(200_000)), one.neg_()), one.device)
    assert device < host


def test_lengths_tokens_and_packed_resets_do_not_wait_for_the_gpu():
    model, layer = rnnfuse.LSWM(11, 16).cuda(), rnnfuse.GRU(7, 16, bidirectional=True).cuda()
    tokens, lengths = torch.randint(11, (3, 5)).cuda(), torch.tensor([5, 0, 2]).cuda()
    packed = pack_padded_sequence(torch.randn(5, 3, 7).cuda(), [2, 5, 1], enforce_sorted=False)
    resets = torch.rand(5, 3) < 0.3
    calls = [
        partial(train, model, tokens, lengths=lengths),
        partial(train, layer, packed, resets=resets),
        partial(train, layer, packed, resets=resets.cuda()),
    ]
    with rnnfuse.backend("reference"):
        expected = [call()[0] for call in calls]
    for call in calls:
        call()  # first use may wait
    with never_waiting():
        actual = [call()[0] for call in calls]
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("GRU(2, 2).cuda()(torch.ones(3, 1, 2).cuda(), lengths=bad[0])", "lengths must be within"),
        ("LSWM(4, 2).cuda()(bad)", "a token id is outside the vocabulary"),
    ],
)
def test_a_value_out_of_range_fails_an_assertion_on_the_device(call, message):
    # That assertion ends the use of the GPU, so it needs a process of its own.
    done = run_program(f"""
        bad = torch.tensor([[4]]).cuda()
        with rnnfuse.backend("reference"):
            rnnfuse.{call}
        torch.cuda.synchronize()
    """)
    assert done.returncode != 0
    assert f"rnnfuse: {message}" in done.stdout + done.stderr
