"""`accelerate` and `restore`. Both change a layer's class and nothing else about it, which is why
its parameters, hooks, ties and mode stay as they are.
"""

import inspect
import warnings
from functools import cache
from typing import TypeVar

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from rnnfuse import torch_private
from rnnfuse.layer.quantised import stored_dtypes
from rnnfuse.modules.lswm import LSWM, LSWMCell, LSWMLayer
from rnnfuse.modules.standard import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell

Model = TypeVar("Model", bound=nn.Module)

_FUSED: dict[type, type] = {
    getattr(nn, cls.__name__): cls for cls in (LSTM, GRU, RNN, LSTMCell, GRUCell, RNNCell)
}
_STOCK = {fused: stock for stock, fused in _FUSED.items()}
_OURS = (*_STOCK, LSWM, LSWMLayer, LSWMCell)
_OPTIONS = {"layer_norm": False, "reset_after": True, "recurrent_dropout": 0.0, "recompute": False}
# `torch.nn`'s forward, and what it calls that ours does not.
_COMPUTING = (
    "forward",
    "check_forward_args",
    "check_input",
    "check_hidden_size",
    "get_expected_hidden_size",
    "get_expected_cell_size",
    "permute_hidden",
    *torch_private.RNN_INTERNALS,
)


class NotConvertedWarning(UserWarning):
    """Names what `accelerate`, `fuse` or `restore` left as it was, with the reasons."""


def accelerate(model: Model) -> Model:
    """Convert every `nn.LSTM`, `nn.GRU` and `nn.RNN`, and their cells, in place. Returns `model`.

    A layer whose result might change is left alone, and named in a `NotConvertedWarning`.
    """
    left = convert_layers(model)
    if not left and not has_our_layers(model):
        left["model"] = "it has no recurrent layer of torch.nn to convert"
    warn_left_alone("accelerate", left)
    return model


def convert_layers(model: nn.Module) -> dict[str, str]:
    """Returns the names of the layers that it left alone, with the reasons."""
    left = {}
    for name, module in _modules(model):
        if reason := _why_not_fused(module):
            left[name] = reason
        elif isinstance(module, tuple(_FUSED)) and not isinstance(module, tuple(_STOCK)):
            set_class(module, _fused_class(parametrize.type_before_parametrizations(module)))
            if isinstance(module, nn.RNNBase) and _is_flattened_by_cudnn(module):
                _give_own_storage(module)
    return left


def restore(model: Model) -> Model:
    """Undo `fuse`, and turn rnnfuse's layers into `torch.nn`'s, in place. Returns `model`.

    Raises `ValueError`, and changes nothing, if one has an option that `torch.nn` lacks.
    """
    left: dict[str, str] = {}
    changes = []
    for name, module in _modules(model):
        inside_named = any(name.startswith(outer + ".cells.") for outer in left)
        if isinstance(module, LSWM | LSWMLayer | LSWMCell) and not inside_named:
            left[name] = "torch.nn has no LSWM"
        if not isinstance(module, tuple(_STOCK)):
            continue
        if stored_dtypes(module):
            raise ValueError(f"cannot restore {name}: it is quantised")
        cls = class_as_written(module)
        stock = _STOCK.get(cls) or vars(cls).get("_unfused_class")
        if stock is None:
            left[name] = f"its class, {cls.__name__}, is derived from rnnfuse's"
            continue
        options = {key: getattr(module, key) for key in _OPTIONS if key in _added_names(stock)}
        if used := [f"{key}={value}" for key, value in options.items() if value != _OPTIONS[key]]:
            raise ValueError(f"cannot restore {name}: torch.nn has no {', '.join(used)}")
        changes.append((module, stock, options))
    for module in model.modules():
        if (cls := class_as_written(module)) is not parametrize.type_before_parametrizations(
            module
        ):
            set_class(module, cls)
    for module, stock, options in changes:
        set_class(module, stock)
        for key in options:
            vars(module).pop(key, None)
        if isinstance(module, nn.RNNBase):
            torch_private.renew_flat_weights(module)
    warn_left_alone("restore", left)
    return model


def has_our_layers(model: nn.Module) -> bool:
    return any(isinstance(module, _OURS) for module in model.modules())


def class_as_written(module: nn.Module) -> type:
    """Its class, without what `fuse` and parametrisations have put on top."""
    cls = parametrize.type_before_parametrizations(module)
    return vars(cls).get("_class_as_written", cls)


