"""`scan` takes whatever the plain loop takes, and fuses the common layouts."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rnnfuse
from tests.scan.checking import check, loop

T, B, H = 7, 3, 20


@pytest.fixture
def fused(passes):
    yield
    assert ("cpu", "forward") in passes


def test_an_unbatched_cell(fused):
    check(lambda cell, h, x: (cell(x, h),) * 2, nn.GRUCell(H, H), torch.randn(H), torch.randn(T, H))


def test_a_scalar(fused):
    check(lambda w, h, x: (w * h + x, h), torch.rand(()), torch.randn(()), torch.randn(T))


@pytest.mark.parametrize("start", [torch.tensor(2**40), torch.tensor(0.3), torch.arange(B)])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_cell_beside_a_counter(start, reverse, fused):
    def step(cell, state, x):
        t, h = state
        h = cell(x, h) * (t % 3 + 1).reshape(-1, 1)
        return (t + 1, h), (h, t)

    init = start, torch.randn(B, H)
    check(step, nn.GRUCell(H, H), init, torch.randn(T, B, H), reverse=reverse)


@pytest.mark.parametrize("batch", [1, 2, B])
@pytest.mark.parametrize("training", [False, True])
def test_a_stock_stack_called_for_one_step(batch, training, fused):
    lstm = nn.LSTM(5, H, 2).requires_grad_(training)

    def step(state, x):
        y, state = lstm(x[None], state)
        return state, y[0]

    init, xs = (torch.randn(2, batch, H), torch.randn(2, batch, H)), torch.randn(T, batch, 5)
    with torch.set_grad_enabled(training):
        assert_close(rnnfuse.scan(step, init, xs), lstm(xs, init)[::-1])


def test_a_state_that_starts_as_a_number_or_none(fused):
    def step(state, x):
        h, total = state
        h = x if h is None else torch.tanh(h + x)
        return (h, total + h), h

    xs = torch.randn(T, B, H)
    for reverse in (False, True):
        state, ys = (None, 0), []
        for x in xs.flip(0) if reverse else xs:
            state, y = step(state, x)
            ys.append(y)
        ys = torch.stack(ys[::-1] if reverse else ys)
        assert_close(rnnfuse.scan(step, (None, 0), xs, reverse=reverse), (state, ys))


def test_python_numbers_stay_numbers():
    def step(state, x):
        t, h = state
        return (t + 1, h + x if t < 3 else h), t / 2

    with pytest.warns(rnnfuse.EagerLoopWarning, match="holds a Python number"):
        (t, h), ys = rnnfuse.scan(step, (0, torch.zeros(2)), torch.ones(T, 2))
    assert (t, h.tolist(), ys.tolist()) == (T, [3, 3], [k / 2 for k in range(T)])


@pytest.mark.parametrize("dim", [1, 2, -1, -3])
def test_the_axis_of_time(dim, fused):
    def step(h, x):
        return torch.tanh(h + x), h

    h, xs = torch.randn(B, H), torch.randn(T, B, H)
    final, ys = loop(step, h, xs)
    assert_close(rnnfuse.scan(step, h, xs.movedim(0, dim), dim=dim), (final, ys.movedim(0, dim)))


def test_no_steps_runs_nothing():
    norm = nn.Linear(H, 2)
    h, xs = torch.randn(B, H), torch.randn(0, B, H)
    final, (y, count) = rnnfuse.scan(lambda h, x: (h + x, (norm(h), (x > 0).sum(1))), h, xs)
    assert (final is h, y.shape, count.shape, count.dtype) == (True, (0, B, 2), (0, B), torch.int64)
    with pytest.raises(ValueError, match="with no steps, the shapes"):
        rnnfuse.scan(lambda h, x: (h, print()), h, xs)
