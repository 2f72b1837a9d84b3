"""A statement describes itself, and the verifier refuses a module that breaks the rules."""

import inspect
import runpy
from pathlib import Path

import pytest

import npujax
from npujax.kernel import ir
from npujax.kernel.builder import TRUE, Builder
from npujax.kernel.printer import module_text
from npujax.kernel.verifier import InvalidModuleError, verify
from npujax.ops.dtypes import BOOL, F16, F32, I32, I64
from npujax.simt.grid.lower import HANDLERS
from npujax.targets import Pipe
from tests.kernel.modules import AT, module_of, number, region, tensor, tile
from tests.simt.build import floats, ints, tile_function

KINDS = [
    kind
    for kind in map(vars(ir).get, ir.__all__)
    if isinstance(kind, type) and issubclass(kind, ir.Statement) and not inspect.isabstract(kind)
]
METHODS = ("results", "operands", "effects", "bodies", "map_operands", "map_bodies")


@pytest.mark.parametrize("omitted", METHODS)
def test_a_statement_class_that_omits_a_method_cannot_be_made(omitted):
    methods = dict.fromkeys(METHODS, lambda self: ())
    assert type("Complete", (ir.Statement,), methods)(AT).effects() == ()
    del methods[omitted]
    with pytest.raises(TypeError, match=omitted):
        type("Incomplete", (ir.Statement,), methods)(AT)


def test_the_grid_engine_runs_every_kind_of_statement():
    assert set(HANDLERS) == set(KINDS)


RARE_STATEMENTS = """
    a, places, spare = tile(0, F32, [1, 64]), tile(1, I32, [1, 64]), tile(2, I32, [1, 64])
    pl.set_validshape(a, [1, n[0]])
    pl.fill_index(places, n[0])
    pl.xor(places, places, places, spare)
    pl.gather(a, tile(3, F32, [1, 64]), places)
    pl.init_output(x, size=n[0], value=x[0])
    pl.dump_data(a)
    pl.printf("%d", n[0])
"""


@pytest.fixture(scope="module")
def modules():
    found = [tile_function(RARE_STATEMENTS, x=floats(64), n=ints(1)).describe(()).analysis.module]
    for path in sorted(Path(__file__).parents[2].glob("examples/*.py")):
        for kernel in runpy.run_path(str(path)).values():
            if type(kernel).__name__ == "Kernel":
                function = npujax.as_function(kernel)
                if all(parameter.has_static_shape for parameter in function.parameters()):
                    found.append(function.describe(()).analysis.unfolded)
    return found


def parts_of(value, kind):
    """Return all of one kind that a statement's fields hold, by reflection, leaving out its bodies."""
    if isinstance(value, kind):
        return [value]
    if isinstance(value, ir.View | ir.Region | ir.Strips):
        value = tuple(vars(value).values())
    if isinstance(value, tuple):
        return [part for each in value for part in parts_of(each, kind)]
    return []


def test_what_statements_declare_is_all_that_their_fields_hold(modules):
    statements = [statement for module in modules for statement in ir.walk(module.body)]
    assert len({type(statement) for statement in statements}) >= len(KINDS) - 5
    for statement in statements:
        fields = tuple(vars(statement).values())
        assert set(parts_of(fields, ir.Var)) == {*statement.results(), *statement.uses()}
        allocations = {view.allocation for view in parts_of(fields, ir.View)}
        assert allocations == {view.allocation for _, view in statement.effects()}
        renamed = {variable: ir.Var(variable.dtype, variable.shape) for variable in statement.uses()}
        changed = statement.map_operands(lambda value: renamed.get(value, value))  # noqa: B023
        assert changed.uses() == [renamed[variable] for variable in statement.uses()]


def test_every_statement_prints_as_a_line(modules):
    for module in modules:
        lines = [line for line in module_text(module).splitlines() if line.strip() != "else:"]
        assert len(lines) == 1 + len(module.tiles) + len(list(ir.walk(module.body)))


X = tensor("x", F32, 8)
A = region(tile("a", F32, 2, 8))


def undefined_variable(build):
    build.copy(ir.Var(I32))


def variable_from_an_instruction(build):
    with build.instruction("pl.read", Pipe.V):
        values = build.read(A)
    build.copy(values)


def jump_out_of_a_launch(build):
    label = ir.Label()
    build.emit(ir.Scope, (ir.Launch(AT, (ir.Exit(AT, label),), "entry", 1),), label)


def tile_with_no_pipe(build):
    build.read(A)


def barrier_in_an_instruction(build):
    with build.instruction("pl.wait", Pipe.V):
        build.emit(ir.Barrier)


def branch_under_a_mask(build):
    with build.where(build.inside(A)), build.when(TRUE):
        pass


def branch_on_an_array(build):
    build.emit(ir.If, build.inside(A), ())


def mixed_operands(build):
    build.apply("add", number(1), ir.Const(1, I32))


def store_of_another_type(build):
    build.emit(ir.Store, X, (number(0),), ir.Const(1.0, F16))


def bitcast_to_another_width(build):
    build.bitcast(ir.Const(1, I64), F32)


def lost_shape(build):
    build.define(ir.Apply, BOOL, "not", (build.inside(A),))


def vote_outside_a_launch(build):
    build.define(ir.Vote, I32, TRUE)


@pytest.mark.parametrize(
    ("emit", "problem"),
    [
        (undefined_variable, "not defined"),
        (variable_from_an_instruction, "not defined"),
        (jump_out_of_a_launch, "label that is not around it"),
        (tile_with_no_pipe, "has no pipe"),
        (barrier_in_an_instruction, "may wait"),
        (branch_under_a_mask, "not elementwise"),
        (branch_on_an_array, "only scalars"),
        (mixed_operands, "mixes element types"),
        (store_of_another_type, "mixes element types"),
        (bitcast_to_another_width, "changes the width"),
        (lost_shape, "another shape"),
        (vote_outside_a_launch, "outside any launch"),
    ],
)
def test_the_verifier_names_the_broken_rule(emit, problem):
    build = Builder(AT)
    emit(build)
    with pytest.raises(InvalidModuleError, match=problem):
        verify(module_of(build, X))


def test_planning_a_kernel_imports_no_jax(python):
    script = """
import runpy, sys, npujax
kernel = runpy.run_path(sys.argv[1])["softmax"]
function = npujax.as_function(kernel)
assert "engine" in str(function.plan()) and "pl.exp on V" in function.ir_text()
print("jax" in sys.modules)
"""
    example = Path(__file__).parents[2] / "examples" / "tiled_softmax.py"
    assert python("-c", script, str(example)).communicate()[0].strip() == "False"
