"""torch.nn.RNN's cell, with tanh or ReLU, as in csrc/cells/rnn.h."""

import triton.language as tl

from rnnfuse.triton_kernels.cells.lstm import preactivation
from rnnfuse.triton_kernels.cells.tape import decode_gate, encode_gate
from rnnfuse.triton_kernels.language import DeviceFunction, device_function
from rnnfuse.triton_kernels.numerics import tanh, zeros
from rnnfuse.triton_kernels.unit import Unit, dropped, emit, refeed, save

OLD_H, ACTIVATION = tl.constexpr(0), tl.constexpr(1)


def passes(relu: bool) -> tuple[DeviceFunction, DeviceFunction]:
    RELU = tl.constexpr(relu)

    @device_function
    def forward(
        STAGE: tl.constexpr,
        unit: Unit,
        state: tl.tuple,
        products: tl.tuple,
        moments: tl.tuple,
        S: tl.constexpr,
    ) -> tl.tuple:
        if STAGE == 0:
            h = dropped(unit, state[0])
            save(unit, OLD_H, (h,), S)
            return state, (h,), ()
        else:
            total = preactivation(unit, products, 0, 1)
            if RELU:
                h, kept = tl.where(total <= 0, 0, total), tl.where(total <= 0, 0, zeros(S) + 1)
            else:
                h = tanh(total, S)
                kept = encode_gate(h, S)
            save(unit, ACTIVATION, (kept,), S)
            return (h,), (), ()

    @device_function
    def backward(
        STAGE: tl.constexpr,
        unit: Unit,
        grads: tl.tuple,
        d_operands: tl.tuple,
        pooled: tl.tuple,
        S: tl.constexpr,
    ) -> tl.tuple:
        if STAGE == 1:
            if RELU:
                d_total = tl.where(unit.given[ACTIVATION] <= 0, 0, grads[0])
            else:
                h = decode_gate(unit.given[ACTIVATION], S)
                d_total = grads[0] * (1 - h * h)
            emit(unit, 0, (d_total,), S)
            return grads, (d_total,), ()
        else:
            refeed(unit, 0, (unit.given[OLD_H],), S)
            return (dropped(unit, d_operands[0]),), (), ()

    return forward, backward
