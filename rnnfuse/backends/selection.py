"""Which backend runs a call."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib import import_module
from typing import Literal

import torch

from rnnfuse.backends.cpu import CpuBackend
from rnnfuse.backends.windows import Windowed
from rnnfuse.layer import KERNEL_DTYPES, Backend, BackendUnavailable
from rnnfuse.torch_private import constant_result

BackendName = Literal["cpu", "cuda", "triton", "reference"]
KERNEL_BACKENDS = ("cpu", "cuda", "triton")
REFERENCE = "reference"
GPU = "cuda+triton"  # the default there, which alone is compared with the cuDNN baseline
STOCK = "stock"  # for an operator: PyTorch's own runs the layer, and there is no tape


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.forced: str | None = None


current = _ThreadState()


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


def refuse_forced(reason: str) -> None:
    """For a call that cannot use a kernel."""
    if current.forced not in (None, REFERENCE):
        raise BackendUnavailable(f"the {current.forced} backend was forced, but {reason}")


@cache
def get(name: str, recompute: bool = False) -> Backend:
    """The backend of this name. With `recompute`, it saves only a few states for backward."""
    if recompute:
        return Windowed(get(name))
    if name == "cpu":
        return CpuBackend()
    from rnnfuse.backends.gpu.planner import PlannedBackend

    return PlannedBackend(tuple(name.split("+")))
