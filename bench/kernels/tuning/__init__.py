"""The kernels on which the engines are tuned."""

from bench.kernels.case import MakeCase
from bench.kernels.tuning import atomics, elementwise, rows, serving, sparse, tiles, vision

CASES: dict[str, MakeCase] = {
    make.__name__: make
    for field in (elementwise, serving, rows, vision, sparse, atomics, tiles)
    for make in field.CASES
}
