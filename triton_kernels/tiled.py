"""The tiers for weights that do not fit on chip: a row is cut into tiles of units.

A *phase* of a tile finishes the products and statistics that the last stage fed, runs the next
stage, and publishes what that one feeds. A step's last phase goes on into the first stage of the
next step, so an LSTM step is one phase. Every tile must finish a phase before any starts the next:

- `step` is one phase of one tile, and the launches are the barrier.
- `streamed` is one program that goes through all tiles and steps, with a block barrier.

What other tiles read (`fed`, `partials`) has two copies, for odd and even turns, because a phase
may publish the next step's operands while another tile still reads this step's. `state` and `kept`
are touched only by their own tile.
"""

# Tuples grow in unrolled loops.
# mypy: disable-error-code="assignment"

import triton.language as tl

from rnnfuse.triton_kernels.language import device_function, dot, sum_over
from rnnfuse.triton_kernels.norms import conclude, merge, summarise
from rnnfuse.triton_kernels.numerics import as_operand, zeros
from rnnfuse.triton_kernels.steps import (
    Batch,
    Buffers,
    Step,
    clear_padding,
    enter,
    fetch,
    leave,
    load_constants,
    load_slots,
    load_state,
    locate,
    real,
    run_stage,
    slot_offsets,
    store_slots,
    store_state,
    where_live,
)
from rnnfuse.triton_kernels.weights import load_weights


