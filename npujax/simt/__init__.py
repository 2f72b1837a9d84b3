"""PyPTO Pro kernels: Python source, to a typed IR, to a vmapped grid of threads."""
