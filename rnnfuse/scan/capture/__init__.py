"""From a step in Python to a `Graph` of ATen operators. `dynamo.py` is the way in."""
