"""Runs a command list from Python, with PyTorch's matmul: for AMD's GPUs and emulated kernels."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rnnfuse.backends.gpu.commands import (
    STEP,
    STEPS,
    Address,
    Argument,
    Command,
    CommandList,
    Gemm,
    Loaded,
    Matrix,
    Number,
    Run,
    Size,
    Variables,
    Zero,
)


def runner(command_list: CommandList, device: torch.device) -> Callable[[Variables], bool]:
    """The native one if NVIDIA's driver has loaded the kernels, and otherwise a `Replayer`."""
    if isinstance(kernel := command_list.each(Run)[0].kernel, Loaded):
        from rnnfuse.backends.gpu.native import native_runner

        return native_runner(command_list, kernel.gpu)
    return Replayer(command_list, device)


@dataclass(frozen=True)
class Replayer:
    command_list: CommandList
    device: torch.device

    def __call__(self, variables: Variables) -> bool:
        """False, with nothing done, if a tensor is misaligned."""
        for variable, size in self.command_list.alignments:
            if variables[variable] is not None and variables[variable].data_ptr() % size:
                return False
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1), torch.no_grad():
            for repeated, commands in self.command_list.sections():
                for step in range(variables[STEPS.variable] if repeated else 1):
                    variables[STEP.variable] = step
                    for command in commands:
                        self._run(command, variables)
        return True

    def _run(self, command: Command, variables: Variables) -> None:
        if isinstance(command, Gemm):
            _multiply(command, variables, self.command_list.tf32)
        elif isinstance(command, Run):
            assert callable(command.kernel)
            command.kernel(command.arguments, variables)
        elif isinstance(command, Zero):
            memory_at(command.start, variables)[: command.elements].zero_()
        else:
            source = memory_at(command.source, variables)[: command.elements]
            memory_at(command.destination, variables)[: command.elements].copy_(source)


def word_of(argument: Argument, variables: Variables) -> int:
    if isinstance(argument, Address):
        tensor = variables[argument.variable]
        return 0 if tensor is None else tensor.data_ptr() + argument.offset
    return variables[argument.variable] if isinstance(argument, Size) else argument or 0


def memory_at(start: Address, variables: Variables) -> Tensor:
    """A vector from there to the end of the storage. Null gives an empty one."""
    tensor = variables[start.variable]
    if tensor is None:
        return torch.empty(0, dtype=start.dtype, device="cpu")
    storage, size = tensor.untyped_storage(), start.dtype.itemsize
    first = (tensor.storage_offset() * tensor.itemsize + start.offset) // size
    vector = tensor.new_empty(0, dtype=start.dtype)
    return vector.set_(storage, first, (storage.nbytes() // size - first,), (1,))


def _multiply(product: Gemm, variables: Variables, tf32: bool) -> None:
    def view(matrix: Matrix, *sizes: Number) -> Tensor:
        shape = (product.stack, *(word_of(size, variables) for size in sizes))
        strides = (word_of(matrix.leading, variables), 1)[:: -1 if matrix.transposed else 1]
        return memory_at(matrix.start, variables).as_strided(shape, (matrix.stride, *strides))

    m, k, n = product.m, product.k, product.n
    a, b, out = view(product.a, m, k), view(product.b, k, n), view(product.out, m, n)
    # PyTorch's switch for TF32 belongs to all threads, so it is only ever read.
    too_coarse = a.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    wide = torch.float64 if a.is_cpu or (too_coarse and not tf32) else out.dtype
    result = out.to(wide).baddbmm_(a.to(wide), b.to(wide), beta=int(product.accumulate))
    if wide != out.dtype:
        out.copy_(result)
