"""What a PyTorch user first tries with `trace` works, or is refused in words that help."""

import subprocess
import sys

import jax.numpy as jnp
import pytest

import npujax

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("name", ["float16", "bfloat16", "int8", "bool", "float8_e4m3fn"])
def test_a_spec_takes_a_torch_type(name):
    assert npujax.spec(4, dtype=getattr(torch, name)) == npujax.spec(4, dtype=name)


def test_a_tensor_describes_an_argument():
    x = torch.arange(4, dtype=torch.float16)
    assert npujax.trace(lambda x: x + x, x)(x).tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.float(),
        lambda x: torch.exp(x),
        lambda x: torch.cat([x, x]),
        lambda x: x.sum(dim=-1, keepdim=True),
        lambda x: torch.nn.functional.layer_norm(x, (4,)),
        lambda x: torch.nn.Linear(4, 4)(x),
        lambda x: x * x.size(0),
        lambda x: x.view(-1),
        lambda x: x.view(len(x), 1),
        lambda x: x.flatten(0),
        lambda x: x.repeat(2, 1, 1),
        lambda x: x.var(0, unbiased=False),
        lambda x: x @ torch.ones(4),
        lambda x: torch.ones(4) * x,
        lambda x: x.astype(torch.float16),
        lambda x: torch.zeros(4, dtype=x.dtype),
        lambda x: torch.from_numpy(x),
        lambda x: torch.ones(4),
    ],
)
def test_a_torch_function_is_named_at_the_users_line(function):
    with pytest.raises(npujax.Error, match="this is a PyTorch function") as caught:
        npujax.trace(function, npujax.spec(4))
    assert caught.value.diagnostics[0].file == __file__


class Flatten(torch.nn.Module):
    def forward(self, x):
        return x.reshape(x.size()[0], -1)


@pytest.mark.parametrize("function", [torch.exp, torch.ops.aten.relu, Flatten(), Flatten().forward])
def test_an_op_or_a_module_of_torch_is_named(function):
    with pytest.raises(npujax.Error, match="this is a PyTorch function"):
        npujax.trace(function, npujax.spec(4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.no_such_method(),
        lambda x: jnp.repeat(x, 2, 0) + x,
        lambda x: x.reshape(jnp.size(x) + 1),
        lambda x: x.view(jnp.int32) + jnp.ones(3),
    ],
)
def test_another_mistake_is_not_blamed_on_torch(function):
    with pytest.raises(npujax.Error, match="JAX cannot trace"):
        npujax.trace(function, npujax.spec(4))


def test_specs_and_the_shared_emitter_load_no_framework():
    code = (
        "import sys, npujax, npujax.graph.tracing.axes; npujax.spec(4, dtype='bfloat16');"
        "print(sorted({'jax', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
