"""A `Device` for a GPU that is not here: it can plan and compile, but not launch."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

from rnnfuse.backends.cuda import compiler
from rnnfuse.backends.cuda.device import CudaProgram, LaunchShape, Limits
from rnnfuse.backends.gpu.commands import Argument, Run
from rnnfuse.layer import BackendUnavailable

# With no driver to ask, a well-known GPU stands for each architecture.
TYPICAL_LIMITS = {
    limits.arch: limits
    for limits in (
        Limits(75, 40, 64 * 1024, 65536, 1),  # T4
        Limits(80, 108, 163 * 1024, 65536, 1),  # A100
        Limits(86, 84, 99 * 1024, 65536, 1),  # A40
        Limits(89, 142, 99 * 1024, 65536, 1),  # L40S
        Limits(90, 132, 227 * 1024, 65536, 16),  # H100 SXM
        Limits(100, 148, 227 * 1024, 65536, 16),  # B200
        Limits(120, 188, 99 * 1024, 65536, 8),  # RTX PRO 6000
    )
}

_RESERVED_SHARED_BYTES = 1024  # for each block
_REGISTER_GRANULE = 8
_THREADS_PER_MULTIPROCESSOR = 1024  # the least of any architecture
_GROUP = 18  # at most so many multiprocessors are wired to share clusters, and 16 can be counted on


@dataclass(frozen=True)
class OfflineDevice:
    arch: int
    multiprocessors: int | None = None

    def __post_init__(self) -> None:
        compiler.require_arch(self.arch)
        if self.arch not in TYPICAL_LIMITS:
            known = ", ".join(f"sm_{arch}" for arch in TYPICAL_LIMITS)
            raise BackendUnavailable(f"without the GPU, only these can be planned for: {known}")

    @property
    def limits(self) -> Limits:
        typical = TYPICAL_LIMITS[self.arch]
        return typical._replace(multiprocessors=self.multiprocessors or typical.multiprocessors)

    def resident_blocks(self, program: CudaProgram, launch: LaunchShape) -> int:
        """A cautious estimate."""
        limits = self.limits
        if launch.cluster > limits.max_cluster:
            return 0
        registers = compiler.compile_program(program, self.arch).registers
        registers += -registers % _REGISTER_GRANULE
        each = min(
            _THREADS_PER_MULTIPROCESSOR // launch.threads,
            limits.registers_per_multiprocessor // (registers * launch.threads),
            (limits.shared_per_block + _RESERVED_SHARED_BYTES)
            // (launch.shared_bytes + _RESERVED_SHARED_BYTES),
        )
        if launch.cluster == 1:
            return each * limits.multiprocessors
        clusters_per_group = each * (_GROUP - 2) // launch.cluster
        return limits.multiprocessors // _GROUP * clusters_per_group * launch.cluster

    def spilled_bytes(self, program: CudaProgram) -> int:
        return compiler.compile_program(program, self.arch).stack_bytes

    def command(self, program: CudaProgram, launch: LaunchShape, words: Sequence[Argument]) -> Run:
        raise BackendUnavailable(f"{program.entry} was planned for an sm_{self.arch} GPU offline")

    def launch(
        self, program: CudaProgram, launch: LaunchShape, arguments: ctypes.Structure
    ) -> None:
        self.command(program, launch, ())
