"""The compiler's rewrites, and the grouping of ops into kernels."""
