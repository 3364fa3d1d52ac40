"""A layer through `scan`, for a cell whose one parameter is a function that takes a step."""

from typing import Any

import torch
from torch import Tensor

from rnnfuse.layer import Batch, Layer, Results
from rnnfuse.layer.batch import send
from rnnfuse.layer.values import autocast_dtype
from rnnfuse.scan.arguments import Arguments
from rnnfuse.scan.loop import Step
from rnnfuse.scan.runtime import dispatch


def is_worth_scanning(batch: Batch) -> bool:
    return batch.size > 0 and dispatch.why_not_look_up(batch.steps) is None


def run(layer: Layer, reason: str, recompute: bool) -> Results:
    """The `reason` is why the layer is not a built-in one."""
    batch, dtype = layer.batch, layer.x.dtype
    x, active = batch.pad(layer.x), batch.active()
    lengths = None if active is None else send(active.sum(0), x.device)
    restarts = None if batch.restarts is None else batch.pad(batch.restarts)
    sequences, finals = [], []
    for direction in range(layer.directions):
        state = [part[direction] for part in layer.initial]
        state = state if autocast_dtype(x) else [part.to(dtype) for part in state]
        xs = x, None if restarts is None else restarts[..., direction, None]
        given = Arguments(state, xs, reverse=layer.reverse != (direction == 1), lengths=lengths)
        scanned = dispatch.run(_step(layer, direction), given, recompute, context=f"{reason}. ")
        sequences.append(scanned.outputs)
        finals.append(scanned.final)
    return Results(
        [batch.unpad(torch.cat(both, -1)).to(dtype) for both in zip(*sequences, strict=True)],
        [torch.stack(both).to(layer.initial[0].dtype) for both in zip(*finals, strict=True)],
    )


def _step(layer: Layer, direction: int) -> Step:
    function: Any
    (function,), returned = layer.parameters[direction], len(layer.sequence_widths)
    defaults = layer.cell.initial
    dropout_mask = (
        None if layer.dropout_mask is None else layer.dropout_mask[direction].to(layer.x.dtype)
    )

    def step(
        state: list[Tensor], given: tuple[Tensor, Tensor | None]
    ) -> "tuple[list[Tensor], list[Tensor]]":
        x, fresh = given
        if fresh is not None:
            pairs = zip(state, defaults, strict=True)
            state = [part.masked_fill(fresh, value) for part, value in pairs]
        state = list(function(x, state, dropout_mask))
        return state, state[:returned]

    return step
