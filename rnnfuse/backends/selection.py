"""Which backend runs a call."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib import import_module
from typing import Literal, Protocol

import torch

from rnnfuse.backends.cpu import CpuBackend
from rnnfuse.backends.windows import Windowed
from rnnfuse.layer import KERNEL_DTYPES, Backend, BackendUnavailable, Layer, Results
from rnnfuse.torch_private import constant_result

BackendName = Literal["cpu", "cuda", "triton", "reference"]
KERNEL_BACKENDS = ("cpu", "cuda", "triton")
REFERENCE = "reference"
GPU = "cuda+triton"  # the default there, which alone is compared with the cuDNN baseline
STOCK = "stock"  # for an operator: PyTorch's own runs the layer, and there is no tape


class EagerLoopWarning(RuntimeWarning):
    """A layer runs as a Python loop, many times slower than on a kernel. It says why."""


class StandIn(Protocol):
    """Takes a thread's layers in place of any backend."""

    def run(self, layer: Layer, reason: str | None) -> Results:
        """A `reason` is why no kernel would have run."""

    def note(self, line: str) -> None:
        """Hears of a call that does not come as layers."""


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.forced: str | None = None
        self.stand_in: StandIn | None = None


current = _ThreadState()
_reported: set[str] = set()


def backend(name: BackendName) -> AbstractContextManager[None]:
    """Run this thread's layers on `"cpu"`, `"cuda"`, `"triton"` or `"reference"`.

    A call that the backend cannot run raises `BackendUnavailable`. Backward uses the backend that
    forward used, wherever it is called.
    """
    if name not in (*KERNEL_BACKENDS, REFERENCE):
        raise ValueError(f"unknown backend {name!r}: choose from {(*KERNEL_BACKENDS, REFERENCE)}")
    return forcing(name)


@contextmanager
def forcing(name: str | None) -> Iterator[None]:
    previous, current.forced = current.forced, name
    try:
        yield
    finally:
        current.forced = previous


@contextmanager
def standing_in(stand_in: StandIn) -> Iterator[None]:
    previous, current.stand_in = current.stand_in, stand_in
    try:
        yield
    finally:
        current.stand_in = previous


@constant_result
def unavailable(name: str, device: torch.device) -> str | None:
    """Why a kernel backend cannot run on `device`, if it cannot."""
    reason: str | None = import_module(f"rnnfuse.backends.{name}").unavailable(device)
    return reason


def choose(x: torch.Tensor) -> str:
    """The name of the backend for this input: `REFERENCE`, or a name that `get` takes."""
    forced = current.forced
    if x.dtype not in KERNEL_DTYPES:
        if forced not in (None, REFERENCE):
            raise BackendUnavailable(f"the {forced} backend has no kernel for {x.dtype}")
        return REFERENCE
    if x.is_cpu and forced in (None, "cpu"):
        return "cpu"
    if forced is None:
        return GPU if x.is_cuda else REFERENCE
    if forced != REFERENCE and (reason := unavailable(forced, x.device)):
        refuse_forced(reason)
    return forced


@constant_result
def _why_no_kernel_on(device: torch.device) -> str:
    reasons = (f"{name}: {unavailable(name, device)}" for name in KERNEL_BACKENDS)
    return "no kernel can run here; " + "; ".join(reasons)


def why_no_kernel(x: torch.Tensor) -> str:
    """Where `choose` gives `REFERENCE` unforced."""
    if x.dtype in KERNEL_DTYPES:
        return _why_no_kernel_on(x.device)
    return f"there is no kernel for {x.dtype}"


def drop_to_loop(reason: str, x: torch.Tensor, reported: set[str] | None = None) -> None:
    """Before a loop runs in place of a kernel: raises if one was forced, and warns once if not."""
    refuse_forced(reason)
    asked = current.forced or current.stand_in or x.is_meta or torch.compiler.is_compiling()
    reported = _reported if reported is None else reported
    if not asked and reason not in reported:
        reported.add(reason)
        warnings.warn(f"rnnfuse runs a Python loop: {reason}", EagerLoopWarning, stacklevel=2)


def refuse_forced(reason: str) -> None:
    """For a call that cannot use a kernel."""
    if current.forced not in (None, REFERENCE):
        raise BackendUnavailable(f"the {current.forced} backend was forced, but {reason}")


@cache
def get(name: str, recompute: bool = False) -> Backend:
    if recompute:
        return Windowed(get(name))
    if name == "cpu":
        return CpuBackend()
    from rnnfuse.backends.gpu.planner import PlannedBackend

    return PlannedBackend(tuple(name.split("+")))
