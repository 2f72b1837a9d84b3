"""A model of what the vendor's compiler does to a graph before it schedules it.

`normalize` has the rewrites that can change a result, and `layout` those that change shapes and op order.
Both run only in compiled mode. The modules here group ops into kernels, in every mode; start at `kernels`.
npujax must follow the compiler in all this, because a kernel's ops decide its tiling, and the tiling decides
the order of its sums and whether it fits in UB.
"""
