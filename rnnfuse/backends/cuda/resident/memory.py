"""Where a kernel keeps things: mailboxes, the weights that registers cannot hold, the workspace."""

from collections.abc import Sequence
from typing import NamedTuple

from rnnfuse.backends.cuda.arguments import summed_adjoints
from rnnfuse.backends.cuda.device import Limits
from rnnfuse.backends.cuda.resident.tiling import (
    LANES,
    STEP_BYTES,
    WEIGHT_FRAGMENT_BYTES,
    Tier,
    Tiling,
    Variant,
    ceil_div,
)

_PAIR_BYTES = 8
_MBARRIER_BYTES = 8
_LINE_BYTES = 128
_READERS_PER_COPY = 8
_POLL_BYTES, _POLLS_IN_FLIGHT = 16, 8
_MAX_REGISTERS = 255
_FRAGMENT_REGISTERS = WEIGHT_FRAGMENT_BYTES // 4
# For weights on their way from shared memory. The compiler overlaps the operands' products.
_SHELF_REGISTERS, _OPERAND_REGISTERS = 20, 8
_SQUEEZE = 8  # registers that the compiler can save by a tighter schedule


class Traffic(NamedTuple):
    """What one block receives through a channel at each step."""

    bytes: int = 0
    remote: bool = False
    sources: int = 1  # more than 1 if these are partial sums, each sent to this block alone
    spare_bit: bool = False
    lingers: bool = False  # whether a reader may send on before it has read all of it


class Channel(NamedTuple):
    """`Channel` of exchange.h, field by field."""

    bytes: int
    fold: int
    buffers: int
    remote: bool
    spare_bit: bool
    mailbox: int
    mailboxes: int
    barriers: int
    copies: int
    words: int


class Mailboxes(NamedTuple):
    channels: list[Channel]
    shared_bytes: int
    workspace_bytes: int  # of a group


class Memory(NamedTuple):
    mailboxes: Mailboxes
    register_fragments: int
    shared_bytes: int
    enough_registers: bool


