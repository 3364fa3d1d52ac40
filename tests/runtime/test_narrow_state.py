"""GPU kernels read and write a 16-bit state themselves. It is still rounded only at the ends."""

import pytest
import torch

import rnnfuse
from rnnfuse.backends import selection, windows
from rnnfuse.runtime import dispatch
from tests.layers import floats, with_gradients


def sixteen_bit_call(device, bidirectional):
    layer = rnnfuse.LSTM(3, 6, 2, bidirectional=bidirectional, proj_size=3, device=device).half()
    shapes = [(3, 2, 3), (2 + 2 * bidirectional, 2, 3), (2 + 2 * bidirectional, 2, 6)]
    x, *state = (torch.randn(shape, device=device).half().requires_grad_() for shape in shapes)
    return layer, x, tuple(state)


def test_the_same_bits_as_with_a_converted_state(device, monkeypatch):
    layer, x, state = sixteen_bit_call(device, False)
    direct = with_gradients(layer(x, state), x, state)
    dispatch._prepared.clear()
    monkeypatch.setattr(selection.get(selection.current.forced, False), "narrow_state", False)
    torch.testing.assert_close(direct, with_gradients(layer(x, state), x, state), rtol=0, atol=0)


@pytest.mark.parametrize("bidirectional", [False, True])
@torch.no_grad()
def test_windows_do_not_round_it(device, monkeypatch, bidirectional):
    layer, x, state = sixteen_bit_call(device, bidirectional)
    whole = floats(layer(x, state))
    dispatch._prepared.clear()
    monkeypatch.setattr(windows, "inference_steps", lambda *_: 1)
    torch.testing.assert_close(floats(layer(x, state)), whole, rtol=0, atol=0)
