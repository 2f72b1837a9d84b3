"""The two engines that turn the kernel IR into JAX: `grid` runs any kernel, and `dense` runs most faster."""
