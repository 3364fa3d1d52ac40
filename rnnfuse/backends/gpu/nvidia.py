"""Calls into NVIDIA's driver, beside PyTorch's. Importing this needs `cuda.bindings`."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from cuda.bindings import driver

from rnnfuse import system


class DriverError(RuntimeError):
    def __init__(self, function: str, status: driver.CUresult) -> None:
        super().__init__(f"{function} failed with {status.name}")
        self.status = status


def call(function: str, *arguments: object) -> Any:
    """What the driver's function returns after its status, if anything."""
    status, *results = getattr(driver, function)(*arguments)
    check(function, status)
    return results[0] if results else None


def check(function: str, status: int) -> None:
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"CUDA ran out of memory in {function}")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DriverError(function, driver.CUresult(status))


@cache
def _library() -> ctypes.CDLL:
    return system.library("cuda", 1)


def address_of(function: str) -> int:
    """For native code. Without the suffix `_ptsz`, stream 0 is the one that PyTorch means by it."""
    return ctypes.cast(getattr(_library(), function), ctypes.c_void_p).value or 0


@cache
def device_handle(index: int) -> driver.CUdevice:
    call("cuInit", 0)
    return call("cuDeviceGet", index)


@cache
def primary_context(index: int) -> driver.CUcontext:
    return call("cuDevicePrimaryCtxRetain", device_handle(index))


@contextmanager
def context(index: int) -> Iterator[None]:
    """Make PyTorch's context of this GPU current. Autograd's thread may start with none."""
    call("cuCtxPushCurrent", primary_context(index))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Let this thread load, allocate and wait on its own streams while a graph is captured."""
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", previous)


def attribute(index: int, name: str) -> int:
    which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return call("cuDeviceGetAttribute", which, device_handle(index))


def arch(index: int) -> int:
    """Such as 90."""
    major, minor = (attribute(index, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return 10 * major + minor


def load(index: int, cubin: bytes, entry: str, large_clusters: bool = False) -> driver.CUfunction:
    """A kernel that may have all the shared memory. It is never unloaded: a graph may hold it."""
    names = driver.CUfunction_attribute
    with context(index), relaxed_capture():
        function = call("cuModuleGetFunction", call("cuModuleLoadData", cubin), entry.encode())
        static = call("cuFuncGetAttribute", names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        most = attribute(index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - static
        lifted = {names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: most}
        if large_clusters:
            lifted[names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED] = 1
        for name, value in lifted.items():
            call("cuFuncSetAttribute", function, name, value)
    return function


def launch_config(
    grid: tuple[int, int, int],
    threads: int,
    shared_bytes: int = 0,
    cluster: int = 1,
    cooperative: bool = False,
) -> driver.CUlaunchConfig:
    attributes = []
    if cluster > 1:
        clustered = driver.CUlaunchAttribute()
        clustered.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = clustered.value.clusterDim
        size.x, size.y, size.z = cluster, 1, 1
        attributes.append(clustered)
    if cooperative:
        together = driver.CUlaunchAttribute()
        together.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        together.value.cooperative = 1
        attributes.append(together)
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config
