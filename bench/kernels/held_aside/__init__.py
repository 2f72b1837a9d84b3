"""Kernels that show whether gains are general. Do not tune the engines on them."""

from bench.kernels.case import MakeCase
from bench.kernels.held_aside import elementwise, serving, sparse, tiles, vision

CASES: dict[str, MakeCase] = {
    make.__name__: make for field in (elementwise, serving, vision, sparse, tiles) for make in field.CASES
}
