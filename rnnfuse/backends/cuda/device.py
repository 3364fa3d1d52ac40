"""What the CUDA backend needs of a GPU. The driver provides it; so does the tests' emulator."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from rnnfuse.backends.gpu.commands import Argument, Run
from rnnfuse.backends.gpu.recurrence import Kernel


class Limits(NamedTuple):
    arch: int  # such as 90
    multiprocessors: int
    shared_per_block: int  # bytes, with the opt-in
    registers_per_multiprocessor: int
    max_cluster: int  # 1 where there are no clusters


class CudaProgram(NamedTuple):
    """One translation unit: a few lines that configure a kernel and include it from `csrc/`."""

    source: str
    entry: str  # an `extern "C" __global__` function that takes one struct by value


class LaunchShape(NamedTuple):
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int = 0  # dynamic; kernels declare no static shared memory
    cluster: int = 1  # blocks per cluster, along x
    cooperative: bool = False  # every block must be resident at once


class Device(Protocol):
    @property
    def limits(self) -> Limits: ...

    def resident_blocks(self, program: CudaProgram, launch: LaunchShape) -> int:
        """How many blocks of this launch the whole device holds at once; 0 if none fits."""

    def spilled_bytes(self, program: CudaProgram) -> int:
        """Of a thread's registers, which the compiler has put in local memory."""

    def command(self, program: CudaProgram, launch: LaunchShape, words: Sequence[Argument]) -> Run:
        """The words make up the kernel's argument. This compiles and loads it if need be."""

    def launch(
        self, program: CudaProgram, launch: LaunchShape, arguments: ctypes.Structure
    ) -> None:
        """Run one kernel by itself, on torch's current stream."""


class CudaKernel(Kernel, Protocol):
    @property
    def tier(self) -> str:
        """`block`, `cluster`, `grid` or `step`."""

    def programs(self) -> dict[str, tuple[CudaProgram, LaunchShape]]:
        """What a plain dense call compiles, by pass. It may compile them to find out."""
