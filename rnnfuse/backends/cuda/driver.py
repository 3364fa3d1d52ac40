"""The `Device` that is a real GPU: it loads cubins and launches them on PyTorch's streams."""

import ctypes
import threading
from collections.abc import Sequence
from functools import cache, cached_property
from typing import NamedTuple

import torch
from cuda.bindings import driver

from rnnfuse.backends.cuda import compiler
from rnnfuse.backends.cuda.device import CudaProgram, Device, LaunchShape, Limits
from rnnfuse.backends.gpu import nvidia
from rnnfuse.backends.gpu.commands import Argument, CommandList, Loaded, Run
from rnnfuse.backends.gpu.native import native_runner
from rnnfuse.backends.gpu.nvidia import call, launch_config
from rnnfuse.layer import BackendUnavailable
from rnnfuse.torch_private import cuda_getters

_WORD_BYTES = 8
# The driver tells the largest cluster only for a given kernel.
_EMPTY_KERNEL = CudaProgram(
    'struct Nothing { int unused; };\nextern "C" __global__ void empty(Nothing) {}\n', "empty"
)


def device_for(device: torch.device) -> Device:
    if device.type != "cuda" or torch.version.hip:
        raise BackendUnavailable(f"the CUDA kernels need an NVIDIA GPU, not {device}")
    if not torch.cuda.is_available():
        raise BackendUnavailable("PyTorch finds no NVIDIA GPU")
    return _gpu(torch.cuda.current_device() if device.index is None else device.index)


class _Loaded(NamedTuple):
    function: driver.CUfunction
    parameter_bytes: int


class Gpu:
    def __init__(self, index: int) -> None:
        self._index = index
        self._loaded: dict[CudaProgram, _Loaded] = {}
        self._loading = threading.Lock()
        self._arch = nvidia.arch(index)
        self._shared_per_block = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self._has_clusters = self._arch >= 90 and bool(self._attribute("CLUSTER_LAUNCH"))
        compiler.require_arch(self._arch)

    @cached_property
    def limits(self) -> Limits:
        max_cluster = 1
        if self._has_clusters:
            function = self._load(_EMPTY_KERNEL).function
            config = launch_config((1024, 1, 1), 32)
            with nvidia.context(self._index):
                max_cluster = call("cuOccupancyMaxPotentialClusterSize", function, config)
        return Limits(
            self._arch,
            self._attribute("MULTIPROCESSOR_COUNT"),
            self._shared_per_block,
            self._attribute("MAX_REGISTERS_PER_MULTIPROCESSOR"),
            max_cluster,
        )

    def resident_blocks(self, program: CudaProgram, launch: LaunchShape) -> int:
        limits = self.limits
        if launch.shared_bytes > limits.shared_per_block or launch.cluster > limits.max_cluster:
            return 0
        function = self._load(program).function
        with nvidia.context(self._index):
            each = call(
                "cuOccupancyMaxActiveBlocksPerMultiprocessor",
                function,
                launch.threads,
                launch.shared_bytes,
            )
            if launch.cluster == 1 or each == 0:
                return each * limits.multiprocessors
            config = launch_config(*launch._replace(cooperative=False))
            config.hStream = driver.CUstream(cuda_getters()[1](self._index))
            try:
                return call("cuOccupancyMaxActiveClusters", function, config) * launch.cluster
            except nvidia.DriverError as error:
                if error.status != driver.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE:
                    raise
                return 0

    def spilled_bytes(self, program: CudaProgram) -> int:
        return compiler.compile_program(program, self._arch).stack_bytes

    def command(self, program: CudaProgram, launch: LaunchShape, words: Sequence[Argument]) -> Run:
        function, parameter_bytes = self._load(program)
        if _WORD_BYTES * len(words) != parameter_bytes:
            raise TypeError(
                f"{program.entry} takes {parameter_bytes} bytes of arguments, "
                f"not {_WORD_BYTES * len(words)}"
            )
        return Run(Loaded(self._index, int(function), launch_config(*launch)), words)

    def launch(
        self, program: CudaProgram, launch: LaunchShape, arguments: ctypes.Structure
    ) -> None:
        words = memoryview(bytes(arguments)).cast("q").tolist()
        with torch.cuda.device(self._index):
            native_runner(CommandList([self.command(program, launch, words)]), self._index)([0, 0])

    def _attribute(self, name: str) -> int:
        return nvidia.attribute(self._index, name)

    def _load(self, program: CudaProgram) -> _Loaded:
        with self._loading:
            if program not in self._loaded:
                cubin = compiler.compile_program(program, self._arch)
                function = nvidia.load(self._index, cubin.image, program.entry, self._has_clusters)
                self._loaded[program] = _Loaded(function, cubin.parameter_bytes)
            return self._loaded[program]


_gpu = cache(Gpu)
