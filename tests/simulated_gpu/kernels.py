"""The driver's calls that load and launch rnnfuse's kernels, and its memset and copy."""

import ctypes
import itertools
import sys
import traceback
from ctypes import c_char_p, c_int64, c_void_p
from functools import partial

from tests.simulated_gpu import device
from tests.simulated_gpu.bridge import Refusal, native, serves

CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_INVALID_IMAGE, CUDA_ERROR_NOT_FOUND = 1, 200, 500

_images = {}  # by address: (the image, which this keeps there, and its kernel)
_seeds = itertools.count()


def register(image, kernel):
    """Makes the driver load `kernel` when it is given these very bytes.

    A kernel has an `entry`, a `name`, and `bind(parameters, launch, gpu, resident_blocks)`, which
    copies the parameters at once, as the driver does, and returns the function that computes it.
    """
    _images[ctypes.cast(c_char_p(image), c_void_p).value] = image, kernel


class CudaKernel:
    """Runs in the emulator, where it may touch only its own device's memory."""

    def __init__(self, program, parameter_bytes):
        self.program, self.parameter_bytes = program, parameter_bytes
        self.entry, self.name = program.entry, f"cuda/{program.entry}"

    def bind(self, parameters, launch, gpu, resident_blocks):
        from tests.emulator import build
        from tests.emulator.device import emulate

        arguments = (ctypes.c_char * self.parameter_bytes)()
        ctypes.memmove(arguments, parameters[0], self.parameter_bytes)
        return lambda: emulate(
            build.kernel(self.program),
            launch,
            arguments,
            extents=device.allocations(gpu),
            seed=next(_seeds),
            resident_blocks=resident_blocks,
        )


@serves("cuModuleLoadData")
def _load(number, image):
    if image not in _images:
        raise Refusal(CUDA_ERROR_INVALID_IMAGE)
    c_int64.from_address(number).value = image


@serves("cuModuleGetFunction")
def _find(image, name):
    _, kernel = _images[image]
    if ctypes.string_at(name).decode() != kernel.entry:
        raise Refusal(CUDA_ERROR_NOT_FOUND)


@serves("cuLaunchKernelEx")
def _launch(
    image, parameters, stream, resident_blocks, x, y, z, threads, shared, cluster, cooperative
):
    from rnnfuse.backends.cuda.device import LaunchShape

    _, kernel = _images[image]
    launch = LaunchShape((x, y, z), threads, shared, cluster, bool(cooperative))
    pointers = ctypes.cast(parameters, ctypes.POINTER(c_void_p))
    compute = kernel.bind(pointers, launch, native.simulated_context_device(), resident_blocks)
    device.submit(kernel.name, stream, compute, launch)


@serves("cuMemsetD8Async")
def _set(start, value, size, stream):
    _require_device_memory(start, size)
    device.submit("driver/memset", stream, partial(ctypes.memset, start, value, size))


@serves("cuMemcpyDtoDAsync")
def _copy(destination, source, size, stream):
    _require_device_memory(destination, size)
    _require_device_memory(source, size)
    device.submit("driver/copy", stream, partial(ctypes.memmove, destination, source, size))


@serves("report_pytorchs_kernel")
def _report(_):
    traceback.print_stack(limit=8)
    print("simulated GPU: PyTorch launched a kernel that aten.py does not compute", file=sys.stderr)


def _require_device_memory(start, size):
    if size > device.bytes_from(start, native.simulated_context_device()):
        raise Refusal(CUDA_ERROR_INVALID_VALUE)
