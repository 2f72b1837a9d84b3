"""What teams really write in their tables gives the data that their tools would draw."""

import csv
import json
import random

import numpy as np
import pytest

import npujax
from npujax.golden.inputs import parse_recipe
from npujax.ops.dtypes import F64
from npujax.sweeps.goldens import as_rows
from npujax.sweeps.kinds import batcher_of
from npujax.sweeps.selection import select
from npujax.sweeps.tables import read_table
from npujax.sweeps.tables.quoting import quoted, unquoted
from npujax.sweeps.tables.writing import write_table
from tests.sweeps import kernels
from tests.sweeps.test_tables import as_csv, saved

ADD = batcher_of(npujax.parse(kernels.binary("add")))
COUNT = 20_000


def drawn(tmp_path, text, suffix=".csv", seed=0):
    """Return the first input of the first case."""
    operand = read_table(saved(tmp_path, text, suffix))[0].inputs[0]
    return operand.recipe.make(operand.shape, operand.dtype, seed)


def test_a_size_with_a_comma_for_thousands_is_not_taken_for_two(tmp_path):
    def shape(cell):
        table = saved(tmp_path, f'input_shape,input_dtype\n"{cell}",fp32\n', ".csv")
        return read_table(table)[0].inputs[0].shape

    for cell in ("[2, 1,536]", "[12,288, 4]", "[1, 1,234,567]"):
        with pytest.raises(npujax.Error, match="ambiguous"):
            shape(cell)
    assert shape("[2,1,536]") == (2, 1, 536)
    assert shape("[2, 64,128]") == (2, 64, 128)
    assert shape("[2, 3,4096]") == (2, 3, 4096)


def atk(dtype, values, *others):
    tensor = {"type": "tensor", "dtype": dtype, "shape": [COUNT], "range_values": values}
    return json.dumps([{"inputs": [tensor, *others]}])


@pytest.mark.parametrize(
    ("dtype", "span", "value"),
    [
        ("fp16", "[max, max]", 65504),
        ("fp32", "[MIN, min]", np.finfo(np.float32).min),
        ("int64", "[max, max]", 2**63 - 1),
        ("uint8", "[min, min]", 0),
    ],
)
def test_min_and_max_are_the_types_limits(tmp_path, dtype, span, value):
    text = as_csv([["input_shape", "input_dtype", "input_datarange"], ["[4]", dtype, span]])
    assert drawn(tmp_path, text).tolist() == [value] * 4


@pytest.mark.parametrize("values", [[True, False], [1, 0], {"name": "nd", "mean": [50, 60], "std": [1, 2]}])
def test_atks_booleans_take_both_values(tmp_path, values):
    assert 0.45 < drawn(tmp_path, atk("bool", values), ".json").mean() < 0.55


def test_atks_normal_draws_its_mean_and_sigma(tmp_path):
    text = atk("fp32", {"name": "nd", "mean": [10, 20], "std": [1, 3]})
    samples = np.array([drawn(tmp_path, text, ".json", seed) for seed in range(12)])
    means, sigmas = samples.mean(1), samples.std(1)
    assert 9.9 < means.min() < 14 < 16 < means.max() < 20.1
    assert 0.95 < sigmas.min() < 1.8 < 2.2 < sigmas.max() < 3.05
    with pytest.raises(npujax.Error, match="has the name nd"):
        drawn(tmp_path, atk("fp32", {"name": "other", "mean": 0, "std": 1}), ".json")


def test_atks_list_of_attributes_does_not_skip_the_case(tmp_path):
    axes = [{"name": "axes", "type": "attrs", "range_values": axis} for axis in (0, 2)]
    (row,) = read_table(saved(tmp_path, atk("fp32", 1, axes), ".json"))
    assert not row.skipped and row.attributes["axes"].value == [0, 2]
    assert read_table(saved(tmp_path, atk("fp32", 1, [{"type": "tensors"}]), ".json"))[0].skipped


def softmax(x):
    return np.exp(x) / np.exp(x).sum()


