"""A workload made real: a seeded module and its data."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

import rnnfuse
from rnnfuse.accuracy.outcomes import Named, map_floats
from rnnfuse.bench.workloads import Workload

Call = Callable[[], object]

_LAYERS = {"lstm": rnnfuse.LSTM, "gru": rnnfuse.GRU, "lswm": rnnfuse.LSWMLayer}
_CELLS = {"lstm": rnnfuse.LSTMCell, "gru": rnnfuse.GRUCell, "lswm": rnnfuse.LSWMCell}
_SETTINGS: dict[str, dict[str, Any]] = {
    "recurrent_dropout": {"recurrent_dropout": 0.2},
    "layer_norm": {"layer_norm": True},
    "reset_before": {"reset_after": False},
    "recompute": {"recompute": True},
}
_RESET_RATE = 0.03


class Job:
    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self.device = workload, device
        w, dtype = workload, workload.activations
        torch.manual_seed(0)
        x = torch.randn(w.steps, w.batch, w.input_size).to(device, dtype)
        self.keywords: dict[str, Tensor | bool] = {}
        self.arguments: tuple[Any, ...] = (x,)
        self.lengths = torch.full((w.batch,), w.steps)
        if {"packed", "lengths"} & set(w.options):  # evenly spread from a tenth to all
            self.lengths[1:] = torch.randint(w.steps // 10 + 1, w.steps + 1, (w.batch - 1,))
        if "packed" in w.options:
            self.arguments = (pack_padded_sequence(x, self.lengths, enforce_sorted=False),)
        if "lengths" in w.options:
            self.keywords["lengths"] = self.lengths.to(device)
        if "resets" in w.options:
            self.keywords["resets"] = (torch.rand(w.steps, w.batch) < _RESET_RATE).to(device)
        if "return_states" in w.options:
            self.keywords["return_states"] = True

        self.module: nn.Module
        if "one_step" in w.options:
            self.module = _CELLS[w.cell](w.input_size, w.hidden).to(device, dtype)
            with torch.no_grad():
                self.arguments = (x[0], self.module(x[0]))
        else:
            settings = {k: v for option in w.options for k, v in _SETTINGS.get(option, {}).items()}
            self.module = _LAYERS[w.cell](
                w.input_size, w.hidden, w.layers, bidirectional=w.bidirectional, **settings
            ).to(device, dtype)
        self.unquantised = self.module.train(w.training)
        if w.weights:
            self.module = rnnfuse.quantize(copy.deepcopy(self.module), w.weights)
        self.input = first_tensor(self.arguments).requires_grad_(w.training)
        shape = (*self.input.shape[:-1], w.directions * w.hidden)
        self.grad_output = torch.randn(shape).to(device, dtype)

    def call(self, module: nn.Module, forward: Callable[..., object] | None = None) -> Call:
        """One inference, or one forward and backward pass that leaves no gradient behind."""
        run, arguments, keywords = forward or module, self.arguments, self.keywords
        if not self.workload.training:
            return lambda: run(*arguments, **keywords)
        leaves = [self.input, *module.parameters()]
        return lambda: torch.autograd.grad(
            first_tensor(run(*arguments, **keywords)), leaves, self.grad_output
        )

    def outcomes(self, module: nn.Module) -> Named:
        """The output and, in training, every gradient, in the module's dtype."""
        dtype = next(module.parameters()).dtype
        arguments = map_floats(lambda t: t.detach().to(dtype), self.arguments)
        x = first_tensor(arguments).requires_grad_(self.workload.training)
        torch.manual_seed(1)  # for dropout
        output = first_tensor(module(*arguments, **self.keywords))
        if not self.workload.training:
            return {"output": output}
        leaves = {"input": x, **dict(module.named_parameters())}
        grads = torch.autograd.grad(output, list(leaves.values()), self.grad_output.to(dtype))
        return {"output": output, **{f"grad {n}": g for n, g in zip(leaves, grads, strict=True)}}


def first_tensor(value: Any) -> Tensor:
    while not isinstance(value, Tensor):
        value = value[0]
    return value
