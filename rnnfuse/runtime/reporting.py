"""Tells the user where a call runs: in the log, in a warning, or in the text of `explain`.

The layers, `scan` and `fuse` all report through here. Nothing here changes a route.
"""

import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor

from rnnfuse.backends import selection
from rnnfuse.layer import Layer, Results
from rnnfuse.runtime.routing import Route

log = logging.getLogger("rnnfuse")

# Frames in these folders are not the user's.
LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)

_warned: set[str] = set()


class EagerLoopWarning(RuntimeWarning):
    """A layer runs as a Python loop, many times slower than on a kernel. It says why."""


class SourceLine(NamedTuple):
    file: str
    line: int
    module: str | None


class DryRun:
    """What a thread's calls would have run. They are routed as always, but no kernel starts."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.layers: list[tuple[Layer, Route]] = []

    def note(self, line: str) -> None:
        if line not in self.lines:
            self.lines.append(line)

    def skip(self, layer: Layer, route: Route) -> Results:
        """Notes a layer, and returns zeros in place of its results."""
        self.layers.append((layer, route))
        self.note(f"{_describe(layer)}: {_describe_kernel(layer, route)} ({route.reason})")
        x = layer.x
        sequences = [x.new_zeros(len(x), layer.directions * w) for w in layer.sequence_widths]
        return Results(sequences, [torch.zeros_like(state) for state in layer.initial])


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.dry_run: DryRun | None = None


current = _ThreadState()


@contextmanager
def dry_run() -> Iterator[DryRun]:
    previous, current.dry_run = current.dry_run, (notes := DryRun())
    try:
        yield notes
    finally:
        current.dry_run = previous


def note(line: str) -> None:
    """Adds a line to the text of `explain`, if that is what this call is for."""
    if current.dry_run is not None:
        current.dry_run.note(line)


def report(name: str, route: Route, x: Tensor, warned: set[str] | None = None) -> None:
    """Before a layer takes a route. A fallback raises if a backend was forced.

    A loop warns once for each reason. `warned` keeps those reasons, by default for the process.
    """
    if not route.is_fallback:
        return
    selection.refuse_forced(route.reason)
    if torch.compiler.is_compiling():
        return
    if route.target != "loop":
        note(f"{name}: PyTorch's own operator ({route.reason})")
        log.debug("not fused: %s, on PyTorch's own operator (%s)", name, route.reason)
        return
    log.debug("not fused: a Python loop (%s)", route.reason)
    warned = _warned if warned is None else warned
    if route.reason not in warned and not x.is_meta and _user_expects_kernels():
        warned.add(route.reason)
        warn(f"rnnfuse runs a Python loop: {route.reason}")


def warn(message: str, at: SourceLine | None = None) -> None:
    """That a Python loop runs in place of a kernel, by default at the user's own call."""
    if not _user_expects_kernels():
        return
    if at is not None:
        warnings.warn_explicit(message, EagerLoopWarning, at.file, at.line, at.module)
        return
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, EagerLoopWarning, stacklevel=level)


def _user_expects_kernels() -> bool:
    return not (torch.compiler.is_compiling() or selection.current.forced or current.dry_run)


def _describe(layer: Layer) -> str:
    x, batch = layer.x, layer.batch
    precision = "TF32" if layer.tf32 else str(x.dtype).removeprefix("torch.")
    both = ", both directions" if layer.directions == 2 else ""
    return (
        f"{layer.cell.name} {x.shape[1]} -> {layer.hidden}{both}, "
        f"{batch.steps} steps x batch {batch.size}, {precision} on {x.device}"
    )


def _describe_kernel(layer: Layer, route: Route) -> str:
    if route.target == "loop":
        return "reference, the eager loop"
    return selection.get(route.backend).explain(layer)
