"""The path of every call: find its kind, prepared once, and replay that.

    module, function or operator -> prepared call -> one autograd node -> backend -> kernels

What is not an ordinary eager call on ordinary tensors leaves through `detour.py`.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.nn.utils.rnn import PackedSequence

from rnnfuse.backends import selection
from rnnfuse.backends.selection import current
from rnnfuse.cells import Cell, Parameters
from rnnfuse.layer import BackendUnavailable, Batch
from rnnfuse.layer.options import STEP, CallOptions
from rnnfuse.layer.quantised import is_quantised
from rnnfuse.layer.tensors import describe
from rnnfuse.runtime import detour, precision
from rnnfuse.runtime import spec as call_spec
from rnnfuse.runtime.autograd import node
from rnnfuse.runtime.baseline.modules import Baseline, baseline_of
from rnnfuse.runtime.inputs import Lengths, Sequences
from rnnfuse.runtime.prepared import PreparedCall
from rnnfuse.torch_private import (
    any_requires_grad,
    is_any_autocast_enabled,
    is_compiling_in_process,
    is_plain_mode,
    is_profiling,
    outside_graph,
    profiler_event,
)


class _NoKernel:
    """A kind of call that leaves through the door. Once PyTorch has taken it, it always will."""

    declined = False


_MOST_PREPARED = 512
_prepared: dict[tuple[Any, ...], tuple[PreparedCall | _NoKernel, Baseline | None]] = {}


def run(
    cell: Cell,
    options: CallOptions,
    input: Sequences,
    state: Sequence[Tensor] | None,
    parameters: Parameters,
    lengths: Lengths | None = None,
    resets: Tensor | None = None,
    may_decline: bool = False,
    kernels_won: bool = False,
) -> Any:
    """A tuple: the sequences that `options` asks for, then the final state.

    With `may_decline`, `None` where PyTorch's own implementation should run instead.
    `kernels_won` says that the caller has compared them with a cuDNN baseline of its own.
    """
    if not is_plain_mode() or current.stand_in is not None:
        if is_compiling_in_process() and is_quantised(parameters):  # no operator takes its matrices
            return _outside_graph(cell, options, input, state, parameters, lengths, resets)
        given = input, state, parameters, lengths, resets
        return detour.run(cell, options, *given, may_decline, kernels_won=kernels_won)
    x: Any = input
    ragged: Any = None
    layout = autocast = None
    if type(input) is not Tensor or lengths is not None or resets is not None:
        x, ragged = input.data if isinstance(input, PackedSequence) else input, True
    tensors: list[Any] = [x, *parameters] if state is None else [x, *state, *parameters]
    if is_any_autocast_enabled():
        autocast = precision.autocast(
            cell, options is STEP, tensors, len(tensors) - len(parameters)
        )
    tensor_key = describe(tensors, -1 if options is STEP else 1 if options.batch_first else 0)
    if tensor_key is None or x is None:
        return detour.run(cell, options, input, state, parameters, lengths, resets, may_decline)
    if ragged:
        layout = call_spec.locate(cell, options, input, lengths, resets)
        if describe(layout.batch[3:], -1) is None:  # the operators check what Python could not read
            return detour.run(cell, options, input, state, parameters, lengths, resets, may_decline)
        ragged = layout.batch.size, x is input, lengths is None, resets is None
    tf32 = x.is_cuda and precision.allows_tf32(cell.like_torch and options is not STEP)
    split = None if state is None else len(parameters)
    key = cell, options, tensor_key, split, ragged, autocast, tf32, current.forced, kernels_won
    prepared = _prepared.get(key)
    try:
        if prepared is None:
            batch = (layout or call_spec.locate(cell, options, input, None, None)).batch
            first, stateless = len(tensors) - len(parameters), state is None
            checked = call_spec.check(cell, options, batch, tensors, first, stateless, autocast)
            prepared = _prepare(checked, batch, tensors, bool(tensor_key[0]), kernels_won)
            prepared = _prepared.setdefault(key, prepared)
        call, baseline = prepared
        if isinstance(call, _NoKernel):
            if may_decline and call.declined:
                return None
            given = input, state, parameters, lengths, resets
            results = detour.run(cell, options, *given, may_decline)
            call.declined |= results is None
            return results
        if baseline and (served := baseline.run_if_faster(layout, tensors)):
            results = served
        elif is_grad_enabled() and any_requires_grad(*tensors):
            apply = node.apply_quantised if call.quantised else node.apply
            results = apply(call, layout or call.locate(x), *tensors)
        elif is_profiling():
            with profiler_event(f"rnnfuse::{cell.name}"):
                results = call.forward(layout, tensors)
        else:
            results = call.forward(layout, tensors)
    except BackendUnavailable as reason:
        if current.forced:
            raise
        given = input, state, parameters, lengths, resets
        return detour.run(cell, options, *given, may_decline, str(reason))
    return results if x is input else detour.repacked(results, input, cell.states)


def _prepare(
    checked: call_spec.CallSpec,
    batch: Batch,
    tensors: list[Any],
    needs_copy: bool,
    kernels_won: bool,
) -> tuple[PreparedCall | _NoKernel, Baseline | None]:
    if len(_prepared) >= _MOST_PREPARED:
        _prepared.clear()
    backend = selection.choose(tensors[0])
    if backend == selection.REFERENCE or batch.size == 0:
        return _NoKernel(), None
    call = PreparedCall(checked, batch, tensors, backend, needs_copy)
    if kernels_won:
        return call, None
    baseline = baseline_of(call, batch.steps)
    detour.log.debug("%s", baseline.comparisons if baseline else call)
    return call, baseline


_outside_graph = outside_graph(run)
