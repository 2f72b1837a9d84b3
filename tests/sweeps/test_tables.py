"""Each dialect, as it is saved and saved again, gives the right cases or names the cell."""

import csv
import io
import json
import math

import numpy as np
import pytest

import npujax
from npujax.golden.inputs import Recipe
from npujax.sweeps.goldens import as_rows
from npujax.sweeps.kinds import batcher_of
from npujax.sweeps.selection import select
from npujax.sweeps.tables import read_table
from npujax.sweeps.tables.writing import write_table
from tests.sweeps import kernels

RMS_NORM = batcher_of(npujax.load(kernels.RMS_NORM))

PYPTO = [
    [
        "case_name",
        "input_shape",
        "input_dtype",
        "input_format",
        "input_datarange",
        "output_shape",
        "tile_shape",
    ],
    ["one", "[16, 128], [128]", "fp32, fp32", "ND, ND", "[-10, 10], [0.5, 1]", "[16, 128]", "[8, 32]"],
    ["two", "[1,1],[1]", "[fp32,fp32]", "ND", "[-inf, -inf]", "[1,1]", "[1, 8]"],
    ["half", "[2, 3], [3]", "bf16, hf8", "ND, ND", "[nan, nan]", "[2, 3]", ""],
]
TTK = [
    [
        "testcase_name",
        "op_name",
        "input_shapes",
        "input_dtypes",
        "attributes",
        "input_data_ranges",
        "is_enabled",
    ],
    [
        "one",
        "rms",
        "((16, 128), (128,))",
        "('float32', 'fp32')",
        "{'dim': -1}",
        "((-10, 10), (0.5, 1))",
        "True",
    ],
    ["two", "rms", "((1, 1), None, (1,))", "('float32',)", "{}", "((-inf, float('-inf')),)", ""],
    ["half", "rms", "((2, 3), (3,))", "('float32',)", "", "", "False"],
]
STATED = [
    ("one", [((16, 128), "float32", [-10, 10]), ((128,), "float32", [0.5, 1])]),
    ("two", [((1, 1), "float32", [-math.inf] * 2), ((1,), "float32", [-math.inf] * 2)]),
    ("half", [((2, 3), "float16", [0, 1]), ((3,), "float16", [0, 1])]),
]
ATK = [
    {
        "id": number,
        "name": name,
        "inputs": [{"type": "tensor", "dtype": t, "shape": s, "range_values": r} for s, t, r in operands],
    }
    for number, (name, operands) in enumerate(STATED)
]
MSOPST = [
    {
        "case_name": name,
        "input_desc": [
            {"format": ["ND"], "type": [t], "shape": s, "value_range": [r]} for s, t, r in operands
        ],
    }
    for name, operands in STATED
]


def as_csv(grid, **form):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n", **form}).writerows(grid)
    return text.getvalue()


def saved(tmp_path, text, suffix=".csv"):
    (path := tmp_path / f"cases{suffix}").write_bytes(text.encode())
    return path


def assert_the_three_cases(path):
    one, two, half = select(RMS_NORM, path).cases
    assert [case.name.partition("_")[0] for case in (one, two, half)] == ["one", "two", "half"]
    assert (one.sizes, two.sizes) == (((16, 128), (128,)), ((1, 1), (1,)))
    assert [recipe.parameters for recipe in one.recipes] == [(-10, 10), (0.5, 1)]
    assert [recipe.parameters for recipe in two.recipes] == [(-math.inf, -math.inf)] * 2
    assert half.skipped and not (one.skipped or two.skipped or one.refusal or two.refusal)


GRIDS = {
    "clean": lambda grid: grid,
    "capitals": lambda grid: [
        [title.upper() for title in grid[0]],
        *([r[0], *map(str.upper, r[1:])] for r in grid[1:2]),
        *grid[2:],
    ],
    "spaced titles": lambda grid: [[f" {title.replace('_', ' ').title()} " for title in grid[0]], *grid[1:]],
    "blank rows": lambda grid: [[], grid[0], [""] * 7, grid[1], [], *grid[2:], [" "]],
    "title": lambda grid: [["Cases; of RMS norm, v2"], [], *grid],
    "reordered": lambda grid: [["", *row[::-1]] for row in grid],
    "wide marks": lambda grid: [[cell.replace(",", "\uff0c") for cell in row] for row in grid],
}
TEXTS = {
    "plain": as_csv,
    "BOM and CRLF": lambda grid: "\ufeff" + as_csv(grid, lineterminator="\r\n"),
    "semicolons": lambda grid: as_csv(grid, delimiter=";"),
    "tabs, all quoted": lambda grid: as_csv(grid, delimiter="\t", quoting=csv.QUOTE_ALL),
}


@pytest.mark.parametrize("grid", [PYPTO, TTK], ids=["pypto", "ttk"])
@pytest.mark.parametrize("change", GRIDS)
def test_a_csv_saved_again(tmp_path, grid, change):
    for write in TEXTS.values():
        assert_the_three_cases(saved(tmp_path, write(GRIDS[change](grid))))


