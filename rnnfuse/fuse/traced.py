"""What a translated step calls. Dynamo traces it, and the step never runs on real tensors."""

import threading
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from rnnfuse.scan.capture import dynamo
from rnnfuse.torch_private import constant_result, sets_tensor_attribute

Value = TypeVar("Value")

MOST_INNER_STEPS = 32  # of the loops inside a step, which Dynamo unrolls


class Number:
    """The value of a variable that was worked out from the step's number."""


# A layout describes a value that goes from step to step. It is one of the next five.


class Rebound:
    """A tensor that each step replaces."""


class Accumulated:
    """A tensor that each step changes in place."""


class Overwritten:
    """A tensor that each step changes in place, and then replaces."""


class Same(NamedTuple):
    """Any value that steps leave as it is."""

    value: object


class Nested(NamedTuple):
    """A tuple, a list or a dictionary."""

    container: type
    keys: tuple[Hashable, ...]  # of a dictionary
    parts: tuple["Layout", ...]


TensorLayout: TypeAlias = type[Rebound] | type[Accumulated] | type[Overwritten]
Layout: TypeAlias = TensorLayout | Same | Nested
Container: TypeAlias = list[object] | dict[Hashable, object]


class AssignedSlot(NamedTuple):
    """An attribute, or an item of a list or a dictionary, that the step assigns."""

    holder: Any
    key: Any
    layout: Layout | None  # `None` if the slot need not be carried

    def get(self) -> object:
        return (
            self.holder[self.key] if is_container(self.holder) else getattr(self.holder, self.key)
        )

    def set(self, value: object) -> None:
        if is_container(self.holder):
            self.holder[self.key] = value
        else:
            setattr(self.holder, self.key, value)


class Carrier(NamedTuple):
    """Where the tensors of `scan`'s state belong, in order."""

    variables: tuple[Layout, ...]
    slots: tuple[AssignedSlot, ...]
    containers: tuple[Container, ...]  # those that hold slots
    tensor_layouts: tuple[TensorLayout, ...]


class Entered(NamedTuple):
    variables: list[object]
    tensors: list[Tensor]
    given: list[object]  # the values of the variables, and then of the carried slots
    slots: list[object]  # as they were outside the step
    containers: list[Container]  # copies, likewise


class _ThreadState(threading.local):
    problem: str | None = None
    inner_steps = 0


capture = _ThreadState()


def is_container(holder: object) -> bool:
    return isinstance(holder, (dict, list))


def filled(layout: Layout, tensors: Iterator[Tensor]) -> object:
    """The value that has this layout and these tensors."""
    if isinstance(layout, Same):
        return layout.value
    if not isinstance(layout, Nested):
        return next(tensors)
    parts = [filled(part, tensors) for part in layout.parts]
    if layout.container is dict:
        return dict(zip(layout.keys, parts, strict=True))
    return (
        layout.container(parts) if layout.container in (tuple, list) else layout.container(*parts)
    )


def enter(carrier: Carrier, state: tuple[Tensor, ...]) -> Entered:
    _start_capture()
    tensors = [
        t if layout is Rebound else t.clone()
        for t, layout in zip(state, carrier.tensor_layouts, strict=True)
    ]
    containers = [dict(c) if isinstance(c, dict) else list(c) for c in carrier.containers]
    outside = [slot.get() for slot in carrier.slots]
    remaining = iter(tensors)
    variables = [filled(layout, remaining) for layout in carrier.variables]
    given = list(variables)
    for slot in carrier.slots:
        if slot.layout is not None:
            given.append(filled(slot.layout, remaining))
            slot.set(given[-1])
    return Entered(variables, tensors, given, outside, containers)


def leave(
    carrier: Carrier, entered: Entered, variables: tuple[object, ...], outputs: list[list[object]]
) -> tuple[tuple[Tensor, ...], object]:
    """The step's result. Every slot is put back, so that the step changes nothing outside it."""
    slots = [slot for slot in carrier.slots if slot.layout is not None]
    layouts: list[Any] = [*carrier.variables, *[slot.layout for slot in slots]]
    values = [*variables, *[slot.get() for slot in slots]]
    for slot, value in zip(carrier.slots, entered.slots, strict=True):
        slot.set(value)

    _refuse_tensor_attributes()
    following: list[Tensor] = []
    unchanged: list[Tensor] = []
    if not all(_collect(*pair, following) for pair in zip(layouts, values, strict=True)):
        _refuse("the loop changes a Python value, or the structure of its state")
    elif not (
        all(_collect(*pair, unchanged) for pair in zip(layouts, entered.given, strict=True))
        and _are_same(unchanged, entered.tensors)
    ):
        _refuse("the loop changes a list or a dictionary that it then replaces")
    elif not all(
        _are_same(*pair) for pair in zip(carrier.containers, entered.containers, strict=True)
    ):
        _refuse("the loop changes a list or a dictionary in more than its tensors")
    elif not all(_is_tensors(item) for items in outputs for item in items):
        _refuse("the loop gathers something other than tensors and tuples of them")
    elif not _are_accumulated(carrier.tensor_layouts, following, entered.tensors):
        _refuse("the loop changes a tensor in place at some steps and replaces it at others")
    else:
        return tuple(following), tuple(_flattest(items) for items in outputs)
    return tuple(entered.tensors), None


