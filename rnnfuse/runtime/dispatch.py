"""Runs a call of a layer or a cell: checks it, asks `routing.route` where it goes, and sends it.

    module, function or operator -> prepared call -> one autograd node -> backend -> kernels

An ordinary eager call does the checking and routing once for its *signature*: its options, and its
tensors' shapes, dtypes and devices. The length is left out, so a new one reuses the cached call.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled
from torch.nn.utils.rnn import PackedSequence

from rnnfuse.backends import selection, stock
from rnnfuse.cells import Cell, Parameters
from rnnfuse.layer import BackendUnavailable, Layer, Results, loop
from rnnfuse.layer.options import STEP, CallOptions
from rnnfuse.layer.quantised import NO_EXPORT, dequantised, is_quantised
from rnnfuse.layer.tensors import describe, needs_copy
from rnnfuse.runtime import composed, precision, reporting, routing
from rnnfuse.runtime.autograd import node, transformable
from rnnfuse.runtime.baseline.modules import Baseline, baseline_of
from rnnfuse.runtime.inputs import Lengths, Sequences
from rnnfuse.runtime.prepared import PreparedCall
from rnnfuse.runtime.routing import Route
from rnnfuse.runtime.spec import (
    BatchLayout,
    Call,
    CallSpec,
    CheckedCall,
    check,
    layout_of,
    packed_like,
)
from rnnfuse.torch_private import (
    any_requires_grad,
    is_any_autocast_enabled,
    is_compiling_in_process,
    is_plain_mode,
    is_profiling,
    outside_graph,
    profiler_event,
)

# The sequences that the options ask for, then the final state. A sequence may be packed.
CallResults = tuple[Any, ...]


class _Cached(NamedTuple):
    """What the first call of a signature has settled."""

    route: Route
    spec: CallSpec
    prepared: PreparedCall | None = None  # if the route leads to the kernels
    baseline: Baseline | None = None  # if those have to beat cuDNN


_MOST_PREPARED = 512
_prepared: dict[Hashable, _Cached] = {}


def run(
    cell: Cell,
    options: CallOptions,
    input: Sequences,
    state: Sequence[Tensor] | None,
    parameters: Parameters,
    lengths: Lengths | None = None,
    resets: Tensor | None = None,
    skip_cudnn: bool = False,
) -> CallResults:
    """Runs a stack of layers, or one step of a cell. The first seven arguments make a `Call`.

    `skip_cudnn` says that the caller has already chosen the kernels over cuDNN.
    """
    arguments = cell, options, input, state, parameters, lengths, resets  # of a `Call`
    if not is_plain_mode():
        if is_compiling_in_process() and is_quantised(parameters):  # no operator takes its matrices
            return _run_outside_graph(*arguments)
        return _run_uncached(Call(*arguments))
    if reporting.current.dry_run is not None:
        return _run_uncached(Call(*arguments), is_eager=True, skip_cudnn=skip_cudnn)

    # Work out the signature. This is on the path of every step of a cell, so it stays inline.
    is_step = options is STEP
    is_dense = type(input) is Tensor and lengths is None and resets is None
    x: Any = input.data if not is_dense and isinstance(input, PackedSequence) else input
    tensors: list[Any] = [x, *parameters] if state is None else [x, *state, *parameters]
    autocast = layout = ragged = None
    if is_any_autocast_enabled():
        autocast = precision.autocast(cell, is_step, tensors, len(tensors) - len(parameters))
    tensor_key = describe(tensors, -1 if is_step else 1 if options.batch_first else 0)
    if tensor_key is None or x is None:
        return _run_uncached(Call(*arguments))
    if not is_dense:
        layout = layout_of(cell, options, input, lengths, resets)
        if (
            describe(layout.batch.tensors, -1) is None
        ):  # the operators check what Python cannot read
            return _run_uncached(Call(*arguments))
        ragged = layout.batch.size, x is input, lengths is None, resets is None
    tf32 = x.is_cuda and precision.allows_tf32(cell.like_torch and not is_step)
    split = None if state is None else len(parameters)
    forced = selection.current.forced
    signature = cell, options, tensor_key, split, ragged, autocast, tf32, forced, skip_cudnn

    try:
        cached = _prepared.get(signature)
        if cached is None:
            cached = _first_call(Call(*arguments), tensor_key, skip_cudnn)
            cached = _prepared.setdefault(signature, cached)
        route, spec, prepared, baseline = cached
        if prepared is not None:
            results = _run_prepared(prepared, baseline, layout, tensors)
        elif route.target == "stock":
            results = stock.run(cell, options, spec.widths, input, state, parameters)
        else:
            return _run_uncached(Call(*arguments))
    except BackendUnavailable as failure:
        if forced:
            raise
        return _run_uncached(Call(*arguments), failure=str(failure))
    return results if x is input else packed_like(results, input, cell.states)  # type: ignore[arg-type]


_run_outside_graph = outside_graph(run)


def _first_call(call: Call, tensor_key: bytes, skip_cudnn: bool) -> _Cached:
    """Checks and routes a new signature, and prepares its call if the kernels take it."""
    if len(_prepared) >= _MOST_PREPARED:
        _prepared.clear()
    checked = check(call)
    modes = routing.Modes(forced=selection.current.forced)
    route = routing.route(call, checked, modes, is_eager=True)
    reporting.report(call.cell.name, route, checked.tensors[0])
    if route.target != "kernels":
        return _Cached(route, checked.spec)
    prepared = PreparedCall(checked, route.backend, needs_copy=needs_copy(tensor_key))
    if skip_cudnn:
        return _Cached(route, checked.spec, prepared)
    baseline = baseline_of(prepared, checked.layout.batch.steps)
    reporting.log.debug("%s", baseline.comparisons if baseline else prepared)
    return _Cached(route, checked.spec, prepared, baseline)


def _run_prepared(
    prepared: PreparedCall,
    baseline: Baseline | None,
    layout: BatchLayout | None,
    tensors: list[Any],
) -> tuple[Tensor, ...]:
    """Runs the baseline if that is faster, and else the kernels, in an autograd node if needed.

    A call with no packing, lengths or resets comes without a `layout`.
    """
    requires_grad = is_grad_enabled() and any_requires_grad(*tensors)
    if baseline is not None:
        layout = layout or prepared.dense_layout(tensors[0])
        if baseline.is_faster(layout.batch.steps, requires_grad):
            return baseline.run(layout, tensors, requires_grad)
    if requires_grad:
        apply = node.apply_quantised if prepared.quantised else node.apply
        return apply(prepared, layout or prepared.dense_layout(tensors[0]), *tensors)
    if is_profiling():
        with profiler_event(f"rnnfuse::{prepared.spec.cell.name}"):
            return prepared.forward(layout, tensors)
    return prepared.forward(layout, tensors)


def _run_uncached(
    call: Call, *, is_eager: bool = False, failure: str | None = None, skip_cudnn: bool = False
) -> CallResults:
    """Checks and routes a call afresh. Compilers trace this function."""
    modes = routing.current_modes()
    if is_quantised(call.parameters) and (modes.writing or modes.compiling):
        raise NotImplementedError(NO_EXPORT)
    checked = check(call)
    route = routing.route(call, checked, modes, is_eager=is_eager, failure=failure)
    reporting.report(call.cell.name, route, checked.tensors[0])

    cell, options, input, state, parameters, lengths, resets = call
    widths = checked.spec.widths
    if route.target == "stock":
        results = stock.run(cell, options, widths, input, state, parameters)
    elif route.target == "export":
        recording = import_module("rnnfuse.export.recording")
        results = recording.run(cell, options, widths, input, state, parameters, lengths, resets)
    else:
        if route.target == "kernels" and not skip_cudnn:  # only a dry run comes here with those
            _note_baseline(checked, route)
        if is_quantised(parameters) and reporting.current.dry_run is None:
            checked = checked._replace(tensors=dequantised(checked.tensors))
        results = composed.run(checked, layer_function(route, options))
    if isinstance(input, PackedSequence):
        return packed_like(results, input, cell.states)
    return results


def layer_function(route: Route, options: CallOptions) -> Callable[[Layer], Results]:
    """What runs each layer of a call that goes layer by layer."""
    if reporting.current.dry_run is not None:
        return partial(reporting.current.dry_run.skip, route=route)
    if route.target == "loop":
        return loop.run_widened if route.widened else loop.run
    return partial(transformable.run_layer, backend=route.backend, recompute=options.recompute)


def _note_baseline(checked: CheckedCall, route: Route) -> None:
    if route.backend != selection.GPU:
        return
    steps = checked.layout.batch.steps
    if baseline := baseline_of(PreparedCall(checked, route.backend), steps):
        choice = baseline.comparisons.explain(steps)
        reporting.note(f"{checked.spec.cell.name}, the whole call: {choice}")
