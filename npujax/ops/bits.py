"""Integer ops that rearrange or count bits, or that avoid an overflow on the way to their result."""

import jax
import jax.numpy as jnp
from jax import lax

from npujax.ops.op import Op


def _width(x: jax.Array) -> int:
    return 8 * x.dtype.itemsize


def _halves(x: jax.Array) -> list[int]:
    """Return half the width, a quarter of it, and so on down to 1."""
    return [_width(x) >> step for step in range(1, _width(x).bit_length())]


def _reversed(x: jax.Array) -> jax.Array:
    for half in _halves(x):
        low_halves = x.dtype.type((2 ** _width(x) - 1) // (2**half + 1))
        x = (x & low_halves) << half | (x >> half) & low_halves
    return x


def _first_set(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, x, lax.population_count(x ^ (x - 1)))


def _permuted_bytes(low: jax.Array, high: jax.Array, selector: jax.Array) -> jax.Array:
    result = jnp.zeros_like(low)
    for place in range(4):
        choice = selector >> 4 * place
        word = jnp.where(choice & 4, high, low)
        result |= (word >> 8 * (choice & 3) & 0xFF) << 8 * place
    return result


def _multiply_24(a: jax.Array, b: jax.Array) -> jax.Array:
    spare = _width(a) - 24
    return (a << spare >> spare) * (b << spare >> spare)


def _nth_set_bit(mask: jax.Array, n: jax.Array) -> jax.Array:
    place = jnp.zeros_like(mask)
    for half in _halves(mask):
        below = (1 << (place + half)) - 1
        place = jnp.where(lax.population_count(mask & below) <= n, place + half, place)
    return place


def _extracted(x: jax.Array, mask: jax.Array) -> jax.Array:
    places = lax.iota(x.dtype, _width(x))
    bits = (x & mask)[..., None] >> places & 1
    ranks = lax.population_count(mask[..., None] & ((1 << places) - 1))
    return (bits << ranks).sum(-1, dtype=x.dtype)


OPS = (
    Op("brev", "The bits in reverse order.", integer=_reversed),
    Op("clz", "Number of leading zeros.", integer=lax.clz),
    Op("ffs", "Place of the lowest set bit, from 1; 0 if none is set.", integer=_first_set),
    Op("byte_perm", "Four of the bytes of a and b, each chosen by four bits of c.", integer=_permuted_bytes),
    Op("mul24", "Product of the low 24 bits of each, wrapping.", integer=_multiply_24),
    Op("hadd", "Mean, rounded down.", integer=lambda a, b: (a & b) + ((a ^ b) >> 1)),
    Op("rhadd", "Mean, rounded up.", integer=lambda a, b: (a | b) - ((a ^ b) >> 1)),
    Op(
        "absdiff",
        "Absolute difference, wrapping.",
        integer=lambda a, b: jnp.maximum(a, b) - jnp.minimum(a, b),
    ),
    Op("nth_set_bit", "Place of the set bit of a that has b set bits below it.", integer=_nth_set_bit),
    Op("extract_bits", "The bits of a that are set in b, moved together to the low end.", integer=_extracted),
)
