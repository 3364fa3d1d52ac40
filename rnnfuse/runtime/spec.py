"""A call's arguments, and what checking them finds."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import dropout
from torch.nn.utils.rnn import PackedSequence

from rnnfuse.cells import Cell, Parameters
from rnnfuse.layer import Batch, state_dtype
from rnnfuse.layer.options import CallOptions
from rnnfuse.layer.quantised import INFERENCE_ONLY, is_quantised
from rnnfuse.layer.tensors import MaybeTensor
from rnnfuse.runtime import checks, precision
from rnnfuse.runtime.inputs import Lengths, Sequences, read_batch
from rnnfuse.torch_private import is_tracing, untraced


class Call(NamedTuple):
    """A call of a stack of layers, or of a cell, as the user made it."""

    cell: Cell
    options: CallOptions
    input: Sequences
    state: Sequence[Tensor] | None
    parameters: Parameters
    lengths: Lengths | None = None
    resets: Tensor | None = None


class CallSpec(NamedTuple):
    """A checked call, without its tensors and its length.

    Those tensors travel in one list: x, the state if one was given, and then the parameters.
    """

    cell: Cell
    options: CallOptions
    first_parameter: int  # its place in that list
    layers: int
    widths: list[int]  # of each state
    leading: tuple[int, ...]  # a state's shape without its width
    transposed: bool  # the caller's sequences are `batch_first`, and the rows time-major
    autocast: bool
    final_dtype: torch.dtype
    tf32: bool

    @property
    def sequences(self) -> int:
        """How many states are returned for every step."""
        return {"output": 1, "states": self.cell.states}.get(self.options.returns, 0)


class BatchLayout(NamedTuple):
    """What may differ between calls with the same `CallSpec`, beside their tensors."""

    batch: Batch
    order: Tensor | None = None  # a packed batch's `sorted_indices`
    inverse: Tensor | None = None  # and its `unsorted_indices`


class CheckedCall(NamedTuple):
    spec: CallSpec
    layout: BatchLayout
    tensors: list[Any]  # as autocast has cast them


def check(call: Call, sizes: tuple[int, int] | None = None) -> CheckedCall:
    """Raises if the arguments do not fit together.

    Where the parameters are not tensors, `sizes` gives the widths of the input and of the state.
    """
    cell, options, input, state, parameters, lengths, resets = call
    x: Any = input.data if isinstance(input, PackedSequence) else input
    tensors = [x, *(() if state is None else state), *parameters]
    first_parameter = len(tensors) - len(parameters)
    with untraced() if is_tracing() else nullcontext():
        layout = layout_of(cell, options, input, lengths, resets)
        autocast = precision.autocast(cell, options.is_step, tensors, first_parameter)
        spec = _spec_of(call, layout.batch, tensors, autocast, sizes)
    return CheckedCall(spec, layout, tensors)


def layout_of(
    cell: Cell,
    options: CallOptions,
    input: Sequences,
    lengths: Lengths | None,
    resets: Tensor | None,
) -> BatchLayout:
    if options.returns == "step":
        x = checks.check_step_input(input)
        return BatchLayout(Batch(steps=1, size=x.shape[0] if x.dim() == 2 else 1))
    directions = 2 if options.bidirectional else 1
    batch = read_batch(input, options.batch_first, cell.like_torch, directions, lengths, resets)
    if not isinstance(input, PackedSequence):
        return BatchLayout(batch)
    order, inverse = input.sorted_indices, input.unsorted_indices
    if order is None or inverse is None or not torch.is_grad_enabled():
        return BatchLayout(batch, order, inverse)
    return BatchLayout(batch, order.clone(), inverse.clone())  # copies, for backward


def _spec_of(
    call: Call,
    batch: Batch,
    tensors: Sequence[Any],
    autocast: torch.dtype | None,
    sizes: tuple[int, int] | None,
) -> CallSpec:
    cell, options, x = call.cell, call.options, tensors[0]
    first_parameter = len(tensors) - len(call.parameters)
    parameters = cell.by_direction(tensors[first_parameter:])
    if sizes is None:
        widths = checks.check_stack(cell, x, parameters, options.directions, autocast is not None)
    else:
        input_size, hidden = sizes
        checks.check_width(x, input_size)
        widths = [hidden] * cell.states
    if options.training and is_quantised(parameters[0]):
        raise RuntimeError(f"{INFERENCE_ONLY}, and this one is in training mode: call its eval()")

    leading = _leading_shape(options, x, batch, len(parameters))
    if call.state is not None:
        check_state = checks.check_step_state if options.is_step else checks.check_state
        check_state(tensors[1:first_parameter], leading, widths, x)

    like_cudnn = cell.like_torch and not options.is_step
    return CallSpec(
        cell=cell,
        options=options,
        first_parameter=first_parameter,
        layers=len(parameters) // options.directions,
        widths=widths,
        leading=leading,
        transposed=x.dim() == 3 and options.batch_first and not batch.batch_first,
        autocast=autocast is not None,
        final_dtype=state_dtype(x.dtype) if options.streamed else autocast or x.dtype,
        tf32=x.is_cuda and x.dtype == torch.float32 and precision.allows_tf32(like_cudnn),
    )


def _leading_shape(options: CallOptions, x: Tensor, batch: Batch, count: int) -> tuple[int, ...]:
    """`count` is the number of layers times that of directions."""
    if options.streamed:
        return (batch.size,)
    if options.is_step:
        return tuple(x.shape[:-1])
    is_unbatched = x.dim() == 2 and batch.batch_sizes is None
    return (count,) if is_unbatched else (count, batch.size)


def draw_dropout_mask(spec: CallSpec, x: Tensor, size: int) -> Tensor:
    """The recurrent dropout mask of a whole stack."""
    p, shape = spec.options.recurrent_dropout, (spec.leading[0], size, spec.widths[0])
    ones = x.new_ones(shape, dtype=torch.float32)  # one mask a seed in any precision
    return dropout(ones, p).bool().to(torch.promote_types(x.dtype, torch.float32)) / (1 - p or 1)


def converted(
    state: Sequence[MaybeTensor], dtype: torch.dtype, order: Tensor | None
) -> list[MaybeTensor]:
    """A state, or its gradients, in another dtype and with the batch in another order."""
    parts = []
    for part in state:
        if part is not None and order is not None:
            part = part.index_select(1, order)
        parts.append(part if part is None or part.dtype == dtype else part.to(dtype))
    return parts


def packed_like(results: Sequence[Tensor], like: PackedSequence, states: int) -> tuple[Any, ...]:
    """A call's results, with each sequence's rows wrapped as the input's were."""
    _, *batch = like
    sequences = [PackedSequence(rows, *batch) for rows in results[:-states]]  # type: ignore[arg-type]
    return *sequences, *results[-states:]
