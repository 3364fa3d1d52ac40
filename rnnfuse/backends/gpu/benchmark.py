"""Checks and times kernels on synthetic tensors. All of this runs in a worker (`worker.py`)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from time import perf_counter

import torch

from rnnfuse.accuracy import Case, FirstUseCheck
from rnnfuse.accuracy.outcomes import Named, map_floats, moved, run_eager
from rnnfuse.backends import cuda
from rnnfuse.backends.gpu import plan
from rnnfuse.backends.gpu.commands import Arena, Command, EachStep, Run
from rnnfuse.backends.gpu.plan import Config, KernelOptions, Timing, Timings
from rnnfuse.backends.gpu.recurrence import Kernel, RecurrenceArgs
from rnnfuse.backends.gpu.sequence import KernelBackend
from rnnfuse.cells import Parameters
from rnnfuse.layer import Layer, Needs, Results
from rnnfuse.torch_private import keep_gpu_busy

Call = Callable[[], object]

# Small, yet past every double buffer and into a partial tile. One step has a path of its own.
_CHECK_STEPS, _CHECK_BATCH = (6, 1), 35
_INPUT_SIZE = 16
_MOST_TIMED_STEPS, _ENOUGH_TIMED_STEPS = 128, 16
_TIMED_VALUES = 1 << 20  # of one state over all steps, however small the call
_REPEATS = 5
_CYCLES_A_SECOND = 3e9  # more than any GPU's clock


class OnDevice:
    """A worker's subject. It is made in the parent, and opened in the worker."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._gpu = device, _identity(device)

    def open(self) -> None:
        """Raises unless this process can use the GPU, before any kernel can be blamed for that."""
        if _identity(self.device) != self._gpu:
            raise RuntimeError(f"CUDA_VISIBLE_DEVICES has changed what {self.device} means")
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        one = torch.ones(1, 1, device=self.device)
        (one @ one).item()

    def wait(self) -> None:
        """Raises if a kernel has faulted, after which the GPU is lost to this process."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


class Benchmark(OnDevice):
    """For a call of this batch `size` and length. What is costly is made once, for all kernels."""

    def __init__(self, config: Config, size: int, steps: int) -> None:
        super().__init__(config.problem.device)
        self.config, self._size = config, max(size, 1)
        self.lengths = timed_lengths(self._size * config.problem.hidden, steps)
        self._drawn: list[Parameters] = []  # the parameters, which all its layers share
        self._outcomes: list[Named] = []  # of the kernel that was launched last

    def open(self) -> None:
        super().open()
        _ = self._kernels, self._checks

    def precompile(self) -> None:
        """Uses every core, where `compile` would use one."""
        is_plain = self.config.options == KernelOptions()
        if is_plain and any(name.startswith("cuda/") for name in self._kernels):
            with suppress(RuntimeError):  # `compile` will meet it again, and name the kernel
                cuda.precompile(self.config.problem)

    def compile(self, name: str) -> None:
        """Launches none of the kernel, so that a slow compiler is not taken for a hang."""
        self._call(_NotLaunched(self._kernels[name]), self._layer(steps=2, batch=1)[0])()

    def launch(self, name: str) -> None:
        """Runs the kernel, and keeps its results for `check_results`."""
        self._outcomes = [
            check.outcomes(KernelBackend(self._kernels[name])) for check in self._checks
        ]
        # The reference is too slow for the whole batch, but a fault that needs it must show here.
        self._call(self._kernels[name], self._layer(steps=2, batch=self._size)[0])()
        self.wait()

    def check_results(self) -> None:
        """Raises `AccuracyError`. It launches no kernel, so a slow reference is no hung kernel."""
        for check, outcomes in zip(self._checks, self._outcomes, strict=True):
            check.compare(outcomes)

    def time(self, name: str) -> Timings:
        timings = []
        for steps in self.lengths:
            call = self._call(self._kernels[name], self._layer(steps=steps, batch=self._size)[0])
            timings.append(self.time_call(call, steps))
        return timings

    def time_call(self, call: Call, steps: int) -> Timing:
        return Timing(steps, *stopwatch(call, self.device))

    @cached_property
    def _kernels(self) -> dict[str, Kernel]:
        return plan.candidates(self.config).kernels

    @cached_property
    def _checks(self) -> list[FirstUseCheck]:
        checks, batch = [], min(self.config.problem.batch - 1, _CHECK_BATCH)
        for steps in _CHECK_STEPS:
            layer, grads = self._layer(steps=steps, batch=batch)
            upstream = grads if self.config.training else None
            if layer.cell.generated and not _is_finite(layer, upstream):
                layer = _positive(layer)
            checks.append(FirstUseCheck(layer, upstream, self.device))
        return checks

    def _layer(self, steps: int, batch: int) -> tuple[Layer, Results]:
        """On the CPU, with gradients for its results."""
        problem, cell = self.config.problem, self.config.problem.cell
        case = Case(
            cell,
            steps,
            batch,
            problem.hidden,
            problem.dtype,
            input_size=_INPUT_SIZE,
            proj_size=problem.output_width,
            directions=problem.directions,
            tf32=problem.tf32,
            **self.config.options._asdict(),
        )
        if cell.generated:  # its inputs come as they are, with no matrix
            case = replace(case, input_size=cell.inputs * problem.hidden)
        layer, grads = case.build("cpu", self._drawn)
        self._drawn = list(layer.parameters)
        return layer, grads

    def _call(self, kernel: Kernel, layer: Layer) -> Call:
        on_device = moved(layer, None, self.device)[0]
        return partial(_both_passes, KernelBackend(kernel), on_device, self.config.training)


@torch.no_grad()
def _both_passes(backend: KernelBackend, layer: Layer, training: bool) -> None:
    results, tape = backend.forward(layer, training)
    if training:
        backend.backward(layer, tape, results, Needs())


@dataclass(frozen=True)
class _NotLaunched:
    """A kernel that is compiled and loaded, and then does nothing."""

    kernel: Kernel
    name: str = "not launched"

    @property
    def sums_vectors(self) -> bool:
        return self.kernel.sums_vectors

    def commands(self, recurrence: RecurrenceArgs, scratch: Arena) -> list[Command | EachStep]:
        self.kernel.commands(recurrence, scratch)
        return [Run(lambda arguments, variables: None, ())]


def _identity(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def _is_finite(layer: Layer, grads: Results | None) -> bool:
    outcomes = run_eager(layer, grads, torch.float64)
    return all(value.isfinite().all() for value in outcomes.values())


def _positive(layer: Layer) -> Layer:
    """For a step that takes a root or a logarithm. Weights shrink, since no terms now cancel."""
    *weights, numbers = layer.parameters[0]
    weights = map_floats(lambda weight: weight.abs() / layer.hidden**0.5, weights)
    x, initial = map_floats(torch.abs, (layer.x, layer.initial))
    return layer._replace(x=x, initial=initial, parameters=[[*weights, numbers]])


def timed_lengths(values_a_step: int, steps: int) -> list[int]:
    """One step, and two lengths for an intercept and a slope."""
    affordable = min(_MOST_TIMED_STEPS, _TIMED_VALUES // values_a_step)
    longest = max(affordable, min(steps, _ENOUGH_TIMED_STEPS), 2)
    return sorted({1, max(2, longest // 8), longest})


def stopwatch(call: Call, device: torch.device) -> tuple[float, float]:
    """The least seconds that the host takes to enqueue a call, and that the device takes to run it.

    The device is kept busy while the host enqueues, so the events span no wait for a launch.
    """
    call()  # compiles, loads and allocates
    hosts: list[float] = []
    devices: list[float] = []
    for _ in range(_REPEATS):
        with _on_the_device(device, min(hosts, default=0), devices):
            began = perf_counter()
            call()
            hosts.append(perf_counter() - began)
    return min(hosts), min(devices, default=0)


@contextmanager
def _on_the_device(device: torch.device, head_start: float, found: list[float]) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    keep_gpu_busy(int(head_start * _CYCLES_A_SECOND))
    start.record()
    yield
    end.record()
    end.synchronize()
    found.append(start.elapsed_time(end) / 1e3)
