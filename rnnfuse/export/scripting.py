"""What lets `torch.jit.script` compile a layer, alone or inside a model, and leave it unchanged.

`forward` is Python that TorchScript cannot read. So a layer's class is lent typed methods to
compile in its place, from `methods.py`, which use PyTorch's own operators.
"""

import sys
from collections.abc import Iterable
from functools import cache
from types import FunctionType
from typing import Any

from torch import nn

from rnnfuse import torch_private
from rnnfuse.export import methods

_OVERLOADS = ["_script_plain", "_script_dense", "_script_packed"]


def prepare(module: nn.Module) -> nn.Module:
    """Called by a module's `__prepare_scriptable__`, and returns what that should."""
    # Overloads serve a parent only: the root needs a real `forward`. A child must not be
    # replaced, because PyTorch would put the replacement into the user's model. Nothing but
    # the caller tells the two apart.
    is_root = sys._getframe(3).f_code.co_name == "call_prepare_scriptable_func"
    if not is_root or not overloads(module):
        return module
    root = object.__new__(type(module))
    vars(root).update(vars(module), forward=root._script_dense)
    return root


def overloads(module: nn.Module) -> list[str]:
    """Readies a module for TorchScript, which calls the first of these methods whose types fit."""
    if owner := _owner_of_forward(module):
        _lend_methods(owner)
        if isinstance(module, nn.RNNBase):
            torch_private.renew_flat_weights(module)
    return _overloads_of(module)


def _owner_of_forward(module: nn.Module) -> type | None:
    """The module's class in rnnfuse, or `None` if the user's own `forward` must be compiled."""
    classes = type(module).__mro__
    source = next(each for each in classes if "forward" in vars(each)).__module__
    if not source.startswith("rnnfuse.") or "forward" in vars(module):
        return None
    return next(each for each in classes if each.__module__ == source)


@cache
def _lend_methods(owner: Any) -> None:
    for lender in reversed(getattr(methods, owner.__name__).__mro__[:-1]):
        for name, method in vars(lender).items():
            if isinstance(method, FunctionType):
                setattr(owner, name, method)

    def listed(module: nn.Module) -> Iterable[str]:
        # `torch.jit.trace` would also compile every exported method that it can list.
        names = super(owner, module).__dir__()
        shown = _overloads_of(module) if torch_private.is_being_scripted(module) else []
        return [name for name in names if name not in _OVERLOADS or name in shown]

    owner.__dir__ = listed


def _overloads_of(module: nn.Module) -> list[str]:
    if not _owner_of_forward(module):
        return []
    extra = getattr(module, "layer_norm", False) or not getattr(module, "reset_after", True)
    plain = not (extra or getattr(module, "recurrent_dropout", 0))
    return [name for name in _OVERLOADS[0 if plain else 1 :] if hasattr(type(module), name)]
