"""The simulated GPU itself: its numbers are right, and it refuses what a real one refuses."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from tests.cuda.on_gpu import assert_agree, run_program, train, with_twin
from tests.simulated_gpu.device import recording

pytestmark = pytest.mark.simulated_gpu


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        partial(nn.LSTM, bidirectional=True, proj_size=3),
        partial(nn.GRU, batch_first=True, bidirectional=True),
        partial(nn.RNN, bias=False),
        partial(nn.RNN, nonlinearity="relu"),
    ],
)
def test_cudnn_gives_the_cpus_results(make, packed):
    layer, twin = with_twin(make(3, 5, 2, dtype=torch.float64))
    x = torch.randn(4, 4, 3, dtype=torch.float64)
    x = pack_padded_sequence(x, [2, 4, 1, 4], enforce_sorted=False) if packed else x
    with recording("cudnn/") as ran:
        torch.testing.assert_close(train(layer, x.cuda()), train(twin, x), check_device=False)
    assert len(ran) == 3


def test_cudnns_dropout_draws_anew_and_backward_uses_the_same_masks():
    layer = nn.RNN(4, 64, 2, nonlinearity="relu", bias=False, dropout=0.5).to("cuda", torch.float64)
    x = torch.randn(1, 1, 4, device="cuda", dtype=torch.float64, requires_grad=True)
    output = layer(x)[0].sum()
    assert output != layer(x)[0].sum()
    (slope,) = torch.autograd.grad(output, x)
    torch.testing.assert_close((slope * x).sum(), output)  # for one mask it is linear in x


@pytest.mark.parametrize("make", [nn.LSTMCell, nn.GRUCell])
def test_the_fused_cells_give_the_cpus_results(make):
    def two_steps(cell, x):
        final = cell(x, cell(x))
        parts = [final] if torch.is_tensor(final) else list(final)
        return [*parts, *torch.autograd.grad(sum(parts).sin().sum(), list(cell.parameters()))]

    (cell, twin), x = with_twin(make(3, 5)), torch.randn(2, 3)
    assert_agree(two_steps(cell, x.cuda()), two_steps(twin, x))


def test_captured_work_runs_only_at_replay():
    x, graph = torch.ones(3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled, order = x.add_(1) * 2, x.argsort()
    assert x.tolist() == [1] * 3
    assert doubled.isnan().all()
    assert (order > 2).all()
    for expected in (4, 6):
        graph.replay()
        assert doubled.tolist() == [expected] * 3


@pytest.mark.parametrize("wait", ["x.item()", "x.nonzero()", "torch.cuda.synchronize()"])
def test_a_wait_ruins_a_capture(wait):
    done = run_program(f"""
        x = torch.ones(1, device="cuda")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            {wait}
    """)
    assert "operation not permitted when stream is capturing" in done.stderr


def test_each_device_has_its_own_generator():
    torch.manual_seed(1)
    on_cpu, first = torch.get_rng_state(), torch.rand(4, device="cuda")
    assert not first.equal(torch.rand(4, device="cuda"))
    assert first.cpu().equal(torch.rand(4, device="cuda:1").cpu())
    assert on_cpu.equal(torch.get_rng_state())


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device=other)


def test_a_kernel_that_is_not_simulated_raises():
    with pytest.raises(RuntimeError, match="not supported"):
        torch.batch_norm_stats(torch.ones(2, 3, device="cuda"), 1e-5)


def test_a_planted_fault_shows_later_and_stays():
    program = """
        x = torch.ones(1, device="cuda").neg()
        for call in (torch.cuda.synchronize, x.item, x.abs):
            try:
                call()
            except RuntimeError as error:
                print(str(error).splitlines()[0])
    """
    done = run_program(program, SIMULATED_GPU_FAULT="aten/neg")
    assert done.stdout.count("an illegal memory access") == 3


def test_a_planted_hang_blocks_the_next_wait():
    program = """
        import signal
        x = torch.ones(1, device="cuda").neg()
        print(torch.cuda.current_stream().query(), flush=True)
        signal.alarm(1)
        x.item()
    """
    done = run_program(program, SIMULATED_GPU_HANG="aten/neg")
    assert (done.stdout, done.returncode) == ("False\n", -14)
