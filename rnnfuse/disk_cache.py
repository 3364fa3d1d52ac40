"""The disk cache of compiled kernels and plans.

It only ever saves time. A file appears by atomic rename and ends in a checksum of its name and
contents, so one that is damaged or half copied reads as absent, and processes need no lock.
"""

import hashlib
import os
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path


def folder() -> Path:
    """An absolute path: a bare file name would send the dynamic loader to the system's folders."""
    if chosen := os.environ.get("RNNFUSE_CACHE_DIR"):
        return _absolute(chosen)
    return _absolute(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "rnnfuse"


@cache
def _absolute(path: str) -> Path:
    """Remembered, so that a relative path stays where it was when the program changes directory."""
    return Path(os.path.expanduser(path)).absolute()


def digest(*parts: object) -> str:
    """A file name's worth of hash, of everything that the file's contents depend on."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def read(name: str) -> bytes | None:
    try:
        contents, _, checksum = (folder() / name).read_bytes().rpartition(b"\n")
    except OSError:
        return None
    return contents if checksum == _checksum(name, contents) else None


def write(name: str, contents: bytes) -> None:
    """Does nothing if the folder cannot be written to."""
    with suppress(OSError):
        partial = folder() / f"{uuid.uuid4().hex}.partial"
        partial.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(contents + b"\n" + _checksum(name, contents))
            partial.replace(partial.with_name(name))
        finally:
            partial.unlink(missing_ok=True)


def _checksum(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).hexdigest().encode()


# A relative path starts from where the program did, though the first kernel may come much later.
with suppress(OSError):  # the working directory may have been deleted
    folder()
