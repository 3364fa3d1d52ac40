"""Each cell's two passes, under the name that `rnnfuse.cells` gives it."""

from typing import NamedTuple

from rnnfuse.cells import Cell
from rnnfuse.triton_kernels.cells import generated, gru, lstm, lstm_norm, lswm, rnn
from rnnfuse.triton_kernels.cells.projected import projected_backward, projected_forward
from rnnfuse.triton_kernels.language import DeviceFunction


class CellPasses(NamedTuple):
    forward: DeviceFunction
    backward: DeviceFunction
    held: int = 0  # values that backward hands from stage to stage, after the states' gradients

    def projected(self) -> "CellPasses":
        return CellPasses(
            projected_forward(self.forward), projected_backward(self.backward), self.held
        )


_LSTM = CellPasses(lstm.forward, lstm.backward)
_LSTM_NORM = CellPasses(lstm_norm.forward, lstm_norm.backward, held=4)

PASSES = {
    "lstm": _LSTM,
    "lstm_proj": _LSTM.projected(),
    "lstm_norm": _LSTM_NORM,
    "lstm_norm_proj": _LSTM_NORM.projected(),
    "gru": CellPasses(gru.forward, gru.backward),
    "gru_reset_before": CellPasses(gru.reset_before_forward, gru.reset_before_backward, held=1),
    "lswm": CellPasses(lswm.forward, lswm.backward),
    "rnn_tanh": CellPasses(*rnn.passes(relu=False)),
    "rnn_relu": CellPasses(*rnn.passes(relu=True)),
}


def passes_of(cell: Cell) -> CellPasses:
    if cell.generated:
        return CellPasses(*generated.passes(cell.generated.triton))
    return PASSES[cell.name]
