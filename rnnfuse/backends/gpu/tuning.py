"""One run of the autotuner: fills in a plan, by asking a worker to check and time kernels.

Each step is a task of its own, with its own time limit. So whatever goes wrong is known to belong
to one kernel, and a new worker goes on with the others.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from operator import methodcaller
from typing import Literal, NamedTuple, TypeVar

import torch

from rnnfuse.backends.gpu import plan as plans
from rnnfuse.backends.gpu.benchmark import Benchmark, OnDevice
from rnnfuse.backends.gpu.plan import CallTimings, Config, Plan, Timing, tier_of
from rnnfuse.backends.gpu.worker import Crashed, Hung, Worker, WorkerError

Result = TypeVar("Result")
Subject = TypeVar("Subject", bound=OnDevice)
Task = Callable[[Benchmark], Result]
# Times a whole call of so many steps: on the kernels that a plan chooses, or else on the baseline.
CallTimer = Callable[[Plan | None, int, Benchmark], Timing]
_Running = Literal["compiler", "kernel", "reference"]

# Words of plain RuntimeErrors, in lower case.
_NOT_THE_KERNELS = (
    "alloc_failed",  # cuBLAS
    "out of memory",  # Triton
    "out_of_memory",  # NVRTC
    "can't allocate memory",  # the CPU's allocator
    "can't start new thread",
    "uncorrectable",  # ECC and NVLink errors, of one GPU and not of its whole model
    "synchronizing cuda operation",  # `torch.cuda.set_sync_debug_mode`
)


class Failure(NamedTuple):
    blames: Literal["kernel", "tier", "machine"]
    reason: str


class _Excluded(Exception):
    """The kernel at hand has been left out of the plan."""


class Tuning:
    """Its methods raise `WorkerError` where the machine is at fault, and no kernel."""

    def __init__(
        self,
        config: Config,
        plan: Plan,
        names: Sequence[str],
        start_worker: Callable[[], Worker[Benchmark]],
    ) -> None:
        self.plan = plan
        self.warnings: list[str] = []
        self._config, self._names, self._start_worker = config, names, start_worker
        self._worker: Worker[Benchmark] | None = None

    def check_first(self) -> None:
        """Checks candidates until one passes."""
        while (names := self.plan.eligible(self._names)) and names[0] not in self.plan.passed:
            with suppress(_Excluded):
                self._check(names[0])

    def tune(self) -> None:
        """Checks and times every candidate."""
        if self.plan.tuned:
            return
        if self.plan.eligible(self._names):
            try:
                self._run(methodcaller("precompile"))
            except (Hung, Crashed):  # compiling one by one will tell which kernel it was
                self.close()
        for name in self._names:
            if not self.plan.why_excluded(name):
                with suppress(_Excluded):
                    self._check(name)
                    self.plan.timings[name] = self._try(name, methodcaller("time", name))
        self.plan.tuned = True

    def compare(self, key: str, time_call: CallTimer, lengths: Sequence[int]) -> None:
        """Times a whole call on the baseline, and on the fastest kernel of each length."""
        self.tune()
        plan = self.plan
        while key not in plan.calls and plan.timings:
            baseline = [self._run(partial(time_call, None, steps)) for steps in lengths]
            with suppress(_Excluded):
                kernels = [
                    self._try(
                        plan.fastest(plan.timings, steps) or "", partial(time_call, plan, steps)
                    )
                    for steps in lengths
                ]
                plan.calls[key] = CallTimings(kernels, baseline)

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()

    def _check(self, name: str) -> None:
        if name not in self.plan.passed:
            self._try(name, methodcaller("compile", name), running="compiler")
            self._try(name, methodcaller("launch", name))
            self._try(name, methodcaller("check_results"), running="reference")
            self.plan.passed.append(name)

    def _run(self, task: Task[Result]) -> Result:
        """For a task that runs none of our kernels."""
        outcome = self._started().run(partial(guarded, task))
        if isinstance(outcome, Failure):
            raise WorkerError(outcome.reason)
        return outcome

    def _try(self, name: str, task: Task[Result], running: _Running = "kernel") -> Result:
        """For a task that the kernel `name` answers for. Only its own hang rules out its tier."""
        worker = self._started()
        outcome: Result | Failure
        try:
            outcome = worker.run(partial(guarded, task))
        except (Hung, Crashed) as error:
            self.close()
            verb = "hung" if isinstance(error, Hung) else "crashed"
            if running == "kernel":
                outcome = Failure("tier", f"it {verb}: {error}")
            else:
                outcome = Failure("kernel", f"its {running} {verb}: {error}")
        if not isinstance(outcome, Failure):
            return outcome
        if outcome.blames == "machine":
            raise WorkerError(outcome.reason)
        self._exclude(name, outcome)
        raise _Excluded

    def _exclude(self, name: str, failure: Failure) -> None:
        problem = self._config.problem
        layer = f"{problem.cell.name} of width {problem.hidden} in {problem.dtype}"
        if failure.blames == "tier":
            self.close()  # its CUDA context is lost
            tier, reason = tier_of(name), f"{name} failed on {layer}, where {failure.reason}"
            self.plan.faults[tier] = reason
            plans.store_fault(self._config, tier, reason)
            self.warnings.append(f"rnnfuse will not use its {tier} kernels on this GPU: {reason}")
        else:
            self.plan.rejected[name] = failure.reason
            self.warnings.append(f"rnnfuse will not use {name} for {layer}: {failure.reason}")
        self.plan.drop_excluded()

    def _started(self) -> Worker[Benchmark]:
        if self._worker is None:
            self._worker = self._start_worker()
            self._run(methodcaller("open"))
        return self._worker


def guarded(task: Callable[[Subject], Result], subject: Subject) -> Result | Failure:
    """Runs in the worker, and works out there what an exception says of the kernel."""
    try:
        return task(subject)
    except Exception as error:
        try:
            subject.wait()
        except RuntimeError as lost:
            if not _blames_machine(lost):
                return Failure("tier", f"it faulted: {str(lost).splitlines()[0]}")
        blames = "machine" if _blames_machine(error) else "kernel"
        return Failure(blames, f"{type(error).__name__}: {error}")  # type: ignore[arg-type]


def _blames_machine(error: Exception) -> bool:
    """Such as a lack of memory or a full disk, which another process may not meet."""
    by_type = isinstance(error, torch.OutOfMemoryError | MemoryError | OSError)
    return by_type or any(words in str(error).lower() for words in _NOT_THE_KERNELS)
