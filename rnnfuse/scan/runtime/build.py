"""The work of a first call: from a captured step to a checked program."""

from collections.abc import Hashable

import torch

from rnnfuse.backends import selection
from rnnfuse.scan.arguments import Arguments
from rnnfuse.scan.capture import dynamo
from rnnfuse.scan.capture.dynamo import Examples, Found
from rnnfuse.scan.compiler.cells.counters import with_counters, without_counters
from rnnfuse.scan.graph import MOVES, Graph, ancestry
from rnnfuse.scan.loop import Scanned, Step
from rnnfuse.scan.runtime import check as checking
from rnnfuse.scan.runtime.cell_kernel import CellKernel
from rnnfuse.scan.runtime.kernel import Settings
from rnnfuse.scan.runtime.nest_kernel import NestKernel
from rnnfuse.scan.runtime.program import Program
from rnnfuse.scan.runtime.triton_nest_kernel import TritonNestKernel
from rnnfuse.scan.unfusable import FirstStepDiffers, Unfusable, ValueDependent

_MOST_VARIANTS = 32  # of one capture
_GOOD_ENOUGH = 0.4  # of the loop's time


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
            batch = found.captured.batch(found.arguments, graph)
            return _cheaper(graph, narrowest, backend, batch, given.lengths is not None)
        except Unfusable as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _cheaper(graph: Graph, narrowest: int, backend: str, batch: int, has_lengths: bool) -> Program:
    """A gated cell, or loop nests.

    On a CPU the second is tried where the first gains little, and on a GPU where it is refused.
    """

    def cell() -> Program:
        rest = without_counters(graph)
        return Program(graph, rest, CellKernel(rest, narrowest, backend))

    def nests() -> Program:
        whole = with_counters(graph)
        if backend == "cpu":
            return Program(graph, whole, NestKernel(whole, narrowest, batch, has_lengths))
        return Program(graph, whole, TritonNestKernel(whole, narrowest, has_lengths))

    def share_of_loop(program: Program) -> float:
        ours, loops = program.costs(batch, torch.is_grad_enabled())
        return ours.seconds_per_step / max(loops.seconds_per_step, 1e-9)  # it may do nothing

    _require_state(graph, has_lengths)
    is_cell_first = _is_like_a_cell(graph) if backend == "cpu" else _is_a_cell_on_gpu(graph)
    builders = [cell, nests] if is_cell_first else [nests, cell]
    if backend != "cpu" and not _has_triton(backend, graph):
        builders = [cell]
    programs, refusals = [], {}
    for builder in builders:
        try:
            programs.append(builder())
        except Unfusable as refusal:
            refusals[builder] = refusal
            continue
        if builder is nests or backend != "cpu" or share_of_loop(programs[-1]) < _GOOD_ENOUGH:
            break
    if not programs:
        raise refusals.get(nests) or refusals[cell]  # nests take more, so theirs says more
    # A cell's source serves every width, and its products are the better tuned.
    return (
        programs[-1]
        if share_of_loop(programs[-1]) < 0.6 * share_of_loop(programs[0])
        else programs[0]
    )


def _is_like_a_cell(graph: Graph) -> bool:
    """Whether its values are vectors that fill the lanes, and none is far larger than its state."""
    sizes = [state.shape.numel() // graph.batch for state in graph.states]
    path = [n for n in ancestry(graph.next_states) if n.varies and n.name not in MOVES]
    largest = max((n.shape.numel() // graph.batch for n in path if n.target), default=0)
    if _multiplies_by_weights(graph):
        return sum(sizes) >= 8 and largest <= 16 * sum(sizes)
    widths = [x.shape.numel() // graph.batch for x in graph.inputs + graph.outputs]
    return 16 <= max(sizes) <= max(widths, default=max(sizes)) and largest <= 4 * max(sizes)


def _is_a_cell_on_gpu(graph: Graph) -> bool:
    """Only a cell's products run on tensor cores, and share their weights among sequences."""
    return _multiplies_by_weights(graph) or _is_like_a_cell(graph)


def _multiplies_by_weights(graph: Graph) -> bool:
    products = [n for n in ancestry(graph.next_states) if n.name in ("mm", "addmm", "bmm")]
    return any(node.varies and not node.args[-1].varies for node in products)


def _has_triton(backend: str, graph: Graph) -> bool:
    return "triton" in backend and not selection.unavailable("triton", graph.states[0].device)


def _require_state(graph: Graph, has_lengths: bool) -> None:
    if not graph.states:
        remedy = "Compute over the whole sequence at once, without `scan`."
        raise Unfusable("the step has no state", remedy)
    batched = [state for state in graph.states if state.shape] + graph.outputs
    if has_lengths and any(node.shape[:1] != (graph.batch,) for node in batched):
        raise Unfusable(
            "`lengths` applies to the first axis of each state and output, and the step "
            "treats another axis as the batch",
            "Put the batch first.",
        )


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
    except ValueDependent:
        raise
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
