"""Running a compiled step. `dispatch.py` is the way in."""
