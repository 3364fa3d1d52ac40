"""The CUDA C++ kernels. NVIDIA's bindings are imported only once one is asked for."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import methodcaller

import torch

from rnnfuse import system
from rnnfuse.backends.cuda.device import CudaKernel, CudaProgram, Device, LaunchShape
from rnnfuse.backends.gpu.hardware import has_bindings
from rnnfuse.backends.gpu.recurrence import Problem


def missing_bindings() -> str | None:
    if has_bindings():
        return None
    return "the CUDA kernels need cuda-bindings, which comes with PyTorch's CUDA builds"


def unavailable(device: torch.device) -> str | None:
    if reason := missing_bindings():
        return reason
    try:
        _ = _device_for(device).limits  # with clusters, this compiles and loads a kernel
    except RuntimeError as error:  # also when the bindings find no NVRTC
        return str(error)
    return None


def candidates(problem: Problem, device: Device | None = None) -> list[CudaKernel]:
    """Best guess first. There is none only for bfloat16 on a GPU that lacks the type."""
    from rnnfuse.backends.cuda import resident
    from rnnfuse.backends.cuda.step import StepKernel

    device = device or _device_for(problem.device)
    if problem.dtype == torch.bfloat16 and device.limits.arch < 80:
        return []

    return [*resident.candidates(problem, device), StepKernel(problem, device)]


def precompile(problem: Problem) -> None:
    """Compile the first candidates for a plain dense call side by side, one for each core."""
    from rnnfuse.backends.cuda.compiler import compile_programs

    device = _device_for(problem.device)
    kernels = candidates(problem, device)[: system.usable_cores()]
    programs = [program for of_one in programs_of(kernels) for program, _ in of_one.values()]
    compile_programs(programs, device.limits.arch)


def programs_of(kernels: Sequence[CudaKernel]) -> list[dict[str, tuple[CudaProgram, LaunchShape]]]:
    """Side by side, since each may have to compile to know."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(methodcaller("programs"), kernels))


def _device_for(device: torch.device) -> Device:
    from rnnfuse.backends.cuda import driver

    return driver.device_for(device)
