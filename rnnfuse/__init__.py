"""Fused recurrent networks for PyTorch: LSTM, GRU, RNN, LSWM, and recurrences of your own."""

from rnnfuse import functional, reference
from rnnfuse.backends.selection import backend
from rnnfuse.convert import NotConvertedWarning, accelerate, restore
from rnnfuse.fuse import fuse
from rnnfuse.layer import BackendUnavailable
from rnnfuse.modules.lswm import LSWM, LSWMCell, LSWMLayer
from rnnfuse.modules.standard import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from rnnfuse.operators import disable, enable
from rnnfuse.quantisation import quantize
from rnnfuse.runtime.explain import explain
from rnnfuse.runtime.reporting import EagerLoopWarning
from rnnfuse.scan import scan
from rnnfuse.version import VERSION

__version__ = VERSION

__all__ = [
    "GRU",
    "LSTM",
    "LSWM",
    "RNN",
    "BackendUnavailable",
    "EagerLoopWarning",
    "GRUCell",
    "LSTMCell",
    "LSWMCell",
    "LSWMLayer",
    "NotConvertedWarning",
    "RNNCell",
    "accelerate",
    "backend",
    "disable",
    "enable",
    "explain",
    "functional",
    "fuse",
    "quantize",
    "reference",
    "restore",
    "scan",
]
