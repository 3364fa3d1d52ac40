"""The way from a call of a layer to its kernels. `dispatch.run` is the entry point."""
