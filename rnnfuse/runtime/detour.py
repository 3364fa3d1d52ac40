"""The one door for a call that is not replayed: to the operators, to a file, or to the fallback."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rnnfuse import torch_private
from rnnfuse.backends import selection, stock
from rnnfuse.backends.selection import REFERENCE, StandIn, current
from rnnfuse.cells import Cell, Parameters
from rnnfuse.cells.cell import CalledCell
from rnnfuse.layer import Batch, Layer, Results, loop
from rnnfuse.layer.options import CallOptions
from rnnfuse.layer.quantised import NO_EXPORT, dequantised, is_quantised
from rnnfuse.runtime import checks, composed, precision
from rnnfuse.runtime import spec as call_spec
from rnnfuse.runtime.autograd import transformable
from rnnfuse.runtime.baseline.modules import baseline_of
from rnnfuse.runtime.inputs import Lengths, Sequences
from rnnfuse.runtime.prepared import PreparedCall
from rnnfuse.runtime.spec import CallSpec

log = logging.getLogger("rnnfuse")

_FILE = "a traced or exported model holds PyTorch's own operators"
_FORWARD_MODE = "forward-mode derivatives come from the reference cells"


def run(
    cell: Cell,
    options: CallOptions,
    input: Sequences,
    state: Sequence[Tensor] | None,
    parameters: Parameters,
    lengths: Lengths | None,
    resets: Tensor | None,
    may_decline: bool,
    reason: str | None = None,
    kernels_won: bool = False,
) -> Any:
    """Takes and returns what `dispatch.run` does. A `reason` is why no kernel can run."""
    x: Any = input.data if isinstance(input, PackedSequence) else input
    tensors: list[Any] = [x, *(() if state is None else state), *parameters]
    first, is_step = len(tensors) - len(parameters), options.returns == "step"
    in_stock = cell.stock is not None and options.is_stock and lengths is None and resets is None
    in_stock = in_stock and current.forced != REFERENCE and not is_quantised(parameters)
    to_file, foreign = is_writing_file(), _foreign(tensors, first)
    if is_quantised(parameters) and (to_file or torch.compiler.is_compiling()):
        raise NotImplementedError(NO_EXPORT)
    if foreign and in_stock and may_decline:  # even its shape may not be ours to read
        return decline(cell, foreign)

    with torch_private.untraced() if to_file else nullcontext():
        layout = call_spec.locate(cell, options, input, lengths, resets)
        autocast = precision.autocast(cell, is_step, tensors, first)
        checked = call_spec.check(
            cell, options, layout.batch, tensors, first, state is None, autocast
        )
    # Only our layers take a float32 state in 16 bits, and return autocast's dtype whatever it is.
    one_dtype = all(part.dtype == x.dtype for part in (() if state is None else state))
    alike = in_stock and one_dtype and (autocast is None or is_step)
    reason = reason or (_FILE if to_file else foreign)
    reason = reason or _why_no_kernel(tensors[0], layout.batch, in_stock, alike, is_step)
    if reason and (in_stock or to_file):
        decline(cell, reason)
        # The ONNX exporters would freeze the length of a stock layer.
        for_onnx = to_file and torch.onnx.is_in_onnx_export()
        if in_stock and may_decline and one_dtype and not for_onnx:
            return None
    if to_file:
        export = import_module("rnnfuse.export.recording")
        results = export.run(
            cell, options, checked.widths, input, state, parameters, lengths, resets
        )
    elif reason and in_stock:
        results = stock.run(cell, options, checked.widths, input, state, parameters)
    else:
        if current.stand_in is not None and not (reason or kernels_won):
            _note_baseline(current.stand_in, checked, layout.batch, tensors)
        run_layer = _layer_function(tensors[0], layout.batch, options, reason, foreign is not None)
        if is_quantised(parameters) and current.stand_in is None:  # no operator takes its matrices
            tensors = dequantised(tensors)
        results = composed.run(checked, layout, tensors, run_layer)
    return repacked(results, input, cell.states) if isinstance(input, PackedSequence) else results


def run_steps(
    cell: CalledCell,
    options: CallOptions,
    input: Sequences,
    state: Sequence[Tensor] | None,
    steps: Sequence[Callable[..., Sequence[Tensor]]],
    sizes: tuple[int, int],
    lengths: Lengths | None,
    resets: Tensor | None,
    reason: str,
    reported: set[str],
    fuse: Callable[[Layer, Callable[[Layer], Results]], Results] | None = None,
) -> Any:
    """`run` with a function of x, the state and the dropout mask for each layer and direction.

    `sizes` are the widths of the input and the state. `reported` keeps what has been warned of.
    `fuse` takes each layer first, with the function that would run it.
    """
    if fuse is None:
        selection.refuse_forced(reason)
    if is_writing_file() and options.returns != "step":
        raise NotImplementedError(f"an export would be unrolled to this length: {reason}")
    x: Any = input.data if isinstance(input, PackedSequence) else input
    tensors: list[Any] = [x, *(() if state is None else state), *steps]
    first, widths = len(tensors) - len(steps), [sizes[1]] * cell.states
    with torch_private.untraced() if is_writing_file() else nullcontext():
        layout = call_spec.locate(cell, options, input, lengths, resets)
        autocast = precision.autocast(cell, options.returns == "step", tensors, first)
        checks.check_width(x, sizes[0])
        checked = call_spec.check(
            cell, options, layout.batch, tensors, first, state is None, autocast, widths
        )

    def in_a_loop(layer: Layer) -> Results:
        return _layer_function(tensors[0], layout.batch, options, reason, True, reported)(layer)

    run_layer = in_a_loop if fuse is None else lambda layer: fuse(layer, in_a_loop)
    results = composed.run(checked, layout, tensors, run_layer)
    return repacked(results, input, cell.states) if isinstance(input, PackedSequence) else results


def is_writing_file() -> bool:
    """Whether `torch.jit.trace` or an ONNX exporter is recording this call."""
    if torch.compiler.is_compiling():
        return not torch.compiler.is_dynamo_compiling() and torch.onnx.is_in_onnx_export()
    return torch_private.is_tracing()


def repacked(results: Sequence[Any], like: Any, states: int) -> tuple[Any, ...]:
    packed = list(results)
    for k in range(len(results) - states):
        packed[k] = PackedSequence(results[k], *like[1:])
    return tuple(packed)


def decline(cell: Cell, reason: str) -> None:
    """Before PyTorch's own operator runs a call."""
    selection.refuse_forced(reason)
    if current.stand_in is not None:
        current.stand_in.note(f"{cell.name}: PyTorch's own operator ({reason})")
    elif not torch.compiler.is_compiling():
        log.debug("not fused: %s, on PyTorch's own operator (%s)", cell.name, reason)


