"""The adapter to PyTorch's own operators, for the cells that it has: cuDNN, oneDNN or ATen.

`run` takes a call that falls back, and does what `torch.nn` would. `Stack` takes layers that stay
on cuDNN because it is faster.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch.backends.cudnn import rnn as cudnn_modes
from torch.nn.utils.rnn import PackedSequence

from rnnfuse.backends.flat_weights import Layout
from rnnfuse.backends.gpu.hardware import has_cudnn_rnn
from rnnfuse.cells import Cell, Parameters
from rnnfuse.layer import Batch, Layer, LayerSpec, Results
from rnnfuse.layer.options import CallOptions
from rnnfuse.torch_private import (
    any_requires_grad,
    cudnn_rnn,
    is_cudnn_enabled,
    is_plain_mode,
    is_tracing,
    without_autocast,
)

Tensors = list[Tensor]

# PyTorch's own implementation of each operator that `rnnfuse.enable` has taken over.
originals: dict[object, Callable[..., Any]] = {}
_MOST_STEPS, _MOST_ELEMENTS = 65_535, 2**31 - 1  # cuDNN's


def _operator(name: str, overload: str) -> Callable[..., Any]:
    """Under `enable`, ours would only send the call back here. A tracer must see the public one."""
    taken_over = originals and is_plain_mode()
    own = taken_over and originals.get(getattr(getattr(torch.ops.aten, name), overload))
    return own or getattr(torch, name)


def can_run(specs: Sequence[LayerSpec]) -> bool:
    """Whether `torch.nn` has such a stack of layers."""
    spec, flags = specs[0], [flag for layer in specs for flag in layer.present]
    extra = spec.ragged == "lengths" or spec.resets or spec.dropout or spec.reverse
    if spec.cell.stock is None or extra or spec.batch_first or specs[-1].sequences > 1:
        return False
    biases = {flag for name, flag in zip(cycle(spec.cell.names), flags) if name.startswith("bias")}
    return len(biases) == 1 and spec.size > 0 and spec.input_size > 0


def most_steps(size: int, input_size: int, gates: int) -> int:
    """That cuDNN takes, for a batch of this `size` and a step's `gates` in all directions."""
    return max(1, min(_MOST_STEPS, _MOST_ELEMENTS // (size * max(input_size, gates))))


def operator_name(device: torch.device, dtype: torch.dtype) -> str:
    """Who runs a stock layer."""
    return "cuDNN" if has_cudnn_rnn(device, dtype) and is_cudnn_enabled() else "PyTorch's operator"


def compute_dtype(dtype: torch.dtype, weight_dtype: torch.dtype) -> torch.dtype:
    """Float32 under bfloat16 autocast, for the layers that promise bfloat16's range.

    cuDNN's own answer, float16, loses unscaled gradients, and in bfloat16 it would lose the state.
    """
    return torch.float32 if (dtype, weight_dtype) == (torch.bfloat16, torch.float32) else dtype


def step(
    cell: Cell, x: Tensor, state: Sequence[Tensor], parameters: Parameters
) -> tuple[Tensor, ...]:
    """The next state, as a tuple."""
    operator = _operator(f"{cell.stock}_cell", "default")
    if len(state) > 1:
        return operator(x, state, *parameters)
    return (operator(x, state[0], *parameters),)


def _layers(
    cell: Cell,
    x: Tensor,
    batch_sizes: Tensor | None,
    state: Sequence[Tensor],
    weights: Parameters,
    *,
    biased: bool,
    layers: int,
    training: bool,
    bidirectional: bool,
    dropout: float = 0.0,
    batch_first: bool = False,
) -> tuple[Tensor, Tensors]:
    """One call of `torch.lstm` or its kin: the output, and the final state."""
    name, hx = str(cell.stock), tuple(state) if len(state) > 1 else state[0]
    stack = hx, weights, biased, layers, dropout, training, bidirectional
    if batch_sizes is None:
        output, *final = _operator(name, "input")(x, *stack, batch_first)
    else:
        output, *final = _operator(name, "data")(x, batch_sizes, *stack)
    return output, final


class Stack:
    """Layers that `can_run`, as one call of the operator, with no dropout."""

    def __init__(self, specs: Sequence[LayerSpec]) -> None:
        spec, flags = specs[0], [flag for layer in specs for flag in layer.present]
        cell, count = spec.cell, len(specs) * spec.directions
        self._spec, self._layers, self._biased = spec, len(specs), all(flags)
        places = [
            number * len(cell.names) + cell.names.index(field)
            for number in range(count)
            for field in cell.fields
        ]
        self._places = [place for place in places if flags[place]]
        self._leading = count, spec.size
        self._widths = cell.state_widths(spec.hidden, spec.output_width)
        self._dtype = compute_dtype(spec.dtype, spec.parameter_dtype)
        self._has_cudnn = has_cudnn_rnn(spec.device, self._dtype)
        self._for_cudnn: tuple[Layout, int, tuple[int, ...]] | None = None

    def run(
        self,
        batch: Batch,
        x: Tensor,
        state: Sequence[Tensor],
        parameters: Parameters,
        requires_grad: bool,
    ) -> tuple[Tensor, Tensors]:
        """The output, in x's dtype, and the final state, from time-major or packed `x`. An empty
        state is zero. cuDNN has a backward pass only in training mode, so `requires_grad` sets it.
        """
        if x.dtype != self._dtype:
            output, final = self.run(batch, x.to(self._dtype), state, parameters, requires_grad)
            return output.to(x.dtype), final
        weights: Any = list(map(parameters.__getitem__, self._places))
        state = [(s if s.dtype == x.dtype else s.to(x.dtype)).contiguous() for s in state]
        state = state or [x.new_zeros(*self._leading, width) for width in self._widths]
        sizes, both = batch.batch_sizes, self._spec.directions == 2
        if self._has_cudnn and is_cudnn_enabled():
            layout, each, settings = self._cudnn(weights)
            casts = weights[0].dtype != x.dtype
            if casts or not layout.holds(weights):
                h, c = state[0], state[1] if len(state) > 1 else None
                rest: tuple[float, bool, bool, list[int], None]
                rest = 0.0, requires_grad, both, [] if sizes is None else sizes.tolist(), None
                # Given no buffer, autocast casts the weights into one, as it does for `torch.nn`.
                with torch.autocast(x.device.type, x.dtype) if casts else without_autocast():
                    flat = None if casts else layout.gather(weights, requires_grad)
                    output, *final = cudnn_rnn(x, weights, each, flat, h, c, *settings, *rest)
                return output, final[: len(state)]
        if weights[0].dtype != x.dtype:
            weights = [weight.to(x.dtype) for weight in weights]
        with without_autocast():
            return _layers(
                self._spec.cell,
                x,
                sizes,
                state,
                weights,
                biased=self._biased,
                layers=self._layers,
                training=requires_grad,
                bidirectional=both,
            )

    def _cudnn(self, weights: Tensors) -> tuple[Layout, int, tuple[int, ...]]:
        if self._for_cudnn is None:
            spec, each = self._spec, len(weights) // self._leading[0]
            mode = cudnn_modes.get_cudnn_mode(str(spec.cell.stock).upper())
            projection = spec.output_width if spec.cell.projected else 0
            settings = mode, spec.hidden, projection, self._layers, False
            layout = Layout(weights, each, spec.input_size, *settings, spec.directions == 2)
            self._for_cudnn = layout, each, settings
        return self._for_cudnn


@lru_cache(maxsize=256)
def _stack_of_one(spec: LayerSpec) -> Stack:
    return Stack([spec])


def run_layer(layer: Layer) -> Results:
    """A layer that `can_run`, in steps that autograd sees."""
    batch, x, parameters = layer.batch, layer.x, [p for given in layer.parameters for p in given]
    requires_grad = torch.is_grad_enabled() and any_requires_grad(x, *layer.initial, *parameters)
    output, final = _stack_of_one(LayerSpec.of(layer)).run(
        batch,
        batch.by_time(x) if batch.batch_sizes is None else x,
        layer.initial,
        parameters,
        requires_grad,
    )
    return Results([output.flatten(0, -2)], [part.to(layer.initial[0].dtype) for part in final])


def run(
    cell: Cell,
    options: CallOptions,
    widths: list[int],
    input: Tensor | PackedSequence,
    state: Sequence[Tensor] | None,
    parameters: Parameters,
) -> tuple[Tensor, ...]:
    """A checked call, as `dispatch.run` takes and returns it. Packed output is bare rows."""
    x, batch_sizes, order, inverse = (
        input if isinstance(input, PackedSequence) else (input, None, None, None)
    )
    count = len(parameters) // len(cell.names)  # layers times directions
    weights = _as_torch_lists_them(cell, parameters, widths[-1])
    if state is not None:
        state = [part if part.dtype == x.dtype else part.to(x.dtype) for part in state]
    if options.is_step:
        return _run_step(cell, x, state, weights, widths)

    batch_axis = 0 if options.batch_first else 1
    is_unbatched = batch_sizes is None and x.dim() == 2
    if is_unbatched:
        x = x.unsqueeze(batch_axis)
    if state is None:
        size = x.size(batch_axis) if batch_sizes is None else _first(batch_sizes)
        state = [torch.zeros(count, size, w, dtype=x.dtype, device=x.device) for w in widths]
    elif is_unbatched:
        state = [part.unsqueeze(1) for part in state]
    elif order is not None:
        state = [part.index_select(1, order) for part in state]
    output, final = _layers(
        cell,
        x,
        batch_sizes,
        state,
        weights,
        biased=len(weights) == len(parameters),
        layers=count // options.directions,
        training=options.training,
        bidirectional=options.bidirectional,
        dropout=options.dropout,
        batch_first=options.batch_first,
    )
    if is_unbatched:
        return output.squeeze(batch_axis), *(part.squeeze(1) for part in final)
    return output, *(part if inverse is None else part.index_select(1, inverse) for part in final)


def _run_step(
    cell: Cell, x: Tensor, state: Sequence[Tensor] | None, weights: Parameters, widths: list[int]
) -> tuple[Tensor, ...]:
    if x.dim() == 1:
        state = None if state is None else [part.unsqueeze(0) for part in state]
        final = _run_step(cell, x.unsqueeze(0), state, weights, widths)
        return tuple(part.squeeze(0) for part in final)
    if state is None:
        state = [torch.zeros(x.size(0), widths[0], dtype=x.dtype, device=x.device)] * cell.states
    return step(cell, x, state, weights)


def _as_torch_lists_them(cell: Cell, parameters: Parameters, hidden: int) -> Parameters:
    """PyTorch takes every bias or none, so zeros stand for some that are missing."""
    present = [parameter for parameter in parameters if parameter is not None]
    if len(present) == len(parameters) and cell.fields == cell.names:
        return present
    directions = cell.by_direction(parameters)
    if len(present) == len(directions) * (1 + cell.matrices):
        return present
    return [weight for given in directions for weight in cell.without_gaps(given, hidden)]


def _first(batch_sizes: Tensor) -> Any:
    return batch_sizes[0] if is_tracing() else int(batch_sizes[0])  # a trace would freeze an int
