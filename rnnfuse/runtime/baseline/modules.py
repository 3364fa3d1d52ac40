"""The modules' cuDNN baseline: PyTorch's operator, around which their promises still hold.

Those are weights with storage of their own, backward in eval mode, higher derivatives, the kernels'
dropout masks, and bfloat16 under its autocast. `enable` promises none of them, and has no need of
this: its baseline is PyTorch's own call (`baseline/operators.py`).
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rnnfuse.backends import selection, stock
from rnnfuse.cells import Parameters
from rnnfuse.layer import Batch
from rnnfuse.layer.options import STEP, CallOptions
from rnnfuse.runtime import composed, precision
from rnnfuse.runtime.autograd import node, transformable
from rnnfuse.runtime.baseline.workload import Comparisons, Inputs, StockWorkload
from rnnfuse.runtime.prepared import PreparedCall
from rnnfuse.runtime.spec import BatchLayout, Call, CallSpec, CheckedCall, check, converted
from rnnfuse.torch_private import is_cudnn_enabled

Tensors = tuple[Tensor, ...]


def baseline_of(call: PreparedCall, steps: int) -> "Baseline | None":
    """`None` unless the call is on a GPU, is not forced, and is one that `torch.nn` has."""
    if call.backend != selection.GPU or not call.spec.options.is_stock:
        return None
    return Baseline(call, steps) if stock.can_run(call.layer_specs) else None


class Baseline:
    def __init__(self, call: PreparedCall, first_steps: int) -> None:
        self._call, self._spec, self._layer_specs = call, call.spec, call.layer_specs
        options, workload = call.spec.options, _workload_of(call)
        self._first_parameter = call.spec.first_parameter
        self._batched = len(call.spec.leading) == (1 if workload.is_cell else 2)
        self._window = min(call.window, workload.most_steps)
        self._in_windows = not (options.bidirectional or options.dropout or workload.packed)
        most_inferred = 2**63 if self._in_windows else self._window
        self.comparisons = Comparisons(workload, most_inferred, first_steps)
        self.run = self._step if workload.is_cell else self._sequence

    def is_faster(self, steps: int, requires_grad: bool) -> bool:
        """Whether cuDNN keeps this call. It is counted, and autotuning runs if that is due."""
        too_long = steps > self.comparisons.most_steps[requires_grad]
        comparison = self.comparisons[requires_grad, is_cudnn_enabled()]
        return not comparison.prefers_kernels(steps, too_long)

    @cached_property
    def _stacks(self) -> list[stock.Stack]:
        """cuDNN would draw masks of its own and keep them secret, so dropout goes between calls."""
        if self._spec.options.dropout:
            return [stock.Stack([layer]) for layer in self._layer_specs]
        return [stock.Stack(self._layer_specs)]

    def _step(self, layout: BatchLayout, tensors: Sequence[Any], requires_grad: bool) -> Tensors:
        """PyTorch's cells have every derivative, and follow autocast."""
        x, state, spec = tensors[0], tensors[1 : self._first_parameter], self._spec
        if not state:
            state = [x.new_zeros(*spec.leading, spec.widths[0])] * len(spec.widths)
        elif state[0].dtype != x.dtype or state[-1].dtype != x.dtype:
            state = converted(state, x.dtype, None)
        parameters = tensors[self._first_parameter :]
        if self._batched:
            return stock.step(spec.cell, x, state, parameters)
        final = stock.step(spec.cell, x[None], [part[None] for part in state], parameters)
        return tuple(part[0] for part in final)

    def _sequence(
        self, layout: BatchLayout, tensors: Sequence[Any], requires_grad: bool
    ) -> Tensors:
        spec, (batch, order, inverse), masks = self._spec, layout, list[Tensor]()
        x, state, parameters = (
            tensors[0],
            tensors[1 : self._first_parameter],
            tensors[self._first_parameter :],
        )
        if not self._batched:
            x, state = x.unsqueeze(1), [part.unsqueeze(1) for part in state]
        x = x.transpose(0, 1) if spec.transposed else x
        state = state if order is None else [part.index_select(1, order) for part in state]
        if len(self._stacks) > 1:
            x, state = self._layer_by_layer(batch, x, state, parameters, requires_grad, masks)
        elif requires_grad or batch.steps <= self._window or not self._in_windows:
            x, state = self._stacks[0].run(batch, x, state, parameters, requires_grad)
        else:  # only the output is ever whole
            given, x = x, x.new_empty(*x.shape[:-1], spec.widths[0])
            for rows, written in zip(given.split(self._window), x.split(self._window), strict=True):
                output, state = self._stacks[0].run(batch, rows, state, parameters, False)
                written.copy_(output)
        if spec.transposed:
            x = x.transpose(0, 1) if requires_grad else x.transpose_(0, 1)
        results = x, *converted(state, x.dtype, inverse)
        if not self._batched:
            results = tuple(result.squeeze(1) for result in results)
        if not requires_grad:
            return results
        return node.around(
            partial(_recompute, spec, layout), masks, len(results), *results, *tensors
        )

    def _layer_by_layer(
        self,
        batch: Batch,
        x: Tensor,
        state: Sequence[Tensor],
        parameters: Parameters,
        requires_grad: bool,
        masks: list[Tensor],
    ) -> tuple[Tensor, list[Tensor]]:
        finals: list[Sequence[Tensor]] = []
        each = len(parameters) // len(self._stacks)
        by_layer = [part.chunk(len(self._stacks)) for part in state]
        for number, stack in enumerate(self._stacks):
            if number:
                x, mask = self._call.drop_out(x)
                masks.append(mask)
            entering, ours = [parts[number] for parts in by_layer], parameters[number * each :]
            x, final = stack.run(batch, x, entering, ours, requires_grad)
            finals.append(final)
        return x, [torch.cat(parts) for parts in zip(*finals, strict=True)]


