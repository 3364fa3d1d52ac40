"""Runs a command list on an NVIDIA GPU, through the C++ loop of `csrc/cuda/command_list.h`."""

from collections.abc import Callable

import torch

from rnnfuse import _cpu
from rnnfuse.backends.gpu import cublas, nvidia
from rnnfuse.backends.gpu.commands import (
    Address,
    Argument,
    Command,
    CommandList,
    Gemm,
    Loaded,
    Run,
    Size,
    Variables,
    Zero,
)
from rnnfuse.layer.tensors import reader
from rnnfuse.torch_private import cuda_getters

# In the order of `Function` in command_list.h.
_FUNCTIONS = (
    cublas.GEMM,
    "cuLaunchKernelEx",
    "cuMemsetD8Async",
    "cuMemcpyDtoDAsync_v2",
    cublas.SET_MATH,
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuThreadExchangeStreamCaptureMode",
)
_GEMM, _LAUNCH, _ZERO, _COPY = range(4)
_CONSTANT = -1


def native_runner(command_list: CommandList, gpu: int) -> Callable[[Variables], bool]:
    """A function that enqueues the commands on PyTorch's current stream.

    It returns False, with nothing done, if a tensor is misaligned or another GPU is current.
    """
    multiplies = bool(command_list.each(Gemm))
    torch.cuda.init()
    current_gpu, current_stream, blas_handle = cuda_getters()
    return _cpu.CommandList(
        reader,
        gpu=gpu,
        context=int(nvidia.primary_context(gpu)),
        functions=[_address_of(name, multiplies) for name in _FUNCTIONS],
        hooks=(current_gpu, current_stream, blas_handle if multiplies else None, _raise),
        math_mode=cublas.MATH_DISALLOW_REDUCED_PRECISION_REDUCTION,
        sections=[
            (repeated, [_encode(command, command_list.tf32) for command in commands])
            for repeated, commands in command_list.sections()
        ],
        alignments=command_list.alignments,
        owner=command_list,
    ).runner()


def _raise(function: int, status: int) -> None:
    name = _FUNCTIONS[function]
    (cublas if name in cublas.SIGNATURES else nvidia).check(name, status)


def _address_of(function: str, multiplies: bool) -> int:
    if function in cublas.SIGNATURES:
        return cublas.address_of(function) if multiplies else 0
    return nvidia.address_of(function)


def _encode(command: Command, tf32: bool) -> tuple[int, list[tuple[int, int]]]:
    values: tuple[Argument, ...]
    if isinstance(command, Gemm):
        function, values = _GEMM, cublas.arguments(command, tf32)
    elif isinstance(command, Run):
        kernel = command.kernel
        assert isinstance(kernel, Loaded)
        function, values = _LAUNCH, (kernel.config.getPtr(), kernel.function, *command.arguments)
    elif isinstance(command, Zero):
        function, values = _ZERO, (command.start, command.elements * command.start.dtype.itemsize)
    else:
        size = command.elements * command.source.dtype.itemsize
        function, values = _COPY, (command.destination, command.source, size)
    return function, list(map(_value, values))


def _value(argument: Argument) -> tuple[int, int]:
    if isinstance(argument, Address):
        return argument.variable, argument.offset
    return (argument.variable, 0) if isinstance(argument, Size) else (_CONSTANT, argument or 0)