@pytest.mark.parametrize(
    ("name", "pair", "expected"),
    [
        ("normal", [5, 2], lambda rng, x: rng.normal(5, 2, COUNT)),
        ("laplace", [1, -3], lambda rng, x: rng.laplace(1, 3, COUNT)),
        ("beta", [2, 5], lambda rng, x: rng.beta(2, 5, COUNT)),
        ("beta", [0.1, 1], lambda rng, x: rng.beta(0.1, 1, COUNT)),
        (
            "triangular",
            [-1, 3],
            lambda rng, x: rng.triangular(-1, np.clip(3 * x.mean() - 2, -1, 3), 3, COUNT),
        ),
        ("relu", [-1, 3], lambda rng, x: np.maximum(rng.uniform(-1, 3, COUNT), 0)),
        ("sigmoid", [-4, 9], lambda rng, x: 1 / (1 + np.exp(-rng.uniform(-4, 9, COUNT)))),
        ("tanh", [-2, 1], lambda rng, x: np.tanh(rng.uniform(-2, 1, COUNT))),
        ("softmax", [-2, 1], lambda rng, x: softmax(rng.uniform(-2, 1, COUNT))),
    ],
)
def test_msopsts_distributions(tmp_path, name, pair, expected):
    tensor = {"type": "double", "shape": [COUNT], "data_distribute": [name], "value_range": [pair]}
    recipe = read_table(saved(tmp_path, json.dumps([{"input_desc": [tensor]}]), ".json"))[0].inputs[0].recipe
    ours = np.sort(recipe.make([COUNT], F64, 0))
    theirs = np.sort(expected(np.random.default_rng(0), ours))
    distance = np.abs(np.searchsorted(ours, ours, "right") - np.searchsorted(theirs, ours, "right")).max()
    assert distance < 0.025 * COUNT  # Kolmogorov and Smirnov's test
    assert parse_recipe(str(recipe)) == recipe and recipe.make([0], F64, 0).size == 0


def arguments(tmp_path, grid, batcher=ADD):
    (case,) = select(batcher, saved(tmp_path, as_csv(grid))).cases
    if case.refusal:
        raise case.refusal
    return case.arguments(batcher.parameters)


@pytest.mark.parametrize(
    ("shapes", "attributes", "values"),
    [
        ("((2,), (2,))", "{'b': [3.0, 4]}", [3, 4]),
        ("((2,), (2,))", "{'B': 7}", [7, 7]),
        ("((2,), (2,))", "{'b': [[1], [float('inf')]]}", [1, np.inf]),
        ("((2,),)", "{'b': (5, 6)}", [5, 6]),
    ],
)
def test_an_attribute_named_like_an_input_gives_its_values(tmp_path, shapes, attributes, values):
    grid = [["input_shapes", "input_dtypes", "attributes"], [shapes, "float32", attributes]]
    assert arguments(tmp_path, grid)[1].tolist() == values
    write_table(tmp_path / "again.csv", as_rows(ADD, select(ADD, tmp_path / "cases.csv").cases), "add", "ttk")
    assert select(ADD, tmp_path / "again.csv").cases[0].arguments(ADD.parameters)[1].tolist() == values


def test_a_case_whose_scalar_does_not_fit_is_neither_run_nor_written():
    batcher = batcher_of(kernels.scale)
    selected = select(batcher, [(2,), (4,)], shapes={"x": "N"}, scalars={"count": f"{2**29}*N"})
    rows = as_rows(batcher, selected.cases)
    assert [row.attributes["count"].value for row in rows] == [2**30]
    (record,) = npujax.sweep(
        kernels.scale, [(4,)], shapes={"x": "N"}, scalars={"count": f"{2**29}*N"}
    ).results
    assert record.status == "error" and "does not fit in int32" in record.diagnostics


def test_too_many_values_are_refused_and_a_column_of_pyptos_gives_none(tmp_path):
    grid = [["input_shapes", "input_dtypes", "attributes"], ["((2,), (2,))", "float32", "{'b': [1, 2, 3]}"]]
    with pytest.raises(npujax.Error, match="do not fill"):
        arguments(tmp_path, grid)
    assert 7 not in arguments(tmp_path, [["input_shape", "input_dtype", "b"], ["[2], [2]", "fp32", "7"]])[1]


@pytest.mark.parametrize(
    ("shapes", "outputs"), [("((9,), (7,),)", "(-1,)"), ("((9,), (7,))", ""), ("[[7], [9]]", "0")]
)
def test_a_table_of_aclnn_calls(tmp_path, shapes, outputs):
    cells = {
        "api_name": "aclnnScale",
        "tensor_view_shapes": shapes,
        "tensor_dtypes": "('float32', 'float32')",
        "output_tensor_indexes": outputs,
        "input_data_ranges": "((3, 3),)",
        "scalar_dtypes": "('float32', 'int32')",
        "scalar_data_ranges": "((0.5, 0.5), (1, 2))",
        "attributes": "{'count': 7}",
    }
    out, x, factor, count = arguments(tmp_path, [cells, cells.values()], batcher_of(kernels.scale))
    assert (out.shape, x.tolist(), factor, count) == ((7,), [3] * 9, 0.5, 7)