@pytest.mark.parametrize("change", GRIDS)
def test_a_workbook(tmp_path, change):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("cases")
    for row in GRIDS[change](PYPTO):
        sheet.append(row)
    book.save(tmp_path / "cases.xlsx")
    assert_the_three_cases(tmp_path / "cases.xlsx")


@pytest.mark.parametrize("cell", [16128, "=A1"])
def test_a_cell_that_a_spreadsheet_converted_is_refused(tmp_path, cell):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(PYPTO[0])
    book.active.append(["one", cell, "fp32"])
    book.save(tmp_path / "cases.xlsx")
    with pytest.raises(npujax.Error, match=r"row 2, column B \(input_shape\)"):
        read_table(tmp_path / "cases.xlsx")


@pytest.mark.parametrize("document", [ATK, MSOPST], ids=["atk", "msopst"])
def test_json_saved_again(tmp_path, document):
    text = json.dumps(document, indent=1)
    capitals = text.replace('"shape"', '"Shape"').replace("float32", "FLOAT32")
    for form in (text, "\ufeff" + text.replace("\n", "\r\n\r\n"), capitals):
        assert_the_three_cases(saved(tmp_path, form, ".json"))


@pytest.mark.parametrize(
    ("grid", "column", "cell", "words"),
    [
        (PYPTO, 1, "[16, 128], [12", "cannot read"),
        (PYPTO, 1, "[16, -1], [128]", "not a size"),
        (PYPTO, 1, "[16, 1.5], [128]", "not a size"),
        (PYPTO, 1, "[2 * 8, 128], [128]", "never evaluated"),
        (PYPTO, 1, "", "empty"),
        (PYPTO, 2, "fp33, fp32", "not an element type"),
        (PYPTO, 2, "fp32, fp32, fp32", "3 entries for 2 shapes"),
        (PYPTO, 4, "[10, -10]", "not a range"),
        (PYPTO, 4, "[0,5, 1,5]", "ambiguous"),
        (PYPTO, 4, "[0, 1, 2]", "not a range"),
        (PYPTO, 1, "[1, 1,000], [8]", "1,000 may be one number"),
        (PYPTO, 1, "[2,1,024],[8]", "1,024 may be one number"),
        (TTK, 5, "[1, 1,000]", "ambiguous"),
        (TTK, 5, "((-1,500, 2,500),)", "ambiguous"),
        (TTK, 5, "((5, None),)", "not a range"),
        (TTK, 4, "{'y': [1,000,000]}", "1,000,000 may be one number"),
        (TTK, 2, "((128), (64))", "one shape, but there are 2 types"),
        (TTK, 2, "((16, 128), (128))", "not a shape"),
        (TTK, 4, "__import__('os').getpid()", "never evaluated"),
        (TTK, 6, "maybe", "neither true nor false"),
    ],
)
def test_a_wrong_cell_is_named(tmp_path, grid, column, cell, words):
    row = [cell if number == column else text for number, text in enumerate(grid[1])]
    with pytest.raises(npujax.Error, match=words) as raised:
        read_table(saved(tmp_path, as_csv([["a title"], grid[0], grid[2], row])))
    assert f"row 4, column {'ABCDEFG'[column]} ({grid[0][column]})" in str(raised.value)


@pytest.mark.parametrize(
    ("text", "suffix", "words"),
    [
        (as_csv(PYPTO[:1]), ".csv", "holds no case"),
        ("a,b\n1,2\n", ".csv", "header"),
        ("input_shape,input_dtype\n[1, 2],fp32\n", ".csv", "row 2, column C: 'fp32' is under no heading"),
        ("input_shape,input_dtype,INPUT_SHAPE\n", ".csv", "repeats column A"),
        ('input_shape,input_dtype,remark\n[1],fp32,"open\n[2],fp32,\n', ".csv", "not CSV"),
        ("not a workbook", ".xlsx", "xlsx"),
        ('[{"inputs": [', ".json", "not JSON"),
        ('[{"inputs": [{"type": "tensor", "shape": [2, "a"]}]}]', ".json", r"case 1, inputs\[0\], shape"),
        ('[{"inputs": [], "Inputs": []}]', ".json", "given twice"),
        ('[{"input_desc": [{"type": "float", "shape": [-1]}]}]', ".json", "typical_shape"),
    ],
)
def test_a_wrong_file_is_refused(tmp_path, text, suffix, words):
    with pytest.raises(npujax.Error, match=words):
        read_table(saved(tmp_path, text, suffix))


