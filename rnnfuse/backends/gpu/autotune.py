"""Chooses the kernel for a configuration, and decides when to autotune it.

A kernel runs in the user's process only after it has passed its check in a worker. Until the
configuration is tuned, and in deterministic mode, the *fixed rule* holds: take the first candidate
that passes. Tuning happens once and whole, after enough work, and never during a graph capture.
"""

import copy
import os
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from math import inf

from rnnfuse.backends.gpu import plan as plans
from rnnfuse.backends.gpu.benchmark import Benchmark
from rnnfuse.backends.gpu.hardware import is_capturing
from rnnfuse.backends.gpu.plan import Candidates, Config, Plan
from rnnfuse.backends.gpu.tuning import Tuning
from rnnfuse.backends.gpu.worker import ChildWorker, Interrupted, ThreadWorker, Worker, WorkerError
from rnnfuse.layer import BackendUnavailable, NoKernelYet
from rnnfuse.torch_private import cudnn_is_deterministic, is_deterministic

_PLAN_AFTER_SECONDS, _TIMEOUT_SECONDS = 30.0, 120.0
_TIMEOUTS_FOR_LOCK = 5  # how long to wait for another process's tuning
# Work is counted from shapes and never timed, so that a rerun, and every rank of a job, tunes at
# the same call. These are roughly cuDNN's prices.
_CALL_SECONDS, _STEP_SECONDS, _PRODUCTS_A_SECOND = 50e-6, 5e-6, 25e12
MOST_LENGTHS = 4096  # that a choice is remembered for

_autotuners: dict[Config, "Autotuner"] = {}
_one_at_a_time = threading.RLock()  # or two workers would time each other


class KernelRejectedWarning(RuntimeWarning):
    """A kernel gave a wrong result, faulted or hung at its first use, and is not used."""


class BadSetting(ValueError):
    """An environment variable makes no sense."""


def autotuner_for(config: Config) -> "Autotuner":
    return _autotuners.get(config) or _autotuners.setdefault(config, Autotuner(config))


def by_fixed_rule() -> bool:
    return is_deterministic() or cudnn_is_deterministic()


class WorkCounter:
    """Says when calls have done the `RNNFUSE_PLAN_AFTER` seconds of work that justify tuning."""

    def __init__(self, config: Config, layers: int = 1) -> None:
        problem, passes = config.problem, 3 if config.training else 1
        products = len(problem.cell.maps) * problem.hidden**2 * problem.batch * problem.directions
        self._step = passes * layers * (_STEP_SECONDS + products / _PRODUCTS_A_SECOND)
        self._call = passes * _CALL_SECONDS
        self._device, self._done = problem.device, 0.0
        self._needed = _seconds("RNNFUSE_PLAN_AFTER", _PLAN_AFTER_SECONDS)

    def is_due(self, steps: int, at_once: bool = False) -> bool:
        """Counts a call. The count then starts again, in case the tuning is interrupted."""
        self._done += self._call + steps * self._step
        is_enough = self._done >= self._needed or (at_once and self._needed < inf)
        if not is_enough or is_capturing(self._device):
            return False
        self._done = 0.0
        return True


