"""Where untried kernels run: in a child process, whose crash or hang leaves the job running.

A worker holds one object, its *subject*, and runs functions of it one at a time, each within a time
limit. `multiprocessing` cannot start this child: it would run the user's script again, and it
refuses inside a daemonic process.
"""

import copyreg
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent import futures
from contextlib import ExitStack, suppress
from math import ceil
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Generic, Protocol, TypeVar

import torch

from rnnfuse import disk_cache, system
from rnnfuse.backends.gpu import threads
from rnnfuse.cells import CELLS, Cell

Subject = TypeVar("Subject")
Result = TypeVar("Result")

_POLL_SECONDS = 0.25
_EXIT_SECONDS = 5.0  # a process that is stuck in a driver may outlast even SIGKILL
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)

# The child ties its life to its parent's before the seconds that importing PyTorch takes. It stays
# in its parent's process group, so Ctrl-C ends it even while the parent's main thread is busy.
_BOOTSTRAP = """
import sys
system, parent, descriptor, *sys.path[:] = sys.argv[1:]
import runpy, signal
signal.signal(signal.SIGINT, signal.SIG_DFL)
runpy.run_path(system)["die_with_parent"](int(parent))
from rnnfuse.backends.gpu.worker import serve
serve(int(descriptor))
"""


class WorkerError(Exception):
    """A worker gave no result, and cannot be used again."""


class Hung(WorkerError):
    pass


class Crashed(WorkerError):
    """By its own doing, such as a bad address. A kill from outside is a plain `WorkerError`."""


class Interrupted(WorkerError):
    """By Ctrl-C."""


class Worker(Protocol[Subject]):  # type: ignore[misc]
    def run(self, task: Callable[[Subject], Result]) -> Result:
        """Raises `WorkerError`. The task and its result must pickle."""

    def close(self) -> None: ...


class ChildWorker(Generic[Subject]):
    """Use it from one thread: Linux kills the child when the thread that started it ends."""

    def __init__(self, subject: Subject, seconds: float) -> None:
        self._seconds = seconds
        with ExitStack() as resources:
            try:
                message = pickle.dumps(subject)
                self._start(resources)
            except (OSError, pickle.PicklingError, AttributeError, TypeError) as error:
                raise WorkerError(f"{type(error).__name__}: {error}") from None
            self._receive()  # until the child reads, a long message would block with no time limit
            self._send(message)
            self._resources = resources.pop_all()

    def run(self, task: Callable[[Subject], Result]) -> Result:
        self._send(pickle.dumps(task))
        result: Result = pickle.loads(self._receive())
        return result

    def close(self) -> None:
        self._resources.close()

    def _start(self, resources: ExitStack) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise WorkerError("this program has no Python interpreter to start")
        self._errors = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._pipe, theirs = Pipe()
        resources.enter_context(self._pipe)
        settings = {"RNNFUSE_PLAN_AFTER": "inf", "RNNFUSE_CACHE_DIR": str(disk_cache.folder())}
        with theirs:
            arguments = [system.__file__, os.getpid(), theirs.fileno(), *sys.path]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                pass_fds=[theirs.fileno()],
                env=os.environ | settings,
            )
            resources.callback(self._kill)

    def _kill(self) -> None:
        self._process.kill()
        self._wait()

    def _wait(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)

    def _send(self, message: bytes) -> None:
        try:
            self._pipe.send_bytes(message)
        except ConnectionError:
            raise self._death() from None

    def _receive(self) -> bytes:
        # Polls are counted, so that the time for which a job is suspended is not taken for a hang.
        for _ in range(ceil(self._seconds / _POLL_SECONDS)):
            if self._pipe.poll(_POLL_SECONDS):
                try:
                    return self._pipe.recv_bytes()
                except (EOFError, OSError):
                    raise self._death() from None
            if self._process.poll() is not None:
                raise self._death()
        raise Hung(f"no answer in {self._seconds:g} s")

    def _death(self) -> WorkerError:
        self._wait()
        status = self._process.returncode or 0
        if status >= 0:
            self._errors.seek(0)
            lines = self._errors.read().decode(errors="replace").strip().splitlines()
            return WorkerError(lines[-1] if lines else f"exit status {status}")
        cause = signal.strsignal(-status)
        if -status == signal.SIGINT:
            return Interrupted(cause)
        return Crashed(cause) if -status in _CRASHES else WorkerError(cause)


def serve(descriptor: int) -> None:
    """The child's life. An exception ends it, and the parent reports the traceback's last line."""
    pipe = Connection(descriptor)
    pipe.send_bytes(b"ready")
    subject = pickle.loads(pipe.recv_bytes())
    while True:
        task = pickle.loads(pipe.recv_bytes())
        pipe.send_bytes(pickle.dumps(task(subject)))


class ThreadWorker(Generic[Subject]):
    """The fallback where no child can open the GPU. A fault here does end the job's use of it.

    In a new thread the caller's autocast, grad mode and dispatcher state do not reach the task.
    It uses the caller's stream, so the memory that it frees is the caller's to use again.
    """

    def __init__(self, subject: Subject, seconds: float, device: torch.device) -> None:
        self._subject, self._seconds = subject, seconds
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def run(self, task: Callable[[Subject], Result]) -> Result:
        def work() -> Result:
            # Autograd's own thread may be the very caller that is waiting for this one.
            with torch.autograd.set_multithreading_enabled(False), ExitStack() as stack:
                if self._stream is not None:
                    stack.enter_context(torch.cuda.stream(self._stream))
                return task(self._subject)

        outcome = threads.start("rnnfuse-autotune", work)
        if not futures.wait([outcome], self._seconds).done:
            raise Hung(f"no answer in {self._seconds:g} s")
        return outcome.result()

    def close(self) -> None:
        """It holds nothing."""


def _built_in_cell(name: str) -> Cell:
    return CELLS[name]


# Cells are compared by identity, so a built-in one travels by name.
copyreg.pickle(Cell, lambda cell: (_built_in_cell, (cell.name,)))
