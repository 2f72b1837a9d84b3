"""Builds small modules of the kernel IR by hand, with no front end."""

import math

from npujax.diagnostics import Location
from npujax.kernel import ir
from npujax.ops.dtypes import I64
from npujax.targets import GM, ONE_VECTOR_CORE, UB

AT = Location("k.py", 1, 1, "")


def number(value):
    return ir.Const(value, I64)


def _view(name, space, dtype, shape):
    allocation = ir.Allocation(name, space, dtype, math.prod(shape) * dtype.itemsize, AT, shape)
    return ir.View(allocation, dtype, shape, ir.row_major(shape), number(0))


def tensor(name, dtype, *shape):
    return _view(name, GM, dtype, shape)


def tile(name, dtype, rows, columns, space=UB):
    return _view(name, space, dtype, (rows, columns))


def region(view, rows=None, columns=None):
    valid = (rows or number(view.shape[0]), columns or number(view.shape[1]))
    return ir.Region(view, valid, view.allocation.name, view.shape)


def module_of(build, *tensors, cores=ONE_VECTOR_CORE):
    parameters = tuple(ir.Parameter(x.allocation.name, x.dtype, AT, x.allocation, x.shape) for x in tensors)
    return ir.Module("kernel", AT, parameters, (), tuple(build.statements), (), (), cores)
