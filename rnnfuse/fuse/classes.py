"""Gives a module a subclass whose methods run their loops fused.

Setting methods on the instance would break pickling and `DataParallel`.
"""

import dis
import inspect
from collections.abc import Callable
from functools import cache
from types import FunctionType, new_class
from typing import Any, NamedTuple

import torch
from torch import nn

from rnnfuse import convert
from rnnfuse.fuse import functions
from rnnfuse.fuse.source import NoSource

_LIBRARIES = ("torch", "rnnfuse", "typing", "abc")


class _Subclass(NamedTuple):
    fused: type | None  # `None` if the class has no loop
    left: dict[str, str]  # the methods that were left alone, with the reasons


def fuse_class(module: nn.Module) -> tuple[bool, dict[str, str]]:
    """Returns whether the module has loops now, and why any methods were left alone."""
    if isinstance(module, torch.jit.ScriptModule):
        return False, {}
    fused, left = _subclass(convert.class_as_written(module))
    if fused and not isinstance(module, fused):
        convert.set_class(module, fused)
    return fused is not None, left


@cache
def _subclass(cls: type) -> _Subclass:
    """Each base gets a subclass too, just before it in the MRO, for `super()` to find."""
    if cls.__module__.partition(".")[0] in _LIBRARIES:
        return _Subclass(None, {})
    of_bases = [_subclass(base) for base in cls.__bases__]
    left = {name: reason for base in of_bases for name, reason in base.left.items()}
    members: dict[str, object] = {}
    for name, member in vars(cls).items():
        try:
            if (name == "__call__" or not name.startswith("__")) and (new := fused_member(member)):
                members[name] = new
        except NoSource as reason:
            left[f"{cls.__name__}.{name}"] = str(reason)
    bases = [base.fused for base in of_bases if base.fused]
    if not (members or bases):
        return _Subclass(None, left)

    if any(_calls_super_of_own_type(member) for member in vars(cls).values()):
        why = "it calls `super` with its instance's type, which would never end in a subclass"
        return _Subclass(None, left | {cls.__name__: why})

    as_written: Any = cls.__reduce_ex__

    def reduce(self: nn.Module, protocol: int) -> tuple[object, ...]:
        constructor, arguments, *rest = as_written(self, protocol)
        call = [cls if part is type(self) else part for part in (constructor, *arguments)]
        return _new_fused, tuple(call), *rest

    members |= {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"_class_as_written": cls, "__reduce_ex__": reduce, "__slots__": ()}
    try:
        fused = new_class(cls.__name__, (cls, *bases), {}, lambda body: body.update(members))
    except Exception as error:  # in its metaclass, or its `__init_subclass__`
        return _Subclass(None, left | {cls.__name__: f"it cannot be subclassed ({error})"})
    return _Subclass(fused, left)


def _calls_super_of_own_type(member: object) -> bool:
    """`super(type(self), self)` or `super(self.__class__, self)`. `__init__` has already run."""
    if not isinstance(member, FunctionType) or member.__name__ == "__init__":
        return False
    instructions = dis.get_instructions(inspect.unwrap(member))
    loaded = [each.argval for each in instructions if each.opname.startswith(("LOAD", "CALL"))]
    return any(
        name == "super" and (first == "type" or (isinstance(first, str) and second == "__class__"))
        for name, first, second in zip(loaded, loaded[1:], loaded[2:], strict=False)
    )


def fused_member(member: object) -> Any:
    """For a function, a static method or a class method. `None` if it has no loop."""
    if isinstance(member, (staticmethod, classmethod)):
        function = fused_member(member.__func__)
        return function and type(member)(function)
    return functions.fused(member) if isinstance(member, FunctionType) else None


def _new_fused(constructor: Callable[..., nn.Module], *arguments: object) -> nn.Module:
    """Pickles name this function: a generated class cannot be imported."""
    module = constructor(*arguments)
    if fused := _subclass(convert.class_as_written(module)).fused:
        module.__class__ = fused
    return module
