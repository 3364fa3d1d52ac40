"""The first shape of kernel: a gated cell, which runs on the time loops of the built-in layers.

That is a step whose values are vectors that matmuls with weights connect. It need not have gates.
`runtime/build.py` runs the first of these passes, and `partition.py` the others, in this order:

    counters        sets aside the states that PyTorch steps by itself
    folding         adds a low-rank update to its weight
    columns         follows each number of a sequence through the step
    slots           lays those numbers out as vectors of one width
    numbering       cuts the step into stages, at matmuls and reductions
    differentiate   writes both passes in primitives
    tape            chooses what forward saves
    stages          orders each stage's reads and writes
    emit            prints C++ and Triton, which `cell` hands to the backends
"""