@device_function
def step(
    CELL: tl.constexpr,
    POSITION: tl.constexpr,
    buffers: Buffers,
    batch: Batch,
    turn: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Position 0 is launched for the first turn only."""
    _phase(CELL, POSITION, buffers, batch, turn, tl.program_id(2), S)


@device_function
def streamed(
    CELL: tl.constexpr,
    POSITION: tl.constexpr,
    buffers: Buffers,
    batch: Batch,
    first_turn: tl.tensor,
    S: tl.constexpr,
) -> None:
    for tile in range(S.unit_tiles):
        _phase(CELL, 0, buffers, batch, first_turn, tile, S)
    turn = first_turn
    while turn < batch.steps:
        for position in tl.static_range(1, len(S.stages)):
            tl.debug_barrier()
            for tile in range(S.unit_tiles):
                _phase(CELL, position, buffers, batch, turn, tile, S)
        turn += 1


@device_function
def _phase(
    CELL: tl.constexpr,
    POSITION: tl.constexpr,
    buffers: Buffers,
    batch: Batch,
    turn: tl.tensor,
    tile: tl.tensor,
    S: tl.constexpr,
) -> None:
    LAST: tl.constexpr = len(S.stages) - 1
    units = tile * S.units + tl.arange(0, S.units)[:, None]
    now = locate(batch, turn, S)
    present = real(units, S) & (batch.sequence < batch.size)
    constants = load_constants(buffers, batch, units, S)

    if POSITION == 0:
        clear_padding(buffers, batch, units, S)
        state = load_state(buffers, batch, units, S)
    else:
        state = load_slots(buffers.state, 0, S.states, batch, units, present, S)
        fetched = fetch(buffers, batch, now, units, S)
        carried = state + load_slots(buffers.kept, 0, S.held, batch, units, now.live & present, S)
        products = _gather_products(POSITION, buffers, batch, now, turn, units, S)
        statistics = _gather_statistics(POSITION, buffers, batch, now, turn, S)
        tl.debug_barrier()  # several threads may read a value that one of them will overwrite
        carried, fed, shares = run_stage(
            CELL,
            POSITION,
            buffers,
            now,
            units,
            fetched,
            constants,
            carried,
            products,
            statistics,
            S,
        )
        if POSITION == LAST:
            carried = leave(buffers, now, units, fetched, carried, S)
        else:
            _publish(POSITION, buffers, batch, now, turn, tile, carried, fed, shares, S)
        state = where_live(now, carried, state)

    if POSITION == 0 or POSITION == LAST:
        if POSITION == LAST:
            turn += 1
            now = locate(batch, turn, S)
        fetched = fetch(buffers, batch, now, units, S)
        carried = enter(fetched, state, S)
        carried, fed, shares = run_stage(
            CELL, 0, buffers, now, units, fetched, constants, carried, (), (), S
        )
        _publish(0, buffers, batch, now, turn, tile, carried, fed, shares, S)
        state = where_live(now, carried, state)
        if turn == batch.steps:
            store_state(buffers, batch, units, state, S)

    store_slots(buffers.state, 0, state, batch, units, present, S)


@device_function
def _publish(
    POSITION: tl.constexpr,
    buffers: Buffers,
    batch: Batch,
    now: Step,
    turn: tl.tensor,
    tile: tl.tensor,
    carried: tl.tuple,
    fed: tl.tuple,
    shares: tl.tuple,
    S: tl.constexpr,
) -> None:
    EXCHANGE: tl.constexpr = S.exchanges[POSITION]
    units = tile * S.units + tl.arange(0, S.units)[:, None]
    mask = now.live & real(units, S)
    for k in tl.static_range(S.held):
        tl.store(buffers.kept + slot_offsets(batch, k, units, S), carried[S.states + k], mask)
    for k in tl.static_range(len(fed)):
        pointers = _fed_pointers(buffers, batch, turn, EXCHANGE.fed_before + k, units, S)
        tl.store(pointers, as_operand(fed[k], S), mask)
    for n in tl.static_range(len(shares)):
        sums = summarise(
            shares[n], real(units, S), _count_units(tile, S), EXCHANGE.reductions[n], S
        )
        pointers = _partial_pointers(buffers, batch, turn, EXCHANGE.norms_before + n, tile, S)
        tl.store(pointers, sums[0], now.live)
        tl.store(pointers + 1, sums[1], now.live)


@device_function
def _gather_products(
    POSITION: tl.constexpr,
    buffers: Buffers,
    batch: Batch,
    now: Step,
    turn: tl.tensor,
    units: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    EXCHANGE: tl.constexpr = S.exchanges[POSITION - 1]
    sums = ()
    for _ in tl.static_range(len(EXCHANGE.products)):
        sums += (_zero_sums(S),)
    if len(EXCHANGE.products) > 0:
        for start in tl.range(0, S.hidden, S.split * S.depth, num_stages=S.prefetch):
            sums = _add_slice(EXCHANGE, sums, buffers, batch, now, turn, units, start, S)
    products = ()
    for p in tl.static_range(len(sums)):
        products += (sums[p] if S.split == 1 else tl.reshape(sum_over(sums[p], 0), S.shape),)
    if not S.backward:  # forward, a product lasts until the step ends
        mask = now.live & real(units, S)
        if len(S.stages) - 1 > POSITION:
            store_slots(
                buffers.kept, S.held + EXCHANGE.products_before, products, batch, units, mask, S
            )
        earlier = load_slots(buffers.kept, S.held, EXCHANGE.products_before, batch, units, mask, S)
        products = earlier + products
    return products


@device_function
def _zero_sums(S: tl.constexpr) -> tl.tensor:
    return zeros(S) if S.split == 1 else tl.full((S.split, S.units, S.sequences), 0, S.carried)


@device_function
def _add_slice(
    EXCHANGE: tl.constexpr,
    products: tl.tuple,
    buffers: Buffers,
    batch: Batch,
    now: Step,
    turn: tl.tensor,
    units: tl.tensor,
    start: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    # Without tensor cores each slice is summed apart: one long chain of additions loses too much.
    APART: tl.constexpr = S.storage == S.carried and not S.tf32
    if S.split > 1:
        start = start + S.depth * tl.arange(0, S.split)[:, None, None]
    across, down = start + tl.arange(0, S.depth)[None, :], start + tl.arange(0, S.depth)[:, None]
    mask = now.live if S.hidden % (S.split * S.depth) == 0 else now.live & (down < S.hidden)
    updated = ()
    for p in tl.static_range(len(products)):
        total = _zero_sums(S) if APART else products[p]
        for term in tl.static_range(len(EXCHANGE.products[p])):
            weights = load_weights(buffers, batch, EXCHANGE.products[p][term][0], units, across, S)
            pointers = _fed_pointers(
                buffers,
                batch,
                turn,
                EXCHANGE.fed_before + EXCHANGE.products[p][term][1],
                down,
                S,
            )
            total = dot(as_operand(weights, S), tl.load(pointers, mask, other=0.0), total, S)
        # Triton would fold a plain addition back into the product.
        updated += (tl.fma(total, _zero_sums(S) + 1, products[p]) if APART else total,)
    return updated


@device_function
def _gather_statistics(
    POSITION: tl.constexpr,
    buffers: Buffers,
    batch: Batch,
    now: Step,
    turn: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    tiles = tl.arange(0, S.unit_tiles_padded)[:, None]
    mask = now.live & (tiles < S.unit_tiles)
    statistics = ()
    for earlier in tl.static_range(POSITION - 1 if S.backward else 0, POSITION):
        for n in tl.static_range(len(S.exchanges[earlier].norms)):
            pointers = _partial_pointers(
                buffers, batch, turn, S.exchanges[earlier].norms_before + n, tiles, S
            )
            sums = (tl.load(pointers, mask, other=0.0), tl.load(pointers + 1, mask, other=0.0))
            sums = merge(
                sums,
                _count_units(tiles, S),
                S.exchanges[earlier].norms[n],
                S.exchanges[earlier].reductions[n],
                S,
            )
            statistics += (
                conclude(
                    sums, S.exchanges[earlier].norms[n], S.exchanges[earlier].reductions[n], S
                ),
            )
    return statistics


@device_function
def _count_units(tile: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.maximum(tl.minimum(S.hidden - tile * S.units, S.units), 0)


@device_function
def _fed_pointers(
    buffers: Buffers,
    batch: Batch,
    turn: tl.tensor,
    SLOT: tl.constexpr,
    units: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Into [fed values, 2, directions, batch, hidden]."""
    return buffers.fed + slot_offsets(batch, 2 * SLOT + turn % 2, units, S)


@device_function
def _partial_pointers(
    buffers: Buffers,
    batch: Batch,
    turn: tl.tensor,
    NORM: tl.constexpr,
    tile: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Into [norms, 2, directions, batch, tiles, the two sums]."""
    sequence = ((2 * NORM + turn % 2) * batch.directions + batch.direction) * batch.size
    return buffers.partials + ((sequence + batch.sequence) * S.unit_tiles + tile) * 2
