"""How the kernels meet autograd: one node for an ordinary call, and operators for every other."""
