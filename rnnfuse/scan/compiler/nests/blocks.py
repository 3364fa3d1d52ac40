"""How statements map to Triton's blocks, and which steps fit one program.

A statement is one block, with an axis for the tile and one for each loop. Each is padded to a power
of two. A value stays in registers if every statement reads and writes all of it, axis for axis.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rnnfuse.scan.compiler.expressions import SELECTIONS
from rnnfuse.scan.compiler.nests.ir import Index, Op, memory_of
from rnnfuse.scan.compiler.nests.plan import NestPlan
from rnnfuse.scan.compiler.nests.schedule import TILE, Element, Statement, Term
from rnnfuse.scan.graph import closure
from rnnfuse.scan.unfusable import Unfusable

MOST_IN_A_BLOCK = 8192  # elements for one member of a tile: 32 for each thread of eight warps
_MOST_STATEMENTS, _MOST_ELEMENTS = 256, 16 * MOST_IN_A_BLOCK  # of a step, which is unrolled
_FULL_BLOCK, _SMALL_BLOCK = 1024, 64  # elements, between which a tile grows and shrinks
_ENOUGH_PROGRAMS = 128  # for the multiprocessors of a large GPU
_PER_WARP, _MOST_WARPS = 256, 8
_DISCONTINUOUS = (*SELECTIONS, "floor", "round", "to_int")  # in their first two arguments


class BlockTiling(NamedTuple):
    size: int  # how many members a tile has
    warps: int


def padded(size: int) -> int:
    return 1 << (size - 1).bit_length()


def block_size(extents: Iterable[int]) -> int:
    return math.prod(map(padded, extents))


def largest_block(plan: NestPlan) -> int:
    """For one member of a tile."""
    sizes = [block_size(statement.loops.values()) for statement in plan.passes(None).forward]
    sizes += [block_size(slot.variable.shape) for slot in plan.states + plan.outputs]
    return max(sizes)


def require_fit(plan: NestPlan) -> None:
    """Raises unless one program can take a member of a tile through a step."""
    statements, largest = plan.passes(None).forward, largest_block(plan)
    if largest > MOST_IN_A_BLOCK:
        raise _too_large(plan, largest)
    elements = sum(block_size(statement.loops.values()) for statement in statements)
    if len(statements) > _MOST_STATEMENTS or elements > _MOST_ELEMENTS:
        raise Unfusable(
            f"the step takes {len(statements)} loop nests over {elements} values, where a GPU "
            f"kernel takes {_MOST_STATEMENTS} over {_MOST_ELEMENTS}",
            "Split it into several scans, such as one for each layer.",
        )


def _too_large(plan: NestPlan, largest: int) -> Unfusable:
    shared = {
        slot.variable.value: slot.node
        for slot in plan.operands
        if not (slot.varies or slot.tiled or slot.outer)
    }
    for statement in plan.passes(None).forward:
        is_reduction = statement.loops.keys() - statement.target_loops
        if is_reduction and block_size(statement.loops.values()) > MOST_IN_A_BLOCK:
            weights = [shared[read.buffer] for read in statement.reads if read.buffer in shared]
            if shape := next((list(w.shape) for w in weights if len(w.shape) > 1), None):
                return Unfusable(
                    f"the step multiplies by a {shape} weight, and on a GPU only a gated cell "
                    "can fuse so large a product"
                )
    return Unfusable(
        f"the step works on {largest} values of one sequence at once, with each axis padded to a "
        f"power of two, where a GPU kernel holds {MOST_IN_A_BLOCK}"
    )


def block_tiling(plan: NestPlan, batch: int) -> BlockTiling:
    """A tile fills a block, unless the GPU would then have too few programs."""
    *outer, members = plan.axis_sizes(batch)
    largest = largest_block(plan)
    size = min(padded(members), max(_FULL_BLOCK // largest, 1))
    while size > 1 and size * largest > _SMALL_BLOCK:
        if math.prod(outer) * -(-members // size) >= _ENOUGH_PROGRAMS:
            break
        size //= 2
    return BlockTiling(size, min(max(size * largest // _PER_WARP, 1), _MOST_WARPS))


def whole_loops(element: Element, loops: dict[str, int]) -> list[str] | None:
    """The loop along each axis longer than 1, if the loops visit every element of the buffer."""
    found = []
    for index, size in zip(element.indices, element.buffer.shape, strict=True):
        along = [loop for loop in loops if index == Index.of(loop) and loops[loop] == size]
        if not along and (size > 1 or index.terms):
            return None
        found += along
    return found if len(set(found)) == len(found) else None


def in_memory(statements: Sequence[Statement]) -> set[Op]:
    """The values that are sliced, joined, reshaped or looked up, and so cannot be in registers."""
    return {
        memory_of(element.buffer)
        for statement in statements
        for element in (*statement.reads, statement.target)
        if element.buffer.op == "reshape" or whole_loops(element, statement.loops) is None
    }


def ordered_sums(plan: NestPlan) -> set[Op]:
    """The sums that a threshold or an `argmax` depends on, at this step or a later one.

    Triton adds in the order of a block's layout, which it chooses anew in each kernel. Backward
    could then round such a sum differently, and take another branch than forward took. A fixed
    order costs more barriers, so other sums go without.
    """

    def sources(ops: Sequence[Op]) -> set[Op]:
        return set(closure(ops, lambda op: op.inputs))

    step = sources([*plan.next_states, *(op for _, op in plan.results)])
    deciding = sources([arg for op in step if op.op in _DISCONTINUOUS for arg in op.args[:2]])
    if any(slot.variable.value in deciding for slot in plan.states):
        deciding |= sources(plan.next_states)
    return {op for op in deciding if op.op == "sum"}


def extents_of(statement: Statement, tile_size: int) -> dict[str, int]:
    is_tiled = statement.tiled or TILE in statement.target_loops
    return {TILE: tile_size if is_tiled else 1} | statement.loops


def colliding_loops(statement: Statement, tile_size: int) -> dict[str, int]:
    """Those whose iterations must take turns, since they may add to the same element.

    That is the gradient of a lookup, whose indices may repeat, or of windows that overlap.
    """
    target, extents = statement.target, extents_of(statement, tile_size)
    left = {k: n for k, n in extents.items() if k in statement.target_loops and n > 1}
    if target.buffer.tiled:
        left.pop(TILE, None)
    colliding = {}
    while left:
        if apart := [loop for index in target.indices for loop in _told_apart(index, left)]:
            left = {loop: extent for loop, extent in left.items() if loop not in apart}
            continue
        looked_up = {loop for term in target.lookups for loop in term.loops}
        loop = min(left, key=lambda loop: (loop not in looked_up, left[loop]))
        colliding[loop] = left.pop(loop)
    return colliding


def _told_apart(index: Index, loops: dict[str, int]) -> list[str]:
    """Those of the loops that the index has, if no two of their iterations give it one value."""
    if any(isinstance(v, Term) and v.loops & loops.keys() for v, _ in index.terms):
        return []
    strides = sorted((abs(index.factor(loop)), loop) for loop in loops if index.factor(loop))
    reach = 0
    for stride, loop in strides:
        if stride <= reach:
            return []
        reach += stride * (loops[loop] - 1)
    return [loop for _, loop in strides]
