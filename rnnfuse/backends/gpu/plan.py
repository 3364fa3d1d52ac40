"""A *plan*: what autotuning has found out about one configuration, and its file in the cache."""

import json
import platform
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib import import_module, metadata, resources
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from rnnfuse import disk_cache
from rnnfuse.backends.gpu.hardware import has_tf32
from rnnfuse.backends.gpu.recurrence import Kernel, Problem
from rnnfuse.layer import Layer, LayerSpec

_SMALLEST_BATCH = 8


class KernelOptions(NamedTuple):
    """The fields of an `accuracy.Case` that a kernel may be compiled differently for."""

    ragged: Literal["packed", "lengths"] | None = None
    resets: bool = False
    dropout: bool = False
    return_states: bool = False


class Config(NamedTuple):
    """Layers that share a plan: any length, and any batch up to the same power of two."""

    problem: Problem
    options: KernelOptions
    sources: tuple[str, ...]  # of kernels: "cuda", "triton" or both
    training: bool

    @classmethod
    def of(cls, spec: LayerSpec, sources: tuple[str, ...], training: bool) -> "Config":
        options = KernelOptions(spec.ragged, spec.resets, spec.dropout, spec.sequences > 1)
        problem = Problem.of(as_run(spec))._replace(batch=batch_ceiling(spec.size))
        return cls(problem, options, sources, training)


def config_of(layer: Layer, sources: tuple[str, ...], training: bool = True) -> Config:
    return Config.of(LayerSpec.of(layer), sources, training)


def batch_ceiling(size: int) -> int:
    return max(_SMALLEST_BATCH, 1 << (size - 1).bit_length())


def as_run(spec: LayerSpec) -> LayerSpec:
    """Where eager PyTorch has no TF32, a kernel may not take the liberties that come with it."""
    return spec._replace(tf32=spec.tf32 and has_tf32(spec.device))


class Candidates(NamedTuple):
    kernels: dict[str, Kernel]  # by name, best guess first
    absent: list[str]  # why a source has none


def candidates(config: Config) -> Candidates:
    """This imports the compilers."""
    found = Candidates({}, [])
    for name in config.sources:
        source = import_module(f"rnnfuse.backends.{name}")
        if reason := source.unavailable(config.problem.device):
            found.absent.append(reason)
        elif kernels := source.candidates(config.problem):
            found.kernels.update({kernel.name: kernel for kernel in kernels})
        else:
            found.absent.append(f"this GPU has no {name} kernel for {config.problem.dtype}")
    return found


def tier_of(name: str) -> str:
    """Such as `cuda/block`, for the kernel `cuda/block rows=8`."""
    return name.partition(" ")[0]


class Timing(NamedTuple):
    steps: int
    host: float  # the seconds that it takes to launch a call
    device: float  # the seconds that it takes to run

    @property
    def seconds(self) -> float:
        """The host and the device work side by side."""
        return max(self.host, self.device)


Timings = list[Timing]  # at a few lengths, shortest first


def at_length(timings: Timings, steps: int) -> Timing:
    """Read off the line through the two nearest lengths."""
    after = min(sum(timing.steps < steps for timing in timings), len(timings) - 1)
    first, second = timings[max(after - 1, 0)], timings[after]
    share = (steps - second.steps) / (second.steps - first.steps or 1)
    # Noise may tilt a flat line down, and that must not run on to zero.
    host = second.host + share * max(second.host - first.host, 0)
    device = second.device + share * max(second.device - first.device, 0)
    return Timing(steps, host, device)


class CallTimings(NamedTuple):
    """Of a whole call, with all its layers and its autograd."""

    kernels: Timings
    baseline: Timings