class Autotuner:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.failure: str | None = None  # why no child process can tune it
        self._counter = WorkCounter(config)
        self.use(plans.load(config))

    def use(self, plan: Plan) -> None:
        """A plan in use is replaced and never changed, since other threads are reading it."""
        self.plan = plan
        self.choices: dict[int, str] = {}  # by length
        self.is_settled = plan.tuned or bool(self.failure) or not _is_checked(self.config)

    @cached_property
    def candidates(self) -> Candidates:
        return plans.candidates(self.config)

    def count(self, size: int, steps: int) -> None:
        """Counts a call on the kernels, and tunes if that is due."""
        if not (self.is_settled or by_fixed_rule()) and self._counter.is_due(steps):
            self.in_child(Tuning.tune, size, steps)

    def kernel_for(self, size: int, steps: int) -> str:
        """Checks one first, if none has passed yet. Raises `BackendUnavailable`."""
        if by_fixed_rule():
            return self._first_passing(size, steps)
        choices = self.choices
        if not (name := choices.get(steps)):
            name = self.fastest(steps) or self._first_passing(size, steps)
            if len(choices) >= MOST_LENGTHS:
                choices.clear()
            choices[steps] = name
        return name

    def fastest(self, steps: int) -> str | None:
        plan = self.plan
        return plan.fastest(self.candidates.kernels, steps) if plan.tuned else None

    def eligible(self) -> list[str]:
        return self.plan.eligible(self.candidates.kernels)

    def exclusions(self) -> list[str]:
        """Why each missing kernel is missing."""
        reasons = {name: self.plan.why_excluded(name) for name in self.candidates.kernels}
        rejected = [f"{name} was rejected: {why}" for name, why in reasons.items() if why]
        return [*self.candidates.absent, *rejected]

    def in_child(self, work: Callable[[Tuning], None], size: int, steps: int) -> None:
        """Works on the plan, or sets `failure` and warns. After Ctrl-C it does neither."""
        with _one_at_a_time:
            if self.failure:
                return
            benchmark = Benchmark(self.config, size, steps)
            try:
                self._update(work, partial(ChildWorker, benchmark, timeout()))
            except Interrupted:
                pass
            except WorkerError as error:
                self.failure, self.is_settled = str(error) or repr(error), True
                message = f"rnnfuse cannot autotune {self.config.problem.cell.name} in a child"
                warnings.warn(f"{message} process: {error}", RuntimeWarning, stacklevel=2)

    def _first_passing(self, size: int, steps: int) -> str:
        if self._needs_check():
            self.in_child(Tuning.check_first, size, steps)
        if self._needs_check():
            self._check_in_process(size, steps)
        if not (names := self.eligible()):
            sources = " or ".join(self.config.sources)
            raise BackendUnavailable(f"no {sources} kernel can run: {'; '.join(self.exclusions())}")
        return names[0]

    def _needs_check(self) -> bool:
        names = self.eligible()
        return bool(names) and names[0] not in self.plan.passed and _is_checked(self.config)

    def _check_in_process(self, size: int, steps: int) -> None:
        """Only for a call that has no baseline to stay on."""
        device = self.config.problem.device
        if not self.failure:
            raise NoKernelYet("the check of a kernel was interrupted")
        if is_capturing(device):
            raise NoKernelYet("no kernel is checked yet: run the layer once before capturing it")
        worker = partial(ThreadWorker, Benchmark(self.config, size, steps), timeout(), device)
        try:
            with _one_at_a_time:
                self._update(Tuning.check_first, worker)
        except WorkerError as error:
            raise NoKernelYet(f"no kernel could be checked: {error}") from None

    def _update(
        self, work: Callable[[Tuning], None], start_worker: Callable[[], Worker[Benchmark]]
    ) -> None:
        """No worker starts if another process has done the work while this one waited."""
        config, names = self.config, list(self.candidates.kernels)
        with locked(plans.plan_file(config)):
            tuning = Tuning(config, self._latest_plan(), names, start_worker)
            try:
                work(tuning)
            finally:
                tuning.close()
                if tuning.plan.passed:  # when every kernel is wrong, the cause may be this machine
                    plans.store(config, tuning.plan)
                self.use(tuning.plan)
                for message in tuning.warnings:
                    warnings.warn(message, KernelRejectedWarning, stacklevel=2)

    def _latest_plan(self) -> Plan:
        """The stored one, unless the cache is read-only and this process knows more."""
        stored, own = plans.load(self.config), copy.deepcopy(self.plan)
        plan = max(stored, own, key=lambda p: (p.tuned, len(p.passed) + len(p.rejected)))
        plan.faults = stored.faults | own.faults
        plan.drop_excluded()
        return plan


def locked(file: str) -> AbstractContextManager[None]:
    """Waits while another process checks or times kernels for this file of the cache."""
    return plans.locked(file, _TIMEOUTS_FOR_LOCK * timeout())


def timeout() -> float:
    """Of each task of a worker, in seconds."""
    seconds = _seconds("RNNFUSE_PLAN_TIMEOUT", _TIMEOUT_SECONDS)
    if not 0 < seconds < inf:
        raise BadSetting(f"RNNFUSE_PLAN_TIMEOUT must be positive and finite, not {seconds}")
    return seconds


def _seconds(variable: str, default: float) -> float:
    given = os.environ.get(variable)
    try:
        return float(given or default)
    except ValueError:
        raise BadSetting(f"{variable} must be a number of seconds, not {given!r}") from None


def _is_checked(config: Config) -> bool:
    """Emulated and interpreted kernels, on CPU tensors, are neither checked nor timed."""
    return config.problem.device.type != "cpu"
