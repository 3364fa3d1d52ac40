"""The baseline under `enable` on a GPU: PyTorch's own call, with its arguments untouched."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rnnfuse.backends import stock
from rnnfuse.backends.gpu.hardware import has_cudnn_rnn
from rnnfuse.cells import Cell
from rnnfuse.layer import KERNEL_DTYPES
from rnnfuse.layer.options import STEP, CallOptions
from rnnfuse.layer.tensors import describe
from rnnfuse.layer.values import autocast_dtype
from rnnfuse.runtime import checks, precision, reporting, routing
from rnnfuse.runtime.baseline.workload import Comparisons, Inputs, StockWorkload
from rnnfuse.runtime.spec import Call
from rnnfuse.torch_private import (
    any_requires_grad,
    is_any_autocast_enabled,
    is_cudnn_enabled,
    own_implementation,
)

# Ours for an operator, from `rnnfuse/operators.py`. It takes a cell, and then the
# operator's arguments.
Implementation = Callable[..., Any]

_MOST_SIGNATURES = 512
# By call signature. `None` where no kernel could take the call.
_comparisons: dict[tuple[object, ...], Comparisons | None] = {}


def goes_to_cudnn(x: Tensor) -> bool:
    """Under autocast such a layer computes in float16, even if bfloat16 was asked for."""
    return x.is_cuda and is_cudnn_enabled() and has_cudnn_rnn(x.device, x.dtype)


def kernels_win(ours: Implementation, call: Call, x: Tensor) -> bool:
    """Counts the call, and tunes if that is due. This process launches nothing."""
    cell, options, state, parameters = call.cell, call.options, call.state or (), call.parameters
    is_cell, tensors = options is STEP, [x, *state, *parameters]
    time = -1 if is_cell else int(options.batch_first)
    steps = (
        1
        if is_cell
        else x.shape[time]
        if isinstance(call.input, Tensor)
        else len(call.input.batch_sizes)
    )
    autocast = autocast_dtype(x) if is_any_autocast_enabled() else None
    tf32, cudnn = precision.allows_tf32(not is_cell), is_cudnn_enabled()
    if (tensor_key := describe(tensors, time)) is None:
        reporting.report(cell.name, routing.fall_back_to_stock("a tensor is not a plain one"), x)
        return False
    key = cell, options, tensor_key, autocast, tf32, cudnn
    try:
        comparisons = _comparisons[key]
    except KeyError:
        if len(_comparisons) >= _MOST_SIGNATURES:
            _comparisons.clear()
        workload = _workload_of(ours, cell, options, x, state, parameters)
        comparisons = None
        if workload is not None:
            comparisons = Comparisons(workload, workload.most_steps, steps)
            reporting.log.debug("%s", comparisons)
        _comparisons[key] = comparisons
    if comparisons is None:
        reporting.report(cell.name, routing.fall_back_to_stock("no kernel takes such a call"), x)
        return False
    if reporting.current.dry_run is not None:  # `explain`, which goes on to name the kernels
        reporting.note(f"{cell.name}, the whole call: {comparisons.explain(steps)}")
        return True
    requires_grad = torch.is_grad_enabled() and any_requires_grad(*tensors)
    too_long = steps > comparisons.most_steps[requires_grad]
    return comparisons[requires_grad, cudnn].prefers_kernels(steps, too_long)


@dataclass(frozen=True, kw_only=True)
class _OperatorWorkload(StockWorkload):
    ours: Implementation = field(repr=False)  # and so no part of the key

    has_flat_weights = True

    @property
    def baseline(self) -> str:
        return "ATen" if self.is_cell else stock.operator_name(self.device, self.dtype)

    def forward(self, inputs: Inputs, on_kernels: bool) -> Callable[[], Tensor]:
        x, batch_sizes, state, weights = inputs
        name, is_bare = str(self.cell.stock), self.cell.states == 1
        hx = state[0] if is_bare else state
        training = self.training or self.dropout > 0
        stack = hx, weights, self.bias, self.layers, self.dropout, training, self.bidirectional
        arguments: tuple[object, ...]
        if self.is_cell:
            operator, arguments = getattr(torch.ops.aten, f"{name}_cell").default, (hx, *weights)
        elif batch_sizes is None:
            operator, arguments = getattr(torch.ops.aten, name).input, (*stack, self.batch_first)
        else:
            operator, arguments = getattr(torch.ops.aten, name).data, (batch_sizes, *stack)
        function = partial(self.ours, self.cell) if on_kernels else own_implementation(operator)
        run = partial(function, x, *arguments)
        return run if self.is_cell and is_bare else lambda: run()[0]


def _workload_of(
    ours: Implementation,
    cell: Cell,
    options: CallOptions,
    x: Tensor,
    state: Sequence[Tensor],
    parameters: Sequence[Any],
) -> _OperatorWorkload | None:
    is_cell, directions = options is STEP, cell.by_direction(parameters)
    input_size, hidden, output_width = checks.read_widths(cell, directions[0])
    autocast = autocast_dtype(x)
    dtype = torch.float16 if autocast and not is_cell and goes_to_cudnn(x) else autocast or x.dtype
    if dtype not in KERNEL_DTYPES or state[0].dim() < 2 or not (x.numel() and state[0].numel()):
        return None
    return _OperatorWorkload(
        ours=ours,
        cell=cell,
        device=x.device,
        dtype=dtype,
        weight_dtype=parameters[0].dtype,
        autocast=autocast,
        input_size=input_size,
        hidden=hidden,
        output_width=output_width,
        size=state[0].shape[-2],
        layers=len(directions) // options.directions,
        bidirectional=options.bidirectional,
        bias=all(parameter is not None for parameter in directions[0]),
        batch_first=options.batch_first,
        packed=x.dim() == 2 and not is_cell,
        is_cell=is_cell,
        dropout=options.dropout,
        tf32=precision.allows_tf32(not is_cell),
    )
