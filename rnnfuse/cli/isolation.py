"""Runs tasks in worker processes, so that a crash or a hang costs only that task."""

import multiprocessing
import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from time import monotonic
from typing import Literal, NamedTuple

Status = Literal["passed", "failed", "crashed", "hung", "skipped"]
FAULTS = ("failed", "crashed", "hung")


class Outcome(NamedTuple):
    status: Status
    detail: object  # what a task that passed returned, else what happened
    seconds: float = 0.0


def run_isolated(
    tasks: Sequence[Callable[[], object]], workers: int, task_seconds: float, start_seconds: float
) -> Iterator[tuple[int, Outcome]]:
    """Yield each task's number and outcome as it ends. Tasks must pickle.

    A task is given `task_seconds`, and is skipped if its turn comes after `start_seconds`.
    """
    waiting = deque(enumerate(tasks))
    last_start = monotonic() + start_seconds
    idle: list[_Worker] = []
    busy: list[_Worker] = []
    try:
        while True:
            while waiting and len(busy) < workers and monotonic() < last_start:
                busy.append(idle.pop() if idle else _Worker())
                busy[-1].begin(*waiting.popleft())
            if not busy:
                break
            patience = min(worker.began for worker in busy) + task_seconds - monotonic()
            wait([worker.pipe for worker in busy], max(patience, 0))
            for worker in list(busy):
                if outcome := worker.outcome(task_seconds):
                    busy.remove(worker)
                    if outcome.status == "passed":
                        idle.append(worker)
                    else:  # its memory or its GPU context may be ruined
                        worker.stop()
                    yield worker.number, outcome
    finally:
        for worker in idle + busy:
            worker.stop()
    for number, _ in waiting:
        yield number, Outcome("skipped", "time ran out")


class _Worker:
    def __init__(self) -> None:
        # Forked from a server that has imported PyTorch but has touched no GPU and no thread pool.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["rnnfuse.accuracy"])
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()

    def begin(self, number: int, task: Callable[[], object]) -> None:
        self.number, self.began = number, monotonic()
        self.pipe.send(task)

    def outcome(self, task_seconds: float) -> Outcome | None:
        seconds = monotonic() - self.began
        if not self.pipe.poll():
            late = seconds >= task_seconds
            return Outcome("hung", f"no answer in {task_seconds:g} s", seconds) if late else None
        try:
            status, detail = self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            code = self._process.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            return Outcome("crashed", cause, seconds)
        return Outcome(status, detail, seconds)

    def stop(self) -> None:
        self._process.kill()
        self._process.join(5)  # a process that is stuck in a driver may outlast even that signal
        self.pipe.close()


def _serve(pipe: Connection) -> None:
    while True:
        try:
            task = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(("passed", task()))
        except Exception as error:
            pipe.send(("failed", f"{type(error).__name__}: {error}"))