def test_other_cells_of_ttks(tmp_path):
    def row(**cells):
        return read_table(saved(tmp_path, as_csv([cells, cells.values()])))[0]

    assert row(tensor_view_shapes="((4, 4), (,),)", tensor_dtypes="fp32").outputs[0].shape == ()
    assert row(input_shapes="()", input_dtypes="()").inputs == ()
    assert row(input_shapes="()", input_dtypes="fp32").inputs[0].shape == ()
    three = {"input_shapes": "((3, 1), (4,), (1,))", "input_dtypes": "fp32"}
    assert row(**three, output_shapes="ELEWISE", output_dtypes="fp32").outputs[0].shape == (3, 4)
    recipes = [each.recipe for each in row(**three, input_data_ranges="((1, None), (None,None,inf))").inputs]
    assert list(map(str, recipes)) == ["uniform:1,2", "uniform:-2,2+including:inf", "uniform:-2,2"]
    ranges = "((0, 1), (5, 6))"
    (x,) = row(
        stc_inputs="((3,),)", stc_input_dtypes="fp32", input_data_ranges=ranges, const_input_indexes="0"
    ).inputs
    assert (x.shape, x.recipe.parameters) == ((3,), (5, 6))


def test_repeated_names_are_numbered(tmp_path):
    rows = ([name, "[2], [2]", "fp32"] for name in ("one", "One", "one_2", "one"))
    selected = select(ADD, saved(tmp_path, as_csv([["case_name", "input_shape", "input_dtype"], *rows])))
    assert [case.name for case in selected.cases] == ["one", "One_3", "one_2", "one_4"]
    assert "One in row 3 is called One_3" in selected.notes[0]


@pytest.mark.parametrize("encoding", ["gbk", "utf-16"])
def test_another_encoding_is_read_only_if_it_is_named(tmp_path, encoding):
    table = tmp_path / "cases.csv"
    table.write_text('case_name,input_shape,input_dtype\r\n加法,"[2], [2]",fp32\r\n', encoding)
    assert select(ADD, table, encoding=encoding).cases[0].name == "加法"
    for named, words in ((None, "--encoding gbk"), ("ascii", "not ascii text"), ("gkb", "not an encoding")):
        with pytest.raises(npujax.Error, match=words):
            npujax.sweep(ADD.runnable, table, encoding=named)


def test_a_table_that_is_marked_as_utf_8_is_not_read_as_gbk(tmp_path):
    table = tmp_path / "cases.csv"
    table.write_text('case_name,input_shape,input_dtype\none,"[2], [2]",fp32\n', "utf-8-sig")
    with pytest.raises(npujax.Error, match="not gbk text"):
        select(ADD, table, encoding="gbk")


CONVERTED = [
    *(
        "1月2日",
        "2024年1月",
        "3时5分",
        "一月二日",
        "下午3:20",
        "Jan 2, 2024",
        "2-Jan-24",
        "1:30 PM",
        "2024-01-02T10:00",
    ),
    *(
        "#N/A",
        "#DIV/0!",
        "#name?",
        " true ",
        "'quoted",
        "1E+5",
        "5%",
        "(5)",
        "1 1/2",
        "\uffe5100",
        "\uff11\uff12",
    ),
    *("\uff1d1+1", "\uff0bA1", "\uff0dA1", "\uff20A1", " =A1", "\u3000=A1", "\u200b=A1", "\n=A1", "\tx"),
]


@pytest.mark.parametrize("text", CONVERTED, ids=range(len(CONVERTED)))
def test_text_that_a_spreadsheet_would_convert_is_quoted(text):
    assert quoted(text) == f"'{text}"


@pytest.mark.parametrize("text", ["", "decode1", "x=5 out=5", "用例1", "月", "case#1", "e5", "t1", "2x8"])
def test_other_text_is_left_alone(text):
    assert quoted(text) == text


def test_quoting_can_be_undone():
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices("'=#1e-月a ", k=rng.randrange(5)))
        assert unquoted(quoted(text)) == text


def test_a_written_table_keeps_its_names_as_text(tmp_path):
    names = ["1月2日", "#N/A", "007", "12", "plain"]
    cases = select(ADD, [{"name": name, "a": (2,)} for name in names]).cases
    assert write_table(tmp_path / "cases.csv", as_rows(ADD, cases), "add", "ttk") == names[:3]
    with (tmp_path / "cases.csv").open(encoding="utf-8") as file:
        assert [row["testcase_name"] for row in csv.DictReader(file)] == [
            "'1月2日",
            "'#N/A",
            "'007",
            "12",
            "plain",
        ]
    assert [row.name for row in read_table(tmp_path / "cases.csv")] == names
