"""A call as a chain of layers that autograd, a transform or a compiler can see into."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import dropout, layer_norm

from rnnfuse.layer import Layer, Results, default_state, state_dtype
from rnnfuse.layer.options import NORM_EPSILON
from rnnfuse.runtime.spec import CheckedCall, converted, draw_dropout_mask


def run(
    checked: CheckedCall,
    run_layer: Callable[[Layer], Results],
    *,
    recurrent_mask: Tensor | None = None,
    masks: Sequence[Tensor] = (),
) -> tuple[Tensor, ...]:
    """The sequences, then the final state. The masks, if given, repeat a call's dropout."""
    spec, layout, tensors = checked
    cell, options, batch = spec.cell, spec.options, layout.batch
    given = tensors[0].transpose(0, 1) if spec.transposed else tensors[0]
    x = given.flatten(0, -2) if given.dim() > 1 else given[None]
    parameters, directions = cell.by_direction(tensors[spec.first_parameter :]), options.directions
    state = _initial_state(checked, x)
    if options.recurrent_dropout and recurrent_mask is None:
        recurrent_mask = draw_dropout_mask(spec, x, batch.size)

    finals = []
    for number in range(spec.layers):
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
            initial=state if spec.layers == 1 else [part[ours] for part in state],
            parameters=parameters[ours],
            dropout_mask=None if recurrent_mask is None else recurrent_mask[ours],
            return_states=options.returns == "states" and number == spec.layers - 1,
            tf32=spec.tf32,
        )
        sequences, final = run_layer(layer)
        x = sequences[0]
        finals.append(final)

    if spec.layers > 1:
        final = [torch.cat(parts) for parts in zip(*finals, strict=True)]
    final = converted(final, spec.final_dtype, layout.inverse)
    if len(spec.leading) != 2:  # a copy, because a cell's result may be detached in place
        final = [part.view(*spec.leading, part.shape[2]).clone() for part in final]
    shaped = [rows.view(*given.shape[:-1], rows.shape[1]) for rows in sequences[: spec.sequences]]
    return *(rows.transpose(0, 1) if spec.transposed else rows for rows in shaped), *final


def _initial_state(checked: CheckedCall, x: Tensor) -> list[Tensor]:
    """Each part is `[layers * directions, batch, width]`, in the order and precision of a layer."""
    spec, layout, tensors = checked
    shape = spec.layers * spec.options.directions, layout.batch.size
    given = tensors[1 : spec.first_parameter]
    if not given:
        return default_state(spec.cell, x, shape, spec.widths)
    state = [part.reshape(*shape, part.shape[-1]) for part in given]
    return converted(state, state_dtype(x.dtype), layout.order)
