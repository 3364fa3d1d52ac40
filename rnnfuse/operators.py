"""`enable` and `disable`: the kernels behind PyTorch's own recurrent operators.

PyTorch composes each of these operators of simpler ones, and has no kernel of its own at the keys
where ours go. Tracers and exporters record the operator before it gets there.

On a GPU the choice comes first: a call that the kernels have not won goes on to PyTorch untouched.
"""

import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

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
from rnnfuse.runtime import detour, dispatch
from rnnfuse.runtime.baseline.operators import goes_to_cudnn, kernels_win
from rnnfuse.torch_private import (
    is_any_autocast_enabled,
    is_plain_mode,
)

# `inference_mode` skips autograd's keys and comes to the last one. A kernel at a device's own key
# would keep exporters from decomposing the operator.
_KEYS = ("AutogradCPU", "AutogradCUDA", "BackendSelect")
# By operator, and by whether `h` is narrower than the other states.
_CELLS: dict[Any, Cell] = {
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
# and be waiting for the interpreter. So those are held on to for a while, with the time.
_retired: deque[tuple[float, list[object]]] = deque()
_RETIRED_SECONDS = 10.0


def enable() -> Enabled:
    """Run PyTorch's own LSTM, GRU and RNN, and their cells, on rnnfuse's kernels.

    It holds for the whole process, at once, and changes no model. A call that the kernels cannot
    do, or would do slower, goes to PyTorch's implementation. Used in a `with` statement it ends
    with the block, unless an earlier `enable` still holds.
    """
    with _lock:
        if not _libraries:
            _libraries.append(library := torch.library.Library("aten", "IMPL"))
            for operator, (kernel, on_any_device, original) in _kernels().items():
                stock.originals[operator] = original
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # that an operator is being overridden
                    for key in _KEYS[:-1]:
                        library.impl(operator, kernel, key)
                    library.impl(operator, on_any_device, _KEYS[-1], with_keyset=True)
        _requests.add(request := Enabled())
    return request


def disable() -> None:
    """Undo every `enable`."""
    with _lock:
        _requests.clear()
        if not _libraries:
            return
        now = time.monotonic()
        while _retired and _retired[0][0] < now - _RETIRED_SECONDS:
            _retired.popleft()
        _retired.append(
            (now, [torch.library.get_kernel(op, k) for op in _kernels() for k in _KEYS])
        )
        torch_private.unregister(_libraries.pop())
        stock.originals.clear()
        for operator in _kernels():
            torch_private.forget_dispatch(operator)


@cache
def _kernels() -> dict[Any, tuple[Callable[..., Any], ...]]:
    """For each operator, our implementation, the same for any device, and PyTorch's."""
    found = {}
    for name, cell in ((name, cell) for (name, narrow), cell in _CELLS.items() if not narrow):
        layers, step = getattr(torch.ops.aten, name), getattr(torch.ops.aten, f"{name}_cell")
        kernels: dict[Any, Any] = {layers.input: _dense, layers.data: _layers, step.default: _step}
        for operator, kernel in kernels.items():
            original = torch_private.own_implementation(operator)
            ours = partial(_call, kernel, cell, operator, original)
            found[operator] = ours, partial(_on_any_device, operator, ours), original
    return found  # type: ignore[return-value]


@torch_private.never_compiled
def _on_any_device(
    operator: Any, ours: Callable[..., Any], keys: Any, x: Tensor, *args: Any
) -> Any:
    if x.is_cpu or x.is_cuda:
        return ours(x, *args)
    return torch_private.past_backend_select(operator, keys, x, *args)


@torch_private.never_compiled
def _call(kernel: Any, cell: Cell, operator: Any, original: Any, *args: Any) -> Any:
    if not is_plain_mode():
        detour.decline(cell, "a compiler, a transform or a mode is at work")
        return (operator.decompose if torch_private.is_dispatching_in_python() else original)(*args)
    try:
        results = kernel(cell, *args)
    except (BackendUnavailable, BadSetting, torch.OutOfMemoryError):
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        # PyTorch has its own words for a mistake, but would not notice storage that has shrunk.
        describe([arg for arg in torch_private.tree_leaves(args) if isinstance(arg, Tensor)], -1)
        detour.decline(cell, str(error))
        results = None
    return original(*args) if results is None else results


def _dense(cell: Cell, x: Tensor, hx: Any, *rest: Any) -> Any:
    return _layers(cell, x, None, hx, *rest)


def _layers(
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
    compare: bool = True,
) -> Any:
    state, packed = (hx,) if cell.states == 1 else hx, batch_sizes is not None
    each, spare = divmod(len(weights), max(1, layers) * (1 + bidirectional))
    cell = _CELLS.get((cell.stock, each % 2 == 1), cell)
    fits = layers > 0 and not spare and each == len(cell.names) - 2 * (not bias)
    if not fits or x.dim() != 3 - packed:
        raise ValueError("the arguments do not describe a stack of layers")
    options = CallOptions(
        "output", bidirectional, batch_first, training, dropout if training else 0.0
    )
    parameters = cell.arrange(weights, bias)
    on_gpu = x.is_cuda and not current.forced
    if on_gpu and compare:
        given = x, batch_sizes, state, parameters
        if not kernels_win(_layers, cell, options, *given):
            return None
    input = x if batch_sizes is None else PackedSequence(x, batch_sizes)
    if is_any_autocast_enabled() and autocast_dtype(x):
        results = _under_autocast(cell, options, input, x, state, parameters, on_gpu)
    else:
        _check_dtypes(state, weights[0], allowed=(x.dtype,))
        results = dispatch.run(cell, options, input, state, parameters, None, None, True, on_gpu)
    return (results[0].data, *results[1:]) if results and packed else results


def _under_autocast(
    cell: Cell,
    options: CallOptions,
    input: Any,
    x: Tensor,
    state: Sequence[Tensor],
    parameters: list[Any],
    kernels_won: bool,
) -> Any:
    """A layer in the dtypes that PyTorch's has there."""
    run = partial(dispatch.run, cell, options, may_decline=True, kernels_won=kernels_won)
    narrow = torch.get_autocast_dtype(x.device.type)
    if goes_to_cudnn(x):
        _check_dtypes(state, parameters[0], allowed=_AUTOCAST_DTYPES)
        torch.set_autocast_dtype(x.device.type, torch.float16)  # for this thread alone
        try:
            return run(input, state, parameters)
        finally:
            torch.set_autocast_dtype(x.device.type, narrow)
    _check_dtypes(state, parameters[0], allowed=(narrow, torch.float32))
    if not _keeps_float32(cell, input, x, state):
        return run(input, state, parameters)
    with torch_private.without_autocast():  # the CPU kernels are no slower in float32
        results = run(input.float(), state, parameters)
    if results and cell.projected:  # `h` comes straight from a product
        return *(part.to(narrow) for part in results[:2]), *results[2:]
    return results


def _check_dtypes(state: Sequence[Tensor], weight: Tensor, allowed: Sequence[object]) -> None:
    """Our layers take more mixtures than PyTorch's, or give them another dtype."""
    if state[0].dtype != state[-1].dtype or not (
        state[0].dtype in allowed and weight.dtype in allowed
    ):
        raise ValueError("its tensors have several dtypes")


def _keeps_float32(cell: Cell, input: Any, x: Tensor, state: Any) -> bool:
    """Whether PyTorch's layer would carry a float32 state under autocast, as its own loop does."""
    if not x.is_cpu or state[-1].dtype != torch.float32:
        return False
    rectangular = x is input or input.batch_sizes[0] == input.batch_sizes[-1]
    by_onednn = cell.states > 1 and not cell.projected and bool(rectangular)
    return cell.carries and not by_onednn


def _step(
    cell: Cell,
    x: Tensor,
    hx: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Any = None,
    b_hh: Any = None,
    compare: bool = True,
) -> Any:
    if x.dim() != 2:
        raise ValueError("the operator takes a batch")
    state, parameters = (hx,) if cell.states == 1 else hx, (w_ih, w_hh, b_ih, b_hh)
    on_gpu = x.is_cuda and not current.forced
    if on_gpu and compare and not kernels_win(_step, cell, STEP, x, None, state, parameters):
        return None
    narrow = autocast_dtype(x) if is_any_autocast_enabled() else None
    _check_dtypes(state, w_ih, allowed=(x.dtype,) if narrow is None else (narrow, torch.float32))
    results = dispatch.run(cell, STEP, x, state, parameters, None, None, True, on_gpu)
    if not results or cell.states > 1:
        return results
    if cell.carries and x.is_cpu and not hx.is_contiguous():
        # There PyTorch's GRU ends in arithmetic on `h`, whose layout the result takes.
        return torch.empty_like(hx, dtype=results[0].dtype).copy_(results[0])
    return results[0]