def plan_memory(tiling: Tiling, variant: Variant, limits: Limits) -> Memory:
    mailboxes = place(traffic(tiling, variant.backward), tiling.tier, tiling.blocks, tiling.threads)
    # A scheduler's quarter of the register file holds its own warps only.
    warps_per_scheduler = ceil_div(tiling.threads, 4 * LANES)
    available = limits.registers_per_multiprocessor // (4 * LANES * warps_per_scheduler) // 8 * 8
    spare = min(available, _MAX_REGISTERS) - working_registers(tiling, variant, mailboxes)
    held = tiling.fragments
    if held * _FRAGMENT_REGISTERS > spare:
        in_transit = _SHELF_REGISTERS + _OPERAND_REGISTERS * tiling.problem.cell.operands
        held = max(1, (spare - in_transit) // _FRAGMENT_REGISTERS)
    shelved = (tiling.fragments - held) * tiling.threads * WEIGHT_FRAGMENT_BYTES
    return Memory(mailboxes, held, mailboxes.shared_bytes + shelved, spare >= -_SQUEEZE)


def shelve_more(
    tiling: Tiling, memory: Memory, spilled_bytes: int, limits: Limits
) -> Memory | None:
    """With more of the weights in shared memory, if there is room for any."""
    each = tiling.threads * WEIGHT_FRAGMENT_BYTES
    wanted = ceil_div(spilled_bytes + 4 * _OPERAND_REGISTERS, WEIGHT_FRAGMENT_BYTES)
    room = (limits.shared_per_block - memory.shared_bytes) // each
    moved = max(0, min(wanted, room, memory.register_fragments - 1))
    held, shared_bytes = memory.register_fragments - moved, memory.shared_bytes + moved * each
    return memory._replace(register_fragments=held, shared_bytes=shared_bytes) if moved else None


def working_registers(tiling: Tiling, variant: Variant, mailboxes: Mailboxes) -> int:
    """What a thread needs besides weights. An estimate, checked against the compiler's reports."""
    cell, problem = tiling.problem.cell, tiling.problem
    odd = (problem.hidden | problem.output_width) % 2
    words = 2 if problem.dtype.itemsize == 4 or odd else 1  # of a stored pair
    per_quad = 6 + 2 * (cell.states + cell.held) + 2 * cell.operands
    if variant.backward:  # half of a step's tape is spent before the next one's is fetched
        per_quad += 3 * words * (cell.tape + (cell.states if variant.all_states else 1)) // 2
    else:
        per_quad += 2 * words * cell.inputs + 6 * len(cell.norms)
    per_quad += 5 * variant.packed + 2 * variant.restarts + 2 * variant.dropout
    # A gate's two biases are added up before the loop. Only LayerNorm reads vectors backward.
    vectors = 2 * (len(cell.vectors) - cell.inputs) if cell.norms or not variant.backward else 0
    vectors = 2 * len(cell.vectors) if cell.generated else vectors
    vectors += 2 * len(summed_adjoints(cell)) * variant.backward
    widest = max(sum(m.stage == stage for m in cell.maps) for stage in range(cell.stages))
    if tiling.tensor_cores:
        sums = 4 * max(2, tiling.quads) * (2 if variant.backward else max(2, widest)) // 2
        sums *= 2 if tiling.quads == 1 else 1
    else:
        sums = 2 * tiling.rows * (2 if variant.backward else widest) + 32
    polling = 0
    if tiling.tier == "grid" and variant.backward:
        polling = 56  # with the words that wait to be sent
    elif tiling.tier == "grid":
        largest = max(tagged_bytes(c.bytes, c.spare_bit) for c in mailboxes.channels if c.remote)
        polling = 16 + 4 * min(_POLLS_IN_FLIGHT, ceil_div(largest, _POLL_BYTES * tiling.threads))
    addresses = 42 + 8 * variant.all_states + 8 * cell.projected
    addresses += 24 * odd  # each unit of a pair has its own access
    if tiling.tier == "cluster" and variant.backward:
        addresses += 2 * tiling.blocks // tiling.split  # of the peers that a warp sends to
    return addresses + vectors + tiling.owned * per_quad + max(sums, polling)


def traffic(tiling: Tiling, backward: bool) -> list[Traffic]:
    """After each stage but the last: operands, partial products, and the sums of norms."""
    cell, group, lossy = tiling.problem.cell, tiling.blocks > 1, tiling.tensor_cores
    tf32 = tiling.tensor_cores and tiling.problem.dtype.itemsize == 4
    steps = tiling.block_steps if backward else tiling.share_steps
    strip = ceil_div(steps * tiling.quads, 2) * 8 * STEP_BYTES
    partial = tiling.tiles * tiling.quads * LANES * _PAIR_BYTES
    sources = tiling.blocks if backward else tiling.split
    totals = tiling.blocks * tiling.tiles * tiling.rows * _PAIR_BYTES
    exact = any(norm.reduction for norm in cell.norms)  # a maximum must equal one of its values
    channels = []
    for stage in range(cell.stages - 1):
        maps = [entry for entry in cell.maps if entry.stage == stage]
        operands = len({entry.operand for entry in maps})
        norms = sum(norm.stage == stage for norm in cell.norms)
        strips, results = (
            (len(maps), operands) if backward else (operands * tiling.split, len(maps))
        )
        # A product need not feed the next operand, as LSWM's q does not. Its strip is then in use
        # until the step ends, unless the barrier that adds up a split product comes first.
        lingers = tiling.split == 1 and not backward
        channels += [
            Traffic(strips * strip, group and not backward, 1, tf32, lingers),
            Traffic(sources * results * partial * (sources > 1), backward, sources, lossy),
            Traffic(norms * totals, group, 1, lossy and not exact),
        ]
    return [channel if channel.bytes else Traffic() for channel in channels]


def place(traffic: Sequence[Traffic], tier: Tier, blocks: int, threads: int) -> Mailboxes:
    # A mailbox is safe to refill once its senders have heard from its readers, which any other
    # exchange of the same reach ensures. Only a lone or lingering one needs a second buffer.
    used = [channel for channel in traffic if channel.bytes]
    remote = sum(channel.remote for channel in used)
    channels, shared, workspace = [], 0, 0
    for size, is_remote, sources, spare_bit, lingers in traffic:
        rivals = remote if is_remote else len(used) - remote
        # An owner sends on only after it has read a local mailbox of partial products.
        lone = rivals == 1 and (is_remote or sources == 1)
        # Outside a cluster every exchange ends in a barrier, which no read outlasts.
        buffers = 2 if lone or (lingers and tier == "cluster") else 1
        fold, copies, mailboxes, barriers, words = 1, 1, buffers, shared, workspace
        if is_remote and tier == "cluster":
            copies = blocks
            shared += _whole_lines(buffers * _MBARRIER_BYTES)
        if is_remote and tier == "grid":
            copies = blocks if sources > 1 else ceil_div(blocks, _READERS_PER_COPY)
            wire_bytes = tagged_bytes(size, spare_bit)
            workspace += _whole_lines(buffers * copies * wire_bytes)
            if len(used) > remote:  # a block barrier then follows the reading of the payload
                mailboxes = 1
            # Fold as much as leaves each thread one poll's worth at most, if that can be done.
            folds = (n for n in range(1, sources + 1) if sources % n == 0)
            fold = next((n for n in folds if wire_bytes // n <= _POLL_BYTES * threads), sources)
        channels.append(
            Channel(
                size,
                fold,
                buffers,
                is_remote,
                spare_bit,
                shared,
                mailboxes,
                barriers,
                copies,
                words,
            )
        )
        shared += _whole_lines(mailboxes * size // fold)
    return Mailboxes(channels, shared, workspace)


def tagged_bytes(payload: int, spare_bit: bool) -> int:
    """What a payload takes in the words of a grid."""
    return payload if spare_bit else 2 * payload


def _whole_lines(size: int) -> int:
    return ceil_div(size, _LINE_BYTES) * _LINE_BYTES
