"""The memories of a chip: the allocation of UB for graphs, and the checker of a kernel's accesses."""
