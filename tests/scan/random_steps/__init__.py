"""A differential test of `scan` against the plain loop, on steps that are written at random.

    templates   the lines that a step is made of
    writer      puts them together as Python source
    calls       draws the tensors and options of a call
    choices     varies the kernels, tiles and threads that `scan` takes
    compare     runs a call both ways, and says how they differ
    rounding    shows how much of a difference is only rounding

`python -m tests.scan.random_steps --first 0 --count 1000` is the long run.
"""
