"""Tries every float32 on npujax's polynomial functions: `python -m bench.conformance.series [STEP]`.

The reference is a float64 function, rounded to float32: NumPy's for exp and log, and XLA's for the rest.
With a STEP, only one chunk in so many is tried.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax.ops.dtypes import F32, F64
from npujax.ops.elementwise import OPS, apply
from npujax.ops.numerics import Numerics

CHUNK = 1 << 20
REFERENCES = {
    "exp": np.exp,
    "log": np.log,
    "exp2": jax.jit(OPS["exp2"].on_float64(F64)),  # XLA's exp, with whole powers kept exact
    "erf": jax.lax.erf,
    **{name: getattr(jnp, name) for name in ("log2", "log10", "log1p", "tanh", "sin", "cos")},
}


def disagreements(name: str, reference: Callable[[Any], Any], step: int) -> list[np.float32]:
    """Return the operands for which the two differ."""
    function = jax.jit(functools.partial(apply, Numerics(), name, F32))
    found: list[np.float32] = []
    for start in range(0, 1 << 32, CHUNK * step):
        x = (np.arange(CHUNK, dtype=np.uint32) + np.uint32(start)).view(np.float32)
        with jax.enable_x64(True), np.errstate(all="ignore"):
            ours = np.asarray(function(x))
            theirs = np.asarray(reference(np.float64(x))).astype(np.float32)
        differs = (ours.view(np.uint32) != theirs.view(np.uint32)) & ~(np.isnan(ours) & np.isnan(theirs))
        found += list(x[differs])
    return found


def main(step: str = "1") -> None:
    for name, reference in REFERENCES.items():
        found = disagreements(name, reference, int(step))
        examples = [float(x).hex() for x in found[:20]]
        print(f"{name}: {len(found)} of {(1 << 32) // int(step):,} differ", *examples, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
