"""For each cell, under its name, a whole stack for TorchScript to compile into a module.

Each is built when TorchScript first looks it up.
"""

from functools import cache

from rnnfuse.cells import CELLS
from rnnfuse.export import loops, stacking
from rnnfuse.export.stock_stacks import OPERATORS
from rnnfuse.torch_private import script

# TorchScript takes a module's numbers and tuples as constants, where it could not read a `Cell`.
LSTM_INITIAL, GRU_INITIAL, RNN_INITIAL, LSWM_INITIAL = (
    CELLS[name].initial for name in ("lstm", "gru", "rnn_tanh", "lswm")
)
MOST_STEP_WEIGHTS = max(len(cell.fields) - len(cell.projection) for cell in CELLS.values())


def __getattr__(name: str) -> stacking.StackFunction:
    if name not in CELLS:
        raise AttributeError(name)
    return _compile(name)


@cache
def _compile(name: str) -> stacking.StackFunction:
    cell = CELLS[name]
    stack = stacking.from_layers(loops.scripted_layer(cell))
    if cell.stock is not None:
        stack = stacking.preferring_stock(OPERATORS[cell.stock], stack)
    return script(stacking.with_layouts(stack))
