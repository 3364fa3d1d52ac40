"""Decides where a call runs, and why. Nothing here runs a layer, warns or keeps state.

`dispatch.py` acts on the answer, and `reporting.py` passes it on to the user.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from rnnfuse import torch_private
from rnnfuse.backends import selection, stock
from rnnfuse.backends.selection import GPU, REFERENCE
from rnnfuse.layer import Batch, Layer, LayerSpec
from rnnfuse.layer.quantised import is_quantised
from rnnfuse.runtime.spec import Call, CheckedCall

Target = Literal[
    "kernels",  # a prepared call, with one autograd node; on a GPU, once it has beaten cuDNN
    "operator",  # the kernels behind a registered operator, which compilers and transforms see
    "stock",  # PyTorch's own operator
    "export",  # operators that a TorchScript or ONNX file can hold
    "loop",  # the reference step, in a Python loop
]

_WRITING_FILE = "a traced or exported model holds PyTorch's own operators"
_EMPTY = "the batch is empty"


class Route(NamedTuple):
    target: Target
    reason: str
    backend: str = REFERENCE  # whose kernels run
    is_fallback: bool = False  # the kernels cannot take the call, so a forced backend must raise
    widened: bool = False  # a loop carries a 16-bit state in float32, as the kernels do


class Modes(NamedTuple):
    """What is at work around a call."""

    forced: str | None = None  # by `rnnfuse.backend`
    compiling: bool = False
    writing: Literal["trace", "onnx"] | None = None
    torch_func: bool = False
    functionalising: bool = False
    forward_ad: bool = False
    dispatch_mode: bool = False
    counting_flops: bool = False


def current_modes() -> Modes:
    return Modes(
        forced=selection.current.forced,
        compiling=torch.compiler.is_compiling(),
        writing=_file_being_written(),
        torch_func=torch_private.is_under_torch_func(),
        functionalising=torch_private.is_functionalising(),
        forward_ad=torch_private.is_forward_mode(),
        dispatch_mode=torch_private.is_watched_by_a_mode(),
        counting_flops=torch_private.is_counting_flops(),
    )


def route(
    call: Call, checked: CheckedCall, modes: Modes, *, is_eager: bool, failure: str | None = None
) -> Route:
    """Where a call runs.

    Args:
        is_eager: whether no mode is at work, and every tensor is a plain one with memory.
        failure: why the kernels, once chosen, turned out to be unavailable.
    """
    x, batch = checked.tensors[0], checked.layout.batch
    in_stock = modes.forced != REFERENCE and _torch_nn_has(call)
    if modes.writing:
        # The ONNX exporters would freeze the length of a stock layer.
        is_stock = in_stock and modes.writing == "trace"
        return Route("stock" if is_stock else "export", _WRITING_FILE, is_fallback=True)

    backend = selection.choose(x)
    unusual = _unusual_tensor(checked.tensors, checked.spec.first_parameter)
    reason = failure or unusual or _why_no_kernel(x, backend, modes)
    if in_stock and (why := reason or _why_stock_is_better(call, checked, backend, modes)):
        return fall_back_to_stock(why)

    if modes.forward_ad and not reason:
        reason = "forward-mode derivatives come from the reference cells"
    if reason or modes.forced == REFERENCE or batch.size == 0:
        # A tensor subclass may not survive a cast.
        return fall_back_to_loop(reason or "", batch, modes, widened=not unusual)
    if modes.counting_flops and not modes.forced:
        return Route("loop", "the FLOP counter knows only PyTorch's operators")
    if modes.torch_func and not modes.forced and batch.steps == 1:
        reason = "`vmap` batches a single step, where a kernel would take it slice by slice"
        return Route("loop", reason, widened=True)

    reason = _forced_by(backend) if modes.forced else f"the default on {x.device.type}"
    return Route("kernels" if is_eager else "operator", reason, backend)


def fall_back_to_stock(reason: str) -> Route:
    return Route("stock", reason, is_fallback=True)


def fall_back_to_loop(reason: str, batch: Batch, modes: Modes, *, widened: bool) -> Route:
    """It is no fallback if the user asked for the loop, or if there is nothing to compute."""
    if modes.forced == REFERENCE:
        return Route("loop", reason or _forced_by(REFERENCE))
    if batch.size == 0:
        return Route("loop", _EMPTY)
    return Route("loop", reason, is_fallback=True, widened=widened)


def operator_runs_on_stock(layer: Layer, backend: str, recompute: bool) -> bool:
    """Whether the registered operator, once it runs, hands its layer to PyTorch's own.

    On a GPU, a layer that cuDNN can take is cuDNN's, unless a backend is forced. The rule uses no
    timing, so that forward and backward get the same answer.
    """
    if backend == selection.STOCK:
        return True
    if backend == REFERENCE:
        return not selection.current.forced and stock.can_run([LayerSpec.of(layer)])
    if backend != GPU or recompute or not stock.can_run([LayerSpec.of(layer)]):
        return False
    gates = layer.directions * layer.cell.inputs * layer.hidden
    return layer.batch.steps <= stock.most_steps(layer.batch.size, layer.x.shape[1], gates)


def _torch_nn_has(call: Call) -> bool:
    if call.lengths is not None or call.resets is not None or is_quantised(call.parameters):
        return False
    return call.cell.stock is not None and call.options.is_stock


def _unusual_tensor(tensors: Sequence[object], first_parameter: int) -> str | None:
    """What, if anything, gives PyTorch's operators a meaning that a kernel would not know."""
    for place, value in enumerate(tensors):
        if not isinstance(value, Tensor):
            continue
        is_weight = place >= first_parameter
        what = "a weight" if is_weight else "the input or the state"
        if torch_private.intercepts(value, is_weight):
            return f"{what} is a {type(value).__name__}"
        if value.layout != torch.strided or value.is_nested:
            return f"{what} is not a dense tensor"
    return None


def _why_no_kernel(x: Tensor, backend: str, modes: Modes) -> str | None:
    if backend == REFERENCE:
        return None if modes.forced else selection.why_no_kernel(x)
    if modes.functionalising:
        return "torch.func.functionalize cannot take an autograd Function"
    return None


def _why_stock_is_better(
    call: Call, checked: CheckedCall, backend: str, modes: Modes
) -> str | None:
    """For a call that both the kernels and PyTorch's own operator can take."""
    if modes.forced:
        return None
    if checked.layout.batch.size == 0:
        return _EMPTY
    if modes.compiling and backend == GPU and call.options.is_step:
        return "a compiler fuses a single step with what surrounds it"
    # Such a mode may count or rewrite operators, and knows those of a stock layer.
    if modes.dispatch_mode and _has_stock_dtypes(call, checked):
        return "a dispatch mode is at work"
    return None


def _has_stock_dtypes(call: Call, checked: CheckedCall) -> bool:
    """Only our layers take a float32 state in 16 bits, and always return autocast's dtype."""
    x = call.input if isinstance(call.input, Tensor) else call.input.data
    has_one_dtype = call.state is None or all(part.dtype == x.dtype for part in call.state)
    return has_one_dtype and (call.options.is_step or not checked.spec.autocast)


def _forced_by(backend: str) -> str:
    return f'forced by rnnfuse.backend("{backend}")'


def _file_being_written() -> Literal["trace", "onnx"] | None:
    if torch.compiler.is_compiling():
        is_onnx = not torch.compiler.is_dynamo_compiling() and torch.onnx.is_in_onnx_export()
        return "onnx" if is_onnx else None
    if not torch_private.is_tracing():
        return None
    return "onnx" if torch.onnx.is_in_onnx_export() else "trace"
