"""Where a tile's values lie in memory, and which loop of each nest fills the vector lanes.

With `across_tile`, the tile's axis is innermost, so each lane holds another sequence or channel.
That suits narrow values and reductions, which then need no work across lanes. Otherwise it is
outermost, and the lanes run along one of a value's own axes, as products with large weights need.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rnnfuse.scan.compiler.nests.ir import CONSTANTS, Index, Op
from rnnfuse.scan.compiler.nests.schedule import TILE, Element, Statement, Term
from rnnfuse.scan.compiler.recipe import work_of

_PER_CYCLE = 2.5  # vector instructions
_LATENCY = 4  # cycles, of an addition


class NestTiling(NamedTuple):
    size: int  # how many members a tile has
    across_tile: bool
    lanes: int
    accumulators: int  # that fit in the registers beside a product's operands


class Nest(NamedTuple):
    """How a statement runs. A *block* of iterations of the `blocked` loops is kept in registers."""

    extents: dict[str, int]
    vector: str | None  # the loop along the lanes
    blocked: dict[str, int]  # the vector loop's is counted in vectors
    cycles: float


def address(element: Element, tiling: NestTiling) -> Index:
    buffer = element.buffer
    scale = tiling.size if buffer.tiled and tiling.across_tile else 1
    strides = [scale * math.prod(buffer.shape[axis + 1 :]) for axis in range(len(buffer.shape))]
    parts = list(zip(element.indices, strides, strict=True))
    if buffer.tiled and tiling.size > 1:
        parts.append((Index.of(TILE), 1 if tiling.across_tile else buffer.size))
    return Index.total(0, parts)


def elements(op: Op, tiling: NestTiling) -> int:
    return op.size * (tiling.size if op.tiled else 1)


def cycles(statements: Sequence[Statement], tiling: NestTiling) -> float:
    return sum(choose_nest(statement, tiling).cycles for statement in statements)


def work_of_body(statement: Statement) -> int:
    """In vector instructions, for one iteration."""
    computed = [term for term in statement.body if term.op not in ("load", *CONSTANTS)]
    return sum(1 if term.is_integer else work_of(term.op) for term in computed)


def choose_nest(statement: Statement, tiling: NestTiling) -> Nest:
    extents = dict(statement.loops)
    if statement.tiled and tiling.size > 1:
        extents = (
            extents | {TILE: tiling.size} if tiling.across_tile else {TILE: tiling.size} | extents
        )
    # Integers are scalars, so the lanes cannot run along a loop that one varies with.
    scalar = {loop for term in statement.body if term.is_integer for loop in term.loops}
    if statement.result.is_integer:
        scalar = set(extents)
    loops = [None, *(loop for loop in extents if loop not in scalar)]
    nests = [_nest(statement, tiling, extents, loop) for loop in reversed(loops)]
    return min(nests, key=lambda nest: nest.cycles)


def _nest(
    statement: Statement, tiling: NestTiling, extents: dict[str, int], vector: str | None
) -> Nest:
    lanes, kept = tiling.lanes, statement.target_loops
    counts = {k: -(-n // lanes) if k == vector else n for k, n in extents.items()}
    depth = math.prod(count for loop, count in counts.items() if loop not in kept)
    work = work_of_body(statement)
    blocked = _blocked(statement, tiling, counts, vector, work) if counts.keys() - kept else {}

    def access(element: Element) -> float:
        return lanes if vector and address(element, tiling).factor(vector) not in (0, 1) else 0.5

    def reuse(term: Term) -> int:
        return math.prod(size for loop, size in blocked.items() if loop not in term.loops)

    loads = sum(access(t.data) / reuse(t) for t in statement.body if t.op == "load")
    each = max(work / _PER_CYCLE, loads, 0.5, (depth > 1) * _LATENCY / math.prod(blocked.values()))
    finish = access(statement.target) * (1 + statement.accumulates)
    if vector and vector not in kept:
        finish += 4 if math.prod(blocked.values()) > 4 else 8
    elif vector and extents[vector] % lanes:  # a load waits for a store of part of a vector
        finish += 4 / counts[vector]
    results = math.prod(count for loop, count in counts.items() if loop in kept)
    return Nest(extents, vector, blocked, 2 + results * (depth * each + finish))


def _blocked(
    statement: Statement, tiling: NestTiling, counts: dict[str, int], vector: str | None, work: int
) -> dict[str, int]:
    """Two loops at most, as in a matrix product: an operand is loaded once for several sums."""
    budget = tiling.accumulators if work <= 2 else 4 if work <= 8 else 1
    loops = [loop for loop in counts if loop in statement.target_loops and counts[loop] > 1]
    loops.sort(key=lambda loop: loop == vector)
    if vector and vector not in statement.target_loops:
        budget = min(budget, tiling.lanes)  # one vector holds the sums of a block
    blocked = {}
    if len(loops) > 1 and budget > 4:
        first = TILE if TILE in loops[:-1] else loops[-2]
        blocked[first] = _even_part(counts[first], 4)
        budget //= blocked[first]
    if loops and budget > 1:
        is_along_lanes = loops[-1] == vector
        blocked[loops[-1]] = _even_part(
            counts[loops[-1]], min(budget, 8) if is_along_lanes else budget
        )
    return blocked


def _even_part(count: int, most: int) -> int:
    return -(-count // -(-count // most))
