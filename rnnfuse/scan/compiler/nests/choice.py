"""Chooses a step's parallel axes, its tiling, and how often its state is saved, by estimate."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import torch

from rnnfuse.scan.compiler.nests import axes, layout
from rnnfuse.scan.compiler.nests.layout import NestTiling
from rnnfuse.scan.compiler.nests.plan import NestPlan, frontier
from rnnfuse.scan.compiler.nests.rewrites import rewritten
from rnnfuse.scan.compiler.precision import Precision
from rnnfuse.scan.graph import Graph
from rnnfuse.scan.unfusable import Unfusable

_CYCLE = 1 / 3.5e9  # seconds
_MOST_AXES = 3
_FIRST_CACHE, _SECOND_CACHE = 32 << 10, 768 << 10  # bytes that a tile may count on
_LONGEST_INTERVAL, _INTERVAL_IF_MEMORY_BOUND = 64, 16
_FEWEST_TO_STREAM = 4096  # sequences or channels. The saved states of fewer stay in a cache.
_WORK_OF_SAVING = 24  # vector instructions that take as long as a vector's way to memory and back


class Sizes(NamedTuple):
    batch: int
    threads: int
    vector_bytes: int
    training: bool


def best_plan(
    graph: Graph, narrowest: int, has_lengths: bool, sizes: Sizes
) -> tuple[NestPlan, torch.dtype]:
    def seconds(candidate: tuple[NestPlan, torch.dtype]) -> float:
        return estimate(candidate[0], best_tiling(*candidate, sizes), sizes)

    return min(plans(graph, narrowest, has_lengths), key=seconds)


def plans(graph: Graph, narrowest: int, has_lengths: bool) -> list[tuple[NestPlan, torch.dtype]]:
    """One for each choice of parallel axes, with the floating type that its kernel computes in."""
    rewrite = cache(rewritten)  # each choice lowers the same nodes, and a rewrite takes a trace

    def planned(choice: axes.Choice, takes_readouts: bool) -> tuple[NestPlan, torch.dtype]:
        precision = Precision(narrowest, graph.states[0].device)
        returned = frontier(graph, takes_readouts)
        try:
            return NestPlan(
                graph, choice, returned, precision, rewrite, has_lengths
            ), precision.dtype
        except RecursionError:
            raise Unfusable("the step is too long a chain of operations") from None

    def extended(choice: axes.Choice) -> Iterator[tuple[NestPlan, torch.dtype]]:
        for wider in axes.extensions(choice) if len(choice.axes) < _MOST_AXES else ():
            with suppress(Unfusable):  # the step mixes values along that axis
                yield planned(wider, takes_readouts)
                yield from extended(wider)

    choice, takes_readouts = axes.batch_only(graph), True
    try:
        first = planned(choice, takes_readouts)
    except Unfusable:  # perhaps over an output, which PyTorch can compute afterwards
        first = planned(choice, takes_readouts := False)
    return [first, *extended(choice)]


def best_tiling(plan: NestPlan, dtype: torch.dtype, sizes: Sizes) -> NestTiling:
    lanes = sizes.vector_bytes // dtype.itemsize
    accumulators = 24 if sizes.vector_bytes == 64 else 12
    tilings = [NestTiling(1, False, lanes, accumulators)]
    if plan.axes:
        tilings += [NestTiling(rows, False, lanes, accumulators) for rows in (2, 3, 4, 5, 8, 16)]
        tilings += [NestTiling(lanes * n, True, lanes, accumulators) for n in (1, 2, 4, 16, 64)]
    return min(tilings, key=lambda tiling: estimate(plan, tiling, sizes))


def estimate(plan: NestPlan, tiling: NestTiling, sizes: Sizes) -> float:
    """Seconds for one step, in both passes if it trains."""
    *outer, members = plan.axis_sizes(sizes.batch)
    tasks = math.prod(outer) * -(-members // tiling.size)
    return -(-tasks // sizes.threads) * _cycles(plan, tiling, sizes) * _CYCLE


def _cycles(plan: NestPlan, tiling: NestTiling, sizes: Sizes) -> float:
    if (tiling, sizes.training) in plan.cycles:
        return plan.cycles[tiling, sizes.training]
    wanted = tuple(slot.node.requires_grad for slot in plan.operands) if sizes.training else None
    (statements, backward), size = plan.passes(wanted), sizes.vector_bytes // tiling.lanes
    if backward:
        recomputes = interval(plan, recompute=False) > 1
        statements = statements + backward.advance * recomputes + backward.statements
    passes = 3 if backward else 1  # over each tensor that varies
    # A step cannot start before the last has ended, and a short one is all latency.
    cycles = layout.cycles(statements, tiling) + 20
    for slot in plan.operands + plan.outputs:
        if slot.varies:
            count = layout.elements(slot.variable.value, tiling)
            is_transposed = slot.tiled and (
                slot.after > 1 if tiling.across_tile else slot.before > 1
            )
            cycles += passes * (count * (1 if is_transposed else 4 / tiling.lanes) + 8)

    # A step cycles through its buffers, so if they overflow a cache, all come from the next.
    buffers = {e.buffer for s in statements for e in (*s.reads, s.target) if not e.lookups}
    buffers -= set(plan.next_states)  # most are written over the old states
    touched = sum(layout.elements(buffer, tiling) for buffer in buffers) * size
    from_far = (touched > _FIRST_CACHE) * touched / 64 + max(touched - _SECOND_CACHE, 0) / 24
    plan.cycles[tiling, sizes.training] = cycles = cycles + from_far * (2 if backward else 1)
    return cycles


def interval(plan: NestPlan, recompute: bool, batch: int = 1) -> int:
    """Every how many steps forward saves the state. Backward recomputes the others.

    A large state is saved so rarely that it takes less memory than an input does.
    """
    moved = [slot.node.shape.numel() for slot in plan.operands + plan.outputs if slot.varies]
    ratio = sum(slot.node.shape.numel() for slot in plan.states) // max(moved, default=1)
    if recompute:
        return _LONGEST_INTERVAL
    if ratio > 2:
        return min(2 * ratio, _LONGEST_INTERVAL)
    return _INTERVAL_IF_MEMORY_BOUND if _is_memory_bound(plan, batch) else 1


def _is_memory_bound(plan: NestPlan, batch: int) -> bool:
    """Whether a step is so wide and cheap that to repeat it costs less than to save its state."""
    if math.prod(plan.axis_sizes(batch)) < _FEWEST_TO_STREAM:
        return False
    work = sum(
        math.prod(statement.loops.values()) * layout.work_of_body(statement)
        for statement in plan.passes(None).forward
    )
    return work <= _WORK_OF_SAVING * sum(state.size for state in plan.next_states)
