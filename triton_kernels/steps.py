"""Where a tile's data is, and what happens as it enters and leaves a step, in either pass.

Lengths, direction, restarts and returned states are handled here and nowhere else. The buffers
are those of rnnfuse/backends/gpu/recurrence.py.
"""

# Tuples grow in unrolled loops.
# mypy: disable-error-code="assignment"

from typing import NamedTuple

import triton.language as tl

from rnnfuse.triton_kernels.language import convert, device_function, largest, prefetch_to_l2
from rnnfuse.triton_kernels.numerics import load, store, zeros
from rnnfuse.triton_kernels.unit import Unit


class Buffers(NamedTuple):
    """Pointers. What a call does not use is None, and its code is not compiled.

    Those in tuples may be null instead.
    """

    matrices: tl.tuple  # of each map, for two directions in turn
    vectors: tl.tuple  # likewise
    dropout_mask: tl.tensor
    given: tl.tensor  # forward: the inputs; backward: the tape
    written: tl.tensor  # forward: the tape; backward: what it emits
    entering: tl.tuple
    leaving: tl.tuple
    sequences: tl.tuple
    # The workspace of `tiled.py`.
    state: tl.tensor
    fed: tl.tensor
    kept: tl.tensor
    partials: tl.tensor


class Batch(NamedTuple):
    """The program's sequences, in its direction: scalars, and tensors of one value a sequence."""

    offsets: tl.tensor
    lengths: tl.tensor  # None if every sequence has `steps`
    restarts: tl.tensor
    steps: tl.tensor  # of the longest
    padded_steps: tl.tensor
    size: tl.tensor
    time_stride: tl.tensor
    batch_stride: tl.tensor
    given_directions: tl.tensor  # 1 where both directions read the same inputs
    direction: tl.tensor
    directions: tl.tensor
    reversed: tl.tensor
    sequence: tl.tensor


class Step(NamedTuple):
    row: tl.tensor
    place: tl.tensor  # index into [rows, directions]
    live: tl.tensor  # which sequences have this step


class Fetched(NamedTuple):
    """What a step reads from memory, as it is stored: a thread waits only when it uses a value."""

    given: tl.tuple
    upstream: tl.tuple  # backward: the gradients of what the step returned
    restarts: tl.tuple  # the flag, if the batch has any


@device_function
def locate(batch: Batch, turn: tl.tensor, S: tl.constexpr) -> Step:
    """The step that the pass runs at its `turn`, counted from 0. Past the last, none is live."""
    step = batch.steps - 1 - turn if S.backward else turn
    length = batch.steps if batch.lengths is None else batch.lengths
    live = (batch.sequence < batch.size) & (step < length)
    if S.backward:
        live &= step >= 0
    live = live != 0  # the interpreter turns a broadcast comparison into integers
    # Written as a start plus a stride, so that a loop's addresses become increments.
    start, sign = tl.where(batch.reversed, length - 1, 0), tl.where(batch.reversed, -1, 1)
    if batch.offsets is None:
        row = start * batch.time_stride + batch.sequence * batch.batch_stride
        row += step * (sign * batch.time_stride)
    else:
        row = tl.load(batch.offsets + start + step * sign, live, other=0) + batch.sequence
    return Step(row, row * batch.directions + batch.direction, live)


