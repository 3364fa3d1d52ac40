"""The work of a first call: from a captured step to a checked program."""

from collections.abc import Hashable

import torch

from rnnfuse.scan.arguments import Arguments
from rnnfuse.scan.capture import dynamo
from rnnfuse.scan.capture.dynamo import Examples, Found
from rnnfuse.scan.graph import Graph
from rnnfuse.scan.loop import Scanned, Step
from rnnfuse.scan.runtime import check as checking
from rnnfuse.scan.runtime.kernel import Settings
from rnnfuse.scan.runtime.program import Program
from rnnfuse.scan.unfusable import FirstStepDiffers, Unfusable

_MOST_VARIANTS = 32  # of one capture


def key(found: Found, given: Arguments, backend: str) -> Hashable:
    """Tells apart the programs of one capture."""
    return found.captured.key(found.arguments), backend, given.lengths is None


def program(
    found: Found, examples: Examples, given: Arguments, backend: str
) -> Program | Unfusable:
    """The program, or why there is none. Either is kept with the capture."""
    variants = found.captured.variants
    if key(found, given, backend) not in variants:  # another thread may have built it
        try:
            built: Program | Unfusable = _compiled(found, examples, given, backend)
        except Unfusable as refusal:
            built = refusal.without_frames()
        if len(variants) >= _MOST_VARIANTS:
            del variants[next(iter(variants))]
        variants[key(found, given, backend)] = built
    return variants[key(found, given, backend)]


def _compiled(found: Found, examples: Examples, given: Arguments, backend: str) -> Program:
    tensors = *given.init.tensors, *given.inputs
    narrowest = min((t.element_size() for t in tensors if t.is_floating_point()), default=4)
    narrowest = 2 if torch.is_autocast_enabled(given.device.type) else narrowest
    refusals = []
    for graph in found.captured.graphs(examples.state, examples.x, found.arguments):
        _require_steady_state(graph)
        try:
            return Program(graph, narrowest, backend, given.lengths is not None)
        except Unfusable as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _require_steady_state(graph: Graph) -> None:
    for state, following in zip(graph.states, graph.next_states, strict=True):
        if state.shape != following.shape:
            raise Unfusable("the state's shape changes")  # the loop will raise
        if (state.dtype, state.device) != (following.dtype, following.device):
            problem = "the state's dtype or device changes from step to step"
            raise FirstStepDiffers(problem, "Return it as it was given.", following.origin)
        if graph.draws and state.empty_strides() != following.empty_strides():
            problem = "the state's strides change, and with them the order of random numbers"
            raise FirstStepDiffers(problem, "Return it contiguous.", following.origin)


def check(program: Program, found: Found, given: Arguments, settings: Settings) -> None:
    """Compiles the kernel, and checks it. A program that fails is not tried again."""
    if program.is_checked:  # by another thread
        return
    program.prepare(settings)
    try:
        checking.check(program, found, given, settings)
    except Unfusable as refusal:
        found.captured.variants[key(found, given, settings.backend)] = refusal.without_frames()
        raise
    program.is_checked = True


def without_steps(step: Step, given: Arguments) -> Scanned:
    """The step is never run, so the shapes of its outputs come from tracing it."""
    try:
        captured, arguments = dynamo.captured(step, given)
        graph = next(captured.graphs(given.init, dynamo.examples_for(given).x, arguments))
    except Unfusable as refusal:
        raise ValueError(
            "with no steps, the shapes of the outputs come from tracing the step, "
            f"but {refusal.problem}"
        ) from None
    batch = captured.batch(arguments, graph)
    outputs = [
        torch.zeros(0, *graph.shape_at(y, batch), dtype=y.dtype, device=y.device)
        for y in graph.outputs
    ]
    return Scanned(given.init, given.init.tensors, captured.ys, outputs)
