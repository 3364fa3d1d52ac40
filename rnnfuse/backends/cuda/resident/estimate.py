"""A model of a step's cycles. It only ranks tilings: none of its figures is a measurement.

The constants are published latencies and rates of an H100.
"""

from math import hypot

from rnnfuse.backends.cuda.device import Limits
from rnnfuse.backends.cuda.resident.memory import plan_memory, tagged_bytes
from rnnfuse.backends.cuda.resident.tiling import (
    LANES,
    STEP_BYTES,
    WEIGHT_FRAGMENT_BYTES,
    Tiling,
    Variant,
    ceil_div,
)
from rnnfuse.backends.gpu.recurrence import Problem

_SCHEDULERS = 4
_MMA_CYCLES = 6.4  # between two on one scheduler
_MMA_LATENCY = 33
_FMA_CYCLES = 4.5  # for a fragment of weights and one row, with its loads
_SHARED_BYTES_PER_CYCLE = 128
_STAGE_LATENCY = 70
_QUAD_CYCLES = 70  # of a stage, for a quad of rows; three times that with precise functions
_NORM_LATENCY = 150
# From a store to the first use of the value, and the bytes that a block takes in per cycle.
_LATENCY = {"block": 80, "cluster": 400, "grid": 1540}
_BYTES_PER_CYCLE = {"block": _SHARED_BYTES_PER_CYCLE, "cluster": 32, "grid": 48}
_L2_BYTES_PER_CYCLE = 24  # for each multiprocessor, when all of them ask
_DRAM_BYTES_PER_CYCLE = 12  # for each multiprocessor: about 2.8 TB/s
_L2_BYTES_KEPT = 200_000  # for each multiprocessor: half of L2, as each half copies the other
_GPC_SIZE = 16  # multiprocessors that can be counted on to share clusters
_THREADS_AT_FULL_REGISTERS = 256

# What the host takes to launch one, about 2.5 and 6 us. The step tier is not a captured graph.
_LAUNCH_CYCLES, _LIBRARY_CALL_CYCLES = 4400, 10500
_LIBRARY_FMAS_PER_CYCLE = {2: 1200, 4: 600}  # on a multiprocessor, by the bytes of an operand
_STRICT_FMAS_PER_CYCLE = 100


def batch_cycles(tiling: Tiling, variant: Variant, limits: Limits) -> float:
    """To advance the whole batch by a step."""
    groups = limits.multiprocessors // tiling.blocks
    if tiling.tier == "cluster":
        gpcs = limits.multiprocessors // (_GPC_SIZE + 2)
        groups = max(1, gpcs * (_GPC_SIZE // tiling.blocks))
    per_group = ceil_div(tiling.jobs(tiling.problem), groups)
    together = min(per_group, max(1, _THREADS_AT_FULL_REGISTERS // tiling.threads))
    on_chip = ceil_div(per_group, together) * step_cycles(tiling, variant, limits, together)
    # Prefetching hides the shorter of the two, less well the closer they are.
    return hypot(on_chip, _streaming_cycles(tiling.problem, variant.backward, limits))


def step_cycles(tiling: Tiling, variant: Variant, limits: Limits, together: int = 1) -> float:
    """Of one group, with `together` blocks on each multiprocessor."""
    cell, memory = tiling.problem.cell, plan_memory(tiling, variant, limits)
    warps = tiling.threads // LANES * together
    owners = tiling.tiles * min(tiling.split, tiling.quads) * together

    per_fragment = _FMA_CYCLES * tiling.rows
    if tiling.tensor_cores:
        per_fragment = _MMA_CYCLES * ceil_div(tiling.quads, 2)
    arithmetic = ceil_div(warps, _SCHEDULERS) * tiling.fragments * per_fragment
    strip_steps = tiling.fragments if variant.backward else cell.operands * tiling.share_steps
    shelved = (tiling.fragments - memory.register_fragments) * LANES * WEIGHT_FRAGMENT_BYTES
    loads = warps * (strip_steps * tiling.rows * STEP_BYTES + shelved) / _SHARED_BYTES_PER_CYCLE
    products = max(arithmetic, loads) + _MMA_LATENCY * len({entry.stage for entry in cell.maps})

    per_quad = _QUAD_CYCLES * (1 if tiling.tensor_cores else 3)
    stage = _STAGE_LATENCY + ceil_div(owners, _SCHEDULERS) * tiling.owned * per_quad
    stages = (cell.stages - 1) * stage + _NORM_LATENCY * len({norm.stage for norm in cell.norms})

    exchanges = 0.0
    busy = min(limits.multiprocessors, tiling.jobs(tiling.problem) * tiling.blocks)
    for channel in memory.mailboxes.channels:
        reach = tiling.tier if channel.remote else "block"
        size = tagged_bytes(channel.bytes, channel.spare_bit) if reach == "grid" else channel.bytes
        # Backward, a block sends as much as it receives.
        size *= together * (2 if variant.backward or reach == "block" else 1)
        rate: float = _BYTES_PER_CYCLE[reach]
        if reach == "grid":
            rate = min(rate, _L2_BYTES_PER_CYCLE * limits.multiprocessors / busy)
        exchanges += _LATENCY[reach] + size / rate if size else 0
    return products + stages + exchanges


def library_cycles(problem: Problem, limits: Limits) -> float:
    """A step of either pass as a library product and an elementwise kernel for each phase."""
    cell, itemsize = problem.cell, problem.dtype.itemsize
    strict = itemsize == 4 and not problem.tf32
    rate = _STRICT_FMAS_PER_CYCLE if strict else _LIBRARY_FMAS_PER_CYCLE[itemsize]
    weights = problem.directions * len(cell.maps) * problem.hidden**2 / limits.multiprocessors
    cached = weights * itemsize <= _L2_BYTES_KEPT
    reading = weights * itemsize / (_L2_BYTES_PER_CYCLE if cached else _DRAM_BYTES_PER_CYCLE)
    streaming = sum(_streaming_cycles(problem, backward, limits) for backward in (False, True)) / 2
    phases = len({entry.stage for entry in cell.maps})
    device = 2 * phases * _LAUNCH_CYCLES + max(weights * problem.batch / rate, reading) + streaming
    return max(device, phases * (_LAUNCH_CYCLES + _LIBRARY_CALL_CYCLES))


def _streaming_cycles(problem: Problem, backward: bool, limits: Limits) -> float:
    """To move a training step's rows through DRAM: the tape, the output, inputs or adjoints."""
    cell = problem.cell
    slots = cell.tape + 1 + (max(cell.inputs, len(cell.maps)) if backward else cell.inputs)
    size = problem.directions * problem.batch * slots * problem.hidden * problem.dtype.itemsize
    return size / (_DRAM_BYTES_PER_CYCLE * limits.multiprocessors)
