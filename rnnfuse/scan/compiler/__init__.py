"""From a `Graph` to the source of a kernel, in one of two shapes: `cells/` or `nests/`.

Both share these:

    rewrites      composite operators, in terms of simpler ones
    pointwise     an elementwise operator and its derivative, as a `recipe` of `expressions`
    precision     the floating type that a kernel computes in
    cost          whether a kernel would beat the loop
"""
