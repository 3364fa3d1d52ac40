"""Shapes, dtypes and devices, which the kernels take on trust. `tensors.py` checks the memory.

Where `torch.nn` rejects the same mistake, the exception has the same type.
"""

from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from rnnfuse import torch_private
from rnnfuse.cells import Cell, Parameters
from rnnfuse.layer.batch import Batch
from rnnfuse.layer.quantised import Packing, QuantisedMatrix, is_quantised
from rnnfuse.layer.values import Layer, Results, state_dtype

INTEGER_DTYPES = tuple(
    getattr(torch, f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)
)


class DtypeError(ValueError, RuntimeError):
    """`torch.nn` raises the first for a dense batch, the second for a packed one or a cell."""


def describe(value: object) -> str:
    if isinstance(value, Tensor | QuantisedMatrix):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__}"


def check_probability(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real | float) or not 0 <= value <= 1:
        raise ValueError(f"{name} must be a number in [0, 1], got {value!r}")


def check_size(name: str, value: int, smallest: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, got {describe(value)}")
    if value < smallest:
        bound = "greater than zero" if smallest else "zero or more"
        raise ValueError(f"{name} must be {bound}, got {value}")


def read_widths(cell: Cell, parameters: Parameters) -> tuple[int, int, int]:
    """The input, hidden and output widths that a first layer's parameters imply."""
    projection, recurrent = parameters[0], parameters[1]
    for name, matrix in zip(cell.names, (projection, recurrent), strict=False):
        if matrix is None and name in cell.projection:
            continue
        # Only the shape is read: the weights of `call_for_per_sample_grads` refuse `dim()`.
        shape = matrix.shape if isinstance(matrix, Tensor | QuantisedMatrix) else ()
        if len(shape) != 2 or shape[0] == 0 or shape[1] == 0:
            raise RuntimeError(f"{name} must be a matrix, got {describe(matrix)}")
    assert recurrent is not None
    rows, output = recurrent.shape
    hidden = rows // cell.inputs if cell.projected else output
    if output > hidden or (cell.projected and output == hidden):
        raise ValueError(f"proj_size must be smaller than hidden_size, got {output} and {hidden}")
    return hidden if projection is None else projection.shape[1], hidden, output


def _check_parameters(
    cell: Cell,
    parameters: Parameters,
    widths: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    shapes = cell.parameter_shapes(*widths)
    for name, tensor, shape in zip(cell.names, parameters, shapes, strict=True):
        if tensor is None:
            if name.startswith("bias") or (name in cell.projection and widths[0] == widths[1]):
                continue
            raise RuntimeError(f"{name} is missing: expected a tensor of shape {list(shape)}")
        if not isinstance(tensor, Tensor | QuantisedMatrix) or tensor.shape != shape:
            raise RuntimeError(f"{name} must have shape {list(shape)}, got {describe(tensor)}")
        if tensor.dtype != dtype:
            raise DtypeError(
                f"RNN input dtype ({dtype}) does not match weight dtype ({tensor.dtype}) "
                f"of {name}. Convert input: input.to({tensor.dtype}), "
                f"or convert model: model.to({dtype})"
            )
        if tensor.device != device:
            raise RuntimeError(f"the input is on device {device} but {name} is on {tensor.device}")


def _check_quantised(
    cell: Cell, parameters: Sequence[Parameters], directions: int, hidden: int
) -> None:
    """All of a stack's matrices are quantised, each layer's alike, or none is."""
    quantised = is_quantised(parameters[0])
    for number, given in enumerate(parameters):
        packing = Packing.of(parameters[number - number % directions])
        for k, matrix in enumerate(given[: 1 + cell.matrices]):
            fits = matrix is None or not quantised
            if isinstance(matrix, QuantisedMatrix):
                fits = quantised and matrix.is_packed_as(packing, k == 0, hidden)
            if not fits:
                raise RuntimeError(f"{cell.names[k]} was not quantised together with the others")


def check_stack(
    cell: Cell, x: Tensor, parameters: Sequence[Parameters], directions: int, autocast: bool = False
) -> list[int]:
    """Returns the width of each state. Under `autocast` all parameters may be float32."""
    if not parameters or len(parameters) % directions:
        raise ValueError(
            f"expected weights for each of {directions} directions of every layer, "
            f"got {len(parameters)} sets"
        )
    input_size, hidden, output = read_widths(cell, parameters[0])
    wide = autocast and x.dtype.itemsize == 2 and parameters[0][1].dtype == torch.float32  # type: ignore[union-attr]
    dtype = torch.float32 if wide else x.dtype
    if is_quantised(parameters[0]) and not (x.is_cpu and dtype == torch.float32):
        raise RuntimeError(
            f"a quantised layer runs on the CPU, on float32 input; got {x.dtype} on {x.device}"
        )
    _check_quantised(cell, parameters, directions, hidden)
    for number, given in enumerate(parameters):
        width = input_size if number < directions else directions * output
        _check_parameters(cell, given, (width, hidden, output), dtype, x.device)
        if (given[0] is None) != (parameters[number - number % directions][0] is None):
            raise ValueError("both directions must have an input projection, or neither")
    check_width(x, input_size)
    return cell.state_widths(hidden, output)


def check_width(x: Tensor, input_size: int) -> None:
    if x.shape[-1] != input_size:
        raise RuntimeError(
            f"input has inconsistent input_size: got {x.shape[-1]} expected {input_size} "
            "in its last dimension"
        )


def check_state(
    state: Sequence[Tensor], leading: tuple[int, ...], widths: Sequence[int], x: Tensor
) -> None:
    if len(state) != len(widths):
        raise RuntimeError(f"the state must have {len(widths)} tensors, got {len(state)}")
    for k, (part, width) in enumerate(zip(state, widths, strict=True)):
        if not isinstance(part, Tensor):
            raise TypeError(f"hidden[{k}] must be a tensor, got {describe(part)}")
        if part.shape != (*leading, width):
            raise RuntimeError(
                f"hidden[{k}] must have shape {[*leading, width]}, got {list(part.shape)}"
            )
        if part.device != x.device:
            raise RuntimeError(
                f"the input is on device {x.device} but hidden[{k}] on {part.device}"
            )
        # A 16-bit layer carries its state in float32, so it takes that as well.
        if part.dtype != x.dtype and not (part.dtype == torch.float32 and x.element_size() == 2):
            raise RuntimeError(f"the input's dtype is {x.dtype} but hidden[{k}]'s is {part.dtype}")


def check_step_input(x: object) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"the input must be a tensor, got {describe(x)}")
    if x.dim() not in (1, 2):
        raise ValueError(f"Expected input to be 1D or 2D, got {x.dim()}D instead")
    return x


def check_step_state(
    state: Sequence[Tensor], leading: tuple[int, ...], widths: Sequence[int], x: Tensor
) -> None:
    """`check_state` for one step, with the words and types of `torch.nn`'s cells."""
    for k, (part, width) in enumerate(zip(state, widths, strict=False)):
        if not isinstance(part, Tensor) or part.shape == (*leading, width):
            continue
        if part.dim() not in (1, 2):
            name = f"hx[{k}]" if len(widths) > 1 else "hidden"
            raise ValueError(f"Expected {name} to be 1D or 2D, got {part.dim()}D instead")
        if part.dim() == x.dim() == 2 and part.shape[0] != leading[0]:
            raise RuntimeError(
                f"Input batch size {leading[0]} doesn't match hidden{k} batch size {part.shape[0]}"
            )
        if part.dim() == x.dim():
            raise RuntimeError(
                f"hidden{k} has inconsistent hidden_size: got {part.shape[-1]}, expected {width}"
            )
    check_state(state, leading, widths, x)


def check_lengths(lengths: Tensor, steps: int) -> None:
    values = lengths.tolist() or [0]
    for wrong in (min(values), max(values)):
        if not 0 <= wrong <= steps:
            raise ValueError(f"lengths must be within [0, {steps}] steps, got {wrong}")


def read_batch_size(batch_sizes: Tensor, rows: int) -> int:
    with torch_private.without_torch_func():
        counts = batch_sizes.tolist()
    if counts != sorted(counts, reverse=True) or counts[-1] < 0:
        raise RuntimeError("batch_sizes must not grow with time or be negative")
    if sum(counts) != rows:
        raise RuntimeError(f"batch_sizes add up to {sum(counts)}, but there are {rows} rows")
    return counts[0]


def check_layer(layer: Layer, autocast: bool, grads: Results | None = None) -> None:
    """For the operators, which an exported program replays on whatever it is given."""
    x, directions = layer.x, layer.directions
    rows = _check_batch(layer.batch, x, directions)
    _expect("the input", x, (rows, x.shape[-1]), x.dtype, x.device)
    widths = check_stack(layer.cell, x, layer.parameters, directions, autocast)
    carried, leading = state_dtype(x.dtype), (directions, layer.batch.size)
    for k, (part, width) in enumerate(zip(layer.initial, widths, strict=True)):
        _expect(f"hidden[{k}]", part, (*leading, width), carried, x.device)
    _expect("the dropout mask", layer.dropout_mask, (*leading, widths[0]), carried, x.device)
    if grads is None:
        return
    for grad, width in zip(grads.sequences, layer.sequence_widths, strict=True):
        _expect("the output's gradient", grad, (rows, directions * width), x.dtype, x.device)
    for grad, state in zip(grads.final, layer.initial, strict=True):
        _expect("the final state's gradient", grad, state.shape, state.dtype, state.device)


def check_tape(tape: Sequence[Tensor], like: Sequence[Tensor]) -> None:
    for saved, model in zip(tape, like, strict=True):
        _expect(
            "the tape, after saved-tensor hooks,", saved, model.shape, model.dtype, saved.device
        )


def _check_batch(batch: Batch, x: Tensor, directions: int) -> int:
    """Returns the number of rows."""
    rows = batch.steps * batch.size if batch.batch_sizes is None else len(x)
    _expect("batch_sizes", batch.batch_sizes, (batch.steps,), torch.int64, torch.device("cpu"))
    _expect("lengths", batch.lengths, (batch.size,), torch.int64, x.device)
    _expect("resets", batch.restarts, (rows, directions), torch.bool, x.device)
    if batch.batch_sizes is not None and read_batch_size(batch.batch_sizes, rows) != batch.size:
        raise RuntimeError(f"batch_sizes must start at the number of sequences, {batch.size}")
    if batch.lengths is not None and batch.lengths.is_cpu:
        check_lengths(batch.lengths, batch.steps)
    return rows


def _expect(
    name: str, tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> None:
    if tensor is not None and (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device):
        raise RuntimeError(
            f"{name} must be a {dtype} tensor of shape {list(shape)} on {device}, "
            f"got {describe(tensor)} on {tensor.device}"
        )
