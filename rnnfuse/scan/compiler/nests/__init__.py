"""The second shape of kernel: loop nests, for any step that is not a gated vector cell.

A step has *parallel axes*, along which its values never meet: the batch, and often heads or
channels. A thread takes a *tile* of the last of them through all of time, so that its part of the
state stays in the cache. Everything else about a value keeps its axes.

Each position along the tile's axis is a *member* of the tile. A *task* is one tile, at one position
on each of the other parallel axes.

`choice` is the way in: it makes a `NestPlan` for each choice of parallel axes, and prices them.
The passes, in order:

    axes            finds the parallel axes, and follows them through reshapes
    lower           turns ATen operators into the few of `ir`, with `rewrites` and `integers`
    autodiff        adds the backward pass, in the same operators
    schedule        fuses those into statements, each of which is one loop nest
    plan            runs the three above for a step, and names the tensors that a kernel is given
    layout          puts vector lanes across the tile or within a sequence, and prices each nest
    blocks          on a GPU, takes the place of `layout`: what fits a program, and its registers
    passes          orders the statements, loads and stores of a task, forward and backward
    cpp, triton     print one statement
    cpp_kernel      prints the loops over tiles and time around the statements, in C++
    triton_kernel   does the same in Triton
"""
