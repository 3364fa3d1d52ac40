"""Scales for the columns of a matrix whose inputs are far from unit size.

A feature near 1e7 is trained to weights near 1e-7. Float16 would lose those to underflow, and int8
to the larger weights of their row. So such columns are divided by a scale before they are rounded,
and the kernels multiply the input by it. Scales are powers of two, which adds no rounding.
"""

import torch
from torch import Tensor

# Under this, a column's smaller weights would be subnormal in float16.
_SMALLEST_FLOAT16_COLUMN = 2.0**-10
# In the kernels a subnormal scale would read as zero.
SMALLEST_SCALE = torch.finfo(torch.float32).tiny


def scales_for_float16(weight: Tensor) -> Tensor | None:
    """`None` if every column is within float16's range as it is."""
    largest = weight.abs().amax(0)
    too_small = (largest > 0) & (largest < _SMALLEST_FLOAT16_COLUMN)
    outside = too_small | (largest > torch.finfo(torch.float16).max)
    return _power_of_two(largest).where(outside, 1) if outside.any() else None


def scales_for_int8(weight: Tensor) -> Tensor | None:
    """Brings small columns up to the largest. `None` if all are alike: rows have their own scales.

    The largest column is measured by its mean, which one outlying weight hardly moves. The others
    are measured by their maximum, so that scaling a sparse one makes no outlier.
    """
    magnitudes = weight.abs().double()
    sizes, target = magnitudes.amax(0), magnitudes.mean(0).max()
    if not (2 * sizes < target).any():
        return None
    # A column of zeros gets the smallest scale, so its input takes none of the rounding's range.
    return _power_of_two(sizes.clamp(max=target))


def _power_of_two(sizes: Tensor) -> Tensor:
    """The largest that does not exceed each size."""
    exponents = torch.frexp(sizes.clamp(min=SMALLEST_SCALE)).exponent - 1
    return exponents.double().exp2().float()
