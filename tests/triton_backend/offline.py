"""Runs the real launch path with no GPU: Triton compiles for a chosen target, and each launch is
recorded and not made. Needs a process on the simulated GPU, and without TRITON_INTERPRET.
"""

import ctypes
import re
import subprocess
import tempfile
from collections import Counter
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from rnnfuse.accuracy.outcomes import moved
from rnnfuse.backends.gpu.recurrence import problem_of
from rnnfuse.backends.gpu.sequence import KernelBackend
from rnnfuse.backends.triton import launch as launcher
from rnnfuse.backends.triton.kernel import TritonKernel
from rnnfuse.backends.triton.target import Target
from rnnfuse.backends.triton.tiling import tilings
from rnnfuse.layer import Needs, contract
from tests.simulated_gpu import device, kernels

TARGETS = {
    "sm_80": Target("cuda", 80, 32, 108, 163 * 1024),
    "sm_89": Target("cuda", 89, 32, 128, 99 * 1024),
    "sm_90": Target("cuda", 90, 32, 132, 227 * 1024),
    "sm_100": Target("cuda", 100, 32, 148, 227 * 1024),
    "gfx942": Target("hip", "gfx942", 64, 304, 64 * 1024),
}


class Binary(NamedTuple):
    code: bytes
    shared_bytes: int
    amd_assembly: str | None


class RecordedLaunch(NamedTuple):
    binary: Binary
    grid: tuple
    turn: int


class RecordedKernel:
    """For the simulated driver. Reads a launch's parameters as the kernel's PTX declares them."""

    name = "triton/compiled"

    def __init__(self, compiled):
        self.compiled, self.entry = compiled, compiled.name

    def bind(self, parameters, launch, gpu, resident_blocks):
        ptx = self.compiled.asm["ptx"]
        declared = re.findall(r"\.param \.[ub](32|64) [^,]*recurrence_param_", ptx)
        words = [ctypes.c_int64.from_address(parameters[k]).value for k in range(len(declared))]
        for bits, word in zip(declared, words, strict=True):
            assert 0 <= word < 2**20 if bits == "32" else not word or device.bytes_from(word, gpu)
        assert launch.threads == int(re.search(r"\.reqntid (\d+)", ptx)[1])
        binary = Binary(self.compiled.kernel, launch.shared_bytes, None)
        return lambda: triton.runtime.driver.active.launches.append(
            RecordedLaunch(binary, launch.grid, words[0])
        )


class NoTritonDriver:
    """As on a machine without the C compiler that Triton's own driver is built by."""

    def __init__(self):
        self.launches = []

    def __getattr__(self, name):
        raise AssertionError(f"Triton's driver was asked for {name}")


class RecordingAmd:
    """In the place of Triton's driver."""

    def __init__(self, target):
        self.target, self.launches, self.utils = target, [], self
        self.amd_assembly = None

    def get_current_device(self):
        return self.target  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget(*self.target[:3])

    def get_device_properties(self, device):
        return {"max_shared_mem": self.target.shared_bytes}

    def launcher_cls(self, source, metadata):
        cache = triton.runtime.cache.get_cache_manager(metadata.hash)
        with open(cache.get_file(f"{metadata.name}.amdgcn")) as file:
            self.amd_assembly = file.read()

        def launch(x, y, z, stream, binary, packed, described, on_enter, on_exit, *arguments):
            _check_arguments(tuple(source.signature.values()), arguments)
            triton.runtime.driver.active.launches.append(
                RecordedLaunch(binary, (x, y, z), arguments[0])
            )

        return launch

    def load_binary(self, name, code, shared_bytes, device):
        return name, Binary(code, shared_bytes, self.amd_assembly), 0, 0, 1024

    def unload_module(self, module):
        pass


def _check_arguments(signature, arguments):
    for type_name, argument in zip(signature, arguments, strict=True):
        if isinstance(type_name, tuple):
            _check_arguments(type_name, argument)
        elif type_name != "constexpr":
            assert isinstance(argument, int)


def record(target_name, case, tier, pass_name, captured=False):
    """The launches of one pass of the first kernel of `tier` that is offered for `case`.

    If `captured`, the pass is captured in a graph, and they are those of one replay.
    """
    target = TARGETS[target_name]
    layer, grads = moved(*case.build(), "cuda" if target.nvidia else "cpu")
    tiling = next(tiling for tiling in tilings(problem_of(layer), target) if tiling.tier == tier)
    backend = KernelBackend(TritonKernel(tiling, target))
    driver = NoTritonDriver() if target.nvidia else RecordingAmd(target)
    triton.runtime.driver.set_active(driver)
    contract._prepared.cache_clear()  # so that each pass loads its kernels
    launcher._load.cache_clear()
    load, graph = launcher._load, torch.cuda.CUDAGraph()

    def register_and_load(gpu, compiled):
        kernels.register(compiled.kernel, RecordedKernel(compiled))
        return load(gpu, compiled)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launcher, "_load", register_and_load)
        patch.setenv("SIMULATED_GPU_ARCH", str(target.arch if target.nvidia else 90))
        with torch.cuda.graph(graph) if captured else nullcontext():
            if pass_name == "backward":
                backend.backward(layer, backend.empty_tape(layer), grads, Needs(False, False))
            else:
                backend.forward(layer, pass_name == "forward")
    if captured:
        assert not driver.launches
        graph.replay()
    return driver.launches


def count_compilations():
    return launcher._compile.cache_info().currsize


def loop_instructions(binary):
    """How often each opcode is in the longest loop of an NVIDIA kernel."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.code)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        sass = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\S+)(.*);", sass)
    jumps = [(int(rest.split()[-1], 16), int(at, 16)) for at, op, rest in lines if op == "BRA"]
    first, last = max(jumps, key=lambda jump: jump[1] - jump[0])
    body = [op for at, op, _ in lines if first <= int(at, 16) <= last]
    return Counter(op if op.startswith("MUFU") else op.split(".")[0] for op in body)
