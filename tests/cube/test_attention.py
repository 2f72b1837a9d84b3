"""The two flash attention examples: their results, their gradient, and the need for each of their flags."""

import re
from pathlib import Path

import flash_attention as by_hand
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pipelined_attention import pipelined_attention

import npujax
from tests.simt.build import cell

pytestmark = [pytest.mark.exhaustive, pytest.mark.filterwarnings("error::npujax.KernelWarning")]

TEXT = Path(by_hand.__file__).read_text()
FLAG_CALL = re.compile(r"pl\.system\.\w+_cross_core\(.*event_id=(\w+)\)")


def inputs(heads, queries, keys):
    rng = np.random.default_rng(queries)
    return [rng.standard_normal((heads, rows, 128)).astype(np.float16) for rows in (queries, keys, keys)]


def attention(q, k, v):
    return jax.nn.softmax(q @ k.mT / np.sqrt(128).item(), axis=-1) @ v


@pytest.mark.parametrize(
    "kernel", [pipelined_attention, by_hand.flash_attention], ids=lambda kernel: kernel.__name__
)
def test_attention_matches_numpy_and_checks_clean(kernel):
    by_hand.compare_with_numpy(kernel)


def test_a_block_and_a_vector_core_may_have_nothing_to_do():
    q, k, v = inputs(1, 129, 7)
    out = np.zeros_like(q)
    pipelined_attention[None, 3](q, k, v, out)
    # The weights and the result are each rounded to float16.
    np.testing.assert_allclose(out, attention(*(x.astype(np.float32) for x in (q, k, v))), atol=2e-3)


def test_removing_any_flag_is_caught():
    """Call number n is left out if bit n of a new parameter is set, so one compilation serves all."""
    calls = list(FLAG_CALL.finditer(TEXT))
    bits = {call.start(): 1 << number for number, call in enumerate(calls)}
    text = FLAG_CALL.sub(lambda call: f"if dropped & {bits[call.start()]} == 0: {call[0]}", TEXT)
    kernel = cell(text.replace("def flash_attention(", "def kernel(dropped: pl.DT_INT64, "), __name__="")[
        "kernel"
    ]
    q, k, v = inputs(1, 16, 5 * 128)

    def errors(dropped):
        found = npujax.check(kernel, dropped, q, k, v, np.zeros_like(q))
        return {each.code for each in found if each.severity == "error"}

    assert len(calls) == 15 and errors(0) == set()
    for call in calls:
        expected = "unpaired-sync" if "set_cross_core" in call[0] else "missing-sync"
        assert expected in errors(bits[call.start()]), call[0]
    for flag in {call[1] for call in calls}:
        assert "missing-sync" in errors(sum(bits[call.start()] for call in calls if call[1] == flag)), flag


def test_the_gradient_is_that_of_plain_jax():
    q, k, v = map(jnp.asarray, inputs(1, 20, 150))
    direction = np.random.default_rng(1).standard_normal(q.shape).astype(np.float32)
    function = npujax.as_function(by_hand.flash_attention)

    def loss(attend):
        return lambda *arguments: jnp.sum(attend(*arguments) * direction)

    got = jax.grad(loss(lambda q, k, v: function(q, k, v, jnp.zeros_like(q))["out"]), (0, 1, 2))(q, k, v)
    wanted = jax.grad(loss(attention), (0, 1, 2))(*(x.astype(np.float32) for x in (q, k, v)))
    for ours, theirs in zip(got, wanted, strict=True):
        # A cotangent is rounded to float16 at the result, at the weights, and at the inputs.
        np.testing.assert_allclose(ours, theirs, atol=3 * np.finfo(np.float16).eps * np.abs(theirs).max())
