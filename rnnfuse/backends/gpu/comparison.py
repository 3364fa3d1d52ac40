"""Our kernels against the *baseline*: cuDNN, or whatever else PyTorch would run a call on.

The baseline runs a call until the whole of it has been timed both ways, and after that at every
length where the kernels were not clearly faster.
"""

from functools import partial
from typing import Protocol

from rnnfuse.backends.gpu.autotune import MOST_LENGTHS, WorkCounter, autotuner_for, by_fixed_rule
from rnnfuse.backends.gpu.benchmark import Benchmark, Call, timed_lengths
from rnnfuse.backends.gpu.plan import CallTimings, Config, Plan, Timing, at_length
from rnnfuse.layer import BackendUnavailable
from rnnfuse.torch_private import cudnn_is_deterministic, is_deterministic, saved_tensor_hooks

_CLEAR_WIN = 0.95

_comparisons: dict[tuple[Config, str], "Comparison"] = {}


class TimedWorkload(Protocol):
    """A call without its tensors and its length. It must pickle."""

    @property
    def config(self) -> Config: ...

    @property
    def key(self) -> str:
        """Equal for the calls of one `config` that can share their timings."""

    @property
    def layers(self) -> int: ...

    @property
    def size(self) -> int:
        """Of the batch."""

    @property
    def longest_timed(self) -> int:
        """The most steps that both sides take in one piece."""

    def build(self, steps: int, on_kernels: bool) -> Call:
        """The call on synthetic tensors, with backward if it trains. For a worker process only."""


def comparison_for(workload: TimedWorkload) -> "Comparison":
    key = workload.config, workload.key
    return _comparisons.get(key) or _comparisons.setdefault(key, Comparison(workload))


class Comparison:
    def __init__(self, workload: TimedWorkload) -> None:
        config = workload.config
        self._workload, self._key, self._trains = workload, workload.key, config.training
        self._autotuner = autotuner_for(config)
        self._counter = WorkCounter(config, workload.layers)
        self._is_settled = self._is_frozen = False
        self._read_plan()

    def prefers_kernels(self, steps: int, too_long: bool = False) -> bool:
        """Counts the call, and tunes first if that is due.

        A call that is `too_long` for the baseline goes to it only if no kernel can run.
        """
        if too_long:
            return self._has_kernel(steps)
        if is_deterministic() or cudnn_is_deterministic():
            return False
        if not self._is_settled:
            # Checkpointing runs forward again, and expects the same tensors to be saved. So under
            # its hooks the choice is made at the first call, and for good.
            is_checkpointed = self._trains and saved_tensor_hooks(False) is not None
            if self._counter.is_due(steps, at_once=is_checkpointed):
                self._tune(steps)
            if is_checkpointed:
                self._is_settled = self._is_frozen = True
        choices = self._choices
        if (choice := choices.get(steps)) is None:
            if len(choices) >= MOST_LENGTHS:
                choices.clear()
            choices[steps] = choice = self._kernels_win(steps)
        return choice

    def explain(self, steps: int, baseline: str) -> str:
        if by_fixed_rule():
            return f"{baseline} (deterministic mode times nothing)"
        if self._timings is None:
            if self._autotuner.failure:
                return f"{baseline} (autotuning failed: {self._autotuner.failure})"
            no_kernel = self._autotuner.plan.tuned and not self._autotuner.plan.timings
            return f"{baseline} ({'no kernel can run' if no_kernel else 'not autotuned yet'})"
        ours, theirs = (f"{1e6 * at_length(t, steps).seconds:,.0f} us" for t in self._timings)
        if self._kernels_win(steps):
            return f"the kernels ({ours} against {theirs} for {baseline})"
        return f"{baseline} ({theirs} against {ours} for the kernels)"

    def _has_kernel(self, steps: int) -> bool:
        try:
            return bool(self._autotuner.kernel_for(self._workload.size, steps))
        except BackendUnavailable:
            return False

    def _kernels_win(self, steps: int) -> bool:
        """They may not lose on the device's time either, which is all that a CUDA graph has."""
        if self._timings is None:
            return False
        ours, theirs = (at_length(timings, steps) for timings in self._timings)
        is_faster = ours.seconds < _CLEAR_WIN * theirs.seconds and ours.device <= theirs.device
        # A stored win is void if its kernel cannot be had in this process.
        return is_faster and self._autotuner.fastest(steps) is not None

    def _tune(self, steps: int) -> None:
        workload, size = self._workload, self._workload.size
        values_a_step = size * workload.config.problem.hidden
        lengths = sorted(
            {min(n, workload.longest_timed) for n in timed_lengths(values_a_step, steps)}
        )
        time_call = partial(_time_call, workload)
        self._autotuner.in_child(lambda t: t.compare(self._key, time_call, lengths), size, steps)
        if not self._is_frozen:  # by another thread, meanwhile
            self._read_plan()

    def _read_plan(self) -> None:
        plan = self._autotuner.plan
        self._timings: CallTimings | None = plan.calls.get(self._key)
        self._choices: dict[int, bool] = {}  # by length
        is_hopeless = bool(self._autotuner.failure) or (plan.tuned and not plan.timings)
        self._is_settled = self._timings is not None or is_hopeless


def _time_call(
    workload: TimedWorkload, plan: Plan | None, steps: int, benchmark: Benchmark
) -> Timing:
    """Runs in the worker, whose own autotuner is given the plan that is not on disk yet."""
    if plan is not None:
        autotuner_for(benchmark.config).use(plan)
    return benchmark.time_call(workload.build(steps, on_kernels=plan is not None), steps)
