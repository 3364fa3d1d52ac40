"""What the modules share: the settings of a sequence layer, and the ways to TorchScript and FX.

No `forward` has keyword-only parameters: the older ONNX exporter passes every default by position.
"""

from importlib import import_module
from types import ModuleType
from typing import Any, Protocol, TypeVar

from torch import Tensor, fx, nn
from torch.compiler import is_compiling
from torch.nn.utils.rnn import PackedSequence

from rnnfuse.layer.options import CallOptions
from rnnfuse.layer.quantised import INFERENCE_ONLY, NO_EXPORT, stored_dtypes
from rnnfuse.runtime import checks
from rnnfuse.torch_private import has_forward_hooks, is_being_scripted

Input = TypeVar("Input", Tensor, PackedSequence)


class _ForwardOverloads:
    """The methods that TorchScript compiles in place of a child module's `forward`.

    It asks every child for these, also in a subclass of `torch.jit.ScriptModule`, where it never
    calls `__prepare_scriptable__`.
    """

    def __get__(self, module: "Scriptable | None", owner: type) -> dict[str, list[str]]:
        if module is None or not is_being_scripted(module):
            return {}
        names = module._scripting().overloads(module)
        return {"forward": names} if names else {}

    def __set__(self, module: "Scriptable", value: object) -> None:
        """TorchScript writes back what it read, which would outlive `restore`."""


class Scriptable:
    __overloads__ = _ForwardOverloads()

    def __prepare_scriptable__(self) -> nn.Module:
        return self._scripting().prepare(self)

    def _scripting(self: Any) -> ModuleType:
        """The code that scripts this module, once the module is found fit for it."""
        if stored_dtypes(self):
            raise NotImplementedError(NO_EXPORT)
        self._before_scripting()
        return import_module("rnnfuse.export.scripting")

    def _before_scripting(self) -> None:
        """Bring up to date, or refuse, what TorchScript will read."""


class LayerOptions(Scriptable):
    # As class attributes, the defaults also hold for a layer converted from torch.nn.
    recurrent_dropout: float = 0.0
    recompute: bool = False

    def _set_options(self, recurrent_dropout: float, recompute: bool) -> None:
        checks.check_probability("recurrent_dropout", recurrent_dropout)
        self.recurrent_dropout, self.recompute = float(recurrent_dropout), bool(recompute)


class _SequenceLayer(Protocol):
    training: bool
    bidirectional: bool
    batch_first: bool
    dropout: float
    recurrent_dropout: float
    recompute: bool


def options_of(layer: _SequenceLayer, return_states: bool, normalise: bool = False) -> CallOptions:
    training = layer.training
    fields: tuple[Any, ...] = (
        "states" if return_states else "output",
        layer.bidirectional,
        layer.batch_first,
        training,
        layer.dropout if training else 0.0,
        layer.recurrent_dropout if training else 0.0,
        layer.recompute,
        normalise,
        False,
    )
    # The constructor is Python, and a fiftieth of a call of one step.
    return CallOptions(*fields) if is_compiling() else tuple.__new__(CallOptions, fields)


def check_resettable(module: nn.Module) -> None:
    """Refuses a quantised module, of which an initialiser would reach only the biases."""
    if stored_dtypes(module):
        raise RuntimeError(
            f"{INFERENCE_ONLY}, and its weights cannot be reset: "
            "reset the float32 model, then quantize it"
        )


def as_fx_leaf(module: Any, input: Any, *args: object, **keywords: object) -> Any:
    """Has `torch.fx` record the call whole, as it does for the layers of `torch.nn`."""
    # FX has traced hooks and a subclass's `forward` by now, so they would run twice.
    path = input.tracer.path_of_module(module)
    ours = module.forward.__module__.startswith("rnnfuse.")
    if has_forward_hooks(module) or not ours or not path:
        raise fx.proxy.TraceError(
            f"cannot trace rnnfuse's {type(module).__name__} as the root, or with forward "
            "hooks or a forward of its own: "
            "use rnnfuse.restore(model) first, and rnnfuse.enable() to keep the speed"
        )
    given = {name: v for name, v in keywords.items() if v is not None and v is not False}
    return input.tracer.create_proxy("call_module", path, (input, *args), given)


def changed(layer: nn.Module, **defaults: object) -> list[str]:
    """`name=value` for the given options, and a layer's shared ones, where not the default."""
    if isinstance(layer, LayerOptions):
        defaults |= {"recurrent_dropout": 0.0, "recompute": False}
    values = {name: getattr(layer, name) for name in defaults}
    shown = [f"{name}={value}" for name, value in values.items() if value != defaults[name]]
    return shown + [f"weights={dtype}" for dtype in stored_dtypes(layer)[:1]]
