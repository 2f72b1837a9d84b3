"""Tries every float32 on the functions that npujax sums itself: `python -m bench.conformance.series [STEP]`.

NumPy's float64 function is the reference, and mpmath settles each disagreement.
"""

import sys

import jax.numpy as jnp
import mpmath
import numpy as np

import npujax

CHUNK = 1 << 22


def disagreements(name: str, step: int) -> list[tuple[np.float32, np.float32, np.float32]]:
    program, found = npujax.trace(getattr(jnp, name), npujax.spec(CHUNK)), []
    for start in range(0, 1 << 32, CHUNK * step):
        x = (np.arange(CHUNK, dtype=np.uint32) + np.uint32(start)).view(np.float32)
        with np.errstate(all="ignore"):
            ours, theirs = np.asarray(program(x)), np.float32(getattr(np, name)(np.float64(x)))
        differs = (ours.view(np.uint32) != theirs.view(np.uint32)) & ~(np.isnan(ours) & np.isnan(theirs))
        found += zip(x[differs], ours[differs], theirs[differs], strict=True)
    return found


def main(step: str = "1") -> None:
    mpmath.mp.prec = 200
    for name in ("exp", "log"):
        found = disagreements(name, int(step))
        print(f"{name}: {len(found)} of {(1 << 32) // int(step):,} differ from NumPy", flush=True)
        for x, ours, theirs in found[:20]:
            true = getattr(mpmath, name)(float(x))
            nearer = "npujax" if abs(true - float(ours)) < abs(true - float(theirs)) else "NumPy"
            print(f"  at {float(x).hex()}: {ours} against {theirs}; {nearer} is right")


if __name__ == "__main__":
    main(*sys.argv[1:])
