"""The way from a call of a layer to its kernels, in reading order.

dispatch     the entry point: checks a call, routes it, and runs it
spec         a call's arguments, and what checking them finds (with inputs, checks, precision)
routing      decides where a call runs, and why
reporting    tells the user: the log, the warning, and the notes that `explain` prints
prepared     runs a call on the kernels
composed     runs a call layer by layer, for the registered operators and the reference loop
autograd/    the autograd node of a prepared call, and the registered operators
baseline/    keeps a call on cuDNN until the kernels have beaten it
explain      `rnnfuse.explain`, which calls the model in a `sandbox`
"""