@device_function
def real(units: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Which units are not padding."""
    return tl.full(units.shape, 1, tl.int1) if S.hidden % S.units == 0 else units < S.hidden


@device_function
def own_direction(pointers: tl.tuple, K: tl.constexpr, batch: Batch) -> tl.tensor:
    return tl.where(batch.direction == 0, pointers[K], pointers[len(pointers) // 2 + K])


@device_function
def load_state(buffers: Buffers, batch: Batch, units: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """What enters the first turn."""
    state = ()
    for k in tl.static_range(S.states):
        pointers, mask = _state_tile(buffers.entering[k], batch, units, S.widths[k], S)
        default = 0 if S.backward else S.initial[k]
        state += (tl.where(_is_given(buffers.entering[k]), load(pointers, mask, S), default),)
    return state


@device_function
def store_state(
    buffers: Buffers, batch: Batch, units: tl.tensor, state: tl.tuple, S: tl.constexpr
) -> None:
    for k in tl.static_range(S.states):
        pointers, mask = _state_tile(buffers.leaving[k], batch, units, S.widths[k], S)
        store(pointers, state[k], mask)


@device_function
def clear_padding(buffers: Buffers, batch: Batch, units: tl.tensor, S: tl.constexpr) -> None:
    """Zero what is read or returned of the rows that no step writes."""
    if batch.lengths is not None and batch.offsets is None:
        present = batch.sequence < batch.size
        time = -largest(-tl.where(present, batch.lengths, batch.padded_steps))
        while time < batch.padded_steps:
            row = time * batch.time_stride + batch.sequence * batch.batch_stride
            padding = (present & (time >= batch.lengths)) != 0
            step = Step(row, row * batch.directions + batch.direction, padding)
            mask = padding & real(units, S)
            if S.backward:
                for k in tl.static_range(S.columns):
                    offsets = (step.place * S.columns + k) * S.hidden + units
                    store(buffers.written + offsets, zeros(S), mask)
            else:
                for k in tl.static_range(len(buffers.sequences)):
                    pointers, inside = _returned(buffers, k, step, units, S)
                    store(pointers, zeros(S), inside)
                if buffers.written is not None:
                    for k in tl.static_range(len(S.taped)):
                        offsets = (step.place * S.tape + S.taped[k]) * S.hidden + units
                        store(buffers.written + offsets, zeros(S), mask)
            time += 1


@device_function
def slot_offsets(batch: Batch, slot: tl.tensor, units: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Into a workspace of [slots, directions, batch, hidden]."""
    sequence = (slot * batch.directions + batch.direction) * batch.size + batch.sequence
    return sequence * S.hidden + units


@device_function
def load_slots(
    pointer: tl.tensor,
    first: tl.tensor,
    COUNT: tl.constexpr,
    batch: Batch,
    units: tl.tensor,
    mask: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    values = ()
    for k in tl.static_range(COUNT):
        values += (load(pointer + slot_offsets(batch, first + k, units, S), mask, S),)
    return values


@device_function
def store_slots(
    pointer: tl.tensor,
    first: tl.tensor,
    values: tl.tuple,
    batch: Batch,
    units: tl.tensor,
    mask: tl.tensor,
    S: tl.constexpr,
) -> None:
    for k in tl.static_range(len(values)):
        tl.store(pointer + slot_offsets(batch, first + k, units, S), values[k], mask)


@device_function
def load_constants(buffers: Buffers, batch: Batch, units: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The vectors, and the dropout mask if there is one: what is the same at every step."""
    constants = ()
    for k in tl.static_range(S.vectors):
        vector = own_direction(buffers.vectors, k, batch)
        constants += (load(vector + units, real(units, S) & _is_given(vector), S),)
    if buffers.dropout_mask is not None:
        pointers, mask = _state_tile(buffers.dropout_mask, batch, units, S.widths[0], S)
        constants += (load(pointers, mask, S),)
    return constants


@device_function
def run_stage(
    CELL: tl.constexpr,
    POSITION: tl.constexpr,
    buffers: Buffers,
    step: Step,
    units: tl.tensor,
    fetched: Fetched,
    constants: tl.tuple,
    carried: tl.tuple,
    products: tl.tuple,
    statistics: tl.tuple,
    S: tl.constexpr,
) -> tl.tuple:
    written, dropout_mask = None, None
    if S.backward:
        written = buffers.written + step.place * (S.columns * S.hidden) + units
    elif buffers.written is not None:
        written = buffers.written + step.place * (S.tape * S.hidden) + units
    if buffers.dropout_mask is not None:
        dropout_mask = constants[S.vectors]
    given = ()
    for k in tl.static_range(len(fetched.given)):
        given += (convert(fetched.given[k], S.carried),)
    unit = Unit(given, constants, dropout_mask, written, step.live & real(units, S))
    return CELL(S.stages[POSITION], unit, carried, products, statistics, S)


@device_function
def fetch(buffers: Buffers, batch: Batch, step: Step, units: tl.tensor, S: tl.constexpr) -> Fetched:
    """Start every load that the step may need. The compiler drops those that no stage uses."""
    mask = step.live & real(units, S)
    first = _given_row(buffers, batch, step, S) + units
    given, upstream, restarts = (), (), ()
    for k in tl.static_range(S.given):
        given += (tl.load(first + k * S.hidden, mask, other=0.0),)
    if S.backward:
        for k in tl.static_range(len(buffers.sequences)):
            pointers, inside = _returned(buffers, k, step, units, S)
            upstream += (tl.load(pointers, inside, other=0.0),)
    if batch.restarts is not None:
        restarts = (tl.load(batch.restarts + step.place, step.live, other=0),)
    return Fetched(given, upstream, restarts)


@device_function
def request(buffers: Buffers, batch: Batch, step: Step, pairs: tl.tensor, S: tl.constexpr) -> None:
    """Have L2 bring in what a later `fetch` will load. `pairs` counts to half a tile's units."""
    spread = tl.minimum(2 * pairs, S.hidden - 1)
    given = _given_row(buffers, batch, step, S) + spread * S.given
    prefetch_to_l2(tl.where(step.live, given, buffers.given))
    if S.backward:
        for k in tl.static_range(len(buffers.sequences)):
            pointers, inside = _returned(buffers, k, step, spread, S)
            prefetch_to_l2(tl.where(inside, pointers, buffers.given))


@device_function
def enter(fetched: Fetched, state: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """What the first stage is handed: the state after any restart, or its whole gradient."""
    if S.backward:
        carried = ()
        for k in tl.static_range(len(fetched.upstream)):
            carried += (state[k] + convert(fetched.upstream[k], S.carried),)
        for k in tl.static_range(len(fetched.upstream), S.states):
            carried += (state[k],)
    else:
        carried = _restart(fetched, state, S)
    for _ in tl.static_range(S.held):
        carried += (zeros(S),)
    return carried


@device_function
def leave(
    buffers: Buffers,
    step: Step,
    units: tl.tensor,
    fetched: Fetched,
    carried: tl.tuple,
    S: tl.constexpr,
) -> tl.tuple:
    """Finish a step: write its results, or stop the gradient at a restart."""
    state = carried[: S.states]
    if S.backward:
        state = _restart(fetched, state, S)
    else:
        for k in tl.static_range(len(buffers.sequences)):
            pointers, inside = _returned(buffers, k, step, units, S)
            store(pointers, state[k], inside)
    return state


@device_function
def where_live(step: Step, new: tl.tuple, old: tl.tuple) -> tl.tuple:
    chosen = ()
    for k in tl.static_range(len(old)):
        chosen += (tl.where(step.live, new[k], old[k]),)
    return chosen


@device_function
def _given_row(buffers: Buffers, batch: Batch, step: Step, S: tl.constexpr) -> tl.tensor:
    if S.backward:
        place = step.place
    else:
        place = step.row * batch.given_directions + batch.direction % batch.given_directions
    return buffers.given + place * (S.given * S.hidden)


@device_function
def _is_given(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.int64) != 0


@device_function
def _within(units: tl.tensor, WIDTH: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    return real(units, S) if S.hidden == WIDTH else units < WIDTH


@device_function
def _state_tile(
    pointer: tl.tensor, batch: Batch, units: tl.tensor, WIDTH: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """Pointers into [directions, batch, WIDTH], and which of them are there."""
    sequence = batch.direction * batch.size + batch.sequence
    mask = _within(units, WIDTH, S) & (batch.sequence < batch.size) & _is_given(pointer)
    return pointer + sequence * WIDTH + units, mask != 0


@device_function
def _returned(
    buffers: Buffers, K: tl.constexpr, step: Step, units: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Pointers to where a state is returned for this step, and which of them are there."""
    mask = step.live & _within(units, S.widths[K], S) & _is_given(buffers.sequences[K])
    return buffers.sequences[K] + (step.place * S.widths[K] + units), mask != 0


@device_function
def _restart(fetched: Fetched, state: tl.tuple, S: tl.constexpr) -> tl.tuple:
    if len(fetched.restarts) == 0:
        restarted = state
    else:
        fresh = fetched.restarts[0] != 0
        restarted = ()
        for k in tl.static_range(S.states):
            restarted += (tl.where(fresh, 0 if S.backward else S.initial[k], state[k]),)
    return restarted
