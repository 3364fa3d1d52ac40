"""The autotuner's child process: its time limit, its deaths, and that it never outlives the job."""

import operator
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from rnnfuse.backends.gpu import worker
from rnnfuse.backends.gpu.worker import ChildWorker
from rnnfuse.cells import CELLS

PATIENCE = 120  # for what should take seconds


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_a_built_in_cell_arrives_as_itself():
    assert pickle.loads(pickle.dumps(CELLS["gru"])) is CELLS["gru"]


def test_it_answers_and_is_ended_when_it_does_not():
    with closing(ChildWorker(3600, PATIENCE)) as child:
        assert child.run(partial(operator.add, 1)) == 3601
        child._seconds, pid = 0.5, child._process.pid
        with pytest.raises(worker.Hung):
            child.run(time.sleep)
    assert not is_running(pid)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "error"),
    [
        (signal.SIGSEGV, worker.Crashed),
        (signal.SIGINT, worker.Interrupted),
        (signal.SIGKILL, worker.WorkerError),  # as from a lack of memory: no kernel's fault
    ],
)
def test_its_death_says_who_is_to_blame(number, error):
    with closing(ChildWorker(number, PATIENCE)) as child, pytest.raises(error) as raised:
        child.run(signal.raise_signal)
    assert raised.type is error


def test_a_child_that_cannot_start_says_why(monkeypatch):
    with pytest.raises(worker.WorkerError, match=r"pickle|local object"):
        ChildWorker(lambda: None, PATIENCE)
    monkeypatch.setattr(worker, "_BOOTSTRAP", "import no_such_module")
    with pytest.raises(worker.WorkerError, match="No module named 'no_such_module'"):
        ChildWorker(None, PATIENCE)
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    with pytest.raises(worker.WorkerError, match="FileNotFoundError"):
        ChildWorker(None, PATIENCE)


# With no `if __name__ == "__main__"`, and a child that would sleep for an hour.
JOB = """
import contextlib, signal, time
from rnnfuse.backends.gpu.worker import ChildWorker
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts out ignoring it
with contextlib.closing(ChildWorker(3600, 3600)) as child:
    print(child._process.pid, flush=True)
    child.run(time.sleep)
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_it_ends_with_its_parent(number, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    with subprocess.Popen([sys.executable, tmp_path / "job.py"], stdout=subprocess.PIPE) as job:
        pid = int(job.stdout.readline())
        try:
            assert is_running(pid)
            job.send_signal(number)
            assert job.wait(PATIENCE) == -number
            deadline = time.monotonic() + PATIENCE
            while is_running(pid) and time.monotonic() < deadline:
                time.sleep(0.01)
            assert not is_running(pid)
        finally:
            job.kill()
            if is_running(pid):
                os.kill(pid, signal.SIGKILL)
