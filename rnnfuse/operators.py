"""`enable` and `disable`: the kernels behind PyTorch's own recurrent operators.

PyTorch composes each of these operators of simpler ones, and has no kernel of its own at the keys
where ours go. Tracers and exporters record the operator before it gets there.

On a GPU, a call goes on to PyTorch untouched until the kernels have been measured to be faster.
"""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rnnfuse import torch_private
from rnnfuse.backends import stock
from rnnfuse.backends.gpu.autotune import BadSetting
from rnnfuse.backends.selection import current
from rnnfuse.cells import CELLS, Cell
from rnnfuse.layer import BackendUnavailable
from rnnfuse.layer.options import STEP, CallOptions
from rnnfuse.layer.tensors import describe
from rnnfuse.layer.values import autocast_dtype
from rnnfuse.runtime import dispatch, reporting, routing
from rnnfuse.runtime.baseline.operators import goes_to_cudnn, kernels_win
from rnnfuse.runtime.dispatch import CallResults
from rnnfuse.runtime.spec import Call
from rnnfuse.torch_private import (
    is_any_autocast_enabled,
    is_plain_mode,
)

# `inference_mode` skips autograd's keys and comes to the last one. A kernel at a device's own key
# would keep exporters from decomposing the operator.
_KEYS = ("AutogradCPU", "AutogradCUDA", "BackendSelect")
_Returned = Tensor | tuple[Tensor, ...]  # by an operator
# By operator, and by whether `h` is narrower than the other states.
_CELLS: dict[tuple[str | None, bool], Cell] = {
    (cell.stock, cell.projected): cell for cell in CELLS.values() if cell.stock
}
_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Enabled:
    """What `enable` returns. As a context manager, it takes back that one call when it ends."""

    def __enter__(self) -> "Enabled":
        return self

    def __exit__(self, *_: object) -> None:
        with _lock:
            _requests.discard(self)
            if not _requests:
                disable()


_lock = threading.RLock()
_requests: set[Enabled] = set()
_libraries: list[torch.library.Library] = []
# The dispatcher frees a kernel as it is unregistered, though another thread may have looked it up
# and be waiting for the GIL. So the latest ones are kept. A count, unlike a clock, only advances
# while Python runs, and Python hands the GIL to a waiting thread long before this many `disable`s.
_retired: deque[list[object]] = deque(maxlen=1024)


def enable() -> Enabled:
    """Run PyTorch's own LSTM, GRU and RNN, and their cells, on rnnfuse's kernels.

    It holds for the whole process, at once, and changes no model. A call that the kernels cannot
    do, or would do slower, goes to PyTorch's implementation. Used in a `with` statement it ends
    with the block, unless an earlier `enable` still holds.
    """
    with _lock:
        if not _libraries:
            _libraries.append(library := torch.library.Library("aten", "IMPL"))
            for override in _overrides():
                _register(library, override)
        _requests.add(request := Enabled())
    return request


def disable() -> None:
    """Undo every `enable`."""
    with _lock:
        _requests.clear()
        if not _libraries:
            return
        operators = [override.operator for override in _overrides()]
        _retired.append([torch.library.get_kernel(op, key) for op in operators for key in _KEYS])
        torch_private.unregister(_libraries.pop())
        stock.originals.clear()
        for operator in operators:
            torch_private.forget_dispatch(operator)


class _Overload(NamedTuple):
    """How to serve one of an operator's signatures: dense input, packed input, or a cell's step."""

    read: Callable[..., Call]  # from a cell and the operator's arguments
    run: Callable[[Call, bool], _Returned]

    def on_kernels(self, cell: Cell, *args: object) -> _Returned:
        """Runs the call without asking whether cuDNN is faster. Autotuning times this."""
        return self.run(self.read(cell, *args), True)


class _Override(NamedTuple):
    """One ATen operator that `enable` replaces."""

    operator: Any
    original: Callable[..., _Returned]  # PyTorch's own implementation
    cell: Cell
    overload: _Overload


@cache
def _overrides() -> list[_Override]:
    overrides = []
    for cell in (cell for cell in _CELLS.values() if not cell.projected):
        layers, step = (getattr(torch.ops.aten, f"{cell.stock}{end}") for end in ("", "_cell"))
        overloads = {
            layers.input: _Overload(_read_dense, _run_layers),
            layers.data: _Overload(_read_layers, _run_layers),
            step.default: _Overload(_read_step, _run_step),
        }
        for operator, overload in overloads.items():
            original = torch_private.own_implementation(operator)
            overrides.append(_Override(operator, original, cell, overload))
    return overrides


def _register(library: torch.library.Library, override: _Override) -> None:
    *autograd_keys, backend_select = _KEYS
    stock.originals[override.operator] = override.original
    ours = partial(torch_private.never_compiled(_call), override)
    on_any_device = partial(torch_private.never_compiled(_on_any_device), override)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that an operator is being overridden
        for key in autograd_keys:
            library.impl(override.operator, ours, key)
        library.impl(override.operator, on_any_device, backend_select, with_keyset=True)


def _on_any_device(
    override: _Override, keys: torch.DispatchKeySet, x: Tensor, *args: object
) -> _Returned:
    if x.is_cpu or x.is_cuda:
        return _call(override, x, *args)
    return torch_private.past_backend_select(override.operator, keys, x, *args)


