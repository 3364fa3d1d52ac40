"""The choice between a kernel and the loop. It is by estimate, so no time is measured here."""

import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

import rnnfuse
from rnnfuse.backends import cpu_compiler
from rnnfuse.scan.compiler import cost
from tests.scan.checking import loop

pytestmark = pytest.mark.usefixtures("real_costs")


def test_a_call_too_short_to_gain_takes_the_loop_in_silence(passes):
    def step(h, x):
        return h * x, h

    rnnfuse.scan(step, randn(2, 20), randn(6, 2, 20))
    assert passes == []
    rnnfuse.scan(step, randn(2, 20), randn(600, 2, 20))
    assert passes == [("cpu", "forward")]


def test_a_slower_kernel_is_never_compiled(monkeypatch):
    def step(h, x):
        h = torch.atan(h + x) ** 1.3  # a kernel takes both a lane at a time
        return h, h

    monkeypatch.setattr(cpu_compiler, "load_unit", None)
    arguments = step, torch.rand(64, 512), torch.rand(20, 64, 512)
    with pytest.warns(rnnfuse.EagerLoopWarning, match="would be slower than the loop"):
        assert_close(rnnfuse.scan(*arguments), loop(*arguments))


def test_a_kernel_that_needs_far_more_memory_is_refused(monkeypatch):
    monkeypatch.setattr(cost.Estimator, "in_pytorch", lambda *_: cost.Cost(bytes_per_step=2**20))
    with pytest.warns(rnnfuse.EagerLoopWarning, match="far more memory than the loop"):
        rnnfuse.scan(lambda h, x: (h * x, h), randn(2, 20), randn(100, 2, 20))


@torch.no_grad()
def test_a_wide_input_is_not_padded_to_square_blocks():
    linear = nn.Linear(12_064, 64)

    def step(h, x):
        return torch.tanh(linear(torch.cat([h, x], 1))), None

    explained = rnnfuse.explain(rnnfuse.scan, step, randn(8, 64), randn(50, 8, 12_000))
    assert "fused, at width 64" in explained
