"""The operators whose outputs are forged. `m` is an `Arithmetic`, or its twin that traces."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Normal:
    """A normally distributed input. The size "rows" grows with the test's scale."""

    shape: tuple
    sigma: float = 1.0
    mean: float = 0.0
    dtype: str | None = None  # if it is not the operator's


@dataclass(frozen=True)
class Operator:
    compute: Callable
    inputs: tuple[Normal, ...]
    rows: int
    in_torch: Callable | None = None  # torch's own function, on float32 copies of the inputs
    dtypes: tuple[str, ...] = DTYPES


def _mean(m, x):
    return m.sum(x) / x.shape[-1]


def _normalised(m, h, epsilon):
    return h * m.call("rsqrt", m.sum_of_products(h, h) / h.shape[-1] + epsilon)


def _softmax(m, h):
    powers = m.call("exp", h - m.max(h))
    return m.divide(powers, m.sum(powers))


def _log_softmax(m, h):
    shifted = h - m.max(h)
    return shifted - m.call("log", m.sum(m.call("exp", shifted)))


def _silu(m, h):
    return m.divide(h, 1 + m.call("exp", -h))


def _sixteen_bits(m):
    return "bfloat16" if m.dtype == "float32" else m.dtype


def layer_norm(m, x, gain, bias):
    h = m.widen(x)
    h = _normalised(m, h - _mean(m, h), 1e-5)
    return m.cast(m.multiply_add(h, m.widen(gain), m.widen(bias)))


def rms_norm(m, x, gain):
    return m.cast(_normalised(m, m.widen(x), 1e-6) * m.widen(gain))


def llama_rms_norm(m, x, gain):
    """The gain is applied after the cast."""
    return m.inner_cast(_normalised(m, m.widen(x), 1e-6)) * gain


def add_rms_norm(m, x, residual):
    """The sum is stored in 16 bits, and that stored value is normalised in float32."""
    total = m.inner_cast(m.widen(x) + m.widen(residual), _sixteen_bits(m))
    return _normalised(m, m.widen(total), 1e-6)


def softmax(m, x):
    return m.cast(_softmax(m, m.widen(x)))


def narrow_softmax(m, x):
    """Only the sum is taken in float32."""
    powers = m.call("exp", x - m.max(x))
    return m.divide(powers, m.cast(m.sum(m.widen(powers))))


def log_softmax(m, x):
    return m.cast(_log_softmax(m, m.widen(x)))


def cross_entropy(m, x, target):
    weights = _softmax(m, m.widen(target))
    return m.cast(-m.sum_of_products(weights, _log_softmax(m, m.widen(x))))


def attention(m, q, k, v):
    return m.cast(m.matmul(_softmax(m, m.matmul(q, k.T) * 0.125), m.widen(v)))


def attention_with_narrow_weights(m, q, k, v):
    weights = m.inner_cast(_softmax(m, m.matmul(q, k.T) * 0.125))
    return m.cast(m.matmul(weights, v))


def matmul(m, a, b):
    return m.cast(m.matmul(a, b))


def router(m, x, weights):
    return m.argmax(m.matmul(x, weights))


def row_quantiser(m, x):
    h = m.widen(x)
    scale = m.max(abs(h)) / 127
    return m.cast(m.round(m.divide(h, scale)), "int8"), scale


def static_quantiser(m, x):
    scaled = m.multiply_add(m.widen(x), 37.3, 3.0)
    return m.cast(m.round(scaled).clip(-128, 127), "int8")


def norm_quantiser(m, x):
    scaled = _normalised(m, m.widen(x), 1e-6) * 30
    return m.cast(m.round(scaled).clip(-128, 127), "int8")


def fp8_quantiser(m, x):
    h = m.widen(x)
    scale = m.max(abs(h)) / 448
    return m.cast(m.divide(h, scale).clip(-448, 448), "float8_e4m3fn"), scale


def fp8_round_trip(m, x):
    codes = m.inner_cast(m.widen(x) * 12.7, "float8_e4m3fn")
    return m.cast(m.widen(codes) / 12.7)


def swiglu(m, gate, up):
    return m.cast(_silu(m, m.widen(gate)) * m.widen(up))


def gelu(m, x):
    h = m.widen(x)
    return m.cast(0.5 * h * (1 + m.call("erf", h * 0.5**0.5)))


def tanh_gelu(m, x):
    h = m.widen(x)
    inner = 0.7978845608028654 * m.multiply_add(h * h * h, 0.044715, h)
    return m.cast(0.5 * h * (1 + m.call("tanh", inner)))


def rotary(m, x, angle):
    """The products and sums are in the element type itself."""
    cos = m.cast(m.call("cos", m.widen(angle)))
    sin = m.cast(m.call("sin", m.widen(angle)))
    half = x.shape[-1] // 2
    left, right = x[:, :half], x[:, half:]
    return m.join(m.multiply_add(left, cos, -(right * sin)), m.multiply_add(right, cos, left * sin))