def _flattest(items: list[object]) -> Tensor | tuple[object, ...]:
    """`scan` is quickest with a flat tuple of outputs."""
    return items[0] if len(items) == 1 and isinstance(items[0], Tensor) else tuple(items)


def _collect(layout: Layout, value: Any, tensors: list[Tensor]) -> bool:
    """Adds the value's tensors. Returns whether it has this layout."""
    if isinstance(layout, Same):
        return _is_same(layout.value, value)
    if not isinstance(layout, Nested):
        tensors.append(value)
        return isinstance(value, Tensor)
    container = type(value)
    if container is not layout.container or len(value) != len(layout.parts):
        return False
    if isinstance(value, dict):
        if tuple(value) != layout.keys:
            return False
        value = list(value.values())
    return all(_collect(*pair, tensors) for pair in zip(layout.parts, value, strict=True))


def _are_accumulated(
    layouts: tuple[TensorLayout, ...], following: list[Tensor], given: list[Tensor]
) -> bool:
    triples = zip(layouts, following, given, strict=True)
    return all(
        layout is Rebound or (new is old) == (layout is Accumulated) for layout, new, old in triples
    )


def _is_same(one: object, other: object) -> bool:
    if isinstance(one, (bool, int, float, str)):
        return type(one) is type(other) and one == other
    if isinstance(one, tuple):
        return type(one) is type(other) and _are_same(one, other)
    return type(one) is type(other) and one is other


def _are_same(one: Any, other: Any) -> bool:
    """Whether two containers hold the same objects."""
    if len(one) != len(other):
        return False
    if isinstance(one, dict):
        return list(one) == list(other) and all(_is_same(one[key], other[key]) for key in one)
    return all(_is_same(*pair) for pair in zip(one, other, strict=True))


def _is_tensors(value: object) -> bool:
    if isinstance(value, tuple):
        return all(_is_tensors(part) for part in value)
    return value is None or isinstance(value, Tensor)


def operand(number: Tensor, other: object) -> Tensor:
    """A Python number, given as a 0-d tensor, in the type that makes it act on `other` alike."""
    if not isinstance(other, Tensor):
        _refuse("the loop needs the step's number as a Python number")
        return number
    if other.is_floating_point():
        is_widened = other.dtype.itemsize < 4 and other.dim() > 0  # as PyTorch takes a number
        return number.to(torch.float32 if is_widened else other.dtype)
    if number.is_floating_point():
        return number.to(torch.get_default_dtype())
    if other.dim() == 0 and other.dtype not in (torch.int64, torch.bool):
        _refuse("the loop combines the step's number with a narrow integer")
    return number


def copied(value: Value) -> Value | Tensor:
    if not isinstance(value, Tensor):
        _refuse("the loop writes a Python value into a tensor")
        return value
    return value.clone()


def other_branch() -> None:
    _refuse("the loop changes what one of its own tests reads")


@constant_result
def count_inner_step() -> None:
    """Stops the capture of an outer loop before Dynamo has unrolled a whole sequence."""
    if dynamo.is_capturing():
        capture.inner_steps += 1
        if capture.inner_steps > MOST_INNER_STEPS:
            capture.inner_steps = 0
            raise RuntimeError(f"its inner loops take more than {MOST_INNER_STEPS} steps")


@constant_result
def _start_capture() -> None:
    capture.problem, capture.inner_steps = None, 0


@constant_result
def _refuse_tensor_attributes() -> None:
    """`scan`'s results would not have them. Dynamo may forget them before its backend can ask."""
    if sets_tensor_attribute():
        _refuse("the loop sets an attribute of a tensor")


@constant_result
def _refuse(problem: str) -> None:
    """Not an exception, after which Dynamo would keep no guards, and so would have to try again."""
    capture.problem = capture.problem or problem
