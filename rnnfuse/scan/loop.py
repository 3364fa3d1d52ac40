"""The plain loop, which defines what `scan` computes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnfuse.scan.arguments import Arguments, Pytree, along, split_result
from rnnfuse.torch_private import tree_unflatten

Step = Callable[[Any, Any], tuple[object, object]]


class Scanned(NamedTuple):
    """The result of a call, flattened."""

    state: Pytree  # the structure of `final`
    final: list[Tensor]
    ys: Pytree  # the structure of `outputs`
    outputs: list[Tensor]  # with time first


def run(step: Step, given: Arguments) -> Scanned:
    """It takes at least one step."""
    state, first, history = given.init, None, []
    inputs = [x.unbind() for x in given.filled_inputs(given.inputs)]
    active = None if given.lengths is None else given.active.unbind()
    times = range(given.steps)
    for t in reversed(times) if given.reverse else times:
        if active:  # the step may write to its state
            before = [part.clone() for part in state.tensors]
        x = given.xs.holding([steps[t] for steps in inputs])
        stepped, y = split_result(step(state.holding(state.tensors), x))
        state = state.following(stepped)
        if active:
            state = state.with_tensors(kept_where_ended(active[t], state.tensors, before))
        if first is None:
            first = Pytree(y, "the step's output")
        history.append(first.matched(y, "a step's output", "the first step's"))
    assert first is not None
    if given.reverse:
        history.reverse()
    stacked = [_stacked(steps, given) for steps in zip(*history, strict=True)]
    outputs = [y for y in stacked if y is not None]
    if first.has_numbers:
        first = Pytree(tree_unflatten(stacked, first.spec), "the step's output")
    return Scanned(state, state.tensors, first, outputs)


def kept_where_ended(active: Tensor, new: Sequence[Tensor], old: Sequence[Tensor]) -> list[Tensor]:
    """The new state of the active sequences. A scalar belongs to no sequence, and goes on."""
    if len(new) != len(old):
        raise ValueError("with lengths, init must hold a tensor wherever the step returns one")
    return [
        torch.where(along(active, part), part, before) if part.dim() else part
        for part, before in zip(new, old, strict=True)
    ]


def _stacked(steps: Sequence[Any], given: Arguments) -> Tensor | None:
    if not isinstance(steps[0], Tensor):
        if any((y is None) != (steps[0] is None) for y in steps):
            raise ValueError("a step's output has None where another step's has a value")
        if steps[0] is None:
            return None
        steps = [torch.as_tensor(y, device=given.device) for y in steps]
    return given.masked(torch.stack(list(steps)))
