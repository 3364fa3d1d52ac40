"""The second shape of kernel: loop nests, for any step that is not a gated vector cell.

A step has *parallel axes*, along which its values never meet: the batch, and often heads or
channels. A thread takes a *tile* of the last of them through all of time, so that its part of the
state stays in the cache. Everything else about a value keeps its axes.

The passes, in order:

    axes       finds the parallel axes, and follows them through reshapes
    lower      turns ATen operators into the few of `ir`: views, primitives, reductions
    autodiff   adds the backward pass, in the same operators
    schedule   fuses those into statements, each of which is one loop nest
    plan       runs the three above for a step, and names the tensors that a kernel is given
    layout     puts vector lanes across the tile or within a sequence, and prices each nest
    passes     orders the statements, loads and stores of a task, in both passes
    cpp        prints C++
    blocks     on a GPU, takes the place of `layout`: what fits a program, and its registers
    triton     prints Triton
"""
