"""The accuracy rule, for the tests, `python -m rnnfuse check` and a GPU kernel's first use."""

from rnnfuse.accuracy.case import Case
from rnnfuse.accuracy.first_use import FirstUseCheck
from rnnfuse.accuracy.rule import AccuracyError, check, check_module, compare

__all__ = ["AccuracyError", "Case", "FirstUseCheck", "check", "check_module", "compare"]
