"""What a loop iterates over, in a form that can give many steps at once or skip them."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, islice
from operator import is_not
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

# What one step yields: `int` for the step's number, `Tensor`, or a tuple of these.
Item: TypeAlias = type | tuple["Item", ...]
# The values that one leaf of an item takes, over all steps.
Column: TypeAlias = range | Tensor | Sequence[Tensor]


class Steps:
    """Stands for an iterable that is understood."""

    item: Item
    columns: list[Column]
    length: int
    lists: Sequence[tuple[list[Tensor], list[Tensor]]] = ()  # each with a copy from the start

    def take(self, start: int, stop: int | None) -> Iterable[object]:
        """What the iterable itself yields at these steps. Calls never go back in time."""
        raise NotImplementedError

    def has_changed(self) -> bool:
        """Whether one of the lists has."""
        return any(len(now) != len(then) or any(map(is_not, now, then)) for now, then in self.lists)


class _Range(Steps):
    def __init__(self, numbers: range) -> None:
        self.item, self.columns, self.length = int, [numbers], len(numbers)
        self._numbers = numbers

    def take(self, start: int, stop: int | None) -> Iterable[object]:
        return self._numbers[start:stop]


class _Rows(Steps):
    def __init__(self, tensor: Tensor) -> None:
        self.item, self.columns, self.length = Tensor, [tensor], tensor.shape[0]
        self._tensor = tensor

    def take(self, start: int, stop: int | None) -> Iterable[object]:
        is_whole = start == 0 and stop is None
        return (self._tensor if is_whole else self._tensor[start:stop]).unbind()


class _Listed(Steps):
    """The loop may change its list, so this keeps Python's own iterator."""

    def __init__(self, tensors: Sequence[Tensor], backwards: bool = False) -> None:
        self.item, self.length = Tensor, len(tensors)
        self.columns = [tensors[::-1] if backwards else tensors]
        self.lists = [(tensors, list(tensors))] if isinstance(tensors, list) else []
        self._iterator: Iterator[Tensor] = reversed(tensors) if backwards else iter(tensors)
        self._taken = 0

    def take(self, start: int, stop: int | None) -> Iterable[object]:
        skipped, end = start - self._taken, None if stop is None else stop - self._taken
        self._taken = stop or 0
        return islice(self._iterator, skipped, end)


class _Zipped(Steps):
    def __init__(self, parts: Sequence[Steps], strict: bool) -> None:
        self.item = tuple(part.item for part in parts)
        self.columns = [column for part in parts for column in part.columns]
        self.length = min(part.length for part in parts)
        self._parts, self._strict = parts, strict
        self.lists = [pair for part in parts for pair in part.lists]

    def take(self, start: int, stop: int | None) -> Iterable[object]:
        return zip(*[part.take(start, stop) for part in self._parts], strict=self._strict)


class _Enumerated(Steps):
    def __init__(self, inner: Steps, first: int) -> None:
        self.item, self.length = (int, inner.item), inner.length
        self.columns = [range(first, first + inner.length), *inner.columns]
        self._inner, self._first, self.lists = inner, first, inner.lists

    def take(self, start: int, stop: int | None) -> Iterable[object]:
        return zip(count(self._first + start), self._inner.take(start, stop))


def understood(iterable: Any) -> Steps | None:
    if type(iterable) is range:
        return None if iterable[sys.maxsize :] else _Range(iterable)  # `len` would overflow
    if isinstance(iterable, Steps):
        return iterable
    if _has_rows(iterable):
        return _Rows(iterable)
    if type(iterable) in (list, tuple) and iterable and type(iterable[0]) is Tensor:
        return _Listed(iterable)
    return None


def as_written(iterable: Iterable[object] | Steps) -> Iterable[object]:
    return iterable.take(0, None) if isinstance(iterable, Steps) else iterable


def call(
    function: Callable[..., Iterable[object]], /, *args: Any, **kwargs: Any
) -> Iterable[object] | Steps:
    """A call of `zip`, `enumerate`, `reversed` or `unbind` in a loop's header."""
    if function is zip and args and kwargs.keys() <= {"strict"}:
        parts = [steps for steps in map(understood, args) if steps]
        strict = bool(kwargs.get("strict"))
        if len(parts) == len(args) and not (strict and len({p.length for p in parts}) > 1):
            return _Zipped(parts, strict)
    elif function is enumerate and args and kwargs.keys() <= {"start"}:
        first, *extra = *args[1:], *kwargs.values(), 0
        if (inner := understood(args[0])) and type(first) is int and len(extra) <= 1:
            return _Enumerated(inner, first)
    elif function is reversed and len(args) == 1 and not kwargs:
        if type(args[0]) in (range, tuple):
            return args[0][::-1]
        if type(args[0]) is list and understood(args[0]):
            return _Listed(args[0], backwards=True)
    elif getattr(function, "__name__", None) == "unbind" and kwargs.keys() <= {"dim"}:
        given: list[Any] = [] if function is torch.unbind else [getattr(function, "__self__", None)]
        tensor, dim, *extra = [*given, *args, *kwargs.values(), 0, 0]
        is_axis = _has_rows(tensor) and type(dim) is int and -tensor.dim() <= dim < tensor.dim()
        if is_axis and len(extra) <= 2:
            return _Rows(tensor.movedim(dim, 0))
    return function(*map(as_written, args), **kwargs)


def _has_rows(value: Any) -> bool:
    is_plain = type(value) in (Tensor, nn.Parameter) and not value.is_nested
    return is_plain and value.layout == torch.strided and value.dim() > 0
