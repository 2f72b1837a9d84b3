"""What the front end shows of itself: the signatures of `pl` calls, and the names of variables in the IR."""

import inspect

import pytest

from npujax.kernel import ir
from npujax.ops.dtypes import I64
from npujax.options import Options
from npujax.pypto import intrinsics
from npujax.pypto.kernel import read_kernel
from npujax.pypto.parameters import Argument, declarations
from npujax.pypto.source import Source
from tests.simt.build import cell, ints, refusal, run_on_tiles


def parameters_of(name):
    _, *parameters = inspect.signature(intrinsics.HANDLERS[name]).parameters
    return parameters


def test_only_one_function_hides_its_parameters():
    """`abs` takes a scalar or two tiles."""
    hidden = {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}
    vague = [
        name
        for name, handler in intrinsics.HANDLERS.items()
        if {each.kind for each in list(inspect.signature(handler).parameters.values())[1:]} == hidden
    ]
    assert sorted(vague) == ["abs"]
    assert parameters_of("TileType")[:4] == ["shape", "dtype", "target_memory", "valid_shape"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pl.TileType([1, 8])", "pl.TileType: missing a required argument: 'dtype'"),
        ("pl.TileType([1, 8], F32, valid=[1, 4])", "pl.TileType: got an unexpected keyword argument 'valid'"),
        ("pl.reset_mask(1)", "pl.reset_mask: too many positional arguments"),
    ],
)
def test_a_call_is_checked_against_its_signature(line, message):
    assert refusal(run_on_tiles, line, m=ints(8)).message == message


def test_variables_have_their_names_from_the_source():
    text = """
        def kernel(n: pl.DT_INT64):
            total = 0
            for row in pl.range(n):
                total += row
            sign = 1 if n == 0 else 2
            if total > 9:
                sign = -1
        """
    source = Source(cell(text)["kernel"])
    module = read_kernel(source, {}, declarations(source, {}), (Argument(I64, ()),), False, None, Options())
    assert module.parameters[0].holds.name == "n"
    names = {result.name for statement in ir.walk(module.body) for result in statement.results()}
    assert names == {None, "total", "row", "sign"}
