"""Lets a model be called without anything of it changing."""

import copy
import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

_CONTAINERS = (list, tuple, dict, set, deque)
_DEPTH = 6
_LARGEST_STATE = 2**20  # a frozen Parameter of more values is a weight, and too dear to copy


@contextmanager
def disposable(model: nn.Module, arguments: object) -> Iterator[nn.Module]:
    """Yields the model to call. What the call writes to its attributes, to the tensors and
    containers in them, or to the attributes of an object that it holds or is given, is undone. So
    are draws from the random generators. Weights are not copied.
    """
    if isinstance(model, torch.jit.ScriptModule):
        model = scratch_copy(model)
    # A lazy module gets its parameters for good, as in any first call.
    left_alone = LazyModuleMixin, torch.jit.ScriptModule
    modules = [module for module in model.modules() if not isinstance(module, left_alone)]
    owners: dict[int, object] = {id(module): module for module in modules}
    _find_helpers([arguments, *map(vars, modules)], owners, _DEPTH)
    saved = [(vars(owner), dict(vars(owner))) for owner in owners.values()]
    generators = random.getstate(), np.random.get_state()
    try:
        for attributes, original in saved:
            attributes.update(scratch_copy(original))
        with torch.random.fork_rng({p.device for p in model.parameters() if p.is_cuda}):
            yield model
    finally:
        for attributes, original in saved:
            attributes.clear()
            attributes.update(original)
        random.setstate(generators[0])
        np.random.set_state(generators[1])


def scratch_copy(value: object, depth: int = _DEPTH) -> Any:
    """Copies tensors, arrays, containers and TorchScript modules, and shares all else."""
    if isinstance(value, nn.Parameter):
        is_state = type(value) is nn.Parameter and not value.requires_grad
        return copy.deepcopy(value) if is_state and value.numel() <= _LARGEST_STATE else value
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray | torch.jit.ScriptModule | torch.Generator):
        return copy.deepcopy(value)
    if depth == 0 or not isinstance(value, _CONTAINERS) or isinstance(value, torch.Size):
        return value
    if isinstance(value, tuple):
        parts = [scratch_copy(part, depth - 1) for part in value]
        return value._make(parts) if hasattr(value, "_make") else type(value)(parts)
    twin: Any = copy.copy(value)
    if not isinstance(value, set):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            twin[key] = scratch_copy(part, depth - 1)
    return twin


def _find_helpers(value: object, found: dict[int, object], depth: int) -> None:
    if depth and _is_helper(value) and id(value) not in found:
        found[id(value)] = value
        value = vars(value)
    if depth and isinstance(value, _CONTAINERS):
        for part in value.values() if isinstance(value, dict) else value:
            _find_helpers(part, found, depth - 1)


def _is_helper(value: object) -> bool:
    """A plain object of the user's. Python's own, such as a queue, may be in another's use."""
    if type(getattr(value, "__dict__", None)) is not dict or callable(value):
        return False
    package = type(value).__module__.partition(".")[0]
    foreign = package == "torch" or package in sys.stdlib_module_names
    plain = not isinstance(value, (Tensor, ModuleType, *_CONTAINERS))
    return isinstance(value, SimpleNamespace) or (plain and not foreign)