def _note_baseline(
    stand_in: StandIn, checked: CallSpec, batch: Batch, tensors: Sequence[Any]
) -> None:
    if selection.choose(tensors[0]) == selection.GPU:
        call = PreparedCall(checked, batch, tensors, selection.GPU, False)
        if baseline := baseline_of(call, batch.steps):
            choice = baseline.comparisons.explain(batch.steps)
            stand_in.note(f"{checked.cell.name}, the whole call: {choice}")


def _foreign(tensors: Sequence[Any], first_parameter: int) -> str | None:
    """What, if anything, gives PyTorch's operators a meaning that a kernel would not know."""
    for k, value in enumerate(tensors):
        what = "a weight" if k >= first_parameter else "the input or the state"
        if isinstance(value, Tensor) and torch_private.intercepts(value, k >= first_parameter):
            return f"{what} is a {type(value).__name__}"
        if isinstance(value, Tensor) and (value.layout != torch.strided or value.is_nested):
            return f"{what} is not a dense tensor"
    return None


def _why_no_kernel(
    x: Tensor, batch: Batch, in_stock: bool, alike: bool, is_step: bool
) -> str | None:
    backend = selection.choose(x)
    if backend == REFERENCE:
        return None if current.forced else selection.why_no_kernel(x)
    if in_stock and not current.forced and batch.size == 0:
        return "the batch is empty"
    if torch_private.is_functionalising():
        return "torch.func.functionalize cannot take an autograd Function"
    if in_stock and is_step and backend == selection.GPU and torch.compiler.is_compiling():
        return "a compiler fuses a single step with what surrounds it"
    # Such a mode may count or rewrite operators, and knows those of a stock layer.
    if alike and not current.forced and torch_private.is_watched_by_a_mode():
        return "a dispatch mode is at work"
    return None


def _layer_function(
    x: Tensor,
    batch: Batch,
    options: CallOptions,
    reason: str | None,
    foreign: bool,
    reported: set[str] | None = None,
) -> Callable[[Layer], Results]:
    if current.stand_in is not None:
        return partial(current.stand_in.run, reason=reason)
    backend = selection.choose(x)
    if current.forced == REFERENCE or batch.size == 0:
        return loop.run
    reason = reason or (_FORWARD_MODE if torch_private.is_forward_mode() else None)
    if reason:
        selection.drop_to_loop(reason, x, reported)
        if not torch.compiler.is_compiling():
            log.debug("not fused: a Python loop (%s)", reason)
        return loop.run if foreign else loop.run_widened
    if not current.forced and torch_private.is_counting_flops():
        return loop.run  # it knows only PyTorch's operators, and speed is not its business
    if torch_private.is_under_torch_func() and not current.forced and batch.steps == 1:
        return loop.run_widened  # `vmap` batches this, where a kernel would take slice by slice
    return partial(transformable.run_layer, backend=backend, recompute=options.recompute)