class _ModuleWorkload(StockWorkload):
    has_flat_weights = False

    @property
    def baseline(self) -> str:
        dtype = stock.compute_dtype(self.dtype, self.weight_dtype)
        return "ATen" if self.is_cell else stock.operator_name(self.device, dtype)

    def forward(self, inputs: Inputs, on_kernels: bool) -> Callable[[], Tensor]:
        options = CallOptions(
            bidirectional=self.bidirectional, batch_first=self.batch_first, dropout=self.dropout
        )
        cell, x, options = self.cell, inputs.x, STEP if self.is_cell else options
        input = x if inputs.batch_sizes is None else PackedSequence(x, inputs.batch_sizes)
        parameters = cell.arrange(inputs.weights, self.bias)
        with torch.autocast(self.device.type, self.autocast, self.autocast is not None):
            checked = check(Call(cell, options, input, inputs.state, parameters))
        _, layout, tensors = checked
        call = PreparedCall(checked, selection.GPU)
        run: Callable[[], Tensors]
        if not on_kernels:
            run = partial(Baseline(call, layout.batch.steps).run, layout, tensors, self.training)
        elif self.training:
            run = partial(node.apply, call, layout, *tensors)
        else:
            run = partial(call.forward, layout, tensors)
        return lambda: run()[0]


def _workload_of(call: PreparedCall) -> _ModuleWorkload:
    first, options = call.layer_specs[0], call.spec.options
    is_cell = options.is_step
    return _ModuleWorkload(
        cell=first.cell,
        device=first.device,
        dtype=first.dtype,
        weight_dtype=first.parameter_dtype,
        autocast=None if first.dtype == first.parameter_dtype else first.dtype,
        input_size=first.input_size,
        hidden=first.hidden,
        output_width=first.output_width,
        size=first.size,
        layers=call.spec.layers,
        bidirectional=options.bidirectional,
        bias=all(first.present),
        batch_first=call.spec.transposed,
        packed=first.ragged == "packed",
        is_cell=is_cell,
        dropout=options.dropout,
        window=call.window,
        tf32=first.device.type == "cuda" and precision.allows_tf32(not is_cell),
    )


def _recompute(
    spec: CallSpec, layout: BatchLayout, masks: Sequence[Tensor], *tensors: Tensor | None
) -> Tensors:
    in_operators = partial(transformable.run_layer, backend=selection.STOCK)
    return composed.run(CheckedCall(spec, layout, list(tensors)), in_operators, masks=masks)
