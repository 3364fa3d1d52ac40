"""A call that has been checked, without its tensors and its length."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import dropout
from torch.nn.utils.rnn import PackedSequence

from rnnfuse.cells import Cell
from rnnfuse.layer import Batch, state_dtype
from rnnfuse.layer.options import CallOptions
from rnnfuse.layer.quantised import INFERENCE_ONLY, is_quantised
from rnnfuse.runtime import checks
from rnnfuse.runtime.inputs import Lengths, Sequences, read_batch
from rnnfuse.runtime.precision import allows_tf32


class CallSpec(NamedTuple):
    """A call's tensors are x, the state if one was given, and then the parameters."""

    cell: Cell
    options: CallOptions
    first_parameter: int
    layers: int
    widths: list[int]  # of each state
    leading: tuple[int, ...]  # a state's shape without its width
    transposed: bool  # the caller's sequences are `batch_first`, and the rows time-major
    final_dtype: torch.dtype
    tf32: bool

    @property
    def sequences(self) -> int:
        """How many states are returned for every step."""
        return {"output": 1, "states": self.cell.states}.get(self.options.returns, 0)


class BatchLayout(NamedTuple):
    """What may change from one call of a form to the next, beside its tensors."""

    batch: Batch
    order: Tensor | None = None  # a packed batch's `sorted_indices`
    inverse: Tensor | None = None


def locate(
    cell: Cell,
    options: CallOptions,
    input: Sequences,
    lengths: Lengths | None,
    resets: Tensor | None,
) -> BatchLayout:
    if options.returns == "step":
        x = checks.check_step_input(input)
        return BatchLayout(Batch(1, x.shape[0] if x.dim() == 2 else 1))
    directions = 2 if options.bidirectional else 1
    batch = read_batch(input, options.batch_first, cell.like_torch, directions, lengths, resets)
    if not isinstance(input, PackedSequence):
        return BatchLayout(batch)
    order, inverse = input.sorted_indices, input.unsorted_indices
    if order is None or inverse is None or not torch.is_grad_enabled():
        return BatchLayout(batch, order, inverse)
    return BatchLayout(batch, order.clone(), inverse.clone())  # copies, for backward


def check(
    cell: Cell,
    options: CallOptions,
    batch: Batch,
    tensors: Sequence[Any],
    first_parameter: int,
    stateless: bool,
    autocast: torch.dtype | None,
    widths: list[int] | None = None,
) -> CallSpec:
    """The `widths` of the state are needed where the parameters are not tensors."""
    x, state, is_step = tensors[0], tensors[1:first_parameter], options.returns == "step"
    parameters = cell.by_direction(tensors[first_parameter:])
    if widths is None:
        widths = checks.check_stack(cell, x, parameters, options.directions, autocast is not None)
    if options.training and is_quantised(parameters[0]):
        raise RuntimeError(f"{INFERENCE_ONLY}, and this one is in training mode: call its eval()")
    unbatched = x.dim() == 2 and batch.batch_sizes is None
    leading = (len(parameters),) if unbatched else (len(parameters), batch.size)
    if is_step:
        leading = tuple(x.shape[:-1])
    if options.streamed:
        leading = (batch.size,)
    if not stateless:
        (checks.check_step_state if is_step else checks.check_state)(state, leading, widths, x)
    return CallSpec(
        cell,
        options,
        first_parameter,
        len(parameters) // options.directions,
        widths,
        leading,
        x.dim() == 3 and options.batch_first and not batch.batch_first,
        state_dtype(x.dtype) if options.streamed else autocast or x.dtype,
        x.is_cuda and x.dtype == torch.float32 and allows_tf32(cell.like_torch and not is_step),
    )


def draw_dropout_mask(form: CallSpec, x: Tensor, size: int) -> Tensor:
    """The recurrent dropout mask of a whole stack."""
    p, shape = form.options.recurrent_dropout, (form.leading[0], size, form.widths[0])
    ones = x.new_ones(shape, dtype=torch.float32)  # one mask a seed in any precision
    return dropout(ones, p).bool().to(torch.promote_types(x.dtype, torch.float32)) / (1 - p or 1)


def converted(state: Sequence[Any], dtype: torch.dtype, order: Tensor | None) -> list[Any]:
    parts = []
    for part in state:
        if part is not None and order is not None:
            part = part.index_select(1, order)
        parts.append(part if part is None or part.dtype == dtype else part.to(dtype))
    return parts
