"""Binds, launches and checks PyPTO Pro kernels. `function.KernelFunction` is their `Runnable`."""