def softmax_gradient(m, x, slope):
    y = _softmax(m, m.widen(x))
    g = m.widen(slope)
    return m.cast(y * (g - m.sum_of_products(y, g)))


def bias_gradient(m, slope):
    return m.cast(m.sum(m.widen(slope).T))


def adam_step(m, mean, square, slope):
    g = m.widen(slope)
    first = m.multiply_add(m.widen(mean), 0.9, 0.1 * g)
    second = m.multiply_add(m.widen(square) * m.widen(square), 0.999, 0.001 * g * g)
    return m.cast(-1e-3 * m.divide(first, m.call("sqrt", second) + 1e-8))


def _torch_attention(q, k, v):
    return functional.scaled_dot_product_attention(q[None, None], k[None, None], v[None, None])[0, 0]


def _torch_softmax_gradient(x, slope):
    return torch.autograd.functional.vjp(lambda x: x.softmax(-1), x, slope)[1]


def _torch_cross_entropy(x, target):
    return functional.cross_entropy(x, target.softmax(-1), reduction="none")[:, None]


def _torch_layer_norm(x, gain, bias):
    return functional.layer_norm(x, gain.shape, gain, bias)


def _torch_rms_norm(x, gain):
    return functional.rms_norm(x, x.shape[-1:], gain.flatten(), 1e-6)


def _torch_softmax(x):
    return x.softmax(-1)


def _rows(width, sigma=1.0, mean=0.0):
    return Normal(("rows", width), sigma, mean)


_GAIN = Normal((1000,), 0.3, 1.0)
_HEADS = (_rows(64), Normal((80, 64)), Normal((80, 64)))

TRACED = {
    operator.compute.__name__: operator
    for operator in (
        Operator(layer_norm, (_rows(1000, 2.0, 0.5), _GAIN, Normal((1000,))), 16, _torch_layer_norm),
        Operator(rms_norm, (_rows(1000), _GAIN), 16, _torch_rms_norm),
        Operator(llama_rms_norm, (_rows(1000), _GAIN), 16, dtypes=DTYPES[1:]),
        Operator(add_rms_norm, (_rows(1000), _rows(1000)), 16),
        Operator(softmax, (_rows(32_000, 2.0),), 3, _torch_softmax),
        Operator(narrow_softmax, (_rows(300),), 16, _torch_softmax, DTYPES[1:]),
        Operator(log_softmax, (_rows(4099, 3.0),), 4, lambda x: x.log_softmax(-1)),
        Operator(cross_entropy, (_rows(100, 3.0), _rows(100, 4.0)), 400, _torch_cross_entropy),
        Operator(attention, _HEADS, 48, _torch_attention),
        Operator(attention_with_narrow_weights, _HEADS, 48, dtypes=DTYPES[1:]),
        Operator(matmul, (_rows(520), Normal((520, 50))), 40, torch.matmul),
        Operator(router, (_rows(32), Normal((32, 64))), 400),
        Operator(row_quantiser, (_rows(200),), 64),
        Operator(static_quantiser, (_rows(1000),), 16),
        Operator(norm_quantiser, (_rows(1000),), 16),
        Operator(fp8_quantiser, (_rows(200),), 64),
        Operator(fp8_round_trip, (_rows(1000),), 16),
        Operator(swiglu, (_rows(1000, 2.0), _rows(1000)), 16, lambda gate, up: functional.silu(gate) * up),
        Operator(gelu, (_rows(1000, 2.0),), 16, functional.gelu),
        Operator(tanh_gelu, (_rows(1000, 2.0),), 16, lambda x: functional.gelu(x, approximate="tanh")),
        Operator(rotary, (_rows(128), _rows(64, 20.0)), 64),
        Operator(softmax_gradient, (_rows(500), _rows(500, 0.01)), 16, _torch_softmax_gradient),
        Operator(bias_gradient, (_rows(700, 1e-5),), 256, lambda slope: slope.sum(0)[:, None]),
        Operator(adam_step, (_rows(1000, 1e-3), _rows(1000, 1e-3), _rows(1000, 1e-3)), 16),
    )
}


def tile_quantiser(m, x):
    scale = m.divide(127, m.max(abs(x)))
    return m.cast(m.round(x * scale), "int8"), scale


# What the kernels of these names in examples/ compute. Their shapes are fixed.
KERNELS = {
    "tiled_softmax": Operator(softmax, (Normal((45, 100), 4.0),), 45, _torch_softmax, ("float32",)),
    "rms_norm": Operator(
        rms_norm,
        (Normal((37, 256)), Normal((1, 256), 0.3, 1.0, "float32")),
        37,
        _torch_rms_norm,
        ("float16",),
    ),
    "quantiser": Operator(tile_quantiser, (Normal((32, 64)),), 32, dtypes=("float32",)),
}
