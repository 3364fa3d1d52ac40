"""The calls between Python and the stub library (`native/bridge.cpp`)."""

import ctypes
import os
import traceback
from ctypes import POINTER, c_char_p, c_int, c_int64

# Off the simulated GPU this is the program itself, so that skipped tests can still import this.
native = ctypes.CDLL(os.environ.get("SIMULATED_GPU_LIBRARY"))

# The function that serves each call that the library forwards. A test may replace one.
handlers = {}

CUDA_ERROR_UNKNOWN = 999


class Refusal(Exception):
    """Makes a handler's call return this status."""

    def __init__(self, status):
        super().__init__(f"status {status}")
        self.status = int(status)


def serves(name):
    """Registers a handler. It is given the forwarded arguments, each as an integer."""

    def register(handler):
        handlers[name] = handler
        return handler

    return register


@ctypes.CFUNCTYPE(c_int, c_char_p, POINTER(c_int64), c_int)
def _dispatch(name, words, count):
    try:
        handlers[name.decode()](*words[:count])
    except Refusal as refusal:
        return refusal.status
    except BaseException:  # no exception can cross the library, and ctypes would return any number
        traceback.print_exc()
        return CUDA_ERROR_UNKNOWN
    return 0


def connect():
    native.simulated_dropout.restype = ctypes.c_float
    native.simulated_seconds.restype = ctypes.c_double
    native.simulated_connect(_dispatch)
