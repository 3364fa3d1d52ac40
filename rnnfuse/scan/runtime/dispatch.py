"""Decides how a call of `scan` runs: as a program, built if it is new, or as the plain loop.

step -> Dynamo -> AOTAutograd -> the compiler -> its cost -> the check -> the kernel
        a refusal or a failure on the way -> the plain loop, and a warning
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rnnfuse.backends import selection
from rnnfuse.layer import BackendUnavailable
from rnnfuse.layer.tensors import describe, is_plain
from rnnfuse.runtime import reporting
from rnnfuse.runtime.precision import allows_tf32
from rnnfuse.scan import loop
from rnnfuse.scan.arguments import Arguments
from rnnfuse.scan.capture import dynamo
from rnnfuse.scan.capture.dynamo import Examples, Found, Frame, Judge
from rnnfuse.scan.compiler import cost
from rnnfuse.scan.loop import Scanned, Step
from rnnfuse.scan.runtime import build, fallback
from rnnfuse.scan.runtime.explain import explained
from rnnfuse.scan.runtime.kernel import NeedsLoop, Settings
from rnnfuse.scan.runtime.program import Program
from rnnfuse.scan.unfusable import FirstStepDiffers, Transient, Unfusable, ValueDependent
from rnnfuse.torch_private import any_requires_grad

FEWEST_STEPS = 5  # fewer are over before a program has been looked up
_MOST_SITES = 256
_MOST_MISSES = 16  # calls in a row that each needed a new program
_SPARE_BYTES = 32 << 20  # that a program may take beyond twice the loop's memory


@dataclass
class _Site:
    """The calls of one step's code on tensors of the same shapes."""

    frame: Frame
    examples: Examples
    on_device: Tensor  # an empty one, by which the backend is chosen
    is_empty: bool  # whether a state has no elements
    misses: int = 0  # in a row
    missed_by: Hashable = None


class Lookup(NamedTuple):
    """The capture that matches a call, and the backend that would run it."""

    site: _Site
    backend: str
    found: Found
    is_new: bool  # whether this call has captured the step


class _Choice(NamedTuple):
    program: Program
    found: Found
    externals: list[Tensor]
    settings: Settings


_sites: dict[Hashable, _Site] = {}


def run(
    step: Step, given: Arguments, recompute: bool, context: str = "", is_rest: bool = False
) -> Scanned:
    """Runs all of a call's steps, fused if that is possible and gains.

    Args:
        context: why a layer has come to use `scan`, for a warning.
        is_rest: whether these are the later steps of a call whose first step ran on its own.
    """
    if given.steps == 0:
        return build.without_steps(step, given)
    if reason := why_not_look_up(given.steps):
        reporting.note(f"scan: the plain loop ({reason})")
        return loop.run(step, given)
    try:
        lookup = look_up(step, given)
        if scanned := lookup and run_fused(step, given, lookup, recompute):
            return scanned
    except Unfusable as error:
        refusal = error.without_frames()
    else:
        reporting.note("scan: the plain loop (the call is too small to gain)")
        return loop.run(step, given)
    if isinstance(refusal, FirstStepDiffers) and given.steps > 1 and not is_rest:
        return _run_first_step_apart(step, given, recompute, context)
    return fallback.run(step, given, refusal, context)


def why_not_look_up(steps: int) -> str | None:
    """Why a call runs as the plain loop whatever its step is."""
    forced = selection.current.forced
    if forced == selection.REFERENCE:
        return "the reference backend is forced"
    return "the call is too short to gain" if steps < FEWEST_STEPS and not forced else None


def look_up(
    step: Step,
    given: Arguments,
    judge: Judge = dynamo.side_effect_refusal,
    before_capture: Callable[[], None] = lambda: None,
) -> Lookup | None:
    """The step's capture, or `None` if a state is empty. Raises `Unfusable`, and runs no step."""
    site = _site(step, given)
    if site.is_empty:
        return None
    backend = selection.choose(site.on_device)
    if backend == selection.REFERENCE:
        raise Unfusable(selection.why_no_kernel(site.on_device))
    if found := site.frame.find(step, site.examples):
        return Lookup(site, backend, found, is_new=False)
    before_capture()
    with fallback.attempting(step, given):
        _count_miss(site, step)
        return Lookup(site, backend, site.frame.capture(step, given, judge), is_new=True)


def run_fused(step: Step, given: Arguments, lookup: Lookup, recompute: bool) -> Scanned | None:
    """Runs every step or none: it raises `Unfusable`, or gives `None` for a call that is too small
    to repay a program, with no loop and no warning.
    """
    choice = _choose(step, given, lookup, recompute)
    return choice and _run_program(choice, given)


