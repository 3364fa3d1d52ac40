"""A `Device` that runs kernels on the host, on the memory of CPU tensors."""

import ctypes
import math

from rnnfuse.backends.cuda.device import Limits
from rnnfuse.backends.gpu.commands import Address, Run
from rnnfuse.backends.gpu.replay import word_of
from tests.emulator import build

_KIB = 1024
_SHARED_PER_BLOCK = {80: 163 * _KIB, 86: 99 * _KIB, 89: 99 * _KIB, 90: 227 * _KIB, 100: 227 * _KIB}


class EmulatorFault(RuntimeError):
    """The kernel did what a GPU forbids, or would never finish."""


class Request(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("arguments", ctypes.c_void_p),
        ("extents", ctypes.c_void_p),
        ("argument_bytes", ctypes.c_size_t),
        ("extent_count", ctypes.c_size_t),
        ("seed", ctypes.c_size_t),
        ("grid", ctypes.c_int * 3),
        ("threads", ctypes.c_int),
        ("shared_bytes", ctypes.c_int),
        ("cluster", ctypes.c_int),
        ("resident_blocks", ctypes.c_int),
    )


def _extent(tensor):
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def block_of(words, tensors):
    """A kernel's argument, and the tensors that the kernel may touch."""
    block = (ctypes.c_int64 * len(words))(*words)
    block.tensors = [tensor for tensor in tensors if tensor is not None]
    return block


class EmulatedDevice:
    """Holds one block on each multiprocessor. Each launch draws another schedule from `seed`.

    A kernel may touch its shared memory and the tensors in `arguments.tensors`, nothing else.
    `launches` counts the launches that ran to their end. `overlay` is a folder of headers that
    take the place of the shipped ones.
    """

    def __init__(self, arch=90, seed=0, multiprocessors=16, overlay=None):
        max_cluster = min(16, multiprocessors) if arch >= 90 else 1
        self.limits = Limits(arch, multiprocessors, _SHARED_PER_BLOCK[arch], 64 * _KIB, max_cluster)
        self.seed, self.overlay, self.launches = seed, overlay, 0

    def resident_blocks(self, program, launch):
        limits = self.limits
        fits = (
            0 < launch.threads <= 1024
            and launch.shared_bytes <= limits.shared_per_block
            and launch.cluster <= limits.max_cluster
        )
        return limits.multiprocessors // launch.cluster * launch.cluster if fits else 0

    def spilled_bytes(self, program):
        return 0

    def command(self, program, launch, words):
        def run(arguments, variables):
            tensors = [variables[word.variable] for word in arguments if isinstance(word, Address)]
            resolved = [word_of(argument, variables) for argument in arguments]
            self.launch(program, launch, block_of(resolved, tensors))

        return Run(run, words)

    def launch(self, program, launch, arguments):
        resident = self.resident_blocks(program, launch)
        shaped = min(launch.grid) > 0 and max(launch.grid[1:]) < 2**16
        if not resident or not shaped or launch.grid[0] % launch.cluster:
            raise EmulatorFault(f"invalid launch: {launch}")
        if launch.cooperative and math.prod(launch.grid) > resident:
            raise EmulatorFault(f"a cooperative launch holds {resident} blocks at most: {launch}")
        emulate(
            build.kernel(program, self.overlay),
            launch,
            arguments,
            extents=[_extent(tensor) for tensor in arguments.tensors if tensor.numel()],
            seed=self.seed << 32 | self.launches,
            resident_blocks=resident,
        )
        self.launches += 1


def emulate(kernel, launch, arguments, extents, seed, resident_blocks):
    """Runs one launch. `extents` are the start and end of each piece of memory it may touch."""
    given, taken = ctypes.sizeof(arguments), kernel.emulated_argument_bytes()
    if given != taken:
        raise EmulatorFault(f"the kernel takes {taken} bytes of arguments, not {given}")
    bounds = (ctypes.c_void_p * 2 * len(extents))(*extents)
    request = Request(
        ctypes.cast(kernel.emulated_entry, ctypes.c_void_p),
        ctypes.addressof(arguments),
        ctypes.addressof(bounds),
        given,
        len(extents),
        seed,
        launch.grid,
        launch.threads,
        launch.shared_bytes,
        launch.cluster,
        resident_blocks,
    )
    fault = build.machine().emulate(ctypes.byref(request))
    if fault:
        raise EmulatorFault(fault.decode())
