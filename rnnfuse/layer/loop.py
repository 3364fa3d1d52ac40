"""A layer as a Python loop over the reference step, which autograd differentiates by itself."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rnnfuse import reference
from rnnfuse.layer.batch import send
from rnnfuse.layer.values import Layer, Results, autocast_dtype
from rnnfuse.torch_private import without_autocast


def run_widened(layer: Layer, stack: Callable[..., Tensor] = torch.stack) -> Results:
    """In the precision that the kernels carry the state in."""
    with without_autocast():
        sequences, final = run(layer._replace(x=layer.x.to(layer.initial[0].dtype)), stack)
    return Results([sequence.to(layer.x.dtype) for sequence in sequences], final)


def run(layer: Layer, stack: Callable[..., Tensor] = torch.stack) -> Results:
    """Everything, the state too, is in x's dtype or autocast's, as in an eager model."""
    cell, batch, dtype = layer.cell, layer.batch, layer.x.dtype
    autocast = autocast_dtype(layer.x) is not None

    def cast(value: Any) -> Any:
        kept = autocast or not isinstance(value, Tensor) or value.dtype == dtype
        return value if kept else value.to(dtype)

    x, active = batch.pad(layer.x), batch.active()
    restarts = None if batch.restarts is None else batch.pad(batch.restarts)
    returned = len(layer.sequence_widths)
    histories, finals = [], []
    for direction, parameters in enumerate(layer.parameters):
        reverse = layer.reverse != (direction == 1)
        weights = cell.unflatten([cast(p) for p in parameters])
        history = []
        for state in reference.scan(
            cell.recur,
            cell.project(x, weights),
            [cast(initial[direction]) for initial in layer.initial],
            weights,
            reverse=reverse,
            keep=None if layer.dropout_mask is None else cast(layer.dropout_mask[direction]),
            active=None if active is None else send(active, x.device),
            restarts=None if restarts is None else restarts[..., direction],
            default=cell.initial,
        ):
            history.append(state[:returned])
        finals.append(state)
        in_time = reversed(history) if reverse else history
        histories.append([stack(steps) for steps in zip(*in_time, strict=True)])
    return Results(
        [batch.unpad(_side_by_side(both)).to(dtype) for both in zip(*histories, strict=True)],
        [torch.stack(both).to(layer.initial[0].dtype) for both in zip(*finals, strict=True)],
    )


def _side_by_side(directions: tuple[Tensor, ...]) -> Tensor:
    return directions[0] if len(directions) == 1 else torch.cat(directions, -1)
