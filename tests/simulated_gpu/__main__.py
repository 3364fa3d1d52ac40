"""Runs Python, with the arguments given, on the simulated GPU."""

import os
import sys

from tests.simulated_gpu.launcher import environment

os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment())
