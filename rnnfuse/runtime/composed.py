"""A call as a chain of layers that autograd, a transform or a compiler can see into."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout, layer_norm

from rnnfuse.layer import Layer, Results, default_state, state_dtype
from rnnfuse.layer.options import NORM_EPSILON
from rnnfuse.runtime.spec import BatchLayout, CallSpec, converted, draw_dropout_mask


def run(
    form: CallSpec,
    layout: BatchLayout,
    tensors: Sequence[Any],
    run_layer: Callable[[Layer], Results],
    dropout_mask: Tensor | None = None,
    masks: Sequence[Tensor] = (),
) -> tuple[Tensor, ...]:
    """The sequences, then the final state. The masks, if given, repeat a call's dropout."""
    cell, options, batch, first = form.cell, form.options, layout.batch, form.first_parameter
    given = tensors[0].transpose(0, 1) if form.transposed else tensors[0]
    x = given.flatten(0, -2) if given.dim() > 1 else given[None]
    parameters, directions = cell.by_direction(tensors[first:]), options.directions
    shape = len(parameters), batch.size
    if first == 1:
        state = default_state(cell, x, shape, form.widths)
    else:
        state = [part.reshape(*shape, part.shape[-1]) for part in tensors[1:first]]
        state = converted(state, state_dtype(x.dtype), layout.order)
    if options.recurrent_dropout and dropout_mask is None:
        dropout_mask = draw_dropout_mask(form, x, batch.size)

    finals = []
    for number in range(form.layers):
        if number and options.normalise:
            x = layer_norm(x.to(state[0].dtype), x.shape[-1:], eps=NORM_EPSILON).to(x.dtype)
        if number and options.dropout and masks:
            x = x * masks[number - 1].view(x.shape) / (1 - options.dropout or 1)
        elif number and options.dropout:
            x = dropout(x, options.dropout)
        ours = slice(number * directions, (number + 1) * directions)
        layer = Layer(
            cell,
            batch,
            x,
            state if form.layers == 1 else [part[ours] for part in state],
            parameters[ours],
            None if dropout_mask is None else dropout_mask[ours],
            return_states=options.returns == "states" and number == form.layers - 1,
            tf32=form.tf32,
        )
        sequences, final = run_layer(layer)
        x = sequences[0]
        finals.append(final)

    if form.layers > 1:
        final = [torch.cat(parts) for parts in zip(*finals, strict=True)]
    final = converted(final, form.final_dtype, layout.inverse)
    if len(form.leading) != 2:  # a copy, because a cell's result may be detached in place
        final = [part.view(*form.leading, part.shape[2]).clone() for part in final]
    shaped = [rows.view(*given.shape[:-1], rows.shape[1]) for rows in sequences[: form.sequences]]
    return *(rows.transpose(0, 1) if form.transposed else rows for rows in shaped), *final