def _choose(step: Step, given: Arguments, lookup: Lookup, recompute: bool) -> _Choice | None:
    """The call's program, built and checked if it is new. `None` if the call is too short."""
    site, backend, found, is_new = lookup
    program = found.captured.variants.get(build.key(found, given, backend))
    if program is None:
        with fallback.attempting(step, given):
            if not is_new:
                _count_miss(site, step)
            program = build.program(found, site.examples, given, backend)
    else:
        site.misses = 0
    if isinstance(program, Unfusable):
        raise program.without_frames()

    captured, arguments = found
    batch, externals = captured.batch(arguments, program.graph), captured.externals(arguments)
    tensors = *given.init.tensors, *given.inputs, *externals
    _require_memory(tensors)
    training = torch.is_grad_enabled() and any_requires_grad(*tensors)
    if not (selection.current.forced or _gains(program, given, batch, training)):
        return None
    on_gpu = backend != "cpu"
    if on_gpu and program.reads_results:
        fallback.refuse_in_graph_capture(given, "its kernel's results are checked on the host")
    settings = Settings(
        backend=backend,
        batch=batch,
        reverse=given.reverse,
        has_lengths=given.lengths is not None,
        recompute=recompute,
        allows_tf32=on_gpu and given.device.type == "cuda" and allows_tf32(False),
    )
    if not (program.is_checked or reporting.current.dry_run):
        with fallback.attempting(step, given):
            build.check(program, found, given, settings)
    return _Choice(program, found, externals, settings)


def _site(step: Step, given: Arguments) -> _Site:
    init, xs = given.init, given.xs
    if len(init.tensors) < len(init.leaves) and init.has_numbers:
        remedy = "Make it a tensor, such as `torch.tensor(0)`."
        raise FirstStepDiffers("the state holds a Python number", remedy)
    if not all(map(is_plain, init.tensors + given.inputs)):
        raise Unfusable("init or xs is sparse, or of a tensor subclass", "Pass plain tensors.")
    code = dynamo.code_of(step)
    key = (
        *(code, init.structure, xs.structure, given.lengths is None),
        *(torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        *[(t.shape, t.stride(), t.dtype, t.device) for t in init.tensors],
        *[(x.shape[1:], x.stride()[1:], x.dtype, x.device, x.requires_grad) for x in given.inputs],
    )
    if (site := _sites.get(key)) is None:
        if len(_sites) >= _MOST_SITES:
            _sites.clear()
        site = _sites[key] = _Site(
            frame=dynamo.frame_for(code),
            examples=dynamo.examples_for(given),
            on_device=torch.empty(0, dtype=torch.float32, device=given.device),
            is_empty=any(part.numel() == 0 for part in init.tensors),
        )
    return site


def _count_miss(site: _Site, step: Step) -> None:
    """Many models may share a step's code, and each of them is new once."""
    identity = fallback.identity_of(step)
    site.misses, site.missed_by = (site.misses + 1 if identity == site.missed_by else 1), identity
    if site.misses > _MOST_MISSES and not selection.current.forced:
        site.misses = _MOST_MISSES - 1  # so that a later retry may succeed
        raise Transient(
            "the step has needed a new program at every call",
            "Pass a number that changes, other than a factor or a term, as a tensor.",
        )


def _require_memory(tensors: tuple[Tensor, ...]) -> None:
    try:
        describe(tensors, -1)
    except RuntimeError:  # as FSDP leaves a weight between its uses
        raise Unfusable("the step uses a tensor whose memory has been freed") from None


def _gains(program: Program, given: Arguments, batch: int, training: bool) -> bool:
    """Whether the program should beat the loop at this length.

    Raises if it would be slower at every length or need far more memory, so that the user is told.
    """
    ours, loops = program.costs(batch, training)
    remedy = "Kernels gain on states of 16 or more values that are computed alike."
    if ours.seconds_per_step > loops.seconds_per_step:
        raise Unfusable("a fused kernel would be slower than the loop at these sizes", remedy)
    if ours.memory(given.steps) > 2 * loops.memory(given.steps) + _SPARE_BYTES:
        raise Unfusable("a fused kernel would take far more memory than the loop", remedy)
    return ours.time(given.steps) + cost.of_gathering(given.inputs) <= loops.time(given.steps)


def _run_program(choice: _Choice, given: Arguments) -> Scanned:
    program, found, externals, settings = choice
    ys = found.captured.ys
    if reporting.current.dry_run is not None:
        reporting.note(explained(program, given, settings))
        graph = program.graph
        shapes = [[given.steps, *graph.shape_at(y, settings.batch)] for y in graph.outputs]
        pairs = zip(shapes, graph.outputs, strict=True)
        zeros = [torch.zeros(shape, dtype=y.dtype, device=y.device) for shape, y in pairs]
        return Scanned(given.init, list(map(torch.zeros_like, given.init.tensors)), ys, zeros)
    try:
        final, outputs = program.run(given, externals, settings)
    except NeedsLoop as reason:
        raise ValueDependent(f"in this call {reason}") from None
    except BackendUnavailable as reason:
        raise Unfusable(str(reason)) from None
    return Scanned(given.init, final, ys, outputs)


def _run_first_step_apart(step: Step, given: Arguments, recompute: bool, context: str) -> Scanned:
    """The first step gives the state the dtypes, strides and structure that it then keeps."""
    split = given.steps - 1 if given.reverse else 1
    early, late = slice(0, split), slice(split, given.steps)
    first_time, other_times = (late, early) if given.reverse else (early, late)
    first = loop.run(step, given.window(given.init, first_time))
    rest = run(step, given.window(first.state, other_times), recompute, context, is_rest=True)
    shapes = ([y.shape[1:] for y in part.outputs] for part in (first, rest))
    if next(shapes) != next(shapes):
        raise ValueError("a step's output must have the structure and shapes of the first step's")
    ordered = (rest, first) if given.reverse else (first, rest)
    pairs = zip(*(part.outputs for part in ordered), strict=True)
    return rest._replace(outputs=[torch.cat(pair) for pair in pairs])
