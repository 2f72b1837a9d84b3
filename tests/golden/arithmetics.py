"""Ways in which a device may carry out a program, in torch and NumPy alone.

An operator is written once, against the methods of `Arithmetic`. Each subclass changes one habit.
"""

import numpy as np
import torch
from torch.nn.functional import pad

_SAME_WIDTH = {2: torch.int16, 4: torch.int32}


class Arithmetic:
    """Each op as it is written, with torch's own sums and library functions."""

    def __init__(self, dtype):
        self.dtype = dtype  # the name of the operator's element type

    def load(self, x):
        return x

    def widen(self, x):
        return x.float()

    def cast(self, x, dtype=None):
        return x.to(getattr(torch, dtype or self.dtype))

    def inner_cast(self, x, dtype=None):
        """A cast whose result is used further, so that a faulty device could skip it."""
        return self.cast(x, dtype)

    def sum(self, x):
        return x.sum(-1, keepdim=True)

    def sum_of_products(self, a, b):
        return self.sum(a * b)

    def matmul(self, a, b):
        return self.widen(a) @ self.widen(b)

    def multiply_add(self, a, b, c):
        return a * b + c

    def divide(self, a, b):
        return a / b

    def call(self, name, x):
        """Apply a library function."""
        return getattr(torch, name)(x)

    def max(self, x):
        return x.amax(-1, keepdim=True)

    def argmax(self, x):
        return x.argmax(-1).int()

    def round(self, x):
        return x.round()

    def join(self, *parts):
        return torch.cat(parts, -1)


class OwnProducts(Arithmetic):
    """A matrix product is a sum of products like any other."""

    def matmul(self, a, b):
        rows = self.widen(a)[:, None, :]
        columns = self.widen(b).T[None, :, :]
        return self.sum_of_products(rows, columns)[..., 0]


def running(x):
    # torch.cumsum would accumulate in float64.
    return torch.from_numpy(np.add.accumulate(x.numpy(), -1)[..., -1:].copy())


def backwards(x):
    return running(x.flip(-1))


def _in_groups(x, size):
    return pad(x, (0, -x.shape[-1] % size)).unflatten(-1, (-1, size))


def pairwise(x):
    while x.shape[-1] > 1:
        pairs = _in_groups(x, 2)
        x = pairs[..., 0] + pairs[..., 1]
    return x


def blocked(x):
    return running(running(_in_groups(x, 64))[..., 0])


def by_lanes(x):
    return pairwise(running(_in_groups(x, 64).transpose(-1, -2))[..., 0])


class Reordered(OwnProducts):
    def __init__(self, dtype, order):
        super().__init__(dtype)
        self.sum = order


class Fused(OwnProducts):
    """A product is not rounded before it is added. Float64 holds a product of two float32 exactly."""

    def multiply_add(self, a, b, c):
        return (a.double() * b + c).to(a.dtype)

    def sum_of_products(self, a, b):
        products = (a.double() * b).numpy()
        total = np.zeros(products.shape[:-1], np.float32)
        for term in np.moveaxis(products, -1, 0):
            total = (total + term).astype(np.float32)
        return torch.from_numpy(total)[..., None]


class Wider(Arithmetic):
    """Every value is held in a wider type. A written cast to a type below float32 still rounds."""

    def __init__(self, dtype, inside):
        super().__init__(dtype)
        self.inside = inside

    def load(self, x):
        return x.to(self.inside) if x.is_floating_point() else x

    def widen(self, x):
        return x.to(self.inside)

    def cast(self, x, dtype=None):
        if (dtype or self.dtype) == "float32":
            return x
        return self.load(super().cast(x, dtype))


def _moved(x, steps):
    """Return `x` moved away from zero by `steps` ULP. Zeros, subnormals and infinities stay."""
    moved = (x.contiguous().view(_SAME_WIDTH[x.itemsize]) + steps).view(x.dtype)
    is_normal = (x.abs() >= torch.finfo(x.dtype).tiny) & moved.isfinite()
    return torch.where(is_normal, moved, x)


class RoughLibrary(Arithmetic):
    """Each library function is off from the correctly rounded value by one of `steps`, in ULP."""

    def __init__(self, dtype, steps, rng):
        super().__init__(dtype)
        self.steps = steps
        self.rng = rng

    def call(self, name, x):
        exact = super().call(name, x.double()).to(x.dtype)
        steps = torch.from_numpy(self.rng.choice(self.steps, x.shape))
        return _moved(exact, steps.to(_SAME_WIDTH[x.itemsize]))


class ByReciprocal(Arithmetic):
    def divide(self, a, b):
        return a * (1 / b)


class SkipsCasts(Arithmetic):
    """A fault: the casts inside the program are left out."""

    def inner_cast(self, x, dtype=None):
        return x


class Truncates(Arithmetic):
    """A fault: a value is cut to a whole number, and not rounded."""

    def round(self, x):
        return x.trunc()


class MisroundsOne(Arithmetic):
    """A fault: one small value that is a quarter away from a tie goes to the farther whole number."""

    def round(self, x):
        rounded = x.round()
        away = (x - rounded - 0.25).abs() + (x.abs() > 16)
        rounded.view(-1)[away.argmin()] += 1
        return rounded


def legal_arithmetics(dtype, rng):
    orders = (running, backwards, pairwise, blocked, by_lanes)
    return {
        "as written": Arithmetic(dtype),
        **{f"sums {order.__name__}": Reordered(dtype, order) for order in orders},
        "fused multiply-adds": Fused(dtype),
        "float32 inside": Wider(dtype, torch.float32),
        "float64 inside": Wider(dtype, torch.float64),
        "library 2 ULP up": RoughLibrary(dtype, [2], rng),
        "library 2 ULP down": RoughLibrary(dtype, [-2], rng),
        "library 2 ULP either way": RoughLibrary(dtype, [-2, -1, 0, 1, 2], rng),
        "division by a reciprocal": ByReciprocal(dtype),
    }
