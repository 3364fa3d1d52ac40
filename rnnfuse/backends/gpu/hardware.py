"""What a GPU can do, as far as PyTorch alone can tell."""

from functools import cache
from importlib.util import find_spec

import torch

from rnnfuse.torch_private import cuda_getters


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


@cache
def has_bindings() -> bool:
    return bool(find_spec("cuda") and find_spec("cuda.bindings"))


def has_driver(device: torch.device) -> bool:
    """Whether `nvidia.py` can be used."""
    return is_nvidia(device) and has_bindings()


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured on the device's current stream."""
    if device.type != "cuda":
        return False
    if device.index == cuda_getters()[0]():
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def stream_of(device: torch.device) -> int:
    return cuda_getters()[1](device.index) if device.type == "cuda" else 0


def has_cudnn_rnn(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether PyTorch gives such layers to cuDNN, unless that is switched off."""
    if not (is_nvidia(device) and torch.backends.cudnn.is_available()):
        return False
    return dtype != torch.bfloat16 or (has_tf32(device) and torch.backends.cudnn.version() >= 91300)


@cache
def has_tf32(device: torch.device) -> bool:
    return not is_nvidia(device) or torch.cuda.get_device_capability(device)[0] >= 8
