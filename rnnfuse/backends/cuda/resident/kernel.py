"""A tiling as a `Kernel`: its source and its launch."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from rnnfuse.backends.cuda import vectors
from rnnfuse.backends.cuda.arguments import arguments, preamble
from rnnfuse.backends.cuda.device import CudaProgram, Device, LaunchShape
from rnnfuse.backends.cuda.resident.memory import Mailboxes, Memory, plan_memory, shelve_more
from rnnfuse.backends.cuda.resident.tiling import Tier, Tiling, Variant, ceil_div
from rnnfuse.backends.gpu.commands import Arena, Command, EachStep, Zero
from rnnfuse.backends.gpu.recurrence import RecurrenceArgs

_PLAIN = {"inference": Variant(), "forward": Variant(save=True), "backward": Variant(backward=True)}
_ATTEMPTS = 4  # to compile a kernel that does not spill


class Build(NamedTuple):
    program: CudaProgram
    launch: LaunchShape  # of one group
    workspace_bytes: int  # of one group


class ResidentKernel:
    sums_vectors = True

    def __init__(self, tiling: Tiling, device: Device) -> None:
        self.tiling, self.device, self.tier = tiling, device, tiling.tier
        group = "" if tiling.blocks == 1 else f" blocks={tiling.blocks} split={tiling.split}"
        self.name = f"cuda/{tiling.tier}{group} rows={tiling.rows}"
        self._builds: dict[Variant, Build] = {}

    def programs(self) -> dict[str, tuple[CudaProgram, LaunchShape]]:
        with ThreadPoolExecutor() as pool:
            builds = dict(zip(_PLAIN, pool.map(self.build, _PLAIN.values()), strict=True))
        return {name: (build.program, build.launch) for name, build in builds.items()}

    def commands(self, recurrence: RecurrenceArgs, scratch: Arena) -> list[Command | EachStep]:
        tiling, problem = self.tiling, recurrence.problem
        program, launch, workspace_bytes = self.build(
            Variant(
                recurrence.backward,
                save=not recurrence.backward and recurrence.tape is not None,
                packed=recurrence.offsets is not None,
                restarts=recurrence.restarts is not None,
                dropout=recurrence.dropout_mask is not None,
                all_states=len(recurrence.sequences) > 1,
            )
        )
        resident_groups = self.device.resident_blocks(program, launch) // tiling.blocks
        if not resident_groups:
            raise RuntimeError(f"{self.name} does not fit on this GPU: {launch}")
        parts = ceil_div(problem.batch, tiling.rows) * (tiling.quads // tiling.owned)
        sums = vectors.room_for_sums(recurrence, parts, scratch)
        jobs = tiling.jobs(problem)
        groups, workspace = jobs, None
        if self.tier == "grid":
            groups = min(jobs, resident_groups)
            workspace = scratch.take(torch.uint8, groups, workspace_bytes)
        commands: list[Command | EachStep] = []
        for first_job in range(0, jobs, groups):
            if workspace:
                commands.append(Zero(workspace, groups * workspace_bytes))
            grid = (min(groups, jobs - first_job) * tiling.blocks, 1, 1)
            words = [*arguments(recurrence, sums), workspace, first_job]
            commands.append(self.device.command(program, launch._replace(grid=grid), words))
        return [*commands, *vectors.add_parts(self.device, recurrence, sums, parts)]

    def build(self, variant: Variant) -> Build:
        """Registers can only be estimated. If the compiler runs out of them, weights give way."""
        if variant not in self._builds:
            limits = self.device.limits
            spills: dict[Build, int] = {}
            memory: Memory | None = plan_memory(self.tiling, variant, limits)
            while memory and len(spills) < _ATTEMPTS:
                build = self._build(variant, memory)
                spills[build] = spilled = self.device.spilled_bytes(build.program)
                memory = shelve_more(self.tiling, memory, spilled, limits) if spilled else None
            self._builds[variant] = min(spills, key=spills.__getitem__)
        return self._builds[variant]

    def _build(self, variant: Variant, memory: Memory) -> Build:
        tiling = self.tiling
        constants = _constants(
            hidden=tiling.problem.hidden,
            output=tiling.problem.output_width,
            tiles=tiling.tiles,
            split=tiling.split,
            rows=tiling.rows,
            tensor_cores=tiling.tensor_cores,
            register_fragments=memory.register_fragments,
            shelf=memory.mailboxes.shared_bytes,
            guarded=bool(tiling.problem.cell.generated) and self.tier == "cluster",
            **variant._asdict(),
        )
        direction = "backward" if variant.backward else "forward"
        entry = f"{tiling.problem.cell.name}_{self.tier}_{direction}"
        source = (
            f"{preamble(tiling.problem)}"
            '#include "cuda/resident/kernel.h"\n'
            f"{plan_source(self.tier, tiling.blocks, tiling.threads, memory.mailboxes)}"
            "struct Config : Plan {\n"
            "  using Cell = ::Cell;\n"
            "  using Storage = ::Storage;\n"
            "  using Emission = ::Emission;\n"
            f"{constants}"
            "};\n"
            'extern "C" __global__ void __launch_bounds__(Plan::kThreads, 1)\n'
            f"{entry}(const __grid_constant__ ResidentArguments<Cell, Storage> args) {{\n"
            "  run<Config>(args);\n"
            "}\n"
        )
        launch = group_launch(self.tier, tiling.blocks, tiling.threads, memory.shared_bytes)
        return Build(CudaProgram(source, entry), launch, memory.mailboxes.workspace_bytes)


def plan_source(tier: Tier, blocks: int, threads: int, mailboxes: Mailboxes) -> str:
    """Defines `Plan`, which is all that exchange.h needs to know."""
    table = "".join(f"        {{{', '.join(map(_literal, row))}}},\n" for row in mailboxes.channels)
    constants = _constants(
        blocks=blocks,
        threads=threads,
        channels=len(mailboxes.channels),
        workspace_bytes=mailboxes.workspace_bytes,
    )
    return (
        "using namespace rnnfuse::resident;\n"
        "struct Plan {\n"
        f"  using Exchange = {tier.title()}Exchange<Plan>;\n"
        f"{constants}"
        "  static constexpr Channel channel(int index) {\n"
        f"    const Channel table[] = {{\n{table}    }};\n"
        "    return table[index];\n"
        "  }\n"
        "};\n"
    )


def group_launch(tier: Tier, blocks: int, threads: int, shared_bytes: int) -> LaunchShape:
    cluster = blocks if tier == "cluster" else 1
    return LaunchShape((blocks, 1, 1), threads, shared_bytes, cluster, cooperative=tier == "grid")


def _literal(value: int) -> str:
    return str(value).lower()


def _constants(**values: int) -> str:
    return "".join(
        f"  static constexpr {type(value).__name__} k{name.title().replace('_', '')}"
        f" = {_literal(value)};\n"
        for name, value in values.items()
    )
