"""Launches the loop-nest kernels that `rnnfuse.scan` writes, and tries each in a child first.

The child only has to show that a kernel compiles, ends and does not fault. `scan` then compares its
values with the step's own, in the user's process.
"""

from collections.abc import Sequence
from contextlib import closing
from functools import cached_property, partial
from operator import attrgetter, methodcaller
from typing import NamedTuple

import torch
from torch import Tensor

from rnnfuse import disk_cache
from rnnfuse.backends.gpu import autotune, plan
from rnnfuse.backends.gpu.benchmark import OnDevice
from rnnfuse.backends.gpu.commands import STEPS, Address, CommandList
from rnnfuse.backends.gpu.replay import runner
from rnnfuse.backends.gpu.tuning import Failure, guarded
from rnnfuse.backends.gpu.worker import ChildWorker, Crashed, Hung, Interrupted, WorkerError
from rnnfuse.backends.triton.launch import Entry, command
from rnnfuse.backends.triton.target import target_for
from rnnfuse.layer import BackendUnavailable
from rnnfuse.triton_kernels import nests

TEST_RUN_STEPS = 3

_problems: dict[str, str] = {}  # by the file of a test run; empty if the kernels passed


class Launch(NamedTuple):
    """Of a kernel whose parameters are the number of steps, the batch size, and tensors."""

    source: str
    name: str
    device: torch.device
    programs: int
    warps: int
    batch: int
    dtypes: Sequence[torch.dtype]
    test_run_sizes: Sequence[int]  # of each tensor, in elements, for `TEST_RUN_STEPS`


class Launcher:
    """Compiles and loads its kernel. A call then runs it on the device's current stream."""

    def __init__(self, launch: Launch) -> None:
        self._device = device = launch.device
        function = nests.kernels(launch.source)[launch.name]
        # Each product is rounded as PyTorch rounds it, so that equal terms cancel.
        entry = Entry(function, device, attrgetter("itemsize"), fuses_multiply_add=False)
        tensors = (Address(k, dtype) for k, dtype in enumerate(launch.dtypes, STEPS.variable + 1))
        arguments, grid = (STEPS, launch.batch, *tensors), (launch.programs, 1, 1)
        run = command(entry, target_for(device), grid, launch.warps, arguments, ())
        self._run = runner(CommandList([run]), device)

    def __call__(self, steps: int, tensors: Sequence[Tensor | None]) -> None:
        variables = [0, steps, *tensors]
        if not self._run(variables):  # another GPU is current
            with torch.cuda.device(self._device):
                self._run(variables)


def tried(launches: Sequence[Launch]) -> list[Launcher]:
    """Raises `BackendUnavailable` unless the kernels, of one source, pass a test run."""
    first = launches[0]
    if first.device.type != "cpu":  # as with the layers, interpreted kernels need none
        key = disk_cache.digest(first.source, first.warps, plan.platform_of(first.device))
        file = f"test-run-{key}"
        if file not in _problems:
            with autotune.locked(file):
                _problems[file] = _problem(file, _TestRun(launches))
        if _problems[file]:
            raise BackendUnavailable(_problems[file])
    return [Launcher(launch) for launch in launches]


class _TestRun(OnDevice):
    def __init__(self, launches: Sequence[Launch]) -> None:
        super().__init__(launches[0].device)
        self._launches = launches

    @cached_property
    def _launchers(self) -> list[Launcher]:
        return [Launcher(launch) for launch in self._launches]

    def compile(self) -> None:
        """Launches nothing, so that a slow compiler is not taken for a kernel that hangs."""
        _ = self._launchers

    def launch(self) -> None:
        for launch, launcher in zip(self._launches, self._launchers, strict=True):
            tensors = [
                (torch.rand if dtype.is_floating_point else torch.zeros)(
                    size, dtype=dtype, device=self.device
                )
                for dtype, size in zip(launch.dtypes, launch.test_run_sizes, strict=True)
            ]
            launcher(TEST_RUN_STEPS, tensors)
            self.wait()


def _problem(file: str, test_run: _TestRun) -> str:
    """What a kernel does is stored. What the machine does is remembered by this process alone."""
    if (stored := disk_cache.read(file)) is not None:
        return stored.decode()
    try:
        problem = _run_in_child(test_run)
    except Interrupted:
        raise BackendUnavailable("the test run of its kernel was interrupted") from None
    except WorkerError as error:
        return f"its kernel cannot be tried in a child process ({error})"
    problem = problem and f"its kernel failed a test run in a child process ({problem})"
    disk_cache.write(file, problem.encode())
    return problem


def _run_in_child(test_run: _TestRun) -> str:
    """Raises `WorkerError` where the machine is at fault, and not the kernel."""
    with closing(ChildWorker(test_run, autotune.timeout())) as worker:
        if failure := worker.run(partial(guarded, methodcaller("open"))):
            raise WorkerError(failure.reason)
        for method, subject in (("compile", "its compiler"), ("launch", "it")):
            try:
                failure = worker.run(partial(guarded, methodcaller(method)))
            except (Hung, Crashed) as error:
                return f"{subject} {'hung' if isinstance(error, Hung) else 'crashed'}: {error}"
            if isinstance(failure, Failure):
                if failure.blames == "machine":
                    raise WorkerError(failure.reason)
                return failure.reason
    return ""
