"""Submitting work to the simulated GPU, running it, and watching it run."""

import ctypes
import itertools
import math
import os
import queue
import re
import sys
import threading
import traceback
from concurrent.futures import Future
from contextlib import contextmanager
from ctypes import c_int64, c_void_p
from functools import cache
from typing import NamedTuple

import torch

from tests.simulated_gpu.bridge import Refusal, native, serves

# The runtime and the driver share these numbers.
CUDA_ERROR_INVALID_HANDLE, CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_ASSERT = 400, 700, 710

_SLOW_TICKS = 1000
_MOST_ALLOCATIONS = 4096


class Work(NamedTuple):
    name: str
    device: int
    stream: int  # that it was submitted to, as in `torch.cuda.Stream.cuda_stream`
    details: object = None  # a kernel's `LaunchShape`, cuBLAS's `Gemm` or cuDNN's `Network`


_submitted = {}  # by number: (Work, the function that computes it)
_numbers = itertools.count()
_recordings = []


@contextmanager
def recording(pattern=""):
    """Yields a list that gains each `Work` that runs, if `pattern` is found in its name."""
    entry = re.compile(pattern), []
    _recordings.append(entry)
    try:
        yield entry[1]
    finally:
        _recordings[:] = [other for other in _recordings if other is not entry]


def submit(name, stream, compute, details=None):
    """Runs `compute` now, or at each replay if the stream is capturing."""
    device = native.simulated_context_device()
    if native.simulated_stream_device(c_void_p(stream)) != device:
        raise Refusal(CUDA_ERROR_INVALID_HANDLE)
    number, status = next(_numbers), ctypes.c_int()
    _submitted[number] = Work(name, device, stream, details), compute
    error = native.simulated_submit(c_void_p(stream), c_int64(number))
    native.cudaStreamIsCapturing(c_void_p(stream), ctypes.byref(status))
    if not status.value:
        del _submitted[number]
    if error:
        raise Refusal(error)


@serves("run_work")
def _run(number):
    work, compute = _submitted[number]
    if not begin(work):
        return
    try:
        _on_device_thread(compute)
    except Exception:
        traceback.print_exc()
        fault(work, CUDA_ERROR_ILLEGAL_ADDRESS)


def begin(work):
    """Records work that is about to run. False if a fault or a hang was planted in it."""
    for pattern, seen in _recordings:
        if pattern.search(work.name):
            seen.append(work)
    native.simulated_advance_clock(c_int64(_SLOW_TICKS if _is_planted("SLOW", work) else 1))
    if _is_planted("FAULT", work):
        fault(work, CUDA_ERROR_ILLEGAL_ADDRESS)
    elif _is_planted("HANG", work):
        native.simulated_hang()
    else:
        return True
    return False


def fault(work, status):
    print(f"simulated GPU: {work.name} faulted", file=sys.stderr, flush=True)
    native.simulated_fault(status)


def _is_planted(trouble, work):
    pattern = os.environ.get(f"SIMULATED_GPU_{trouble}")
    return bool(pattern and re.search(pattern, work.name))


def _on_device_thread(compute):
    """There the caller's autocast, dispatch modes, hooks and profiler do not apply."""
    outcome = Future()
    _device_queue().put((compute, outcome))
    outcome.result()


@cache
def _device_queue():
    waiting = queue.SimpleQueue()

    def serve():
        while True:
            compute, outcome = waiting.get()
            try:
                outcome.set_result(compute())
            except BaseException as error:
                outcome.set_exception(error)

    threading.Thread(target=serve, name="simulated-gpu", daemon=True).start()
    return waiting


def allocations(device):
    """The start and end of each piece of memory that the device has handed out."""
    bounds = (c_int64 * 2 * _MOST_ALLOCATIONS)()
    count = native.simulated_allocations(device, bounds, _MOST_ALLOCATIONS)
    return [tuple(pair) for pair in bounds[:count]]


def bytes_from(address, device):
    """How far the device's allocation goes on from this address; 0 if it is in none."""
    return next((end - address for start, end in allocations(device) if start <= address < end), 0)


def tensor_at(address, dtype, *shape):
    """A contiguous CPU tensor on that memory."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = (ctypes.c_char * size).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def round_to_tf32(values):
    """Keeps ten bits of each mantissa, as tensor cores do. Gradients pass straight through."""
    bits = values.detach().float().contiguous().view(torch.int32)
    rounded = ((bits + 0x1000) & ~0x1FFF).view(torch.float32).to(values.dtype)
    return values + torch.where(values.isfinite(), rounded - values.detach(), 0)