@dataclass
class Plan:
    """Kernels go by name. `faults` are shared with other plans, and have a file of their own."""

    passed: list[str] = field(default_factory=list)  # the check against the reference
    rejected: dict[str, str] = field(default_factory=dict)  # with the reason
    timings: dict[str, Timings] = field(default_factory=dict)
    tuned: bool = False  # whether every candidate is timed or left out
    calls: dict[str, CallTimings] = field(default_factory=dict)  # by `TimedWorkload.key`
    faults: dict[str, str] = field(default_factory=dict)  # tiers that crashed or hung, and how

    def why_excluded(self, name: str) -> str | None:
        return self.rejected.get(name) or self.faults.get(tier_of(name))

    def eligible(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not self.why_excluded(name)]

    def fastest(self, names: Iterable[str], steps: int) -> str | None:
        def cost(name: str) -> float:
            timing = at_length(self.timings[name], steps)
            return timing.seconds + timing.device / 10  # a graph shows what the host hides

        return min((name for name in names if name in self.timings), key=cost, default=None)

    def drop_excluded(self) -> None:
        """Forgets the timings of excluded kernels, and of the calls that may have used them."""
        for name in list(filter(self.why_excluded, self.passed)):
            self.passed.remove(name)
            if self.timings.pop(name, None):
                self.calls.clear()


def load(config: Config) -> Plan:
    plan = Plan(
        **json.loads(disk_cache.read(plan_file(config)) or "{}"), faults=load_faults(config)
    )
    plan.timings = {name: _timings(rows) for name, rows in plan.timings.items()}
    plan.calls = {key: CallTimings(*map(_timings, both)) for key, both in plan.calls.items()}
    plan.drop_excluded()
    return plan


def store(config: Config, plan: Plan) -> None:
    fields = asdict(plan)
    del fields["faults"]
    disk_cache.write(plan_file(config), json.dumps(fields, indent=1).encode())


def load_faults(config: Config) -> dict[str, str]:
    faults: dict[str, str] = json.loads(disk_cache.read(_faults_file(config)) or "{}")
    return faults


def store_fault(config: Config, tier: str, reason: str) -> None:
    faults = load_faults(config) | {tier: reason}
    disk_cache.write(_faults_file(config), json.dumps(faults, indent=1).encode())


@contextmanager
def locked(file: str, seconds: float) -> Iterator[None]:
    """Lets one process of this machine at a time work on a file of the cache.

    The lock only saves work. So it is done without if the folder cannot hold one, or if its holder
    keeps it for more than `seconds`. The system releases it when its holder dies.
    """
    from filelock import FileLock

    path = disk_cache.folder() / f"lock-{disk_cache.digest(file, platform.node())}"
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(path, timeout=seconds))
        yield


def _timings(rows: Iterable[Sequence[float]]) -> Timings:
    return [Timing._make(row) for row in rows]


def plan_file(config: Config) -> str:
    problem = config.problem
    anywhere = config._replace(problem=problem._replace(device=torch.device("meta")))
    return f"plan-{problem.cell.name}-{disk_cache.digest(anywhere, platform_of(problem.device))}"


def _faults_file(config: Config) -> str:
    """The built-in cells share one. What a user's step does to a tier says little about others."""
    cell = config.problem.cell
    owner = cell.name if cell.generated else "built-in"
    return f"plan-faults-{owner}-{platform_of(config.problem.device)}"


def platform_of(device: torch.device) -> str:
    """GPUs of one model share plans."""
    if device.type != "cuda":
        return _software()
    properties = torch.cuda.get_device_properties(device)
    return disk_cache.digest(properties.name, properties.multi_processor_count, _software())


@cache
def _software() -> str:
    """What is known of a kernel holds only for the sources and compilers that made it."""
    packages = ("backends", "csrc", "triton_kernels")
    folders = [Path(str(resources.files(f"rnnfuse.{package}"))) for package in packages]
    paths = [path for f in folders for path in sorted(f.rglob("*")) if path.suffix in (".py", ".h")]
    compilers = [
        [found.version for found in metadata.distributions(name=name)]
        for name in ("triton", "cuda-bindings")
    ]
    return disk_cache.digest([path.read_bytes() for path in paths], torch.__version__, compilers)
