"""From `x[:, t]` at each step to one tensor with time first, and back for `out[:, t] = y`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnnfuse.fuse.plan import Formula, Indexed, Span, Written
from rnnfuse.scan.unfusable import Unfusable

_EXACT_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def read(source: int | Indexed | Formula, span: Span) -> Tensor:
    """An input's value at each step of the span."""
    if isinstance(source, int):
        return _steps_of(span.steps.columns[source], 0, range(span.start, span.stop))
    if isinstance(source, Formula):
        return _numbers(source, span)
    base = span.lookups[source.base]
    if isinstance(base, Tensor):
        return _steps_of(*_locate(source, span))
    return _steps_of(base, 0, _positions(source.position, span, len(base)))


def _numbers(formula: Formula, span: Span) -> Tensor:
    values = _evaluated(formula, span)
    if isinstance(values, range):
        return torch.arange(values.start, values.stop, values.step)
    types = set(map(type, values))
    if len(types) > 1 or not types <= _EXACT_TYPES.keys():
        problem = "arithmetic on the step's number gives values of several types"
        raise Unfusable(problem, "Make it a float at every step.")
    try:
        return torch.tensor(values, dtype=_EXACT_TYPES[types.pop()])
    except (OverflowError, RuntimeError, ValueError):
        raise Unfusable("arithmetic on the step's number overflows") from None


def positions_to_write(output: Written, span: Span) -> range:
    """Raises `Unfusable` unless each step has a place of its own."""
    place, base = output.place, span.lookups[output.base]
    if isinstance(base, tuple):
        raise Unfusable("the loop writes to a tuple")
    if isinstance(base, list):
        positions, width = _positions(place.position, span, len(base)), 1
    else:
        positions = _locate(place, span)[2]
        width = 1 if place.stop is None else _width(place, span)
    if not isinstance(positions, range) or abs(positions.step) < width:
        raise Unfusable("the places that the loop writes to are uneven, or overlap")
    return positions


def write(output: Written, span: Span, values: Tensor) -> None:
    tensor, axis, positions = _locate(output.place, span)
    assert isinstance(positions, range)
    if positions.step < 0:
        positions, values = positions[::-1], values.flip(0)
    (index,) = output.within.over(span)
    places = _steps_of(tensor, axis, positions)[(slice(None), *index)]
    # As in an assignment, a value is broadcast, and may have leading axes of size 1 to spare.
    rank = places.dim() - 1
    shape = [1] * rank + list(values.shape[1:])
    places.copy_(values.reshape(len(values), *shape[len(shape) - rank :]))


def _locate(place: Indexed, span: Span) -> tuple[Tensor, int, Sequence[int]]:
    """A tensor, an axis of it, and the position along that of each step."""
    tensor = span.lookups[place.base]
    if not -tensor.dim() <= place.axis < tensor.dim():
        raise Unfusable("an index is out of range")
    axis = place.axis % tensor.dim()
    if place.stop is None:
        return tensor, axis, _positions(place.position, span, tensor.shape[axis])
    width = _width(place, span)
    if not 0 < width <= tensor.shape[axis] or min(place.position.over(span)) < 0:
        raise Unfusable("a slice reaches beyond its tensor")
    windows = tensor.unfold(axis, width, 1).movedim(-1, axis + 1)
    return windows, axis, _positions(place.position, span, windows.shape[axis])


def _width(place: Indexed, span: Span) -> int:
    assert place.stop is not None
    ends = zip(_integers(place.position, span), _integers(place.stop, span), strict=True)
    width, *others = {stop - start for start, stop in ends}
    if others:
        raise Unfusable("a slice's length changes from step to step", "Use a mask instead.")
    return width


def _evaluated(formula: Formula, span: Span) -> Sequence[Any]:
    try:
        values = formula.over(span)
        return values if isinstance(values, range) else list(values)
    except Exception as error:  # the loop will raise it at that step
        raise Unfusable(f"arithmetic on the step's number raises {error!r}") from None


def _integers(formula: Formula, span: Span) -> Sequence[int]:
    values = _evaluated(formula, span)
    if not isinstance(values, range) and set(map(type, values)) != {int}:
        raise Unfusable("an index is not an integer")
    return values


def _positions(formula: Formula, span: Span, size: int) -> Sequence[int]:
    """Counted from the start. They are a `range` if they are evenly spaced."""
    values = _integers(formula, span)
    ends = (values[0], values[-1]) if isinstance(values, range) else values
    if min(ends) < -size or max(ends) >= size:
        raise Unfusable("an index is out of range")
    if min(ends) < 0:
        values = [value % size for value in values]
    if isinstance(values, range) or not (stride := values[1] - values[0]):
        return values
    even = range(values[0], values[0] + stride * len(values), stride)
    return even if list(even) == values else values


def _steps_of(sequence: Tensor | Sequence[object], axis: int, positions: Sequence[int]) -> Tensor:
    if not isinstance(sequence, Tensor):
        return _stacked([sequence[position] for position in positions])
    if not isinstance(positions, range):
        sequence = sequence.index_select(axis, torch.tensor(positions, device=sequence.device))
    elif positions.step < 0:
        return _steps_of(sequence, axis, positions[::-1]).flip(0)
    elif len(positions) < sequence.shape[axis]:
        times = slice(positions.start, positions[-1] + 1, positions.step)
        sequence = sequence[(*[slice(None)] * axis, times)]
    return sequence.movedim(axis, 0) if axis else sequence


def _stacked(items: list[Any]) -> Tensor:
    descriptions = {
        (item.shape, item.dtype, item.device, item.layout) if type(item) is Tensor else None
        for item in items
    }
    if len(descriptions) > 1 or None in descriptions or items[0].layout != torch.strided:
        problem = "the loop goes through a list of something other than tensors of one shape"
        raise Unfusable(problem, "Put the steps' inputs in one tensor.")
    return torch.stack(items)
