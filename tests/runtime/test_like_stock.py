"""Strides, dtypes and saved memory, beside `torch.nn`."""

import copy

import pytest
import torch
from torch import nn

import rnnfuse
from tests.layers import floats


def twins(name, *args, **kwargs):
    stock = getattr(nn, name)(*args, **kwargs)
    return stock, rnnfuse.accelerate(copy.deepcopy(stock))


def saved_bytes(module, inputs):
    storages, state = {}, None

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t), torch.autocast("cpu"):
        for x in inputs:
            state = module(x, state) if x.dim() == 2 else module(x, state)[1]
    return sum(storages.values())


@pytest.mark.parametrize(("name", "shape"), [("LSTMCell", (4, 512)), ("GRU", (1, 4, 512))])
def test_steps_under_autocast_save_no_copy_of_the_weights(name, shape):
    inputs = [torch.randn(shape) for _ in range(200)]
    stock, fused = (saved_bytes(module, inputs) for module in twins(name, 512, 512))
    assert fused <= 2 * stock


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "RNNCell"])
@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("state_dtype", [None, torch.float32, torch.bfloat16], ids=str)
def test_cells_under_autocast_return_the_dtypes_of_stock(name, x_dtype, state_dtype):
    h = None if state_dtype is None else torch.randn(2, 4).to(state_dtype)
    call = torch.randn(2, 3).to(x_dtype), (h, h) if h is not None and name == "LSTMCell" else h
    with torch.autocast("cpu"):
        expected, actual = (module(*call) for module in twins(name, 3, 4))
    torch.testing.assert_close(actual, expected, rtol=2**-6, atol=2**-6)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_cell_under_autocast_counts_past_256(backend):
    cell, state = rnnfuse.LSTMCell(1, 1).requires_grad_(False), None
    for parameter in cell.parameters():
        parameter.fill_(0 if parameter.dim() == 2 else 20)
    with torch.autocast("cpu"), rnnfuse.backend(backend):
        for _ in range(1000):
            state = cell(torch.zeros(1, 1), state)
    assert state[1] == 1000


@pytest.mark.parametrize("kind", [rnnfuse.LSTMCell, rnnfuse.GRUCell, rnnfuse.LSWMCell])
@pytest.mark.parametrize("shape", [(4,), (2, 4), (2048, 4)], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_result_of_a_cell_can_be_detached_in_place(kind, shape, autocast, backend):
    with torch.autocast("cpu", enabled=autocast), rnnfuse.backend(backend):
        state = floats(kind(4, 128)(torch.randn(shape)))
    assert not any(part.detach_().requires_grad for part in state)


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_results_have_the_strides_of_stock(name, batch_first, training, backend):
    modules = twins(name, 3, 4, 2, batch_first=batch_first, bidirectional=True)
    with torch.set_grad_enabled(training), rnnfuse.backend(backend):
        results = [floats(module(torch.randn(2, 5, 3))) for module in modules]
    expected, actual = ([part.stride() for part in parts] for parts in results)
    assert actual == expected
    results[1][0].relu_()


def test_lswm_layer_returns_a_contiguous_output():
    assert rnnfuse.LSWMLayer(3, 4, batch_first=True)(torch.randn(2, 5, 3))[0].is_contiguous()
