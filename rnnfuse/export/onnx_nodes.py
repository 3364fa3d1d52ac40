"""A layer as one ONNX `LSTM`, `GRU` or `RNN` node, for both of PyTorch's exporters."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnfuse.cells import Cell
from rnnfuse.export.loops import scripted_layer
from rnnfuse.export.stacking import LayerFunction, Settings, Tensors
from rnnfuse.torch_private import is_tracing, optional_tensor_type, untraced


def node_layer(cell: Cell) -> LayerFunction:
    operator = cell.onnx
    assert operator is not None

    def layer(
        x: Tensor,
        state: Tensors,
        weights: list[Tensors],
        settings: Settings,
        lengths: Tensor | None,
        resets: None,
    ) -> tuple[Tensors, Tensors]:
        hidden, directions = settings.widths[0], settings.directions
        w, r, bias_w, bias_r = (
            torch.stack([_reorder(tensor, operator.gates, hidden) for tensor in both])
            for both in zip(*weights, strict=True)
        )
        counts = None if lengths is None else lengths.clamp(0, x.size(0)).to(x.device).int()
        inputs = x, w, r, torch.cat([bias_w, bias_r], 1), counts, *state
        attributes: dict[str, Any] = {
            "hidden_size": hidden,
            "direction": "bidirectional" if directions == 2 else "forward",
            **{
                k: v * directions if isinstance(v, list) else v
                for k, v in operator.attributes.items()
            },
        }
        if is_tracing():
            with untraced(), torch.no_grad():
                (rows,), last = scripted_layer(cell)(x, state, weights, settings, lengths, None)
                values = [
                    t.detach()
                    for t in (rows.unflatten(2, (directions, hidden)).transpose(1, 2), *last)
                ]
            y, *final = _TracedNode.apply(_Node(operator.name, attributes, values), *inputs)
        else:
            y, *final = torch.onnx.ops.symbolic_multi_out(
                operator.name,
                inputs,
                attributes,
                dtypes=[x.dtype] * (1 + len(state)),
                shapes=[(x.size(0), directions, x.size(1), hidden), *(s.shape for s in state)],
            )
        if counts is not None:  # ONNX leaves open what an empty sequence ends in
            empty = (counts == 0).unsqueeze(1)
            final = [torch.where(empty, *pair) for pair in zip(state, final, strict=True)]
        return [y.transpose(1, 2).flatten(2)], final

    return layer


def _reorder(tensor: Tensor, gates: Sequence[int], hidden: int) -> Tensor:
    return torch.cat([tensor[gate * hidden : (gate + 1) * hidden] for gate in gates])


class _Node:
    """Not a tuple, whose tensors the tracer would take for inputs."""

    def __init__(
        self, name: str, attributes: Mapping[str, object], values: Sequence[Tensor]
    ) -> None:
        self.name, self.attributes, self.values = name, attributes, values


class _TracedNode(torch.autograd.Function):
    """The TorchScript-based exporter runs the model, so the node comes with its values."""

    @staticmethod
    def forward(ctx: object, node: _Node, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        return tuple(value.clone() for value in node.values)

    @staticmethod
    def symbolic(graph: Any, node: _Node, *inputs: object) -> object:
        absent = graph.op("prim::Constant")
        absent.setType(optional_tensor_type())
        typed = {f"{k}_{'i' if isinstance(v, int) else 's'}": v for k, v in node.attributes.items()}
        given = [absent if value is None else value for value in inputs]
        return graph.op(node.name, *given, outputs=len(node.values), **typed)
