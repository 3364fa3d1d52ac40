"""A checked call while `torch.jit.trace` or an ONNX exporter records it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rnnfuse.cells import Cell, Parameters
from rnnfuse.export import loops, onnx_nodes, stacking
from rnnfuse.export.stock_stacks import OPERATORS
from rnnfuse.layer.options import CallOptions
from rnnfuse.torch_private import is_tracing


def run(
    cell: Cell,
    options: CallOptions,
    widths: list[int],
    input: Tensor | PackedSequence,
    state: Sequence[Tensor] | None,
    parameters: Parameters,
    lengths: Tensor | Sequence[int] | None,
    resets: Tensor | None,
) -> tuple[Tensor, ...]:
    """Takes and returns what `dispatch.run` does, but packed output is bare rows."""
    x, packed = (input.data, input) if isinstance(input, PackedSequence) else (input, None)
    hx = None if state is None else [s if s.dtype == x.dtype else s.to(x.dtype) for s in state]
    if options.returns == "step":
        return _step(cell, x, hx, parameters, widths)
    if hx is not None and options.streamed:
        hx = [part[None] for part in hx]
    if lengths is not None and not isinstance(lengths, Tensor):
        lengths = torch.as_tensor(lengths)
    settings = stacking.Settings(
        input_size=0,  # only a script checks its input
        widths=widths,
        initial=list(cell.initial),
        directions=options.directions,
        batch_first=options.batch_first,
        training=options.training,
        dropout=float(options.dropout),
        recurrent_dropout=float(options.recurrent_dropout),
        return_states=options.returns == "states",
        normalise=options.normalise,
        step_weights=len(cell.fields) - len(cell.projection),
    )
    stack = stacking.with_layouts(_stack(cell, settings, packed is not None, resets))
    weights = [cell.without_gaps(given, widths[-1]) for given in cell.by_direction(parameters)]
    sequences, final = stack(x, packed, hx, weights, settings, lengths, resets)
    final = [part[0] for part in final] if options.streamed else final
    return *(() if options.returns == "final" else sequences), *final


def _stack(
    cell: Cell, settings: stacking.Settings, packed: bool, resets: Tensor | None
) -> stacking.StackFunction:
    stock = cell.stock
    layer_for: Callable[[Cell], stacking.LayerFunction]
    layer_for = loops.scripted_layer if is_tracing() else loops.scanned_layer
    if torch.onnx.is_in_onnx_export():
        fits_node = cell.onnx is not None and stacking.is_plain(settings, None, resets)
        # The exporter can undo packing only around the node that it makes of PyTorch's operator.
        stock = stock if packed and is_tracing() and fits_node else None
        if packed and stock is None:
            raise NotImplementedError(
                "ONNX export takes packed input only for a plain LSTM or GRU, with dynamo=False: "
                "pass the padded batch with lengths="
            )
        layer_for = onnx_nodes.node_layer if fits_node else layer_for
    stack = stacking.from_layers(lambda *arguments: layer_for(cell)(*arguments))
    return stack if stock is None else stacking.preferring_stock(OPERATORS[stock], stack)


def _step(
    cell: Cell, x: Tensor, hx: list[Tensor] | None, parameters: Parameters, widths: list[int]
) -> tuple[Tensor, ...]:
    rows = x if x.dim() == 2 else x[None]
    if hx is None:
        state = [rows.new_full((rows.size(0), w), cell.initial[k]) for k, w in enumerate(widths)]
    else:
        state = [part if x.dim() == 2 else part[None] for part in hx]
    stepped = cell.step(rows, state, cell.unflatten(parameters))
    return tuple(part if x.dim() == 2 else part[0] for part in stepped)
