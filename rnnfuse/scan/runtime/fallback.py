"""Runs a refused step as the plain loop, says so, and remembers refusals that have no guards."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType

import torch
from torch import nn

from rnnfuse.backends import selection
from rnnfuse.layer import BackendUnavailable
from rnnfuse.runtime import reporting
from rnnfuse.scan import loop
from rnnfuse.scan.arguments import Arguments
from rnnfuse.scan.capture import dynamo
from rnnfuse.scan.loop import Scanned, Step
from rnnfuse.scan.unfusable import REPORT_IT, Transient, Unfusable, ValueDependent
from rnnfuse.torch_private import has_saved_tensor_hooks

_MOST_REMEMBERED = 256
_FIRST_WAIT = 20_000  # steps as the loop, which take far longer than another attempt

# Tracing changes global state, so threads take turns.
_building = threading.RLock()


@dataclass
class _Remembered:
    """No guard will tell when its cause has passed, so the step is tried again now and then."""

    refusal: Transient
    steps_left: int = 0  # the first attempt may have met work that is done only once
    next_wait: int = _FIRST_WAIT


_remembered: dict[Hashable, _Remembered] = {}


def run(step: Step, given: Arguments, refusal: Unfusable, context: str) -> Scanned:
    """The loop runs before the warning, so that an error of the step's own comes first."""
    origin = dynamo.origin_of(step)
    if selection.current.forced:
        if isinstance(refusal, ValueDependent):
            loop.run(step, given)  # for its own error
        selection.refuse_forced(context + refusal.message(origin, "so this step cannot be fused"))
    message = context + refusal.message(origin, "so this step runs as a Python loop")
    reporting.note(f"scan: the plain loop ({message})")
    try:
        scanned = loop.run(step, given)
    except BaseException:
        _remembered.pop(identity_of(step), None)  # its arguments may have been at fault
        raise
    if given.device.type != "meta":
        reporting.warn(message)
    return scanned


def report_transform() -> None:
    message = "`scan` is under a transform or a dispatch mode, so it runs as a Python loop."
    selection.refuse_forced(message)
    reporting.warn(message)


def refuse_in_graph_capture(given: Arguments, reason: str, remedy: str = "") -> None:
    if given.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise Unfusable(f"a CUDA graph is being captured, and {reason}", remedy)


@contextmanager
def attempting(step: Step, given: Arguments) -> Iterator[None]:
    """Around the work of a first call. Raises at once if that has lately failed for this step."""
    refuse_in_graph_capture(given, "this is a first call", "Warm up before capturing.")
    identity = identity_of(step)
    if (remembered := _remembered.get(identity)) and not selection.current.forced:
        # A checkpoint's two passes must take the same way.
        if remembered.steps_left > 0 or has_saved_tensor_hooks():
            remembered.steps_left -= given.steps
            raise remembered.refusal.without_frames()
        remembered.steps_left, remembered.next_wait = remembered.next_wait, 2 * remembered.next_wait
    try:
        with _building:
            yield
        _remembered.pop(identity, None)
        return
    except Transient as error:
        refusal = error.without_frames()
    except Unfusable:
        raise
    except BackendUnavailable as reason:
        refusal = Transient(str(reason))
    except Exception as error:  # the loop can still serve
        refusal = Transient(f"the compiler failed with {error!r}", REPORT_IT)
        if selection.current.forced:
            raise BackendUnavailable(refusal.problem) from error
    if len(_remembered) >= _MOST_REMEMBERED:
        _remembered.clear()
    _remembered.setdefault(identity, _Remembered(refusal)).refusal = refusal
    raise refusal.without_frames()


def identity_of(step: object, depth: int = 3) -> Hashable:
    """Tells apart steps that share their code, such as those of two models.

    Confusing two only delays the second one's next attempt.
    """
    if isinstance(step, nn.Module):
        return id(type(step)), id(step), step.training
    if isinstance(step, bool):
        return step
    parts: list[object] = []
    if isinstance(step, MethodType):
        parts = [step.__self__, step.__func__]
    elif isinstance(step, partial):
        parts = [step.func, *step.args]
    elif isinstance(step, FunctionType):
        for cell in step.__closure__ or ():
            with suppress(ValueError):  # it is empty
                parts.append(cell.cell_contents)
    return dynamo.code_of(step), *(identity_of(part, depth - 1) for part in parts if depth)