def test_msopst_crosses_its_lists_and_reads_values(tmp_path):
    np.arange(3, dtype=np.float32).tofile(tmp_path / "gamma.bin")
    x = {
        "type": ["float", "float16"],
        "shape": [-1, 3],
        "typical_shape": [2, 3],
        "value_range": [[0, 1], [2, 3]],
    }
    gamma = {"type": ["float", "float16"], "shape": [3], "value": "gamma.bin"}
    path = saved(tmp_path, json.dumps([{"case_name": "c", "input_desc": [x, gamma]}]), ".json")
    cases = select(RMS_NORM, path).cases
    assert [(case.name, bool(case.skipped)) for case in cases] == [(f"c_{n}", n > 2) for n in range(1, 5)]
    x, gamma = cases[1].arguments(RMS_NORM.parameters)
    assert x.shape == (2, 3) and 2 <= x.min() < x.max() <= 3 and gamma.tolist() == [0, 1, 2]


def test_scalars_and_destinations_find_their_parameters(tmp_path):
    batcher = batcher_of(kernels.scale)
    pypto = "input_shape,input_dtype,output_shape,scalar,Count,mode\n[9],fp32,[7],2.5,7,x\n"
    selected = select(batcher, saved(tmp_path, pypto))
    assert selected.cases[0].sizes == ((7,), (9,), 2.5, 7) and selected.notes[0].endswith(": mode")
    for cell in ("", '"2,5"'):
        with pytest.raises(npujax.Error, match=r"row 2, column D \(scalar\)"):
            select(batcher, saved(tmp_path, pypto.replace("2.5", cell)))
    inputs = [
        {"type": "tensor", "dtype": "fp32", "shape": [4], "range_values": 1},
        {"type": "scalar", "dtype": "fp32", "shape": None, "range_values": 0.5},
        {"name": "count", "type": "attr", "range_values": 4},
    ]
    (case,) = select(batcher, saved(tmp_path, json.dumps([{"inputs": inputs}]), ".json")).cases
    assert [x.tolist() for x in case.arguments(batcher.parameters)[1:]] == [[1] * 4, 0.5, 4]


def test_a_row_for_another_output_is_an_error(tmp_path):
    path = saved(
        tmp_path, 'input_shape,input_dtype,output_shape\n"[4, 8]",fp32,"[4, 1]"\n"[4, 8]",fp32,"[1, 8]"\n'
    )
    report = npujax.sweep(npujax.parse(kernels.ROW_SUM), path, reference=lambda x: x.sum(1))
    assert [record.status for record in report.results] == ["pass", "error"]


@pytest.mark.parametrize("dialect", ["ttk", "pypto"])
def test_written_cases_read_back(tmp_path, dialect):
    cases = select(RMS_NORM, 150, max_elements=99).cases
    write_table(tmp_path / "cases.csv", as_rows(RMS_NORM, cases), "rms_norm", dialect)
    read = select(RMS_NORM, tmp_path / "cases.csv").cases
    assert [(c.name, c.sizes, c.seed) for c in read] == [(c.name, c.sizes, c.seed) for c in cases]
    assert read[0].recipes[0] == Recipe(parameters=(-5, 5))


def test_merged_cells_hold_for_each_row(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in (PYPTO[0], PYPTO[1], ["two", "[4, 8], [8]", "fp32"]):
        book.active.append(row)
    book.active.merge_cells("E2:E3")
    book.save(tmp_path / "cases.xlsx")
    assert [row.inputs[0].recipe.parameters for row in read_table(tmp_path / "cases.xlsx")] == [(-10, 10)] * 2


@pytest.mark.parametrize(
    ("column", "cell"), [(2, "((2\u00b9\u2070,),)"), (4, "{'eps': 1, 'EPS': 2}"), (0, "one\x1b[0m")]
)
def test_a_cell_that_would_be_misread_is_refused(tmp_path, column, cell):
    row = ["one", "rms", "((8,),)", "float32", ""]
    row[column] = cell
    with pytest.raises(npujax.Error, match="row 2"):
        read_table(saved(tmp_path, as_csv([TTK[0], row])))


def test_a_blocked_format_of_atk_is_skipped(tmp_path):
    case = {"inputs": [{"type": "tensor", "dtype": "fp32", "shape": [16, 16], "format": "FRACTAL_NZ"}]}
    assert "FRACTAL_NZ" in read_table(saved(tmp_path, json.dumps([case]), ".json"))[0].skipped


@pytest.mark.parametrize("name", ["=1+1", "\uff1d1+1"])
def test_no_formula_is_written_into_a_table(tmp_path, name):
    rows = read_table(saved(tmp_path, as_csv([PYPTO[0], [name, *PYPTO[1][1:5]]])))
    for dialect in ("ttk", "pypto"):
        with pytest.raises(npujax.Error, match="formula"):
            write_table(tmp_path / "new.csv", rows, "rms", dialect)


def test_a_row_that_cannot_be_judged_does_not_pass(tmp_path):
    tensor = {"type": "float", "shape": [3]}
    cases = [
        {"input_desc": [tensor] * 3, "output_desc": [tensor | {"shape": [4]}], "expect": "failed"},
        {"input_desc": [tensor] * 3, "output_desc": [tensor] * 2},
    ]
    report = npujax.sweep(npujax.parse(kernels.binary("add")), saved(tmp_path, json.dumps(cases), ".json"))
    assert report.counts["error"] == 2
