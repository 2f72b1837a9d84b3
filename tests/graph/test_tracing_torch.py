"""What a PyTorch user first tries with `trace` works, or is refused in words that help."""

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
    ],
)
def test_a_torch_function_is_named_at_the_users_line(function):
    with pytest.raises(npujax.Error, match="this is a PyTorch function") as caught:
        npujax.trace(function, npujax.spec(4))
    assert caught.value.diagnostics[0].file == __file__


def test_another_mistake_is_not_blamed_on_torch():
    with pytest.raises(npujax.Error, match="JAX cannot trace"):
        npujax.trace(lambda x: x.no_such_method(), npujax.spec(4))