def survey(model: nn.Module) -> list[tuple[str, nn.Module, str | None]]:
    """Each module's name, the module, and why `accelerate` would leave it alone."""
    return [(name, module, _why_not_fused(module)) for name, module in _modules(model)]


def _modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got a {type(model).__name__}")
    return list(model.named_modules(prefix="model"))


def warn_left_alone(function: str, left: dict[str, str]) -> None:
    if left:
        lines = "".join(f"\n  {name}: {reason}" for name, reason in left.items())
        warnings.warn(f"rnnfuse.{function} left alone:{lines}", NotConvertedWarning, stacklevel=3)


def _stock_base(cls: type) -> type:
    return next(stock for stock in _FUSED if issubclass(cls, stock))


@cache
def _added_names(cls: type) -> set[str]:
    stock = _stock_base(cls)
    return {name for name in set(dir(_FUSED[stock])) - set(dir(stock)) if name[:2] != "__"}


def _why_not_fused(module: nn.Module) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        recurrent = getattr(module, "original_name", None) in [cls.__name__ for cls in _FUSED]
        return (
            "it is compiled TorchScript; rnnfuse.enable() reaches into that" if recurrent else None
        )
    if not isinstance(module, tuple(_FUSED)) or isinstance(module, tuple(_STOCK)):
        return None
    cls = type(module)
    stock = _stock_base(cls)
    if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():  # type: ignore
        return "it is lazy; call it once, then accelerate"
    for name in _COMPUTING:
        overridden = getattr(cls, name, None) is not getattr(stock, name, None)
        if overridden and not (name == "forward" and _forward_calls_super(cls, stock)):
            advice = f"rnnfuse.enable() speeds it up if it calls PyTorch's {stock.__name__}"
            return f"its class, {cls.__name__}, overrides {name}; {advice}"
        if callable(vars(module).get(name)):
            return f"its {name} has been replaced"
    if taken := sorted(name for name in _added_names(stock) if hasattr(module, name)):
        return f"rnnfuse would take its attribute {taken[0]} for its own"
    return None


def _forward_calls_super(cls: type, stock: type) -> bool:
    """Whether each `forward` above the stock one ends up there, and keeps out of its insides."""
    for base in cls.__mro__[: cls.__mro__.index(stock)]:
        if "forward" in vars(base):
            code = getattr(inspect.unwrap(vars(base)["forward"]), "__code__", None)
            names = set(code.co_names if code else ())
            if not {"super", "forward"} <= names or names & set(torch_private.RNN_INTERNALS):
                return False
    return True


@cache
def _fused_class(cls: type) -> type:
    """For a user's subclass, a class that has theirs first and then ours."""
    if cls in _FUSED:
        return _FUSED[cls]

    def reduce(self: nn.Module, protocol: int) -> tuple[object, ...]:
        return _new_fused, (cls,), self.__getstate__()

    members = {"_unfused_class": cls, "__reduce_ex__": reduce, "__module__": cls.__module__}
    return type(cls.__name__, (cls, _FUSED[_stock_base(cls)]), members)


def _new_fused(cls: type) -> object:
    """Pickles name this function: a generated class cannot be imported."""
    return object.__new__(_fused_class(cls))


def set_class(module: nn.Module, cls: type) -> None:
    if parametrize.is_parametrized(module):
        # PyTorch has put a generated subclass on top. Copies of the module share it, so it is
        # made again rather than changed.
        cls = type(f"Parametrized{cls.__name__}", (cls,), dict(vars(type(module))))
    module.__class__ = cls


def _is_flattened_by_cudnn(layer: nn.RNNBase) -> bool:
    """A buffer that holds more than this layer, or that FSDP manages, is somebody else's."""
    parameters = list(layer.parameters())
    if not all(
        type(p) is nn.Parameter and p.is_cuda and not torch_private.is_flattened_by_fsdp(p)
        for p in parameters
    ):
        return False
    unused_biases = 0 if layer.bias else len(layer.all_weights) * 8 * layer.hidden_size
    room = sum(p.numel() for p in parameters) + unused_biases
    return all(p.untyped_storage().nbytes() <= room * p.element_size() for p in parameters)


def _give_own_storage(layer: nn.Module) -> None:
    """safetensors refuses to save views of one buffer."""
    for parameter in layer.parameters():
        if parameter.untyped_storage().nbytes() > parameter.nbytes:
            parameter.data = parameter.data.clone()
