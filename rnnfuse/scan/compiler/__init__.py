"""From a `Graph` to the source of a kernel. `partition.py` lists the passes."""
