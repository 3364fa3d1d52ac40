"""A Triton kernel that the driver loads and launches, and the interpreter computes."""

import ctypes
from types import SimpleNamespace

import numpy as np
import torch

from tests.simulated_gpu import device, kernels

_POINTEES = {
    "*fp16": torch.float16,
    "*bf16": torch.bfloat16,
    "*fp32": torch.float32,
    "*fp64": torch.float64,
    "*i64": torch.int64,
    "*u8": torch.uint8,
}


def compile_for_interpreter(gpu, target, warps, types, alignments, constants, fuses, function):
    """In the place of `rnnfuse.backends.triton.launch._compile`."""
    kernel = TritonKernel(function, types, dict(alignments), constants)
    kernels.register(kernel.image, kernel)
    return Compiled(kernel)


class Compiled:
    """What rnnfuse reads of Triton's `CompiledKernel`."""

    def __init__(self, kernel):
        self.kernel, self.name = kernel.image, kernel.entry
        self.metadata = SimpleNamespace(shared=0)


class TritonKernel:
    def __init__(self, function, types, alignments, constants):
        self.types, self.alignments, self.constants = types, alignments, constants
        self.function, self.entry = function, function.fn.__name__
        self.name = f"triton/{self.entry}"
        if self.entry == "recurrence":
            loop, _, spec, _ = constants
            self.name = f"triton/{loop.__name__}_{'backward' if spec.backward else 'forward'}"
        self.image = self.name.encode()

    def bind(self, parameters, launch, gpu, resident_blocks):
        from rnnfuse.backends.triton.launch import _leaves, _mapped

        passed = [(path, kind) for path, kind in _leaves(self.types) if kind != "constexpr"]
        words = []
        for index, (path, kind) in enumerate(passed):
            c_type = ctypes.c_int32 if kind == "i32" else ctypes.c_int64
            words.append(c_type.from_address(parameters[index]).value)
            assert words[-1] % self.alignments.get(path, 1) == 0, "compiled for an aligned pointer"

        def compute():
            remaining = iter(words)

            def argument(kind):
                if kind == "constexpr":
                    return None
                word = next(remaining)
                return word if kind == "i32" else _memory_from(word, _POINTEES[kind], gpu)

            with np.errstate(all="ignore"):  # NumPy would warn of an exponential that overflows
                self.function[launch.grid](*_mapped(argument, self.types), *self.constants)

        return compute


def _memory_from(address, dtype, gpu):
    """The interpreter takes a tensor, and uses only its address."""
    size = device.bytes_from(address, gpu)
    assert size or not address, "the pointer is not to this device's memory"
    return device.tensor_at(address, dtype, size // dtype.itemsize)
