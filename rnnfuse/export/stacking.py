"""A stack of layers in PyTorch's own operators.

It is written in the subset of Python that TorchScript compiles, and runs as plain Python for the
other exporters. TorchScript has no function arguments, so what varies is closed over.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rnnfuse.export.stock_stacks import StockStack
from rnnfuse.layer import options
from rnnfuse.torch_private import pack_rows, pad_rows

Tensors = list[Tensor]
# Both return the sequences and the final state.
LayerFunction = Callable[..., tuple[Tensors, Tensors]]
StackFunction = Callable[..., tuple[Tensors, Tensors]]


class Settings(NamedTuple):
    input_size: int
    widths: list[int]  # of each state
    initial: list[int]  # and its default value
    directions: int
    batch_first: bool
    training: bool
    dropout: float  # zero outside training, like `recurrent_dropout`
    recurrent_dropout: float
    return_states: bool
    normalise: bool
    step_weights: int  # how many of a direction's the step takes; an input projection may follow


def normalised(x: Tensor, epsilon: float) -> Tensor:
    """ONNX export refuses a `layer_norm` whose width is read from its input."""
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt((centred * centred).mean(-1, keepdim=True) + epsilon)


def from_layers(layer: LayerFunction) -> StackFunction:
    """A stack that runs `layer` on padded, time-major input, once for each layer."""

    def stack(
        x: Tensor,
        batch_sizes: Tensor | None,
        state: Tensors,
        weights: list[Tensors],
        settings: Settings,
        lengths: Tensor | None,
        resets: Tensor | None,
    ) -> tuple[Tensors, Tensors]:
        if batch_sizes is not None:
            x, lengths = pad_rows(x, batch_sizes)
        sequences: Tensors = []
        finals: list[Tensors] = []
        for first in range(0, len(weights), settings.directions):
            stop = first + settings.directions
            if first > 0:
                x = sequences[0]
                if settings.normalise:
                    wide = x if x.dtype == torch.float64 else x.float()  # 16-bit squares vanish
                    x = normalised(wide, options.NORM_EPSILON).to(x.dtype)
                if settings.dropout > 0:
                    x = torch.dropout(x, settings.dropout, True)
            entering = [part[first:stop] for part in state]
            sequences, final = layer(x, entering, weights[first:stop], settings, lengths, resets)
            finals.append(final)
        if batch_sizes is not None and lengths is not None:
            sequences = [pack_rows(s, lengths) for s in sequences]
        return sequences, [torch.cat([final[k] for final in finals]) for k in range(len(state))]

    return stack


def is_plain(settings: Settings, lengths: Tensor | None, resets: Tensor | None) -> bool:
    """Whether the call has no option that `torch.nn` lacks."""
    masked = lengths is not None or resets is not None
    return not (masked or settings.return_states or settings.recurrent_dropout > 0)


def preferring_stock(operator: StockStack, fallback: StackFunction) -> StackFunction:
    def stack(
        x: Tensor,
        batch_sizes: Tensor | None,
        state: Tensors,
        weights: list[Tensors],
        settings: Settings,
        lengths: Tensor | None,
        resets: Tensor | None,
    ) -> tuple[Tensors, Tensors]:
        if not is_plain(settings, lengths, resets):
            return fallback(x, batch_sizes, state, weights, settings, lengths, resets)
        flat: Tensors = []
        for given in weights:
            flat += given
        count, both = len(weights) // settings.directions, settings.directions == 2
        p, training = settings.dropout, settings.training
        output, final = operator(x, batch_sizes, state, flat, count, p, training, both)
        return [output], final

    return stack


def with_layouts(stack: StackFunction) -> StackFunction:
    """`stack` for input as the modules take it. With `packed`, `input` is its data."""

    def run(
        input: Tensor,
        packed: PackedSequence | None,
        hx: Tensors | None,
        weights: list[Tensors],
        settings: Settings,
        lengths: Tensor | None,
        resets: Tensor | None,
    ) -> tuple[Tensors, Tensors]:
        unbatched = packed is None and input.dim() == 2
        transposed = packed is None and not unbatched and settings.batch_first
        x = _time_major(input, unbatched, transposed)
        if resets is not None:
            resets = _time_major(resets.to(x.device), unbatched, transposed)
        batch_sizes: Tensor | None = None
        order: Tensor | None = None
        inverse: Tensor | None = None
        size = x.size(1)
        if packed is not None:
            _, batch_sizes, order, inverse = packed
            size = _first(packed.batch_sizes)
        if hx is None:
            state = [
                x.new_full([len(weights), size, width], float(settings.initial[k]))
                for k, width in enumerate(settings.widths)
            ]
        else:
            state = [part.unsqueeze(1) if unbatched else part for part in hx]
        if torch.jit.is_scripting():  # the other exporters' calls have been checked
            _check(x, packed is not None, size, state, len(weights), settings, lengths, resets)
        if order is not None:
            state = [part.index_select(1, order) for part in state]
            resets = None if resets is None else resets.index_select(1, order)

        sequences, final = stack(x, batch_sizes, state, weights, settings, lengths, resets)

        if inverse is not None:
            final = [part.index_select(1, inverse) for part in final]
        if unbatched:
            return [s.squeeze(1) for s in sequences], [part.squeeze(1) for part in final]
        return [s.transpose(0, 1) if transposed else s for s in sequences], final

    return run


def _time_major(given: Tensor, unbatched: bool, transposed: bool) -> Tensor:
    return given.unsqueeze(1) if unbatched else given.transpose(0, 1) if transposed else given


def _first(batch_sizes: Tensor) -> int:
    if torch.jit.is_scripting():
        return int(batch_sizes[0])
    size: Any = batch_sizes[0]  # as an int, a trace would freeze it
    return size


def _check(
    x: Tensor,
    packed: bool,
    size: int,
    state: Tensors,
    count: int,
    settings: Settings,
    lengths: Tensor | None,
    resets: Tensor | None,
) -> None:
    if x.dim() != (2 if packed else 3) or x.size(0) == 0:
        raise ValueError("the input must be 2D (unbatched) or 3D, with at least one step")
    if x.size(-1) != settings.input_size:
        raise RuntimeError(f"the input's last dimension must be {settings.input_size}")
    for k, width in enumerate(settings.widths):
        if list(state[k].shape) != [count, size, width]:
            raise RuntimeError(f"hidden[{k}] must have shape {[count, size, width]}")
    if lengths is not None:
        if lengths.is_floating_point() or list(lengths.shape) != [size]:
            raise ValueError(f"lengths must be {size} integers, one for each sequence")
        if bool(((lengths < 0) | (lengths > x.size(0))).any()):
            raise ValueError(f"lengths must be within [0, {x.size(0)}] steps")
    if resets is not None and list(resets.shape) != list(x.shape[:2]):
        raise ValueError("resets must have the input's shape without its width")
