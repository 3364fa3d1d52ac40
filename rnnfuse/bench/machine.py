"""The hardware and the versions that a result depends on."""

import platform
from importlib import metadata

import torch

from rnnfuse import system
from rnnfuse.backends import cpu

_PACKAGES = ("rnnfuse", "torch", "triton", "cuda-bindings", "numpy", "onnxruntime", "openvino")


def describe() -> dict[str, str]:
    details = {
        "processor": system.processor(),
        "cores": str(system.usable_cores()),
        "threads": str(torch.get_num_threads()),
        "instruction sets": ", ".join(cpu.instruction_sets()),
        "GPUs": ", ".join(map(_gpu, range(torch.cuda.device_count()))) or "none",
        "python": platform.python_version(),
    }
    if torch.cuda.is_available():
        details["cuDNN"] = str(torch.backends.cudnn.version())
    return details | {name: _version(name) for name in _PACKAGES}


def _gpu(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    return f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs)"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
