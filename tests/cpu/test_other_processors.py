"""The kernels as built for processors that this machine may not be.

NEON is the real build under qemu. No emulator that can be installed runs AVX-512, so its 16-lane
vectors and 32-register tiles run as narrower instructions, under AddressSanitizer.
"""

import ctypes
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

from rnnfuse.accuracy import Case, check
from rnnfuse.backends.cpu import CpuBackend, Division
from rnnfuse.cells import CELLS
from tests.quantisation.simulation import check_every_cell, check_extremes

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
TARGETS = {
    "neon": (16, ["aarch64-linux-gnu-g++", "-O2", "-static"], ["qemu-aarch64"]),
    "avx512": (64, ["g++", "-O1", "-DRNNFUSE_MIMIC_AVX512", "-fsanitize=address"], []),
}


def counted(payload, size=1):
    return struct.pack("q", len(payload) // size) + payload


def integers(values):
    return counted(struct.pack(f"{len(values)}q", *values), 8)


class Replayed(CpuBackend):
    def __init__(self, command, vector_bytes, division, fused_dot=None):
        super().__init__(division=Division(*division))
        self.command, self.vector_bytes, self.fused_dot = command, vector_bytes, fused_dot
        self.bfloat_dot = vector_bytes == 64

    def interceptor(self, call, arguments):
        leaves = [getattr(leaf, "strips", leaf) for leaf in tree_leaves(arguments)]
        sizes = {t.data_ptr(): t.nbytes for t in leaves if torch.is_tensor(t)}
        message = counted(call, 8) + integers(self._division) + integers(list(sizes))
        message += b"".join(counted(ctypes.string_at(*tensor)) for tensor in sizes.items())
        done = subprocess.run(self.command, input=message, capture_output=True, timeout=300)
        assert done.returncode == 0, done.stderr.decode()
        reply = done.stdout
        assert len(reply) == sum(sizes.values())
        for address, size in sizes.items():
            ctypes.memmove(address, reply, size)
            reply = reply[size:]


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_cell(target, tmp_path):
    vector_bytes, compiler, emulator = TARGETS[target]
    missing = [tool for tool in (compiler[0], *emulator) if not shutil.which(tool)]
    if missing:
        pytest.skip(f"needs {missing}")
    need_torch = ("binding.cpp", "threads.cpp")
    sources = [path for path in (CSRC / "cpu").glob("*.cpp") if path.name not in need_torch]
    flags = ["-std=c++17", "-fopenmp", "-Wno-psabi", "-DRNNFUSE_ISA=baseline", f"-I{CSRC}"]
    program = tmp_path / "replay"
    subprocess.run([*compiler, *flags, HERE / "replay.cpp", *sources, "-o", program], check=True)

    options = {"directions": 2, "resets": True, "dropout": True, "return_states": True}
    for cell in CELLS:
        for case, division in [
            (Case(cell, 5, 13, 75, input_size=21, ragged="lengths", **options), (1, 1, 2)),
            (Case(cell, 6, 7, 19, torch.float64, ragged="packed"), (1, 2, 1)),
            (Case(cell, 3, 9, 35, torch.bfloat16, input_size=33), (1, 1, 2)),
            (Case(cell, 1, 2, 35, input_size=18), (1, 1, 1)),
            (Case(cell, 29, 2, 19, input_size=5), (1, 1, 1, 1)),
        ]:
            check(Replayed([*emulator, program], vector_bytes, division), case)
    swapped = Case("lstm_proj", 1, 31, 301, input_size=259)
    check(Replayed([*emulator, program], vector_bytes, (1, 1, 2)), swapped)

    for dot in (None, "SDOT") if target == "neon" else (None,):
        backend = Replayed([*emulator, program], vector_bytes, (1, 1, 2), dot)
        check_every_cell(backend, torch.int8, 255)
        check_extremes(backend)
    check_every_cell(backend, torch.float16, 0)
