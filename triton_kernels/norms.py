"""The row statistics of LayerNorm, from each tile's part of the row."""

import triton.language as tl

from rnnfuse.triton_kernels.language import device_function, max_over, sum_over

EPSILON = tl.constexpr(1e-5)
LOWEST = tl.constexpr(float("-inf"))


@device_function
def summarise(
    shares: tl.tuple, real: tl.tensor, count: tl.tensor, REDUCTION: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """Two sums over a tile's `count` real units.

    Forward, they are of the values and of their squared distances from the tile's own mean, which
    stay accurate when the mean is large. Backward, they are of the two shares. A maximum
    passes over NaN, so the sum of any NaNs goes with it.
    """
    if REDUCTION == "max" and not S.backward:
        values = shares[0]
        sums = (_max(values, real), _sum(tl.where(values == values, 0, values), real))
    elif REDUCTION != "moments":
        total = _sum(shares[0], real)
        sums = (total, total)
    elif S.backward:
        sums = (_sum(shares[0], real), _sum(shares[1], real))
    else:
        values = shares[0]
        for k in tl.static_range(1, len(shares)):
            values += shares[k]
        total = _sum(values, real)
        mean = total / (count * len(shares))
        squares = (shares[0] - mean) * (shares[0] - mean)
        for k in tl.static_range(1, len(shares)):
            squares += (shares[k] - mean) * (shares[k] - mean)
        sums = (total, _sum(squares, real))
    return sums


@device_function
def merge(
    sums: tl.tuple, counts: tl.tensor, SLOTS: tl.constexpr, REDUCTION: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """The sums of a whole row, from those of its tiles, [tiles, sequences]."""
    first, second = sums
    if REDUCTION == "max":
        total = max_over(tl.where(counts > 0, first, LOWEST), 0)
    else:
        total = sum_over(first, 0)
    if REDUCTION == "moments" and not S.backward:
        shift = first / (tl.maximum(counts, 1) * SLOTS) - total / (S.hidden * SLOTS)
        second += shift * shift * (counts * SLOTS)
    return total, sum_over(second, 0)


@device_function
def conclude(
    sums: tl.tuple, SLOTS: tl.constexpr, REDUCTION: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """A norm's statistics, from the sums of a whole row."""
    if REDUCTION == "moments":
        first, second = sums[0] / (S.hidden * SLOTS), sums[1] / (S.hidden * SLOTS)
        return first, second if S.backward else tl.rsqrt(second + EPSILON)
    else:
        return sums[0] + sums[1] if REDUCTION == "max" else sums[0], sums[1]


@device_function
def _sum(values: tl.tensor, real: tl.tensor) -> tl.tensor:
    values = tl.where(real, values, 0)
    if len(values.shape) == 2:
        return sum_over(values, 0)
    else:  # as in fragments.py
        return sum_over(sum_over(values, 3), 1)


@device_function
def _max(values: tl.tensor, real: tl.tensor) -> tl.tensor:
    values = tl.where(real, values, LOWEST)
    if len(values.shape) == 2:
        return max_over(values, 0)
    else:
        return max_over(max_over(values, 3), 1)
