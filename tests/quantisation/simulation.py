"""What a quantised layer should compute, from the reference loop."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import rnnfuse
from rnnfuse.backends import selection
from rnnfuse.layer import quantised
from rnnfuse.runtime import dispatch

LAYERS = {
    "lstm": rnnfuse.LSTM,
    "lstm_proj": lambda *sizes, **more: rnnfuse.LSTM(*sizes, proj_size=sizes[1] // 3, **more),
    "lstm_norm": lambda *sizes, **more: rnnfuse.LSTM(*sizes, layer_norm=True, **more),
    "gru": lambda *sizes, **more: rnnfuse.GRU(*sizes, bias=False, **more),
    "gru_reset_before": lambda *sizes, **more: rnnfuse.GRU(*sizes, reset_after=False, **more),
    "lswm": rnnfuse.LSWMLayer,
}


class _RoundedOperands(TorchFunctionMode):
    def __init__(self, layer, steps):
        super().__init__()
        matrices = [m for module in layer.modules() for m in quantised.held_by(module).values()]
        self.steps, self.int8 = steps, [m for m in matrices if m.stored == torch.int8]

    def __torch_function__(self, function, types, args, kwargs=None):
        for matrix in self.int8 if function is torch.nn.functional.linear else ():
            if torch.isin(args[1], matrix.dequantize()).all():
                scales = matrix.unpack().column_scales if matrix.has_column_scales else 1
                x = args[0] * scales
                span = x.amax(-1, True).clamp(min=0) - x.amin(-1, True).clamp(max=0)
                step = span / (self.steps - 0.01) + 1e-30
                args = (x / step).round() * step / scales, *args[1:]
                break
        return function(*args, **(kwargs or {}))


@contextmanager
def running_on(backend):
    """Layers that are quantised inside are packed for this backend, and run on it."""
    lanes = mock.patch.object(quantised, "LANES", backend.vector_bytes // 4)
    prepared = mock.patch.object(dispatch, "_prepared", {})
    with (
        lanes,
        prepared,
        mock.patch.object(selection, "get", return_value=backend),
        torch.no_grad(),
    ):
        yield


def flat(results):
    return torch.cat([t.flatten() for t in tree_leaves(results) if is_float(t)])


def is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()


def error(results, expected):
    return float((flat(results) - flat(expected)).norm() / flat(expected).norm())


def assert_as_simulated(layer, steps, *args, **kwargs):
    """An int8 matrix's operand is rounded to `steps` steps, which is 0 if there is none.

    Where a value lies halfway between two steps the kernel may take the other, which moves one
    sequence by a rounding error. So the median is held tightly, and the whole to a part of that.
    """
    results = flat(layer(*args, **kwargs))
    with rnnfuse.backend("reference"), _RoundedOperands(layer, steps):
        expected = flat(layer(*args, **kwargs))
    assert error(results, expected) < (0.5 / steps if steps else 2e-6)
    assert (results - expected).abs().median() < 1e-6


def for_features(layer, sizes):
    """The layer as training would leave it if its input features had these sizes."""
    for name, parameter in layer.named_parameters():
        if name.endswith(("weight_ih", "weight_ih_l0", "weight_ih_l0_reverse", "W_x.weight")):
            parameter.data /= sizes
    return layer


def check_every_cell(backend, dtype, steps):
    with running_on(backend):
        for new in LAYERS.values():
            for size, width, hidden in ((7, 101, 75), (1, 3, 19)):
                layer = rnnfuse.quantize(new(width, hidden, bidirectional=True), dtype)
                lengths = torch.arange(size) % 4 + 2
                assert_as_simulated(layer, steps, torch.randn(5, size, width), lengths=lengths)
        sizes = torch.logspace(-7, 7, 37)
        layer = rnnfuse.quantize(for_features(LAYERS["gru"](37, 21), sizes), dtype)
        assert layer.weight_ih_l0.has_column_scales
        assert_as_simulated(layer, steps, torch.randn(5, 7, 37) * sizes)


def check_extremes(backend):
    """The largest bytes on both sides, over more of them than 32 bits could sum."""
    depth = 70_000
    layer = rnnfuse.RNN(depth, 3, nonlinearity="relu", bias=False)
    signs = torch.tensor([[1.0], [-1.0], [0.0]]).expand(3, depth)
    del layer.weight_ih_l0, layer.weight_hh_l0
    x = torch.tensor([1.0, -1.0, 0.0, 1e-30, 1e30])[None, :, None].expand(1, 5, depth)
    with running_on(backend):
        for name, weight in (("weight_ih_l0", signs), ("weight_hh_l0", signs[:, :3])):
            values, scales = (127 * weight).to(torch.int8), torch.full((3,), 1 / 127)
            setattr(layer, name, quantised.QuantisedMatrix(values, scales, 3))
        expected = (x @ signs.T).relu()
        torch.testing.assert_close(layer.eval()(x)[0], expected, rtol=2e-4, atol=0)
