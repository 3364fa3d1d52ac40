"""`proj_size`: one more product after any cell, as in csrc/cells/projected.h.

The projection takes the last stage, and the last slot of each table.
"""

import triton.language as tl

from rnnfuse.triton_kernels.language import DeviceFunction, device_function
from rnnfuse.triton_kernels.unit import Unit, emit, refeed, save


def projected_forward(inner: DeviceFunction) -> DeviceFunction:
    @device_function
    def forward(
        STAGE: tl.constexpr,
        unit: Unit,
        state: tl.tuple,
        products: tl.tuple,
        moments: tl.tuple,
        S: tl.constexpr,
    ) -> tl.tuple:
        LAST: tl.constexpr = len(S.stages) - 1
        if STAGE == LAST:
            return _with_h(products[S.maps - 1], state), (), ()
        else:
            state, fed, shares = inner(STAGE, unit, state, products, moments, S)
            if STAGE == LAST - 1:
                fed = (state[0],)
                save(unit, S.tape - 1, fed, S)
            return state, fed, shares

    return forward


def projected_backward(inner: DeviceFunction) -> DeviceFunction:
    @device_function
    def backward(
        STAGE: tl.constexpr,
        unit: Unit,
        grads: tl.tuple,
        d_operands: tl.tuple,
        pooled: tl.tuple,
        S: tl.constexpr,
    ) -> tl.tuple:
        LAST: tl.constexpr = len(S.stages) - 1
        if STAGE == LAST:
            emit(unit, S.adjoints - 1, (grads[0],), S)
            return grads, (grads[0],), ()
        else:
            if STAGE == LAST - 1:
                grads = _with_h(d_operands[0], grads)
                refeed(unit, S.operands - 1, (unit.given[S.tape - 1],), S)
            return inner(STAGE, unit, grads, d_operands, pooled, S)

    return backward


@device_function
def _with_h(h: tl.tensor, carried: tl.tuple) -> tl.tuple:
    return (h,) + carried[1:]  # noqa: RUF005 - Triton cannot unpack into a tuple
