"""A layer run a window of time after another, which bounds the memory that it needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnfuse import _cpu
from rnnfuse.cells import Parameters
from rnnfuse.layer import Backend, Batch, Kernels, Layer, LayerSpec, state_dtype
from rnnfuse.layer.contract import Optionals
from rnnfuse.torch_private import add_to_each

# A fixed number, so that the tape's shape does not depend on the length.
_CHECKPOINTS = 16
_SHORTEST_RECOMPUTED = 16
# Inference is split where one sequence tensor would outgrow this many float32 values.
_CPU_WINDOW_VALUES, _GPU_WINDOW_VALUES = 8 << 20, 32 << 20


def inference_steps(size: int, width: int, on_cpu: bool) -> int:
    """How many steps of this width inference takes at a time."""
    values = _CPU_WINDOW_VALUES if on_cpu else _GPU_WINDOW_VALUES
    return max(1, values // max(1, size * width))


def split(
    batch: Batch, steps: int, tensors: Optionals, direction: int | None = None
) -> list[tuple[Any, ...]]:
    """For each window of at most `steps`: its batch, then its view of each per-step tensor.

    With a `direction`, the batch has the restarts of that one alone.
    """
    size, batch_first, sizes = batch.size, batch.batch_first, batch.batch_sizes
    lengths, restarts = batch.lengths, batch.restarts
    if restarts is not None and direction is not None:
        restarts = restarts[:, direction : direction + 1]
    windows, row = [], 0
    for start in range(0, batch.steps, steps):
        count = min(steps, batch.steps - start)
        part = None if sizes is None else sizes[start : start + count]
        rows = count * size if part is None else int(part.sum())
        views: list[Any] = []
        for tensor in (restarts, *tensors):
            if tensor is not None and part is not None:
                tensor = tensor[row : row + rows]
            elif tensor is not None:
                shape = (size, batch.steps) if batch_first else (batch.steps, size)
                tensor = tensor.view(*shape, -1).narrow(int(batch_first), start, count)
            views.append(tensor)
        left = None if lengths is None else (lengths - start).clamp_(0, count)
        marks = None if restarts is None else views[0].flatten(0, -2).contiguous()
        windows.append((Batch(count, size, batch_first, part, left, marks), *views[1:]))
        row += rows
    return windows


def prefer_huge_pages(tensors: Optionals) -> None:
    """For what is filled a window at a time. Small pages would fault for a tenth of the time."""
    for tensor in tensors:
        if tensor is not None and tensor.is_cpu:
            _cpu.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)


@dataclass(frozen=True)
class Windowed(Backend):
    """A backend whose tape is the state entering each window. Backward recomputes the rest."""

    inner: Backend
    steps: int | None = None  # of a window in inference; the default suits training

    def prepare(self, spec: LayerSpec) -> "_WindowedKernels":
        return _WindowedKernels(self.inner, spec, self.steps)

    def explain(self, layer: Layer) -> str:
        return f"{self.inner.explain(layer)}, recomputing in backward"

    def empty_tape(self, layer: Layer) -> list[Tensor]:
        return [state.new_empty(_CHECKPOINTS, *state.shape) for state in layer.initial]


class _Direction(NamedTuple):
    kernels: Kernels
    parameters: slice  # of the layer's
    order: int  # in which it visits the windows: 1 or -1


class _WindowedKernels:
    """The directions visit the windows in opposite orders, so each is a layer of its own."""

    def __init__(self, inner: Backend, spec: LayerSpec, steps: int | None) -> None:
        self._spec, self._steps, each = spec, steps, len(spec.cell.names)
        self._widths = spec.cell.state_widths(spec.hidden, spec.output_width)
        self._carried = {"dtype": state_dtype(spec.dtype), "device": spec.device}
        self._directions: list[_Direction] = []
        spec = spec._replace(recomputed=steps is None)
        for d in range(spec.directions):
            ours, reverse = slice(d * each, (d + 1) * each), spec.reverse != (d == 1)
            one = spec._replace(directions=1, first=0, present=spec.present[ours], reverse=reverse)
            self._directions.append(_Direction(inner.prepare(one), ours, -1 if reverse else 1))

    def forward(
        self,
        batch: Batch,
        x: Tensor,
        parameters: Parameters,
        dropout_mask: Tensor | None,
        initial: Sequence[Tensor],
        final: Sequence[Tensor],
        sequences: Sequence[Tensor],
        save: bool,
    ) -> Sequence[Tensor]:
        spec, tape = self._spec, []
        # In inference two places take turns.
        places = _CHECKPOINTS if save else 2
        for width, value in zip(self._widths, spec.cell.initial, strict=True):
            shape = places, spec.directions, spec.size, width
            tape.append(torch.full(shape, value, **self._carried))  # type: ignore[call-overload]
        prefer_huge_pages(sequences)
        for d, (kernels, own_parameters, order) in enumerate(self._directions):
            states, (mask, *ends), windows = self._of_direction(
                d, batch, tape, [dropout_mask, *final, *initial], [x], sequences
            )
            for entering, given in zip(states[0], ends[len(final) :], strict=False):
                entering.copy_(given)
            for n, (window, rows, *written) in enumerate(windows[::order]):
                last = n == len(windows) - 1
                leaving = ends[: len(final)] if last else states[(n + 1) % places]
                entering = states[n % places]
                kernels.forward(
                    window,
                    rows,
                    parameters[own_parameters],
                    mask,
                    entering,
                    leaving,
                    written,
                    False,
                )
        return tape if save else ()

    def backward(
        self,
        batch: Batch,
        x: Tensor,
        parameters: Parameters,
        dropout_mask: Tensor | None,
        tape: Sequence[Tensor],
        grad_sequences: Optionals,
        grad_final: Optionals,
        grad_initial: Sequence[Tensor],
        grad_x: Tensor | None,
        requires_grad: bool,
    ) -> Parameters:
        weight_grads: list[Tensor | None] = []
        prefer_huge_pages([grad_x])
        for d, (kernels, own_parameters, order) in enumerate(self._directions):
            states, (mask, *ends), windows = self._of_direction(
                d,
                batch,
                tape,
                [dropout_mask, *grad_final, *grad_initial],
                [x, grad_x],
                grad_sequences,
            )
            carried, result = ends[: len(tape)], ends[len(tape) :]
            totals: list[Tensor] = []
            for n, (window, rows, grad, *upstream) in reversed(list(enumerate(windows[::order]))):
                inputs = window, rows, parameters[own_parameters], mask
                passed = list(map(torch.empty_like, result)) if n else result
                unused = []
                for width in self._widths[: len(upstream)]:
                    unused.append(rows.new_empty(*rows.shape[:-1], width))
                # Forward again over this window alone, for the tape that backward needs.
                window_tape = kernels.forward(*inputs, states[n], passed, unused, True)
                # The second direction's gradient of x is added to the first's.
                share = rows.new_empty(rows.shape) if d and grad is not None else grad
                shares = kernels.backward(
                    *inputs, window_tape, upstream, carried, passed, share, requires_grad
                )
                if share is not grad:
                    grad += share
                # The weights' gradients are summed over the windows in the state's precision.
                carried, summed = passed, []
                for part in shares:
                    if part is not None:
                        summed.append(part if totals else part.to(tape[0].dtype))
                if totals:
                    add_to_each(totals, summed)
                totals = totals or summed
                del window_tape, unused
            for part in shares:
                weight_grads.append(None if part is None else totals.pop(0).to(part.dtype))
        return weight_grads

    def _of_direction(
        self,
        d: int,
        batch: Batch,
        tape: Sequence[Tensor],
        of_stack: Optionals,
        shared: Optionals,
        sequences: Optionals,
    ) -> tuple[list[Any], list[Any], list[tuple[Any, ...]]]:
        """Its state at each checkpoint, its part of the stack's tensors, and its windows."""
        spec, checkpoints, parts, columns = self._spec, [], [], list(shared)
        for saved in tape:
            checkpoints.append(saved[:, d].unbind())
        for whole in of_stack:
            by_layer = None if whole is None else whole.view(-1, spec.size, whole.shape[-1])
            parts.append(None if by_layer is None else by_layer[spec.first + d])
        for both, width in zip(sequences, self._widths, strict=False):
            columns.append(None if both is None else both.narrow(-1, d * width, width))
        steps = self._steps or max(_SHORTEST_RECOMPUTED, -(-batch.steps // _CHECKPOINTS))
        return list(zip(*checkpoints, strict=True)), parts, split(batch, steps, columns, d)
