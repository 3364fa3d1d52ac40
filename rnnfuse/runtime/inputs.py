"""From what a caller passes (a tensor or a packed batch, lengths, resets) to a `Batch`.

Its tensors are private copies: what was checked is what backward reads.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rnnfuse import torch_private
from rnnfuse.layer import Batch
from rnnfuse.layer.batch import send
from rnnfuse.runtime import checks

Sequences = Tensor | PackedSequence
Lengths = Tensor | Sequence[int]


def read_batch(
    input: Sequences,
    batch_first: bool,
    time_major: bool = False,
    directions: int = 1,
    lengths: Lengths | None = None,
    resets: Tensor | None = None,
) -> Batch:
    """With `time_major`, the rows are in that order even if the input is `batch_first`."""
    if isinstance(input, PackedSequence):
        if lengths is not None:
            raise ValueError("lengths cannot be given with packed input, which has its own")
        batch, device, batch_first = _packed_batch(input), input.data.device, False
    elif not isinstance(input, Tensor):
        given = checks.describe(input)
        raise TypeError(f"the input must be a tensor or a PackedSequence, got {given}")
    else:
        shape, device = input.shape, input.device
        if len(shape) not in (2, 3):
            raise ValueError(f"the input must be 2D (unbatched) or 3D, got {len(shape)}D")
        batch_first = batch_first and len(shape) == 3
        steps, size = shape[int(batch_first)], shape[1 - batch_first] if len(shape) == 3 else 1
        if steps == 0:
            raise RuntimeError("the sequence length must be larger than 0")
        ends = None if lengths is None else read_lengths(lengths, steps, size, device)
        batch = Batch(steps, size, batch_first and not time_major, None, ends)
    if resets is None:
        return batch
    _check_resets(resets, input, batch)
    marks = resets if resets.device == device else send(resets, device)
    if isinstance(input, PackedSequence) and input.sorted_indices is not None:
        marks = marks.index_select(1, input.sorted_indices)
    by_time = marks.t() if batch_first else marks.reshape(batch.steps, batch.size)
    return batch.with_resets(by_time, directions)


def _packed_batch(packed: PackedSequence) -> Batch:
    sizes, data = packed.batch_sizes, packed.data
    if data.dim() != 2:
        raise RuntimeError(f"packed data must be 2D, got {data.dim()}D")
    if sizes.dtype != torch.int64 or sizes.dim() != 1 or sizes.shape[0] == 0 or not sizes.is_cpu:
        given = checks.describe(sizes)
        raise RuntimeError(f"batch_sizes must be int64 [steps] on the CPU, got {given}")
    if not torch.compiler.is_compiling():
        with torch_private.without_torch_func():
            sizes = sizes.clone(memory_format=torch.contiguous_format)
        size = checks.read_batch_size(sizes, len(data))
    elif packed.sorted_indices is not None:
        size = packed.sorted_indices.shape[0]
    else:
        size = sizes[0].item()  # type: ignore[assignment]
        torch_private.assume(size > 0)
    for indices in (packed.sorted_indices, packed.unsorted_indices):
        if indices is not None and indices.shape != (size,):
            raise RuntimeError(f"expected {size} sorting indices, got {checks.describe(indices)}")
    return Batch(sizes.shape[0], size, batch_sizes=sizes)


def read_lengths(given: Lengths, steps: int, size: int, device: torch.device) -> Tensor:
    lengths = given if isinstance(given, Tensor) else torch.as_tensor(given, device="cpu")
    if lengths.dtype not in checks.INTEGER_DTYPES and lengths.numel() > 0:
        raise TypeError(f"lengths must be integers, got {lengths.dtype}")
    if lengths.shape != (size,):
        raise ValueError(
            f"lengths must have shape [{size}], one for each sequence, got {list(lengths.shape)}"
        )
    lengths = lengths.to("cpu" if device.type == "cpu" else lengths.device, torch.int64, copy=True)
    if torch_private.can_read_values(lengths):
        checks.check_lengths(lengths, steps)
    elif device.type != "cpu":  # on the CPU, the operator checks them when it runs
        lengths = within(lengths, steps, "lengths must be within [0, the number of steps]")
    return lengths if lengths.device == device else send(lengths, device)


def within(values: Tensor, largest: int, message: str) -> Tensor:
    """For values that Python cannot read without a stall. The device asserts that they are in
    [0, largest], and whatever runs before it says so stays in bounds.
    """
    clamped = values.clamp(0, largest)
    if not torch_private.is_under_torch_func():  # the assertion has no rule for `vmap`
        torch_private.assert_on_device((clamped == values).all(), f"rnnfuse: {message}")
    return clamped


def _check_resets(resets: Tensor, input: Sequences, batch: Batch) -> None:
    if not isinstance(resets, Tensor) or resets.dtype != torch.bool:
        raise TypeError(f"resets must be a torch.bool tensor, got {checks.describe(resets)}")
    packed = isinstance(input, PackedSequence)
    shape = (batch.steps, batch.size) if isinstance(input, PackedSequence) else input.shape[:-1]
    if resets.shape != shape:
        layout = "[time, batch]" if packed else "the input's without its width"
        raise ValueError(
            f"resets must have shape {list(shape)}, {layout}, got {list(resets.shape)}"
        )
