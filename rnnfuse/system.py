"""All that the package asks of Linux in particular. The extension's part is csrc/cpu/system.cpp."""

import ctypes
import os
import platform
import re
import signal
from pathlib import Path

_PR_SET_PDEATHSIG = 1  # from <linux/prctl.h>


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def die_with_parent(parent: int) -> None:
    """Has this process killed when the thread that started it ends, however that comes about.

    A child runs this file by its path, to be quick, so it may import only the standard library.
    """
    arguments = map(ctypes.c_ulong, (signal.SIGKILL, 0, 0, 0))
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_PDEATHSIG, *arguments):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")
    if os.getppid() != parent:  # it died before that call
        raise SystemExit("the parent process has ended")


def processor() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return models[0] if models else platform.machine()


def library(name: str, major_version: int | str) -> ctypes.CDLL:
    return ctypes.CDLL(f"lib{name}.so.{major_version}")


def exported_pointer(path: Path, name: str) -> int:
    """The value of a variable in a shared object, which stays loaded."""
    return ctypes.c_void_p.in_dll(ctypes.CDLL(str(path)), name).value or 0


def reset_peak_memory() -> bool:
    """Whether the system could."""
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")
    except (AttributeError, OSError):
        return False
    return True


def resident_bytes() -> int:
    return _status("VmRSS")


def peak_resident_bytes() -> int:
    return _status("VmHWM")


def _status(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) << 10
