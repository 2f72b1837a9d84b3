"""The PyPTO Pro front end: reads a kernel's Python source, and builds the kernel IR."""
