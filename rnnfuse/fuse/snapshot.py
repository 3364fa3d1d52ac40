"""Watches one step as it runs in Python, to guess which attributes and items hold the loop's state.

A wrong guess gives no wrong result: Dynamo then finds a change that nothing carries, and refuses.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import NamedTuple

from torch import Tensor, nn

from rnnfuse import torch_private
from rnnfuse.fuse.scope import Unknown

_MOST_HOLDERS = 1000
_MOST_ITEMS = 256  # of a list or a dictionary of states
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class Change(NamedTuple):
    holder: object
    key: Hashable
    old: object
    new: object


class Snapshot:
    """Some variables before a step, and what can be reached from the `roots`."""

    def __init__(self, variables: dict[str, object], roots: Iterable[object]) -> None:
        self.variables = variables
        self._held = [(holder, dict(_members(holder))) for holder in _holders(roots)]
        self.modules = [holder for holder, _ in self._held if isinstance(holder, nn.Module)]
        values = [*variables.values(), *(v for _, held in self._held for v in held.values())]
        self._versions = {id(tensor): _version(tensor) for tensor in tensors_in(values)}

    def was_written(self, tensor: Tensor) -> bool:
        """Whether a tensor that the snapshot saw has since been changed in place."""
        return self._versions.get(id(tensor)) not in (None, _version(tensor))

    def changes(self) -> Iterator[Change]:
        """Each place that now holds other tensors, or other values in them."""
        for holder, before in self._held:
            now = _members(holder)
            if isinstance(holder, list) and len(now) != len(before):
                continue
            for key, new in now.items():
                old = before.get(key, Unknown)
                is_written = isinstance(new, Tensor) and self.was_written(new)
                if is_written or (new is not old and any(True for _ in tensors_in([new]))):
                    yield Change(holder, key, old, new)


def tensors_in(values: Iterable[object], depth: int = 4) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif depth and isinstance(value, (tuple, list, dict)) and len(value) <= _MOST_ITEMS:
            yield from tensors_in(value.values() if isinstance(value, dict) else value, depth - 1)


def _version(tensor: Tensor) -> int | None:
    is_counted = not nn.parameter.is_lazy(tensor) and not tensor.is_inference()
    return torch_private.write_count(tensor) if is_counted else None


def _members(holder: object) -> Mapping[Hashable, object]:
    if type(holder) is dict:
        return holder
    if type(holder) is list:
        return dict(enumerate(holder))
    attributes = vars(holder)
    return {name: attributes[name] for name in attributes if name not in _OF_EVERY_MODULE}


def _holders(roots: Iterable[object]) -> list[object]:
    """The lists, dictionaries and objects that can be reached, the nearest first."""
    found: dict[int, object] = {}
    waiting = list(roots)
    for value in waiting:
        if id(value) in found or len(found) >= _MOST_HOLDERS:
            continue
        if isinstance(value, MethodType):
            waiting.append(value.__self__)
        elif isinstance(value, tuple):
            waiting += value[:_MOST_ITEMS]
        elif _is_holder(value):
            found[id(value)] = value
            waiting += _members(value).values()
            if isinstance(value, nn.Module):
                waiting += torch_private.children_of(value).values()
                waiting.append(torch_private.buffers_of(value))
    return list(found.values())


def _is_holder(value: object) -> bool:
    if isinstance(value, (list, dict)):
        return type(value) in (list, dict) and 0 < len(value) <= _MOST_ITEMS
    is_plain = not isinstance(value, (Tensor, type, ModuleType, FunctionType))
    return is_plain and type(value).__dictoffset__ != 0 and type(vars(value)) is dict
