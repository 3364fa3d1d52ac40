"""The resident tier: one program runs every step of its sequences, with all weights on chip.

A program owns all units of a few sequences in one direction, so programs never communicate. State
stays in registers. Triton moves each operand through shared memory and places the barriers for it.

Triton sinks a matrix's load from shared memory into the `for` loop that uses it, but not into a
`while` loop. So time is a `while` loop, which keeps weights in registers, and the product of a map
that registers have no room for is wrapped in a `for` loop of one trip.
"""

# Tuples grow in unrolled loops.
# mypy: disable-error-code="assignment"

import triton.language as tl

from rnnfuse.triton_kernels.fragments import (
    from_rows,
    tile_pairs,
    tile_units,
    to_columns,
    weight_indices,
    zero_rows,
)
from rnnfuse.triton_kernels.language import device_function, dot, once
from rnnfuse.triton_kernels.norms import conclude, summarise
from rnnfuse.triton_kernels.numerics import as_operand
from rnnfuse.triton_kernels.steps import (
    Batch,
    Buffers,
    clear_padding,
    enter,
    fetch,
    leave,
    load_constants,
    load_state,
    locate,
    real,
    request,
    run_stage,
    store_state,
    where_live,
)
from rnnfuse.triton_kernels.weights import load_weights

# A load issued one step early hides the latency of L2, but not that of main memory.
_STEPS_AHEAD = tl.constexpr(4)


@device_function
def resident(
    CELL: tl.constexpr,
    POSITION: tl.constexpr,
    buffers: Buffers,
    batch: Batch,
    turn: tl.tensor,
    S: tl.constexpr,
) -> None:
    units = tile_units(S)
    rows, sources = weight_indices(S)
    clear_padding(buffers, batch, units, S)
    weights = ()
    for m in tl.static_range(S.maps):
        weights += (load_weights(buffers, batch, m, rows, sources, S),)
    constants = load_constants(buffers, batch, units, S)
    state = load_state(buffers, batch, units, S)

    fetched = fetch(buffers, batch, locate(batch, turn, S), units, S)
    while turn < batch.steps:
        step = locate(batch, turn, S)
        carried = enter(fetched, state, S)
        products, statistics = (), ()
        for position in tl.static_range(len(S.stages)):
            carried, fed, shares = run_stage(
                CELL,
                position,
                buffers,
                step,
                units,
                fetched,
                constants,
                carried,
                products,
                statistics,
                S,
            )
            if S.backward:
                products, statistics = (), ()
            products += _multiply(weights, fed, position, S)
            if position == 0:  # here the addresses are worked out while the tensor cores are busy
                prefetched = fetch(buffers, batch, locate(batch, turn + 1, S), units, S)
                if S.nvidia:
                    later = locate(batch, turn + _STEPS_AHEAD, S)
                    request(buffers, batch, later, tile_pairs(S), S)
            for n in tl.static_range(len(shares)):
                sums = summarise(
                    shares[n], real(units, S), S.hidden, S.exchanges[position].reductions[n], S
                )
                statistics += (
                    conclude(
                        sums, S.exchanges[position].norms[n], S.exchanges[position].reductions[n], S
                    ),
                )
        carried = leave(buffers, step, units, fetched, carried, S)
        state = carried if batch.lengths is None else where_live(step, carried, state)
        fetched = prefetched
        turn += 1

    store_state(buffers, batch, units, state, S)


@device_function
def _multiply(
    weights: tl.tuple, fed: tl.tuple, POSITION: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    EXCHANGE: tl.constexpr = S.exchanges[POSITION]
    # Operands that are ready before the first product share a pair of barriers. Where weights need
    # the shared memory, they take turns in one buffer instead.
    TOGETHER: tl.constexpr = S.pinned == S.maps or not S.batched
    operands, products = (), ()
    for k in tl.static_range(len(fed)):
        operand = as_operand(fed[k], S)
        operands += (to_columns(operand, S) if TOGETHER else operand,)
    for p in tl.static_range(len(EXCHANGE.products)):
        for term in tl.static_range(len(EXCHANGE.products[p])):
            operand = operands[EXCHANGE.products[p][term][1]]
            columns = operand if TOGETHER else to_columns(operand, S)
            product = _product(weights, EXCHANGE.products[p][term][0], columns, S)
            # Terms that shared an accumulator would be one long chain of dependent instructions.
            if term == 0:
                total = product
            else:
                total += product
        products += (total,)
    return products


@device_function
def _product(
    weights: tl.tuple, MAP: tl.constexpr, columns: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    # Triton hoists this out of the loop. Rounded here, each matrix is staged after the one before.
    matrix = as_operand(weights[MAP], S)
    rows = zero_rows(S)
    if S.pinned > MAP:
        rows = dot(matrix, columns, rows, S)
    else:
        for _ in range(once()):
            rows = dot(matrix, columns, rows, S)
    return from_rows(rows, S)
