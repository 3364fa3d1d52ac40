"""`scan` on a GPU, against the plain loop on the CPU."""

import pytest
import torch
from torch import nn

import rnnfuse
from tests.cuda.on_gpu import BATCH, HIDDEN, Scanned, assert_agree, on, train, with_twin

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::RuntimeWarning")]

STEPS = 32


def by_the_loop(module, *arguments):
    with rnnfuse.backend("reference"):
        return train(module, *arguments)


@pytest.mark.parametrize(
    ("backend", "steps", "lengths"),
    [(None, STEPS, None), (None, STEPS, [STEPS, 0, 2]), ("triton", 3, None)],
)
def test_results_and_gradients(backend, steps, lengths, passes):
    (module, twin), xs = with_twin(Scanned()), torch.randn(steps, BATCH, HIDDEN)
    with on(backend):
        assert_agree(train(module, xs.cuda(), lengths), by_the_loop(twin, xs, lengths))
    assert set(passes) == {(backend or "cuda", name) for name in ("forward", "backward")}


class ScannedCell(nn.Module):
    """On a GPU, PyTorch's cells come to other operators than on a CPU."""

    def __init__(self, layer_type):
        super().__init__()
        self.cell = layer_type(HIDDEN, HIDDEN)

    def step(self, state, x):
        state = self.cell(x, state)
        return state, state if torch.is_tensor(state) else state[0]

    def forward(self, xs):
        h = torch.zeros_like(xs[0])
        return rnnfuse.scan(self.step, (h, h) if isinstance(self.cell, nn.LSTMCell) else h, xs)


@pytest.mark.parametrize("layer_type", [nn.LSTMCell, nn.GRUCell])
def test_pytorchs_cells_are_fused(layer_type, passes):
    (module, twin), xs = with_twin(ScannedCell(layer_type)), torch.randn(STEPS, BATCH, HIDDEN)
    assert_agree(train(module, xs.cuda()), by_the_loop(twin, xs))
    assert ("cuda", "backward") in passes


def test_only_the_users_own_backward_fires_hooks_and_nothing_draws_numbers(passes):
    module, fired = Scanned().cuda(), []
    xs = torch.randn(STEPS, BATCH, HIDDEN, device="cuda")
    module.mix.weight.register_hook(fired.append)
    generators = torch.get_rng_state(), torch.cuda.get_rng_state()
    gradient = train(module, xs)[-2]
    torch.testing.assert_close(fired, [gradient])
    torch.testing.assert_close((torch.get_rng_state(), torch.cuda.get_rng_state()), generators)
    assert ("cuda", "backward") in passes


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current(passes):
    (module, twin), xs = with_twin(Scanned(), "cuda:1"), torch.randn(STEPS, BATCH, HIDDEN)
    results = train(module, xs.to("cuda:1"))
    assert {result.device.index for result in results} == {1}
    assert_agree(results, by_the_loop(twin, xs))
    assert ("cuda", "backward") in passes
