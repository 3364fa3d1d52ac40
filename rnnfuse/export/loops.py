"""A layer as a loop over the reference step, in forms that exporters keep as a loop.

They cope best with plain tensors, so a step is `step(x, state, weights)`: the states side by side
in one tensor, and the weights in the order of `Cell.without_gaps`. A *masked* step finds
two more columns in `x`, whether a row is live and whether it restarts, and two more weights, the
default state and the recurrent dropout mask.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rnnfuse.cells import Cell
from rnnfuse.export.stacking import LayerFunction, Settings, Tensors, normalised
from rnnfuse.torch_private import scan_operator, script, trace, untraced, without_autocast

_Step = Callable[..., Tensor]
_Loop = Callable[[Tensor, Tensor, Tensors, int], tuple[Tensor, Tensor]]


class _SizelessLayerNorm(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if func is not torch.nn.functional.layer_norm:
            return func(*args, **(kwargs or {}))
        return normalised(args[0], kwargs["eps"]) * kwargs["weight"] + kwargs["bias"]


@cache
def scripted_layer(cell: Cell) -> LayerFunction:
    """A step has no control flow and reads its sizes from its arguments, so any trace serves."""
    hidden, output = 2, 1 if cell.projected else 2
    shapes = dict(zip(cell.names, cell.parameter_shapes(hidden, hidden, output), strict=True))
    step = _joined_step(cell)
    with untraced(), torch.device("cpu"), without_autocast(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the caller has had PyTorch's notices about TorchScript
        weights = [torch.zeros(shapes[name]) for name in _step_names(cell)]
        state = torch.zeros(1, sum(cell.state_widths(hidden, output)))
        extras = [state[0].clone(), torch.zeros(1, output)]
        examples = {
            step: (torch.zeros(1, hidden), state, weights),
            _masked(step): (torch.zeros(1, hidden + 2), state, weights + extras),
        }
        with _SizelessLayerNorm():
            traced = [trace(*pair) for pair in examples.items()]
        plain, masked = (script(_loop(each)) for each in traced)
    return _layer(plain, masked)


def scanned_layer(cell: Cell) -> LayerFunction:
    """For the ONNX exporter that is built on `torch.export`."""
    step = _joined_step(cell)
    return _layer(_scan(step), _scan(_masked(step)))


def _step_names(cell: Cell) -> list[str]:
    """An optional projection comes after these, and is applied before the loop."""
    return [name for name in cell.fields if name not in cell.projection]


def _joined_step(cell: Cell) -> _Step:
    names = _step_names(cell)

    def step(
        x: Tensor, state: Tensor, weights: Tensors, dropout_mask: Tensor | None = None
    ) -> Tensor:
        named = cell.weights_type(**dict(zip(names, weights, strict=True)))
        parts: Sequence[Tensor]
        if cell.projected:
            width = named.weight_hr.size(0)
            parts = state[:, :width], state[:, width:]
        else:
            parts = state.chunk(cell.states, -1)
        return torch.cat(list(cell.step(x, parts, named, dropout_mask)), -1)

    return step


def _masked(step: _Step) -> _Step:
    def masked_step(x: Tensor, state: Tensor, weights: Tensors) -> Tensor:
        live, restarts = x[:, -2:-1] > 0, x[:, -1:] > 0
        entering = torch.where(restarts, weights[-2], state)
        return torch.where(live, step(x[:, :-2], entering, weights[:-2], weights[-1]), state)

    return masked_step


def _loop(step: _Step) -> _Loop:
    def loop(x: Tensor, state: Tensor, weights: Tensors, returned: int) -> tuple[Tensor, Tensor]:
        history: Tensors = []
        for t in range(x.size(0)):
            state = step(x[t], state, weights)
            history.append(state[:, :returned])
        return state, torch.stack(history)

    return loop


def _scan(step: _Step) -> _Loop:
    scan_op = scan_operator()

    def loop(x: Tensor, state: Tensor, weights: Tensors, returned: int) -> tuple[Tensor, Tensor]:
        def body(state: Tensor, x: Tensor, *weights: Tensor) -> Tensors:
            state = step(x, state, weights)
            return [state, state[:, :returned].clone()]

        # Detached, or PyTorch would also derive a backward loop, which fails on a dynamic batch.
        return scan_op(body, [state.detach()], [x.detach()], tuple(w.detach() for w in weights))

    return loop


def _in_order(steps: Tensor, reverse: bool) -> Tensor:
    return steps.flip(0) if reverse else steps


def _masks(x: Tensor, active: Tensor | None, resets: Tensor | None, reverse: bool) -> Tensor:
    ones = torch.ones_like(x[:, :, :1])
    live = ones if active is None else active.to(x.dtype)
    restarts = ones - 1 if resets is None else resets.unsqueeze(2).to(x.dtype) * live
    if reverse:  # this direction meets a boundary at t as it enters t - 1
        restarts = torch.cat([restarts, ones[:1] - 1]).narrow(0, 1, x.size(0))
    return torch.cat([live, restarts], -1)


def _layer(plain_loop: _Loop, masked_loop: _Loop) -> LayerFunction:
    def layer(
        x: Tensor,
        state: Tensors,
        weights: list[Tensors],
        settings: Settings,
        lengths: Tensor | None,
        resets: Tensor | None,
    ) -> tuple[Tensors, Tensors]:
        widths, p = settings.widths, settings.recurrent_dropout
        returned = widths if settings.return_states else widths[:1]
        active: Tensor | None = None
        if lengths is not None:
            times = torch.arange(x.size(0), device=x.device)
            active = (times.unsqueeze(1) < lengths.to(x.device)).unsqueeze(2)
            x = x.masked_fill(~active, 0)
        histories: list[Tensors] = []
        finals: Tensors = []
        for d, given in enumerate(weights):
            reverse, joined = d == 1, torch.cat([part[d] for part in state], -1)
            used, projection = given[: settings.step_weights], given[settings.step_weights :]
            fed = torch.matmul(x, projection[0].t()) + projection[1] if len(projection) > 0 else x
            if active is None and resets is None and p == 0:
                final, history = plain_loop(_in_order(fed, reverse), joined, used, sum(returned))
            else:
                defaults = [x.new_full([w], settings.initial[k]) for k, w in enumerate(widths)]
                dropout_mask = torch.ones_like(state[0][d])
                used += [
                    torch.cat(defaults),
                    torch.dropout(dropout_mask, p, True) if p > 0 else dropout_mask,
                ]
                fed = torch.cat([fed, _masks(fed, active, resets, reverse)], -1)
                final, history = masked_loop(_in_order(fed, reverse), joined, used, sum(returned))
            history = _in_order(history, reverse)
            if active is not None:
                history = history.masked_fill(~active, 0)
            histories.append(list(history.split(returned, -1)))
            finals.append(final)
        sequences = [torch.cat([parts[k] for parts in histories], -1) for k in range(len(returned))]
        return sequences, list(torch.stack(finals).split(widths, -1))

    return layer
