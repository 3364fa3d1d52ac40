"""Run a script under `rnnfuse.enable()`, then say which layers ran fused and which did not.

Processes that the script forks are sped up too, and those that it spawns are not.
"""

import argparse
import atexit
import os
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

import rnnfuse
from rnnfuse.runtime import reporting

_MOST_LINES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "python -m rnnfuse run script.py [ARGS ...]"
    parser.add_argument("script_and_arguments", nargs=argparse.REMAINDER, help="as for python")


class _Journal:
    """Takes the logger's place, since a script may configure logging in any way it likes."""

    def __init__(self) -> None:
        self._process = os.getpid()
        # Worded again at the end: on a GPU autotuning comes after the first call.
        self._entries: dict[str, tuple[str, tuple[object, ...]]] = {}

    def debug(self, message: str, *args: object) -> None:
        self._entries[message % args] = message, args

    def report(self) -> None:
        if os.getpid() != self._process:
            return
        lines = sorted({f"  {message % args}" for message, args in self._entries.values()})
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES:] = [f"  and {len(lines) - _MOST_LINES} more"]
        sys.stdout.flush()
        lines = lines or ["  no LSTM, GRU or RNN ran in this process"]
        print("rnnfuse:", *lines, sep="\n", file=sys.stderr)


def run(args: argparse.Namespace) -> int:
    command = args.script_and_arguments
    if not command or not Path(command[0]).is_file():
        print(f"error: there is no script {' '.join(command[:1]) or 'given'}", file=sys.stderr)
        return 2
    # As `python script.py` has them. `runpy` would take `__main__` away from the script's threads.
    path, script = os.path.abspath(command[0]), ModuleType("__main__")
    script.__file__, script.__loader__ = path, SourceFileLoader("__main__", path)
    sys.argv[:], sys.path[0] = command, str(Path(path).resolve().parent)
    sys.modules["__main__"] = script
    reporting.log = journal = _Journal()  # type: ignore[assignment]
    atexit.register(journal.report)
    rnnfuse.enable()
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(script))
    return 0
