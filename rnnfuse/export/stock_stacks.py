"""A whole stack on PyTorch's own operator, in the Python that TorchScript compiles.

The input is time-major or packed. A call that is not being exported uses `backends/stock.py`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Tensors = list[Tensor]
StockStack = Callable[..., tuple[Tensor, Tensors]]  # returns the output and the final state


def _lstm(
    x: Tensor,
    sizes: Tensor | None,
    state: Tensors,
    w: Tensors,
    layers: int,
    p: float,
    training: bool,
    both: bool,
) -> tuple[Tensor, Tensors]:
    if sizes is None:
        output, h, c = torch.lstm(x, state, w, True, layers, p, training, both, False)
    else:
        output, h, c = torch.lstm(x, sizes, state, w, True, layers, p, training, both)
    return output, [h, c]


def _of_one_state(operator: Callable[..., tuple[Tensor, Tensor]]) -> StockStack:
    def stack(
        x: Tensor,
        sizes: Tensor | None,
        state: Tensors,
        w: Tensors,
        layers: int,
        p: float,
        training: bool,
        both: bool,
    ) -> tuple[Tensor, Tensors]:
        if sizes is None:
            output, h = operator(x, state[0], w, True, layers, p, training, both, False)
        else:
            output, h = operator(x, sizes, state[0], w, True, layers, p, training, both)
        return output, [h]

    return stack


OPERATORS: dict[str, StockStack] = {
    "lstm": _lstm,
    "gru": _of_one_state(torch.gru),
    "rnn_tanh": _of_one_state(torch.rnn_tanh),
    "rnn_relu": _of_one_state(torch.rnn_relu),
}
