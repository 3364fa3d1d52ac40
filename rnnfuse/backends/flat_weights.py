"""cuDNN reads a stack's weights from one buffer, in a layout of its own.

Ours keep their own storage, which safetensors needs. Left to itself PyTorch would then copy them
one by one and warn, at every call. Here one launch gathers them.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from rnnfuse.backends.gpu.hardware import has_driver, is_capturing, stream_of
from rnnfuse.torch_private import cudnn_flatten

# Buffers that await a backward pass. A decoder that calls its layer at every step shares one.
_in_use: WeakValueDictionary[object, Tensor] = WeakValueDictionary()


def _allowing_a_new_handle(device: torch.device) -> AbstractContextManager[None]:
    """Making cuDNN's handle allocates, which a graph capture forbids. `torch.nn` makes it as the
    weights move to the GPU, but here a captured call may be the first to need it.
    """
    if not (has_driver(device) and is_capturing(device)):
        return nullcontext()
    from rnnfuse.backends.gpu import nvidia

    return nvidia.relaxed_capture()


class Layout:
    """Asks cuDNN once where each weight goes. `settings` are the rest of that operator's."""

    def __init__(self, weights: Sequence[Tensor], *settings: int) -> None:
        placed = [weight.new_empty(weight.shape) for weight in weights]
        with _allowing_a_new_handle(weights[0].device):
            self._elements = cudnn_flatten(placed, *settings).numel()
        starts = [int(weight.storage_offset()) for weight in placed]
        self._offsets = [start * weights[0].itemsize for start in starts]
        self._pieces: list[tuple[int | None, int]] = []  # a weight, or so many zeros
        end = 0
        for k in sorted(range(len(placed)), key=starts.__getitem__):
            self._pieces += (None, starts[k] - end), (k, placed[k].numel())
            end = starts[k] + placed[k].numel()
        self._pieces = [
            piece for piece in (*self._pieces, (None, self._elements - end)) if piece[1]
        ]

    def holds(self, weights: Sequence[Tensor]) -> bool:
        """Whether they are views of such a buffer already, as `torch.nn` leaves them."""
        storage = weights[0].untyped_storage()
        if storage.nbytes() < self._elements * weights[0].itemsize:
            return False
        start = storage.data_ptr()
        in_place = [weight.data_ptr() - start for weight in weights] == self._offsets
        return in_place and all(map(Tensor.is_contiguous, weights))

    def gather(self, weights: Sequence[Tensor], saved: bool) -> Tensor:
        """The buffer, filled afresh."""
        like, key, pieces = weights[0], None, []
        if saved and not is_capturing(like.device):  # a graph must own what it writes to
            key = *map(id, weights), *map(Tensor.data_ptr, weights), stream_of(like.device)
        flat = _in_use.get(key)
        with torch.no_grad():
            for k, count in self._pieces:
                pieces.append(like.new_zeros(count) if k is None else weights[k].flatten())
            if flat is not None:
                torch.cat(pieces, out=flat.data)  # unseen by autograd, which watches the weights
                return flat
            flat = torch.cat(pieces)
        if key:
            _in_use[key], flat.weights = flat, weights  # type: ignore[attr-defined]  # keeps the ids
        return flat