def _call(override: _Override, x: Tensor, *args: object) -> _Returned:
    """What the dispatcher calls in place of PyTorch's implementation."""
    operator, original, cell, overload = override
    if not is_plain_mode():
        reason = "a compiler, a transform or a mode is at work"
        reporting.report(cell.name, routing.fall_back_to_stock(reason), x)
        in_python = torch_private.is_dispatching_in_python()
        return (operator.decompose if in_python else original)(x, *args)
    try:
        call = overload.read(cell, x, *args)
        competes = x.is_cuda and not current.forced
        if not competes or kernels_win(overload.on_kernels, call, x):
            return overload.run(call, competes)
    except (BackendUnavailable, BadSetting, torch.OutOfMemoryError):
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        # The call goes on to PyTorch, so that a mistake raises PyTorch's own error. First
        # `describe` raises for a tensor whose storage has shrunk, which PyTorch would not notice.
        leaves = torch_private.tree_leaves((x, args))
        describe([leaf for leaf in leaves if isinstance(leaf, Tensor)], -1)
        reporting.report(cell.name, routing.fall_back_to_stock(str(error)), x)
    return original(x, *args)


def _read_dense(cell: Cell, x: Tensor, *rest: Any) -> Call:
    return _read_layers(cell, x, None, *rest)


def _read_layers(
    cell: Cell,
    x: Tensor,
    batch_sizes: Tensor | None,
    hx: Any,
    weights: list[Tensor],
    bias: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool = False,
) -> Call:
    """The arguments of an operator such as `aten::lstm`. Packed input has `batch_sizes`."""
    per_direction, spare = divmod(len(weights), max(1, layers) * (1 + bidirectional))
    cell = _CELLS.get((cell.stock, per_direction % 2 == 1), cell)  # a projection makes it odd
    fits = layers > 0 and not spare and per_direction == len(cell.names) - (0 if bias else 2)
    if not fits or x.dim() != (3 if batch_sizes is None else 2):
        raise ValueError("the arguments do not describe a stack of layers")
    dropout = dropout if training else 0.0
    options = CallOptions("output", bidirectional, batch_first, training, dropout)
    input = x if batch_sizes is None else PackedSequence(x, batch_sizes)
    state = (hx,) if cell.states == 1 else hx
    return Call(cell, options, input, state, cell.arrange(weights, bias))


def _read_step(
    cell: Cell,
    x: Tensor,
    hx: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Call:
    if x.dim() != 2:
        raise ValueError("the operator takes a batch")
    return Call(cell, STEP, x, (hx,) if cell.states == 1 else hx, (w_ih, w_hh, b_ih, b_hh))


def _run_layers(call: Call, skip_cudnn: bool) -> CallResults:
    x = call.input if isinstance(call.input, Tensor) else call.input.data
    if is_any_autocast_enabled() and autocast_dtype(x):
        results = _run_under_autocast(call, x, skip_cudnn)
    else:
        _check_dtypes(call, allowed=(x.dtype,))
        results = dispatch.run(*call, skip_cudnn)
    return results if x is call.input else (results[0].data, *results[1:])


def _run_under_autocast(call: Call, x: Tensor, skip_cudnn: bool) -> CallResults:
    """A layer in the dtypes that PyTorch's has there."""
    narrow = torch.get_autocast_dtype(x.device.type)
    if goes_to_cudnn(x):
        _check_dtypes(call, allowed=_AUTOCAST_DTYPES)
        torch.set_autocast_dtype(x.device.type, torch.float16)  # for this thread alone
        try:
            return dispatch.run(*call, skip_cudnn)
        finally:
            torch.set_autocast_dtype(x.device.type, narrow)
    _check_dtypes(call, allowed=(narrow, torch.float32))
    if not _keeps_float32(call, x):
        return dispatch.run(*call, skip_cudnn)
    with torch_private.without_autocast():  # the CPU kernels are no slower in float32
        results = dispatch.run(*call._replace(input=call.input.float()), skip_cudnn)
    if call.cell.projected:  # the output and `h` come straight from a matmul
        output, h, c = results
        return output.to(narrow), h.to(narrow), c
    return results


def _run_step(call: Call, skip_cudnn: bool) -> _Returned:
    x: Any = call.input
    narrow = autocast_dtype(x) if is_any_autocast_enabled() else None
    _check_dtypes(call, allowed=(x.dtype,) if narrow is None else (narrow, torch.float32))
    results = dispatch.run(*call, skip_cudnn)
    if call.cell.states > 1:
        return results
    (h,), (given,) = results, call.state or ()
    if call.cell.carries and x.is_cpu and not given.is_contiguous():
        # There PyTorch's GRU ends in arithmetic on `h`, whose layout the result takes.
        return torch.empty_like(given, dtype=h.dtype).copy_(h)
    return h


def _check_dtypes(call: Call, allowed: Sequence[torch.dtype]) -> None:
    """Our layers take more mixtures than PyTorch's, or give them another dtype."""
    state: Any = call.state
    weight: Any = call.parameters[0]
    dtype = state[0].dtype
    if dtype != state[-1].dtype or dtype not in allowed or weight.dtype not in allowed:
        raise ValueError("its tensors have several dtypes")


def _keeps_float32(call: Call, x: Tensor) -> bool:
    """Whether PyTorch's layer would carry a float32 state under autocast, as its own loop does."""
    cell, input = call.cell, call.input
    if not (x.is_cpu and call.state and call.state[-1].dtype == torch.float32):
        return False
    rectangular = isinstance(input, Tensor) or input.batch_sizes[0] == input.batch_sizes[-1]
    by_onednn = cell.states > 1 and not cell.projected and bool(rectangular)
    return cell.carries and not by_onednn
